"""The MLA decode table, which `kexp.kernels.mla_decode` and vLLM's fork for Hygon GPUs read."""
