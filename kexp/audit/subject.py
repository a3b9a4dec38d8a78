"""A table under check, the deployment that it is checked against, and what is found."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from kexp.core.experiment import Hardware
from kexp.kernels.engines.package import Package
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
class Subject:
    path: Path
    table: Table
    engine: str | None
    """None for a table that neither vLLM nor SGLang would read."""
    hardware: Hardware | None
    model: Model | None
    package: Package | None
    triton: str
    """The version that the server runs."""
