# NVIDIA's published figures. The rate is with 32-bit accumulation, which GeForce cards do at half speed.
name: rtx5090
device_name: NVIDIA GeForce RTX 5090
pci_id: "2b85:10de"
capability: 120
shared_memory: 101376
sms: 170
memory_gb: 32
bandwidth_tb_s: 1.792
tflops: 209.5
