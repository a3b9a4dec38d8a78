"""A program with no main guard, whose launches are hard to capture in one way each."""

import collections
import enum
import re
import sys

import torch
import triton
import triton.language as tl
from autotuners import launch, tie
from triton.runtime import *  # noqa: F403

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Span = collections.namedtuple("Span", "start stop")


def autotune(*blocks, **options):
    return triton.autotune([Config({"BLOCK": block}) for block in blocks], key=["n"], do_bench=tie, **options)  # noqa: F405


@autotune(16, 8, 32)
@triton.jit
def one_block(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + 1, at < n)


@autotune(4, 8, 16)
@triton.jit
def outvoted(out, n, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, 4), tl.full([4], 1.0 if BLOCK == 4 else 2.0, tl.float32))


@autotune(16, 8)
@triton.jit
def past_its_view(out, n, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), tl.full([BLOCK], 3.0, tl.float32))


@autotune(8, 16)
@triton.jit
def times_one(x, n, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, 8), tl.load(x + tl.arange(0, 8)) * 1)


@autotune(4, 8, 16, 32, restore_value=["x"])
@triton.jit
def with_scratch(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, 4)
    tl.store(out + at, tl.load(x + at) + tl.load(y + at))
    if BLOCK != 8:
        tl.store(x + at, tl.load(x + at) * (3 if BLOCK == 16 else 2))
    if BLOCK == 32:
        tl.store(y, 0.0)


@triton.jit
def negated(value):
    return -value


@autotune(8, 16)
@triton.jit
def aliased(pair, span, n, limit, KIND: tl.constexpr, THEN: tl.constexpr, BLOCK: tl.constexpr):
    at = span.start + tl.arange(0, BLOCK)
    values = tl.minimum(tl.load(pair[0] + at, at < span.stop), limit)
    tl.store(pair[1] + at, THEN(values).to(KIND), at < span.stop)


@autotune(8, 16)
@triton.jit
def through_pointers(addresses, n, BLOCK: tl.constexpr):
    tl.store(tl.load(addresses).to(tl.pointer_type(tl.float32)), 7.0)


@triton.jit
def row_sum(x, out, n, BLOCK: tl.constexpr):
    tl.store(out, tl.sum(tl.load(x + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < n, other=0)))
    tl.store(out + 1, BLOCK * 0.0)


class Sign(enum.IntEnum):
    PLUS = 200


class Rounding(enum.Enum):
    UP = "up"


@triton.jit
def by_mode(out, SIGN: tl.constexpr, ROUNDING: tl.constexpr, FLAGS: tl.constexpr):
    tl.store(out, SIGN + FLAGS + (ROUNDING.name == "UP"))


def made_here():
    @autotune(8, 16)
    @triton.jit
    def unnamed(out, n, BLOCK: tl.constexpr):
        tl.store(out, 5.0)

    return unnamed


x = torch.arange(16.0, device=DEVICE)
one_block[(1,)](x, x + 1, 16)  # the output holds the right answer already
outvoted[(1,)](torch.zeros(4, device=DEVICE), 4)
past_its_view[(1,)](torch.zeros(16, device=DEVICE)[:1], 1)
with_scratch[(1,)](*(torch.ones(4, device=DEVICE) for _ in range(3)), 4)
times_one[(1,)](x, 8)
aliased[(1,)]((x[:8], x[8:]), Span(1, 5), 4, float("inf"), tl.float32, negated)
assert x[9] == -1
through_pointers[(1,)](torch.tensor([x.data_ptr()], device=DEVICE), 1)
assert x[0] == 7
by_mode[(1,)](x, Sign.PLUS, Rounding.UP, re.IGNORECASE | re.MULTILINE)
assert x[0] == 211
made_here()[(1,)](x, 1)
assert x[0] == 5
launch("described", torch.ones(16, 32, device=DEVICE))
for rows in (2, 4, 16):
    launch("shrinking", torch.ones(rows, 32, device=DEVICE))
for n in map(int, sys.argv[1:]):
    row_sum[(1,)](torch.ones(n, device=DEVICE), x, n, BLOCK=4 * triton.next_power_of_2(n))
    assert x[0] == n
if len(sys.argv) == 2:  # only a capture can run this in the interpreter
    torch.compile(lambda x: launch("counting", x), fullgraph=True)(torch.ones(2, 32, device=DEVICE))
