"""Compiling a launch for a GPU that is not here. This takes over Triton, so it runs in a process of its own."""

import os

os.environ["TRITON_INTERPRET"] = "0"  # Triton reads it at import

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from kexp.audit.fit import Launch
from kexp.bench.kernel.faults import one_line
from kexp.core.dtypes import short_name
from kexp.core.errors import KexpError
from kexp.core.experiment import Hardware
from kexp.core.point import Config, Point
from kexp.kernels import mla_decode, moe_steps
from kexp.kernels.common import torch_dtype
from kexp.kernels.engines.layer import Operand

TOKENS, EXPERTS = 32, 2
PERIOD = 512  # a size matters to the compiler only through what divides it, so larger ones are cut by multiples of this


class OnGpu(torch.Tensor):
    """vLLM takes its TMA path only for weights that say they are on a GPU."""

    device = torch.device("cuda")


def shared_memory(launch: Launch, config: Config) -> int | str:
    """The most bytes that one of the launch's kernels needs, or why one does not compile."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a failing compiler prints pages
    kernels = {"mla_decode": _mla, "fused_moe": _own_moe}
    try:
        compiled = compile_launches(launch.hardware, lambda: kernels.get(launch.kernel, _engine_moe)(launch, config))
    except KexpError:
        raise
    except Exception as error:
        return one_line(error)
    return int(max(kernel.metadata.shared for kernel in compiled))


def compile_launches(hardware: Hardware, call: Callable[[], object]) -> list[Any]:
    """What the call would launch on this hardware."""
    is_amd = hardware.vendor == "amd"
    arch = {94: "gfx942", 90: "gfx90a"}.get(hardware.capability or 0, f"gfx{hardware.capability}0")
    target = GPUTarget("hip", arch, 64) if is_amd else GPUTarget("cuda", hardware.capability, 32)
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: target, "get_current_stream": id}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))  # Triton caches by device, so each target is one
    run, compiled = triton.JITFunction.run, []
    with patch.object(triton.JITFunction, "run", lambda *a, **k: compiled.append(run(*a, **k | {"warmup": True}))):
        call()
    return compiled


def _engine_moe(launch: Launch, config: Config) -> None:
    kernel, (dtype, blocks) = _loaded(launch.kernel, launch.package), map(launch.values.get, ("dtype", "block_shape"))
    operands = kernel.shared("cpu", [{"M": TOKENS}], dtype, EXPERTS, *_small(launch), 1, blocks)
    layer = kernel.inputs(operands, TOKENS, 1, 1, dtype, "bf16", blocks, "uniform", None)
    if launch.kernel == "vllm_moe":
        layer = replace(
            layer,
            **{w: Operand(getattr(layer, w).values.as_subclass(OnGpu), getattr(layer, w).scales) for w in ("w1", "w2")},
        )
    config = Point(config, GROUP_SIZE_M=1)
    # A `_down` entry is compiled beside a first GEMM too small to matter.
    small = Point(config, BLOCK_SIZE_N=32, BLOCK_SIZE_K=32, num_stages=2, USE_TMA=launch.kernel == "vllm_moe")
    tables = {"main_table": ((TOKENS, small),)} if launch.values["down"] else {}
    kernel.run(*kernel.prepare(layer, **({"ep": 1} if launch.kernel == "vllm_moe" else {}), **tables, **config))


@cache
def _loaded(name: str, package: Path) -> ModuleType:
    module = import_module(f"kexp.kernels.{name}")
    module.load(str(package))
    return module


def _own_moe(launch: Launch, config: Config) -> None:
    (N, K), dtype = _small(launch), torch_dtype(launch.values["dtype"])
    groups = moe_steps.Groups(torch.empty(1, dtype=torch.int32), TOKENS, 1, config["BLOCK_SIZE_M"])
    rows, w = torch.empty(TOKENS, K, dtype=dtype), torch.empty(EXPERTS, 2 * N, K, dtype=dtype)
    tiling = (config["BLOCK_SIZE_N"], config["BLOCK_SIZE_K"], 1, config["num_warps"], config["num_stages"])
    moe_steps.expert_gemm(rows, w, groups, torch.empty(TOKENS), False, *tiling)


def _small(launch: Launch) -> tuple[int, int]:
    N, K = (min(size, PERIOD + size % PERIOD) for size in (launch.values["N"], launch.values["K"]))
    return N, K


def _mla(launch: Launch, config: Config) -> None:
    shape, case = launch.values, {"batch": 2, "kv_len": 256}
    cache_dtype = short_name(shape["cache_dtype"] or "bf16").partition("_")[0]
    cache_dtype = cache_dtype if cache_dtype in ("fp16", "fp8") else "bf16"
    pages = mla_decode.shared("cpu", [case], cache_dtype, 64, False, shape["KVH"], shape["QKD"])
    q, pages, block_table, lengths = mla_decode.inputs(
        pages, "fp16" if cache_dtype == "fp16" else "bf16", 2, 256, False, shape["QH"]
    )
    mla_decode.run(q, pages, block_table, lengths, shape["VD"], **config)
