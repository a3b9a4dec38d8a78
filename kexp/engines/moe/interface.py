"""The private functions of each engine that kexp calls to run its MoE kernel."""

from kexp.engines.source import Interface

_QUANTISATION = (
    "use_fp8_w8a8",
    "use_int8_w8a8",
    "use_int8_w8a16",
    "use_int4_w4a16",
    "per_channel_quant",
    "block_shape",
)
_LAUNCH = (
    *("A", "B", "C", "A_scale", "B_scale", "topk_weights", "sorted_token_ids", "expert_ids"),
    *("num_tokens_post_padded", "mul_routed_weight", "top_k", "config", "compute_type", *_QUANTISATION),
)
_DEFAULT = ("M", "E", "N", "K", "topk", "dtype", "block_shape")


INTERFACES = {
    "vllm": Interface(
        "vllm",
        "0.35.0",
        "model_executor/layers/fused_moe",
        {
            "model_executor.layers.fused_moe.fused_moe": {
                "invoke_fused_moe_triton_kernel": (*_LAUNCH, "A_is_sorted", "C_is_sorted"),
                "get_default_config": _DEFAULT,
            }
        },
        ("model_executor.layers.fused_moe.utils",),
    ),
    "sglang": Interface(
        "sglang",
        "1.0.1",
        "srt/layers/moe/moe_runner/triton_utils",
        {
            "kernels.ops.moe.fused_moe_triton_kernels": {
                "invoke_fused_moe_kernel": (*_LAUNCH, "bias", "B_zp", "topk_ids", "a_use_tma", "b_use_tma", "c_sorted")
            },
            "srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config": {
                "get_default_config": (*_DEFAULT, "is_marlin")
            },
        },
    ),
}
