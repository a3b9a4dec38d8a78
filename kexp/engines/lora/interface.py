"""The private functions of vLLM that kexp calls to run its LoRA kernels."""

from kexp.engines.source import Function, Interface

_OPS = "lora.ops.triton_ops"
_BATCH = (
    *("inputs", "output_tensor", "token_lora_mapping", "token_indices_sorted_by_lora_ids", "num_tokens_per_lora"),
    *("lora_token_start_loc", "lora_ids", "no_lora_flag_cpu"),
)
_ACTIVE = ("num_active_loras",)

INTERFACE = Interface(
    "vllm",
    "0.35.0",
    "0.11",
    {
        "shrink": Function((f"{_OPS}.lora_shrink_op:_lora_shrink",), (*_BATCH, "lora_a_weights", "scaling"), _ACTIVE),
        "expand": Function(
            (f"{_OPS}.lora_expand_op:_lora_expand",), (*_BATCH, "lora_b_weights", "add_inputs"), _ACTIVE
        ),
        "default": Function(
            (f"{_OPS}.utils:get_lora_op_configs",),
            ("op_type", "max_loras", "batch", "hidden_size", "rank", "num_slices"),
        ),
    },
    tables_beside="default",
    helpers=(f"{_OPS}.utils", "utils.math_utils"),
)
