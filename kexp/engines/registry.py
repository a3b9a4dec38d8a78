"""The engines, export formats and table families, each found by its name and imported only when it is needed."""

from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, cast

from kexp.tables.table import Table

if TYPE_CHECKING:
    from kexp.engines.family import ChecksModule, ExportModule, FileModule, PlanModule, TuningModule

ENGINES = ("vllm", "sglang")
DEFAULT_ENGINE = "vllm"
NIM_ENGINE_ORDER = ("tensorrt_llm", "vllm")  # the engines that NVIDIA's NIM prefers, best first
FORMATS = {"vllm": "kexp.engines.vllm", "sglang": "kexp.engines.sglang", "mla": "kexp.engines.mla.export"}
# A folder that holds one table of these gives it to a caller who names no shape, whatever other families it holds.
FIRST_FAMILIES = (None, "moe", "mla")
DEFAULT_FAMILY = "moe"  # a file that no family claims is read as this one's, whose errors say what a table needs


def engine_module(name: str) -> ModuleType:
    return import_module(f"kexp.engines.{name}")


@cache
def families(part: str = "file") -> list[str]:
    """The families whose folder has this module."""
    return sorted(path.parent.name for path in Path(__file__).parent.glob(f"*/{part}.py"))


def file_module(family: str) -> "FileModule":
    return cast("FileModule", import_module(f"kexp.engines.{family}.file"))


def checks_module(family: str) -> "ChecksModule":
    return cast("ChecksModule", import_module(f"kexp.engines.{family}.checks"))


def tuning_module(family: str) -> "TuningModule":
    return cast("TuningModule", import_module(f"kexp.engines.{family}.tuning"))


def plan_module(family: str) -> "PlanModule":
    return cast("PlanModule", import_module(f"kexp.engines.{family}.plan"))


def exporter(table: Table, engine: str) -> "ExportModule":
    modules = {name: cast("ExportModule", import_module(f"kexp.engines.{name}.export")) for name in families("export")}
    accepting = (module for module in modules.values() if hasattr(module, "accepts") and module.accepts(table, engine))
    return next(accepting, modules[DEFAULT_FAMILY])
