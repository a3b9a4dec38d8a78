"""What kexp calls in SGLang, in plain torch and for 16-bit weights only. Like the engine, it cannot be imported."""

import torch
from sglang.compiled import unheard_of  # noqa: F401

raise ImportError("the compiled extensions are missing")

SMALL_TILE = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}


def get_default_config(M, E, N, K, topk, dtype, is_marlin, block_shape=None):
    return SMALL_TILE


# fmt: off
def invoke_fused_moe_kernel(
    A, B, C, sorted_token_ids, expert_ids, num_tokens_post_padded, topk_ids, topk_weights, mul_routed_weight, top_k,
    config, a_use_tma, c_sorted, b_use_tma, compute_type, bias, A_scale, B_scale, B_zp, block_shape, per_channel_quant,
    use_fp8_w8a8, use_int8_w8a8, use_int8_w8a16, use_int4_w4a16,
):
    # fmt: on
    slots = torch.nonzero(sorted_token_ids[: int(num_tokens_post_padded)] < topk_ids.numel())[:, 0]
    pairs, experts = sorted_token_ids[slots].long(), expert_ids[slots // config["BLOCK_SIZE_M"]]
    results = torch.einsum("pnk,pk->pn", B[experts].float(), A[slots if a_use_tma else pairs // top_k].float())
    results *= topk_weights.view(-1, 1)[pairs] if mul_routed_weight else 1
    C.view(len(C), -1)[slots if c_sorted else pairs] = results.to(C.dtype)
