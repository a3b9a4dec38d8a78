"""What the kernel files share that run an engine's own LoRA, Mamba and dense kernels."""
