"""The two GEMMs of an expert layer, as an engine launches them. A *pair* is one token with one of its experts.

    first[pair]  = w1[expert] @ x[token]                     x [M, K]           w1 [E, 2N, K]
    second[pair] = weight * w2[expert] @ hidden[pair]        hidden [pairs, N]  w2 [E, K, N]

Grouping, the activation, quantising and the sum are compiled extensions in both engines, and no knob tunes them. So
they are left out of the time: `hidden` is an input of its own, and FP8 operands come quantised.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kexp.kernels._common import cdiv, torch_dtype
from kexp.kernels._moe.routing import Router

Blocks = tuple[int, int] | None


class Operand(NamedTuple):
    values: Tensor
    scales: Tensor | None
    """For FP8: one a block, or else one a tensor or an expert."""

    def rows(self, which: slice | Tensor) -> "Operand":
        by_row = self.scales is not None and self.scales.ndim > 1
        values = self.values.view(torch.uint8)[which].view(self.values.dtype)  # torch cannot gather FP8 everywhere
        return Operand(values, self.scales[which] if by_row and self.scales is not None else self.scales)


@dataclass(frozen=True, eq=False)
class Layer:
    x: Operand
    w1: Operand
    hidden: Operand
    w2: Operand
    blocks: Blocks
    dtype: torch.dtype
    """Of the results."""
    weights: Tensor
    experts: Tensor
    """[M, topk]. An id of E or more is another rank's."""


def shared(
    device: str,
    cases: Sequence[Mapping[str, int]],
    dtype: str,
    E: int,
    N: int,
    K: int,
    topk: int,
    block_shape: Blocks,
    gated: bool = True,
) -> tuple[Operand, ...]:
    """The rows too, for the largest case: the others take their first few."""
    M, row_blocks = max(case["M"] for case in cases), block_shape and (1, block_shape[1])
    shapes = [(M, K), (E, 2 * N if gated else N, K), (M * topk, N), (E, K, N)]
    return tuple(_operand(shape, dtype, block_shape if len(shape) == 3 else row_blocks, device) for shape in shapes)


def inputs(
    shared: tuple[Operand, ...],
    M: int,
    topk: int,
    ep: int,
    dtype: str,
    activation_dtype: str,
    block_shape: Blocks,
    routing: str,
    routing_file: str | None,
    fused_experts: int = 0,
) -> Layer:
    x, w1, hidden, w2 = shared
    weights, experts = Router(len(w1.values) * ep, topk, fused_experts).draw(M, routing, routing_file, w1.values.device)
    result = torch_dtype(activation_dtype if dtype == "fp8" else dtype)
    blocks = block_shape if dtype == "fp8" else None
    return Layer(x.rows(slice(M)), w1, hidden.rows(slice(M * topk)), w2, blocks, result, weights, experts)


def reference(layer: Layer) -> tuple[Tensor, Tensor]:
    """Each GEMM's results, added over a token's pairs. That keeps the largest cases' answers small."""
    (M, topk), row_blocks = layer.experts.shape, layer.blocks and (1, layer.blocks[1])
    ids, order = layer.experts.flatten().sort()
    x, hidden = _widen(*layer.x, row_blocks), _widen(*layer.hidden, row_blocks) * layer.weights.view(-1, 1)
    first, second = (x.new_zeros(M, w.values.shape[1]) for w in (layer.w1, layer.w2))
    for expert, pairs in enumerate(order.split(ids.bincount().tolist())[: len(layer.w1.values)]):
        if len(pairs):
            tokens = pairs // topk
            for total, rows, w in ((first, x[tokens], layer.w1), (second, hidden[pairs], layer.w2)):
                scales = None if w.scales is None else w.scales[expert]
                total.index_add_(0, tokens, rows @ _widen(w.values[expert], scales, layer.blocks).T)
    return first, second


def cost(layer: Layer) -> tuple[int, int]:
    """The bytes are those of each expert that gets a token, and of each GEMM's rows in and out."""
    w1, w2 = layer.w1.values, layer.w2.values
    own = [count for count in layer.experts.flatten().bincount().tolist()[: len(w1)] if count]
    parameters, written = w1[0].numel() + w2[0].numel(), sum(own) * (w1.shape[1] + w2.shape[1]) * layer.dtype.itemsize
    read = len(own) * parameters + layer.x.values.numel() + sum(own) * w2.shape[2]
    # The ceiling is the card's 16-bit rate, and FP8 runs at twice that: a multiply-add counts as 2, or as 1.
    return w1.itemsize * sum(own) * parameters, read * w1.itemsize + written


def _operand(shape: tuple[int, ...], dtype: str, blocks: Blocks, device: str) -> Operand:
    size = shape[-1] ** -0.5 if len(shape) == 3 else 1.0  # weights keep the variance of what they multiply
    if dtype != "fp8":
        return Operand(torch.empty(shape, dtype=torch_dtype(dtype), device=device).normal_(std=size), None)
    values = torch.randn(shape, dtype=torch.float16, device=device).to(torch_dtype(dtype))
    grid = (*shape[:-2], cdiv(shape[-2], blocks[0]), cdiv(shape[-1], blocks[1])) if blocks else shape[:-2] or (1,)
    # With equal scales, a kernel that took the wrong block's would pass.
    return Operand(values, size * torch.empty(grid, device=device).uniform_(-1, 1).exp2())


def _widen(values: Tensor, scales: Tensor | None, blocks: Blocks) -> Tensor:
    if scales is not None and blocks:
        scales = scales.repeat_interleave(blocks[0], 0).repeat_interleave(blocks[1], 1)
        scales = scales[: values.shape[0], : values.shape[1]]
    return values.float() if scales is None else values.float() * scales
