# The checkpoint's weights are block FP8; this is the dtype of its activations and its cache.
name: deepseek_v3
dtype: bf16
hidden_size: 7168
heads: 128
moe: {experts: 256, topk: 8, intermediate_size: 2048}
mla: {kv_lora_rank: 512, qk_rope_head_dim: 64}
tp: 1
ep: 1
