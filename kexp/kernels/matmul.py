"""A linear layer's matrix product: x [M, K] times weight [N, K] transposed, giving [M, N]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kexp.kernels._common import banded_tile, cdiv, random_weights

KEXP = {"sizes": ["M"], "strict": True, "baseline": "torch"}


def shared(device: str, dtype: str, N: int, K: int) -> Tensor:
    return random_weights(N, K, dtype=dtype, device=device)


def inputs(shared: Tensor, M: int, K: int) -> tuple[Tensor, Tensor]:
    return torch.randn(M, K, dtype=shared.dtype, device=shared.device), shared


def reference(x: Tensor, weight: Tensor) -> Tensor:
    return x.float() @ weight.float().T


def baseline(x: Tensor, weight: Tensor) -> Tensor:
    return torch.matmul(x, weight.T)


def cost(x: Tensor, weight: Tensor) -> tuple[int, int]:
    (M, K), N = x.shape, len(weight)
    return 2 * M * N * K, (M * K + N * K + M * N) * x.itemsize


def run(
    x: Tensor, weight: Tensor, BLOCK_M: int, BLOCK_N: int, BLOCK_K: int, GROUP_M: int, num_warps: int, num_stages: int
) -> Tensor:
    (M, K), N = x.shape, len(weight)
    out = x.new_empty(M, N)
    grid = (cdiv(M, BLOCK_M) * cdiv(N, BLOCK_N),)
    operands = (x.contiguous(), weight.contiguous(), out)
    _matmul[grid](*operands, M, GROUP_M, N, K, BLOCK_M, BLOCK_N, BLOCK_K, num_warps=num_warps, num_stages=num_stages)
    return out


# Unspecialised, every M and every band share one compiled kernel.
@triton.jit(do_not_specialize=["M", "band"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    band: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row_tile, column_tile = banded_tile(tl.program_id(0), tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N), band)
    rows = (row_tile * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    columns = (column_tile * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        depth = start + tl.arange(0, BLOCK_K)
        left = tl.load(x + rows * K + depth[None, :], (rows < M) & (depth[None, :] < K), other=0.0)
        right = tl.load(weight + columns * K + depth[:, None], (columns < N) & (depth[:, None] < K), other=0.0)
        total = tl.dot(left, right, total)
    tl.store(out + rows * N + columns, total, (rows < M) & (columns < N))
