# The SXM card, from NVIDIA's datasheet.
name: h100
device_name: NVIDIA H100 80GB HBM3
pci_id: "2330:10de"
capability: 90
shared_memory: 232448
sms: 132
memory_gb: 80
bandwidth_tb_s: 3.35
tflops: 989
