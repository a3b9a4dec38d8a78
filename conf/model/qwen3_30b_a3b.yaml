name: qwen3_30b_a3b
dtype: bf16
hidden_size: 2048
heads: 32
moe: {experts: 128, topk: 8, intermediate_size: 768}
size: {billions: 30.5, cached_layers: 48, kv_heads: 4, head_dim: 128}
tp: 1
ep: 1
