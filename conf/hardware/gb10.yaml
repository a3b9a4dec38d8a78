# NVIDIA's published figures. The rate is an eighth of its sparse FP4 figure, and the host shares the memory.
name: gb10
device_name: NVIDIA GB10
pci_id: "2e12:10de"
capability: 121
shared_memory: 101376
sms: 48
memory_gb: 119
bandwidth_tb_s: 0.273
tflops: 125
