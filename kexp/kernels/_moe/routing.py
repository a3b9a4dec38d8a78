"""An expert layer in plain torch: what the kernels that compute one are given, and are checked against."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from kexp.kernels._moe.routing_file import read_expert_ids


class Router(NamedTuple):
    experts: int
    """Of all ranks."""
    topk: int
    fused: int = 0
    """How many of them, the last, every token visits."""

    def draw(self, M: int, routing: str, file: str | None, device: torch.device) -> tuple[Tensor, Tensor]:
        """Each token's weights and expert ids, [M, topk]."""
        routed = self.experts - self.fused
        logits = torch.randn(M, routed, device=device)
        if routing == "skewed":  # Zipf's law over a random order of the experts
            logits -= (torch.randperm(routed, device=device) + 1).log()
        scores, experts = logits.topk(self.topk - self.fused)
        if file:  # a stretch of it, since neighbouring tokens were served together
            recorded = _recorded(file, routed, self.topk - self.fused)
            experts = recorded[(torch.randint(len(recorded), ()) + torch.arange(M)) % len(recorded)].to(device)
        always = torch.arange(routed, self.experts, device=device).expand(M, -1)
        return torch.cat([scores.softmax(-1), torch.ones_like(always)], 1), torch.cat([experts, always], 1).int()


@cache
def _recorded(file: str, experts: int, topk: int) -> Tensor:
    return torch.tensor(read_expert_ids(Path(file), experts, topk))


def activate(first: Tensor, N: int) -> Tensor:
    if first.shape[1] == N:
        return first.relu().square()
    gate, up = first.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up
