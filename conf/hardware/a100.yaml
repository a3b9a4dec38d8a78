# The 80 GB SXM card, from NVIDIA's datasheet.
name: a100
device_name: NVIDIA A100-SXM4-80GB
pci_id: "20b2:10de"
capability: 80
shared_memory: 166912
sms: 108
memory_gb: 80
bandwidth_tb_s: 2.039
tflops: 312
