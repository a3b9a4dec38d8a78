"""The private function of each engine that kexp calls to run its dense block-FP8 kernel."""

from kexp.engines.source import Function, Interface

_ARGUMENTS = ("A", "B", "As", "Bs", "block_size", "output_dtype")
_VLLM = ("model_executor.layers.quantization.utils.fp8_utils:w8a8_triton_block_scaled_mm",)
_SGLANG = tuple(
    f"{folder}.fp8_kernel:w8a8_block_fp8_matmul_triton"
    for folder in ("kernels.ops.gemm", "kernels.ops.quantization", "srt.layers.quantization")
)

INTERFACES = {
    "vllm": Interface("vllm", "0.35.0", "0.11", {"launch": Function(_VLLM, _ARGUMENTS)}, tables_beside="launch"),
    "sglang": Interface("sglang", "1.0.1", "0.5.9", {"launch": Function(_SGLANG, _ARGUMENTS)}, tables_beside="launch"),
}
