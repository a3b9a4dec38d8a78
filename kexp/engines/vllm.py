"""Where vLLM keeps its tables, and the export format `vllm`."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from kexp.core.errors import InputError
from kexp.engines import registry
from kexp.tables.table import Table

NAME = "vllm"
FOLDER_VARIABLE = "VLLM_TUNED_CONFIG_FOLDER"
ADVICE = (
    "To use it: VLLM_TUNED_CONFIG_FOLDER={folder} vllm serve MODEL --moe-backend triton\n"
    "vLLM's log then says 'Using configuration from ... for MoE layer'."
)


def device_word(device_name: str) -> str:
    """A GPU's name as vLLM writes it in a file's name."""
    word = re.sub(r"[\s/]+", "_", device_name)
    return "NVIDIA_H200" if "H200" in word.split("_") else word


def table_folder(triton: str) -> Path:
    """vLLM looks directly in the folder that its variable names, whatever the Triton version."""
    return Path()


def loaded_file(filename: str, packaged: Path, triton: str, other_tritons: Sequence[str] | None) -> Path | None:
    """The file that vLLM would load in this environment. `packaged` is the folder that holds its `configs`."""
    folders = filter(None, [os.environ.get(FOLDER_VARIABLE), str(packaged / "configs")])
    return next((path for folder in folders if (path := Path(folder, filename)).is_file()), None)


def files(table: Table) -> dict[str, str]:
    if " MIG " in (device := str(table.provenance.get("device"))):
        raise InputError(
            f"{table.name} was tuned on a MIG slice, {device}. vLLM asks for the whole card's file there, "
            "so a slice's table would steer whole cards too. Tune on a whole card."
        )
    return registry.engine_files(table, NAME)


def notes(table: Table, written: Collection[str]) -> Iterator[str]:
    return registry.engine_notes(table, NAME, written)
