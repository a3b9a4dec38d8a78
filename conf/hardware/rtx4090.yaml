# NVIDIA's published figures. The rate is with 32-bit accumulation, which GeForce cards do at half speed.
name: rtx4090
device_name: NVIDIA GeForce RTX 4090
pci_id: "2684:10de"
capability: 89
shared_memory: 101376
sms: 128
memory_gb: 24
bandwidth_tb_s: 1.008
tflops: 165.2
