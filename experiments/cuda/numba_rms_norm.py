"""RMS norm in Numba: x [rows, cols] in fp32 to a result of the same shape. One block takes a row.

kexp has no code for Numba. `build` returns a cubin, `prepare` loads it, and `run` launches it.
"""

import math
import re
from functools import cache

import numpy as np
import torch
from cuda.core import Kernel, LaunchConfig, ObjectCode, Program, ProgramOptions, Stream, launch
from numba import cuda, float32, int64, types
from torch import Tensor

EPSILON = 1e-6

np.row_stack = np.vstack  # NumPy 2.5 has dropped this alias, and numba-cuda 0.30 compiles nothing without it


def inputs(device: str, rows: int, cols: int) -> tuple[Tensor]:
    return (torch.randn(rows, cols, device=device),)


def reference(x: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x, x.shape[1:], eps=EPSILON)


def build(capability: int, THREADS: int, UNROLL: int) -> tuple[bytes, str]:
    def rms_norm(x, y, cols):  # the knobs are constants to Numba, since this closes over them
        partial_sums, thread = cuda.shared.array(THREADS, float32), cuda.threadIdx.x
        row, total = cuda.blockIdx.x * cols, float32(0)
        for first in range(thread, cols, THREADS * UNROLL):
            for step in range(UNROLL):
                col = first + step * THREADS
                if col < cols:
                    total += x[row + col] * x[row + col]
        partial_sums[thread] = total
        half = THREADS // 2
        while half:
            cuda.syncthreads()
            if thread < half:
                partial_sums[thread] += partial_sums[thread + half]
            half //= 2
        cuda.syncthreads()
        scale = float32(1) / math.sqrt(partial_sums[0] / float32(cols) + float32(EPSILON))
        for col in range(thread, cols, THREADS):
            y[row + col] = x[row + col] * scale

    signature = types.void(types.CPointer(float32), types.CPointer(float32), int64)
    ptx, _ = cuda.compile_ptx(rms_norm, signature, cc=divmod(capability, 10))
    cubin = Program(ptx, "ptx", ProgramOptions(arch=f"sm_{capability}")).compile("cubin")
    return bytes(cubin.code), re.findall(r"\.entry ([\w$]+)", ptx)[0]


@cache
def loaded(cubin: bytes, name: str) -> Kernel:
    return ObjectCode.from_cubin(cubin).get_kernel(name)


def prepare(x: Tensor, built: tuple[bytes, str]) -> tuple[Tensor, Kernel]:
    return x, loaded(*built)


def run(x: Tensor, kernel: Kernel, THREADS: int) -> Tensor:
    y, stream = torch.empty_like(x), Stream.from_handle(torch.cuda.current_stream().cuda_stream)
    launch(stream, LaunchConfig(grid=len(x), block=THREADS), kernel, x.data_ptr(), y.data_ptr(), x.shape[1])
    return y
