# The SXM card, from NVIDIA's datasheet.
name: h200
device_name: NVIDIA H200
pci_id: "2335:10de"
capability: 90
shared_memory: 232448
sms: 132
memory_gb: 141
bandwidth_tb_s: 4.8
tflops: 989
