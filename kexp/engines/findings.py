"""A table under check, the deployment that it is checked against, and what is found."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from kexp.core.experiment import Hardware
from kexp.core.point import Point
from kexp.engines.loader import is_for_device
from kexp.models.layers import Layers
from kexp.models.model import Model
from kexp.tables.table import Table


class Level(StrEnum):
    OK = "ok"
    NOTE = "note"
    WARN = "warn"
    FAIL = "fail"


class Finding(NamedTuple):
    level: Level
    topic: str
    text: str


@dataclass(frozen=True)
class Deployment:
    """The server that a table is checked against. Whatever the user has not said is None."""

    triton: str
    engine: str | None = None
    hardware: Hardware | None = None
    model: Model | None = None
    package: Path | None = None
    """The engine's source, where it is not the installed one."""
    log: str | None = None
    tokens: tuple[int, ...] = ()
    """The batch sizes whose rows to show."""
    layers: Layers | None = None


@dataclass(frozen=True, kw_only=True)
class CheckedTable(Deployment):
    path: Path
    table: Table

    def without_model(self) -> "CheckedTable":
        return replace(self, model=None)


@dataclass(frozen=True)
class CompileTarget:
    """All that decides what is compiled, besides the config."""

    kernel: str
    """The module whose `sample_launch(config, **values)` launches it."""
    values: Point
    engine: str | None = None
    package: Path | None = None
    """The engine's source. Without it, kexp's kernel stands in for the engine's."""


def check_device(checked: CheckedTable) -> Iterator[Finding]:
    facts, device = checked.table.provenance, checked.hardware and checked.hardware.device_name
    if facts.get("timer") == "interpreter":
        yield Finding(Level.FAIL, "device", "it was timed in Triton's interpreter, and says nothing of any GPU")
    elif device and facts.get("device") and not is_for_device(checked.table, device):
        yield Finding(Level.FAIL, "device", f"it was tuned on {facts['device']}, and this is {device}")
