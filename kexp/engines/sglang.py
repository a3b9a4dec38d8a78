"""Where SGLang keeps its tables, and the export format `sglang`."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from kexp.engines import registry
from kexp.tables.table import Table

NAME = "sglang"
FOLDER_VARIABLE = "SGLANG_MOE_CONFIG_DIR"
VERSION_FOLDER = re.compile(r"triton_(\d+(?:_\d+)*)")
ADVICE = (
    "To use it: SGLANG_MOE_CONFIG_DIR={folder} python -m sglang.launch_server --moe-runner-backend triton ...\n"
    "That folder replaces all of SGLang's packaged tables, so copy into it any others that the model needs."
)


def device_word(device_name: str) -> str:
    """A GPU's name as SGLang writes it in a file's name."""
    return device_name.replace(" ", "_")


def table_folder(triton: str) -> Path:
    """Where SGLang looks first, under the folder that its variable names."""
    return Path("configs", f"triton_{triton.replace('.', '_')}")


def loaded_file(filename: str, packaged: Path, triton: str, other_tritons: Sequence[str] | None) -> Path | None:
    """The file that SGLang would load in this environment. Its variable replaces the packaged files."""
    return search(Path(os.environ.get(FOLDER_VARIABLE) or packaged), filename, triton, other_tritons)


def search(root: Path, filename: str, triton: str, other_tritons: Sequence[str] | None) -> Path | None:
    """Look in this Triton's folder, and then in those that the release lists, or else in all, newest first."""
    found = (VERSION_FOLDER.fullmatch(folder.name) for folder in root.glob("configs/triton_*"))
    versions = sorted((tuple(map(int, match[1].split("_"))) for match in found if match), reverse=True)
    others = other_tritons or [".".join(map(str, version)) for version in versions]
    paths = (root / table_folder(one) / filename for one in (triton, *others))
    return next((path for path in paths if path.is_file()), None)


def files(table: Table) -> dict[str, str]:
    return registry.engine_files(table, NAME)


def notes(table: Table, written: Collection[str]) -> Iterator[str]:
    return registry.engine_notes(table, NAME, written)
