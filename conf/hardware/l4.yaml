# NVIDIA's published figures. With error correction on, as it ships, 22 GiB of its 24 GB can be used.
name: l4
device_name: NVIDIA L4
pci_id: "27b8:10de"
capability: 89
shared_memory: 101376
sms: 58
memory_gb: 22
bandwidth_tb_s: 0.3
tflops: 121
