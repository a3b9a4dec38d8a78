# From AMD's datasheet. Its capability is torch's name for gfx942, and sms counts compute units.
name: mi300x
device_name: AMD Instinct MI300X
vendor: amd
capability: 94
shared_memory: 65536
sms: 304
memory_gb: 192
bandwidth_tb_s: 5.3
tflops: 1307
