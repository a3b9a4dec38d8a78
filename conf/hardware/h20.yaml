# The 96 GB HGX card, by the figures that NVIDIA gives server makers.
name: h20
device_name: NVIDIA H20
pci_id: "2329:10de"
capability: 90
shared_memory: 232448
sms: 78
memory_gb: 96
bandwidth_tb_s: 4.0
tflops: 148
