name: llama4_scout
dtype: bf16
hidden_size: 5120
heads: 40
moe: {experts: 16, topk: 1, intermediate_size: 8192}
size: {billions: 109, cached_layers: 48, kv_heads: 8, head_dim: 128}
tp: 1
ep: 1
