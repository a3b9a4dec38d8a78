"""What the folder of a table family holds. Each protocol here describes one module of that folder."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from kexp.core.experiment import Experiment
from kexp.core.point import Config
from kexp.engines.findings import CheckedTable, CompileTarget, Finding
from kexp.engines.plan import Need, Served
from kexp.tables.table import GivenTables, Table


class FileModule(Protocol):
    """file.py reads the family's files. A server imports it, so it needs only the standard library."""

    def is_named(self, filename: str) -> bool:
        """Whether a file of this name, found in a folder, is one of the family's tables."""

    def matches(self, content: Mapping[str, Any], path: Path) -> bool: ...

    def decode(self, content: Mapping[str, Any], path: Path) -> Table: ...


class ExportModule(Protocol):
    """export.py writes a tuned table as an engine's file. If no engine reads the family, it is a format instead."""

    def accepts(self, table: Table, engine: str) -> bool: ...

    def engine_files(self, table: Table, engine: str) -> dict[str, str]: ...

    def engine_notes(self, table: Table, engine: str, written: Collection[str]) -> Iterator[str]:
        """What the user should know of this table's files. `written` has the names of all that the export writes."""

    def advice(self, table: Table, engine: str) -> str:
        """How to give the server the files in `{folder}`."""

    def merged(self, path: Path, earlier: str, text: str) -> str:
        """A file's text laid over what it held. This is needed only where one file serves every shape."""


class PlanModule(Protocol):
    """plan.py is the family's part of `kexp tune`."""

    def needs(self, served: Served) -> Iterator[Need]: ...


class ChecksModule(Protocol):
    """checks.py is the family's part of `kexp check`."""

    def check(self, checked: CheckedTable) -> Iterator[Finding]: ...

    def compile_target(self, checked: CheckedTable) -> CompileTarget | str:
        """What to compile to see whether the entries fit the GPU, or the reason why that cannot be done."""

    def compiled_part(self, config: Config, target: CompileTarget) -> Config | None:
        """The entry without the knobs that cannot change its memory, so that entries share a compile."""


class Tuning(NamedTuple):
    experiment: Experiment
    tables: GivenTables


class TuningModule(Protocol):
    """tuning.py is needed where kexp tunes an engine's own kernel for the family."""

    FOLLOW_UP: str | None
    """The name of the follow-up job's folder, and of the `kernel:` key that turns that job on."""

    def validate(self, experiment: Experiment) -> None:
        """Refuse a job that the engine's source, or the card as far as it is known, cannot run."""

    def prepare(self, tuning: Tuning) -> Tuning:
        """Make the table that the engine would load today the incumbent."""

    def file_names(self, experiment: Experiment, device: str) -> list[str]:
        """The names of the files that the engine asks for."""

    # The rest is needed only with a FOLLOW_UP.

    def main_job(self, tuning: Tuning) -> Tuning:
        """The prepared job, without what this release cannot load from a main table."""

    def has_follow_up(self, experiment: Experiment) -> bool: ...

    def follow_up(self, tuning: Tuning, main: Table) -> Tuning: ...

    def follows(self, identity: Mapping[str, Any], main: Table) -> bool:
        """Whether the follow-up run of this identity was tuned beside the main table as it now is."""
