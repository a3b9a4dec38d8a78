"""The internals of `grouped_gemm` and `grouped_linear`."""
