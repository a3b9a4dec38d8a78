"""vLLM's own MoE kernel and launcher, read from its source. `_moe/engine_layer.py` says what is computed."""

import logging
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kexp.engines.moe.interface import INTERFACES
from kexp.engines.moe.launch import as_launched, dtype_word
from kexp.engines.source import Package
from kexp.kernels._moe.engine_gemms import Entries, Gemms, SortedPairs, both_configs, comparable, group, make_gemms
from kexp.kernels._moe.engine_layer import Blocks, Layer, cost, inputs, reference, shared
from kexp.kernels._moe.platform import allow_descriptors, nvidia_capability
from kexp.kernels._moe.sample import sample_config, sample_layer

__all__ = ["comparable", "cost", "default", "inputs", "load", "prepare", "reference", "run", "sample_launch", "shared"]

KEXP = {"family": "moe", "sizes": ["M"], "strict": True}

SPARSE = 4  # with this many experts for each pair, vLLM does not sort
STAND_INS = {
    "triton": triton,
    "tl": tl,
    "logger": logging.getLogger(__name__),
    "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False),
    "current_platform": SimpleNamespace(
        is_cuda=lambda: nvidia_capability() > 0,
        is_rocm=lambda: nvidia_capability() == 0,
        is_device_capability=lambda wanted: nvidia_capability() == wanted,
        is_device_capability_family=lambda wanted: nvidia_capability() // 10 == wanted // 10,
    ),
    "set_triton_allocator": allow_descriptors,
    "resolve_moe_use_td": lambda: False,  # an opt-in path
    "warn_if_moe_use_td_ineffective": lambda *_, **__: None,
}

vllm = SimpleNamespace()


def load(package: str | None) -> dict[str, str]:
    return Package(INTERFACES["vllm"], package).load(vllm, STAND_INS)


def prepare(
    layer: Layer, ep: int, main_table: Entries | None = None, down_table: Entries | None = None, **config: Any
) -> tuple[Gemms]:
    (E, K, _), pairs = layer.w2.values.shape, layer.experts.numel()
    main, down = both_configs(len(layer.experts), config, main_table, down_table)
    block_m = main["BLOCK_SIZE_M"]
    if ep == 1 and pairs * SPARSE <= E:
        unsorted = SortedPairs(None, layer.experts.flatten(), layer.experts.new_tensor([pairs * block_m]))
        return (make_gemms(layer, unsorted, main, main, False),)
    capacity = pairs + E * ep * (block_m - 1)
    groups = group(layer, block_m, min(capacity, pairs * block_m) if pairs < E * ep else capacity)
    in_slots = bool(down and down["USE_TMA"] and K % down["BLOCK_SIZE_N"] == 0)
    return (make_gemms(layer, groups, main, down if down and in_slots else main, in_slots),)


def run(gemms: Gemms) -> tuple[Tensor, Tensor]:
    first, second = gemms.outputs()
    launch = vllm.invoke_fused_moe_triton_kernel
    launch(**gemms.arguments(second=False), C=first, config=gemms.first, A_is_sorted=False, C_is_sorted=gemms.in_slots)
    launch(**gemms.arguments(second=True), C=second, config=gemms.second, A_is_sorted=gemms.in_slots, C_is_sorted=False)
    return first, second


def default(M: int, E: int, N: int, K: int, topk: int, dtype: str, block_shape: Blocks) -> dict[str, Any]:
    blocks = list(block_shape) if block_shape and dtype == "fp8" else None
    entry = vllm.get_default_config(M=M, E=E, N=N, K=K, topk=topk, dtype=dtype_word(dtype), block_shape=blocks)
    return as_launched(entry, "vllm", blocks)


def sample_launch(config: dict[str, Any], N: int, K: int, dtype: str, block_shape: Blocks, down: bool) -> None:
    """Launch a small layer, which `kexp check` compiles to see whether the config fits."""
    layer = sample_layer(N, K, dtype, block_shape)
    w1, w2 = (w._replace(values=w.values.as_subclass(_OnGpu)) for w in (layer.w1, layer.w2))
    run(*prepare(replace(layer, w1=w1, w2=w2), ep=1, **sample_config(config, down, first_uses_tma=True)))


class _OnGpu(Tensor):
    """vLLM takes its TMA path only for weights that say they are on a GPU."""

    device = torch.device("cuda")
