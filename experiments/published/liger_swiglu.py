"""Liger-Kernel's SwiGLU, as installed: silu(gate) * up, both [tokens, n_cols]. Needs `liger-kernel`."""

import torch
from liger_kernel.ops.swiglu import swiglu_forward


def inputs(device: str, tokens: int, n_cols: int) -> tuple[torch.Tensor, ...]:
    return tuple(torch.randn(tokens, n_cols, dtype=torch.bfloat16, device=device) for _ in range(2))


def reference(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(gate.float()) * up


def run(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return swiglu_forward(gate, up)[-1]


def cost(gate: torch.Tensor, up: torch.Tensor) -> tuple[int, int]:
    return 5 * gate.numel(), 3 * gate.nbytes
