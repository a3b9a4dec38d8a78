name: deepseek_v2_lite
dtype: bf16
hidden_size: 2048
heads: 16
moe: {experts: 64, topk: 6, intermediate_size: 1408, shared_experts: 2}
mla: {kv_lora_rank: 512, qk_rope_head_dim: 64}
size: {billions: 15.7, cached_layers: 27}
tp: 1
ep: 1
