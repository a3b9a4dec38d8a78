"""Where vLLM looks for tables, which flags start its server, and the export format `vllm`."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from kexp.core.errors import InputError
from kexp.engines import registry
from kexp.hardware.amd import model_in
from kexp.tables.table import Table

NAME = "vllm"
FOLDER_VARIABLE = "VLLM_TUNED_CONFIG_FOLDER"
FOLDER_ADVICE = "To use it: VLLM_TUNED_CONFIG_FOLDER={folder} vllm serve MODEL"
LAUNCH = ("vllm", "serve")
DEFAULT_LORA = (16, 1)  # the rank, and the adapters in a batch
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
SCHEDULER_FLAG = "--scheduler-cls"
TRITON_CACHE = "TRITON_CACHE_DIR"  # without it, a start that compiles its graphs has a Triton cache of its own
COMPILED = "Compiling a graph"  # in the log of a start that finds no graphs for its flags in the cache


def device_tag(device_name: str) -> str:
    """Spells a GPU's name as vLLM does in an MoE file's name, where all H200 variants share one tag."""
    tag = exact_device_tag(device_name)
    return "NVIDIA_H200" if "H200" in tag.split("_") else tag


def exact_device_tag(device_name: str) -> str:
    return re.sub(r"[\s/]+", "_", model_in(device_name))


def user_file(filename: str) -> Path | None:
    """Returns the file of this name in the user's folder of tables, if this environment gives vLLM one."""
    folder = os.environ.get(FOLDER_VARIABLE)
    return Path(folder, filename) if folder and Path(folder, filename).is_file() else None


def hidden_files(device_name: str, packaged: Path | None = None) -> dict[Path, Path]:
    """Lists the files that a new folder would hide. Those are only the user's, since vLLM still reads its own."""
    folder = os.environ.get(FOLDER_VARIABLE)
    return {Path(path.name): path for path in Path(folder).glob("*.json")} if folder else {}


def table_folder(triton: str) -> Path:
    """Returns the subfolder for this Triton version. vLLM has none, and looks directly in the user's folder."""
    return Path()


def loaded_file(filename: str, packaged: Path, triton: str, other_tritons: Sequence[str] | None) -> Path | None:
    """Returns the file that vLLM would load in this environment. `packaged` is the folder that holds `configs`."""
    shipped = packaged / "configs" / filename
    return user_file(filename) or (shipped if shipped.is_file() else None)


def server_flags(tp: int, expert_parallel: bool, lora: tuple[int, int] | None) -> list[str]:
    """Returns the server's flags for its sharding and for LoRA."""
    if lora and lora[0] not in LORA_RANKS:
        ranks = ", ".join(map(str, LORA_RANKS))
        raise InputError(f"vllm takes a LoRA rank of {ranks}; got {lora[0]}. Give the next above your adapters' rank.")
    flags = ["--tensor-parallel-size", str(tp)] if tp > 1 else []
    flags += ["--enable-expert-parallel"] if expert_parallel else []
    if lora:
        flags += ["--enable-lora", "--max-lora-rank", str(lora[0]), "--max-loras", str(lora[1])]
    return flags


def live_hook(python_path: str | None, limits_file: str) -> tuple[tuple[str, ...], dict[str, str]]:
    """Returns the flags and variables with which a server takes its scheduler's limits from a file, while it runs."""
    folders = filter(None, [python_path, str(Path(__file__).with_name("vllm_hook"))])
    return (SCHEDULER_FLAG, "kexp_scheduler.make"), {"PYTHONPATH": os.pathsep.join(folders), "KEXP_LIMITS": limits_file}


def slot_rank(rank: int) -> int:
    """Returns the least --max-lora-rank with which the server loads an adapter of this rank."""
    return next((size for size in LORA_RANKS if size >= rank), rank)


def served_dtype(model_type: str | None) -> str:
    """Returns the dtype in which the server runs a float32 checkpoint, unless it is told another."""
    return "bf16"


def adapter_flags(names: Sequence[str], folder: Path | str) -> list[str]:
    return ["--lora-modules", *(f"{name}={folder}" for name in names)]


def adapter_model(name: str) -> str:
    """Returns the `model` of a request that uses this adapter."""
    return name


def files(table: Table) -> dict[str, str]:
    device = str(table.provenance.get("device"))
    if " MIG " in device:
        raise InputError(
            f"{table.name} was tuned on a MIG slice, {device}. vLLM asks for the whole GPU's file there, "
            "so a slice's table would be used on whole GPUs too. Tune on a whole GPU."
        )
    return registry.exporter(table, NAME).engine_files(table, NAME)


def notes(table: Table, written: Collection[str]) -> Iterator[str]:
    return registry.exporter(table, NAME).engine_notes(table, NAME, written)
