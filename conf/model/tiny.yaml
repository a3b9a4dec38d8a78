# Small enough for Triton's interpreter, and in fp16 because that computes bf16 wrongly.
name: tiny
dtype: fp16
hidden_size: 64
heads: 4
moe: {experts: 4, topk: 2, intermediate_size: 64}
mla: {kv_lora_rank: 32, qk_rope_head_dim: 16}
size: {billions: 0.0001, cached_layers: 2}
tp: 1
ep: 1
