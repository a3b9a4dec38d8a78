"""The internals of the MoE kernels: kexp's own, and the engines'."""
