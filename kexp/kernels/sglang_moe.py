"""SGLang's own MoE kernel and launcher, read from its source. `_moe/engine_layer.py` says what is computed."""

from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor

from kexp.engines.moe.interface import INTERFACES
from kexp.engines.moe.launch import as_launched, dtype_word
from kexp.engines.source import Package
from kexp.kernels._common import cdiv
from kexp.kernels._moe.engine_gemms import Entries, Gemms, both_configs, comparable, group, make_gemms
from kexp.kernels._moe.engine_layer import Blocks, Layer, cost, inputs, reference, shared
from kexp.kernels._moe.platform import nvidia_capability
from kexp.kernels._moe.sample import sample_config, sample_layer

__all__ = ["comparable", "cost", "default", "inputs", "load", "prepare", "reference", "run", "sample_launch", "shared"]

KEXP = {"family": "moe", "sizes": ["M"], "strict": True}

SLOT_ALIGNMENT = 4
STAND_INS = {
    "_is_cuda": not torch.version.hip,
    "_is_hip": bool(torch.version.hip),
    "_is_xpu": False,
    "_is_gfx95": False,  # only its deterministic mode asks
    "_use_aiter": False,
    "padding_size": 0,
    "is_sm90_supported": lambda: nvidia_capability() // 10 == 9,
    "is_arch_support_pdl": lambda: nvidia_capability() >= 90 and not triton.knobs.runtime.interpret,
    "is_batch_invariant_mode_enabled": lambda: False,
    "get_exec": lambda: SimpleNamespace(deterministic=SimpleNamespace(enable_deterministic_inference=False)),
    "scaled_fp8_quant": lambda rows, scale, **_: (rows, scale),  # they come quantised
}

sglang = SimpleNamespace()


def load(package: str | None) -> dict[str, str]:
    return Package(INTERFACES["sglang"], package).load(sglang, STAND_INS)


def prepare(
    layer: Layer, main_table: Entries | None = None, down_table: Entries | None = None, **config: Any
) -> tuple[Gemms]:
    main, down = both_configs(len(layer.experts), config, main_table, down_table)
    block_m, pairs, E = main["BLOCK_SIZE_M"], layer.experts.numel(), len(layer.w1.values)
    capacity = pairs + min(pairs, E + 1) * (block_m - 1)
    groups = group(layer, block_m, cdiv(capacity, SLOT_ALIGNMENT) * SLOT_ALIGNMENT)
    # Where it finds no `_down` file, SGLang takes the main entry whole, TMA and all.
    return (make_gemms(layer, groups, main, down or main, bool((down or main)["USE_TMA"])),)


def run(gemms: Gemms) -> tuple[Tensor, Tensor]:
    first, second = gemms.outputs()
    _launch(gemms, False, first, a_use_tma=False, c_sorted=gemms.in_slots)
    _launch(gemms, True, second, a_use_tma=gemms.in_slots, c_sorted=False)
    return first, second


def _launch(gemms: Gemms, second: bool, out: Tensor, **layout: bool) -> None:
    config = dict(gemms.second if second else gemms.first)
    own = {"b_use_tma": config.pop("USE_TMA"), "topk_ids": gemms.layer.experts, "bias": None, "B_zp": None}
    sglang.invoke_fused_moe_kernel(**gemms.arguments(second), **own, **layout, C=out, config=config)


def default(M: int, E: int, N: int, K: int, topk: int, dtype: str, block_shape: Blocks) -> dict[str, Any]:
    blocks = list(block_shape) if block_shape and dtype == "fp8" else None
    shape = {"M": M, "E": E, "N": N, "K": K, "topk": topk, "block_shape": blocks}
    return as_launched(sglang.get_default_config(**shape, dtype=dtype_word(dtype), is_marlin=False), "sglang", blocks)


def sample_launch(config: dict[str, Any], N: int, K: int, dtype: str, block_shape: Blocks, down: bool) -> None:
    """Launch a small layer, which `kexp check` compiles to see whether the config fits."""
    run(*prepare(sample_layer(N, K, dtype, block_shape), **sample_config(config, down, first_uses_tma=False)))
