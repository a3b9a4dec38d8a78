# The linear layers of Llama 3.1 8B.
layer: [4096x4096+1024+1024, 4096x4096, 4096x14336+14336, 14336x4096]
chunk: [16]  # the only size unless --max-lora-chunk-size is raised
