name: deepseek_v2_lite
dtype: bf16
hidden_size: 2048
heads: 16
moe: {experts: 64, topk: 6, intermediate_size: 1408}
mla: {kv_lora_rank: 512, qk_rope_head_dim: 64}
tp: 1
ep: 1
