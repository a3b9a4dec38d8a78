"""flash-linear-attention's L2 norm over the last dimension, as installed: x [tokens, D]. Needs `fla-core`."""

import torch
from fla.modules.norm.l2norm import l2norm_fwd

EPS = 1e-6


def inputs(device: str, tokens: int, D: int) -> tuple[torch.Tensor]:
    return (torch.randn(tokens, D, dtype=torch.bfloat16, device=device),)


def reference(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = (x.float().square().sum(-1) + EPS).rsqrt()
    return x * scale[:, None], scale


def run(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return l2norm_fwd(x, EPS)


def cost(x: torch.Tensor) -> tuple[int, int]:
    return 3 * x.numel(), 2 * x.nbytes + 4 * len(x)
