name: deepseek_v3
dtype: bf16
precision: fp8
block_shape: [128, 128]
hidden_size: 7168
heads: 128
moe: {experts: 256, topk: 8, intermediate_size: 2048, shared_experts: 1}
mla: {kv_lora_rank: 512, qk_rope_head_dim: 64}
size: {billions: 671, cached_layers: 61}
tp: 1
ep: 1
