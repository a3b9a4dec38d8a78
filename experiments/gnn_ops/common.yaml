# A graph of ogbn-arxiv's size, with random edges: 169,343 nodes and 1,166,243 edges, and 16 or 128 features.
kernel: {dim: 0, indices: uniform}
budget: {configs: 32}
