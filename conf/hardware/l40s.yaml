# From NVIDIA's datasheet. With error correction on, as it ships, 45 GiB of its 48 GB can be used.
name: l40s
device_name: NVIDIA L40S
pci_id: "26b9:10de"
capability: 89
shared_memory: 101376
sms: 142
memory_gb: 45
bandwidth_tb_s: 0.864
tflops: 362
