# The linear layers of Llama 3.1 8B.
layer: [4096x4096+1024+1024, 4096x4096, 4096x14336+14336, 14336x4096]
# Up to 16 tokens, every config has one tile for each adapter.
M: [16, 64, 128, 256, 512, 1024, 2048, 8192]
