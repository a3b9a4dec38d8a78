"""What vLLM and SGLang do with their MoE files: which one they load, and how they launch an entry."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kexp.engines.moe.file import DTYPE_WORDS, KNOBS, MoeName, device_word
from kexp.engines.registry import engine_module

TMA = "USE_TMA"
TRITON_DEFAULTS = {"GROUP_SIZE_M": 1, "num_warps": 4, "num_stages": 3}


def dtype_word(dtype: str | None) -> str | None:
    return DTYPE_WORDS.get(dtype or "")


def name_for(engine: str, values: Mapping[str, Any], device: str) -> MoeName:
    """`values` has E and N, and may have dtype and block_shape."""
    word = dtype_word(values.get("dtype"))
    blocks = values.get("block_shape") if word == DTYPE_WORDS["fp8"] else None
    return MoeName(values["E"], values["N"], device_word(device, engine), word, blocks and (blocks[0], blocks[1]))


def nearest_entry(entries: Sequence[tuple[int, Mapping[str, Any]]], M: int) -> Mapping[str, Any]:
    """A tie goes to the first in the file."""
    return min(entries, key=lambda entry: abs(entry[0] - M))[1]


def tma_by_default(engine: str, down: bool) -> bool:
    return engine == "vllm" and not down


def as_launched(
    entry: Mapping[str, Any], engine: str, block_shape: Sequence[int] | None, down: bool = False
) -> dict[str, Any]:
    """An entry with every knob, and with the values that the engine's launch would have."""
    config = {knob: (TRITON_DEFAULTS | dict(entry))[knob] for knob in KNOBS}
    if engine == "vllm" and block_shape:
        config["BLOCK_SIZE_K"] = min(config["BLOCK_SIZE_K"], *block_shape)
    return config | {TMA: bool(entry.get(TMA, tma_by_default(engine, down)))}


def vllm_reads_down(values: Mapping[str, Any], capability: int | None) -> bool:
    """Whether the shape and the card let vLLM read a `_down` table. It also needs E8M0 scales, and no LoRA."""
    fits = values["K"] >= 4096 and values["N"] % 128 == 0 and values["ep"] == 1 and values.get("gated", True)
    fits = fits and values.get("activation_dtype") != "fp16"
    return bool(fits and values["dtype"] == "fp8" and values.get("block_shape") == (128, 128) and capability == 90)


def loaded_file(engine: str, name: MoeName, packaged: Path, triton: str) -> Path | None:
    """The file that the engine would load in this environment. `packaged` is the folder that holds its `configs`."""
    path: Path | None = engine_module(engine).loaded_file(name.filename(engine), packaged, triton)
    return path
