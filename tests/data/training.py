"""A training program as people write them, with no line for kexp: two ranks, and Triton in both passes.

Each rank prints the block sizes that its kernels were given, and fails if a result is wrong.
"""

import json
import multiprocessing
import sys

import torch
import triton
import triton.language as tl

BLOCKS = []
for size in (2, 8, 32):
    BLOCKS.append(triton.Config({"BLOCK": size}))
WIDTH = int(sys.argv[1])  # importing this file would fail here


def never(*_, **__):
    raise AssertionError("an autotuner ran a benchmark")


@triton.autotune(BLOCKS, key=["cols"], do_bench=never)
@triton.jit
def scaled_square(x, out, used, cols, row_stride, col_stride, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * row_stride + at * col_stride, at < cols)
    tl.store(out + row * cols + at, halved(values * values), at < cols)
    if used is not None:
        tl.store(used, BLOCK)


@triton.jit
def halved(values):
    return values / 2


@triton.autotune(BLOCKS, key=["n"], do_bench=never)
@triton.jit
def multiply_in_place(grad, x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(grad + at, tl.load(grad + at, at < n) * tl.load(x + at, at < n), at < n)


@triton.jit
def descend(weights, grad, n, rate, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(weights + at, tl.load(weights + at, at < n) - rate * tl.load(grad + at, at < n), at < n)


def blocks_of(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


class HalfSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        out, (rows, cols) = torch.empty(x.shape, device=x.device), x.shape
        scaled_square[lambda meta: (rows, triton.cdiv(cols, meta["BLOCK"]))](x, out, None, cols, *x.stride())
        return out

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous()
        multiply_in_place[blocks_of(grad.numel())](grad, ctx.saved_tensors[0].contiguous(), grad.numel())
        return grad


def train(rank):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights = torch.randn(WIDTH, 2, device=device, requires_grad=True)
    for _ in range(3):
        before, weights.grad = weights.detach().clone(), None
        loss = HalfSquare.apply(weights.T).sum()
        loss.backward()
        descend[blocks_of(weights.numel())](weights.data, weights.grad.contiguous(), weights.numel(), 0.25, BLOCK=2)
        torch.testing.assert_close(loss, before.square().sum() / 2)
        torch.testing.assert_close(weights, before * 0.75)
    blocks = {kernel.fn.__name__: kernel.best_config.kwargs["BLOCK"] for kernel in (scaled_square, multiply_in_place)}
    sys.stdout.write(json.dumps(blocks) + "\n")


if __name__ == "__main__":
    other = multiprocessing.get_context("spawn").Process(target=train, args=(1,))
    other.start()
    train(0)
    other.join()
    sys.exit(other.exitcode)
