"""The private functions of each engine that kexp calls to run its MoE kernel."""

from kexp.engines.source import Function, Interface

_ROUTING = ("topk_weights", "sorted_token_ids", "expert_ids", "num_tokens_post_padded", "mul_routed_weight", "top_k")
_ANY_LAUNCH = (
    *("A", "B", "C", "B_scale", *_ROUTING),
    *("config", "compute_type", "use_int8_w8a16", "use_int4_w4a16", "block_shape"),
)
_QUANTISED_ROWS = ("A_scale", "use_fp8_w8a8", "use_int8_w8a8", "per_channel_quant")
_SORTED_ROWS = ("A_is_sorted", "C_is_sorted")
_DEFAULT = ("M", "E", "N", "K", "topk", "dtype", "block_shape")

_VLLM = "model_executor.layers.fused_moe.fused_moe"
_SGLANG_FOLDERS = ("kernels.ops.moe", "srt.layers.moe.moe_runner.triton_utils", "srt.layers.moe.fused_moe_triton")

INTERFACES = {
    "vllm": Interface(
        "vllm",
        "0.35.0",
        "0.11",
        {
            "launch": Function(
                (f"{_VLLM}:invoke_fused_moe_triton_kernel", f"{_VLLM}:invoke_fused_moe_kernel"),
                (*_ANY_LAUNCH, *_QUANTISED_ROWS),
                ("B_zp", *_SORTED_ROWS),
            ),
            "launch_grouped": Function(
                (f"{_VLLM}:invoke_fused_moe_wna16_triton_kernel", f"{_VLLM}:invoke_fused_moe_kernel"),
                (*_ANY_LAUNCH, "B_zp"),
                (*_QUANTISED_ROWS, *_SORTED_ROWS),
            ),
            "default": Function((f"{_VLLM}:get_default_config",), _DEFAULT),
        },
        tables_beside="default",
        helpers=("model_executor.layers.fused_moe.utils", "utils.math_utils"),
    ),
    "sglang": Interface(
        "sglang",
        "1.0.1",
        "0.5.9",
        {
            "launch": Function(
                tuple(f"{folder}.fused_moe_triton_kernels:invoke_fused_moe_kernel" for folder in _SGLANG_FOLDERS),
                (*_ANY_LAUNCH, *_QUANTISED_ROWS, "bias", "B_zp", "topk_ids", "a_use_tma", "b_use_tma", "c_sorted"),
                ("filter_expert",),
            ),
            "default": Function(
                tuple(f"{folder}.fused_moe_triton_config:get_default_config" for folder in _SGLANG_FOLDERS[1:]),
                (*_DEFAULT, "is_marlin"),
            ),
        },
        tables_beside="default",
    ),
}
