# The table that vLLM asks for when it serves Mixtral 8x7B on four GPUs.
kernel: fused_moe
model: {name: mixtral_8x7b, tp: 4}
