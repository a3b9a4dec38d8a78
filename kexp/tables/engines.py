"""What vLLM and SGLang do with their MoE files: which one they load, and how they launch an entry."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kexp.tables.moe import KNOBS, MoeName, device_word, relative_path

TMA = "USE_TMA"
OVERRIDES = {"vllm": "VLLM_TUNED_CONFIG_FOLDER", "sglang": "SGLANG_MOE_CONFIG_DIR"}
DTYPE_WORDS = {"fp8": "fp8_w8a8", "fp32": "float32"}  # bf16 and fp16 have none
TRITON_DEFAULTS = {"GROUP_SIZE_M": 1, "num_warps": 4, "num_stages": 3}
LOADED = re.compile(r"(?:Using configuration|[Uu]s(?:e|ing) MoE kernel config) from (.+?\.json)")
VERSION_FOLDER = re.compile(r"triton_(\d+(?:_\d+)*)")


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
    """As far as the shape and the card decide it. It also takes DeepGEMM's E8M0 scales, and no LoRA."""
    fits = values["K"] >= 4096 and values["N"] % 128 == 0 and values["ep"] == 1 and values.get("gated", True)
    fits = fits and values.get("activation_dtype") != "fp16"
    return bool(fits and values["dtype"] == "fp8" and values.get("block_shape") == (128, 128) and capability == 90)


def loaded_file(engine: str, name: MoeName, packaged: Path, triton: str) -> Path | None:
    """The file that the engine would load in this environment. `packaged` is the folder that holds its `configs`."""
    override = os.environ.get(OVERRIDES[engine])
    if engine == "sglang":  # its override replaces the packaged files
        return search_sglang(Path(override) if override else packaged, name, triton)
    folders = [*([Path(override)] if override else []), packaged / "configs"]
    return next((path for folder in folders if (path := folder / name.filename(engine)).is_file()), None)


def search_sglang(root: Path, name: MoeName, triton: str) -> Path | None:
    """This Triton's folder, then all the others, newest first."""
    found = (VERSION_FOLDER.fullmatch(folder.name) for folder in root.glob("configs/triton_*"))
    versions = sorted((tuple(map(int, match[1].split("_"))) for match in found if match), reverse=True)
    paths = (root / relative_path(name, "sglang", one) for one in (triton, *(".".join(map(str, v)) for v in versions)))
    return next((path for path in paths if path.is_file()), None)


def loaded_in_log(log: str) -> list[str]:
    """The paths of the files that a server says it loaded."""
    return LOADED.findall(log)
