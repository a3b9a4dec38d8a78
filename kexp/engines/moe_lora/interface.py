"""The private functions of vLLM that kexp calls to run its MoE LoRA kernels, and which of them a release picks."""

import math

from kexp.engines.moe.interface import INTERFACES
from kexp.engines.source import Function, Interface, Package

_OPS = "lora.ops.triton_ops"
LAUNCH_KNOBS = ("block_size_m", "block_size_n", "block_size_k", "group_size_m", "num_warps", "num_stages", "split_k")
ONE_PASS_RANK = 128

INTERFACE = Interface(
    "vllm",
    "0.35.0",
    "0.11",
    {
        "launch": Function(
            (f"{_OPS}.fused_moe_lora_op:_fused_moe_lora",),
            (
                *("output", "qcurr_hidden_states", "lora_a_stacked", "lora_b_stacked", "topk_weights"),
                *("sorted_token_ids", "expert_ids", "num_tokens_post_padded", "max_lora_rank", "top_k_num"),
                *("lora_ids", "adapter_enabled", "mul_routed_weight"),
                *(f"{op}_{knob}" for op in ("shrink", "expand") for knob in LAUNCH_KNOBS),
            ),
            ("token_lora_mapping", "num_active_loras"),
        ),
        "moe_default": INTERFACES["vllm"].functions["default"],
    },
    tables_beside="moe_default",
    helpers=(f"{_OPS}.utils", *INTERFACES["vllm"].helpers),
)


def two_kernel_tokens(package: Package, rank: int) -> float:
    """The largest batch that runs as a shrink and an expand. Above it, one kernel reads only `block_m`."""
    source = "lora/ops/triton_ops/fused_moe_lora_op.py"
    if not package.search(source, "def _run_fused_moe_lora_one_shot"):
        return math.inf
    if rank > ONE_PASS_RANK and package.search(source, "ONE_SHOT_MAX_RANK"):
        return math.inf
    limit = package.search("lora/ops/triton_ops/utils.py", r"TWO_KERNEL_MAX_TOKENS = (\d+)")
    return int(limit[1]) if limit else 0


def leaves_small_batches_unsorted(package: Package) -> bool:
    return bool(package.search("lora/ops/triton_ops/fused_moe_lora_op.py", "naive_block_assignment"))
