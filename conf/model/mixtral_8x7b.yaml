name: mixtral_8x7b
dtype: bf16
hidden_size: 4096
heads: 32
moe: {experts: 8, topk: 2, intermediate_size: 14336}
size: {billions: 46.7, cached_layers: 32, kv_heads: 8, head_dim: 128}
tp: 1
ep: 1
