name: mixtral_8x7b
dtype: bf16
hidden_size: 4096
heads: 32
moe: {experts: 8, topk: 2, intermediate_size: 14336}
tp: 1
ep: 1
