# The HGX card, from NVIDIA's datasheet.
name: b200
device_name: NVIDIA B200
pci_id: "2901:10de"
capability: 100
shared_memory: 232448
sms: 148
memory_gb: 180
bandwidth_tb_s: 7.7
tflops: 2250
