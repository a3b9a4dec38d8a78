# NVIDIA's published figures. With error correction on, as it ships, 22 GiB of its 24 GB can be used.
name: a10g
device_name: NVIDIA A10G
pci_id: "2237:10de"
capability: 86
shared_memory: 101376
sms: 80
memory_gb: 22
bandwidth_tb_s: 0.6
tflops: 70
