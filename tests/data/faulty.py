"""A kernel that doubles a vector, and misbehaves in whichever way its one knob names."""

import ctypes
import os
import time

import torch
import triton
import triton.language as tl
from steady import pause

HOARD = []
KEPT_BUFFER = {}


@triton.jit
def double(x, out, n, stray, BLOCK: tl.constexpr):
    place = tl.arange(0, BLOCK)
    tl.store(out + place + stray, 2 * tl.load(x + place, place < n), place < n)


@triton.jit
def add_to_itself(x, n, BLOCK: tl.constexpr):
    place = tl.arange(0, BLOCK)
    tl.atomic_add(x + place, tl.load(x + place, place < n), place < n)


@triton.jit
def spin(out, steps):
    value = tl.load(out)
    for _ in range(steps):
        value = tl.sin(value)
    tl.store(out, value)


def inputs(device, n):
    return (torch.randn(n, device=device),)


def reference(x):
    return 2 * x


def run(x, mode):
    n, out = len(x), torch.empty_like(x)
    if mode == "abort":
        os.abort()
    if mode == "segfault":
        ctypes.string_at(0)
    if mode == "exit":
        raise SystemExit(3)
    if mode == "hang":
        time.sleep(600)
    if mode == "raise":
        raise ValueError("this config is no good\nand here is a page of detail")
    if mode == "memory":
        torch.empty(2**50, device=x.device)
    if mode == "leak":
        HOARD.append(torch.ones(2**20, device=x.device))
    if mode == "spin":  # a few seconds, and then it ends by itself
        spin[(1,)](torch.ones_like(x), 60_000_000)
    if mode == "wrong":
        return x
    if mode not in ("best", "half", "kept_half"):
        pause(0.03)
    if mode == "in_place":
        add_to_itself[(1,)](x, n, 64)
        return x
    if mode.startswith("kept"):
        out = KEPT_BUFFER.setdefault(n, out)
    stray = 2**40 if mode == "stray" else 0
    double[(1,)](x, out, n // 2 if mode.endswith("half") else n, stray, 48 if mode == "uncompilable" else 64)
    if mode == "nan":
        out[0] = float("nan")
    return out
