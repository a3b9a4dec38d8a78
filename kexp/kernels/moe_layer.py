"""An expert layer in plain torch: what the kernels that compute one are given, and are checked against."""

import torch
from torch import Tensor


def route(M: int, E: int, topk: int, routing: str, fused_experts: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each token's weights and expert ids, [M, topk]. The last `fused_experts` of the E are shared by all tokens."""
    logits = torch.randn(M, E - fused_experts, device=device)
    if routing == "skewed":  # Zipf's law over a random order of the experts
        logits -= (torch.randperm(E - fused_experts, device=device) + 1).log()
    scores, experts = logits.topk(topk - fused_experts)
    always = torch.arange(E - fused_experts, E, device=device).expand(M, -1)
    return torch.cat([scores.softmax(-1), torch.ones_like(always)], 1), torch.cat([experts, always], 1).int()


def activate(first: Tensor, N: int) -> Tensor:
    if first.shape[1] == N:
        return first.relu().square()
    gate, up = first.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up
