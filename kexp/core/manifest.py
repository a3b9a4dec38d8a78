"""run.json: what a journal's trials were trials of. With the journal, it is all that a table is derived from."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from kexp.core.errors import InputError
from kexp.core.files import check_format, read_json, write_json
from kexp.core.point import Case, Config, Point, freeze
from kexp.core.trial import Timer

FORMAT = 1


class Row(NamedTuple):
    """One case of the table."""

    case: Case
    key: Point
    """The values by which the table finds it."""
    incumbent: Config | None = None
    floor_us: float | None = None
    added: bool = False
    """Whether kexp added this case between two of those that were asked for."""
    moved_bytes: float | None = None
    retimed: Config | None = None
    """The entry of the table that is being timed again."""


class Gaps(NamedTuple):
    """How the table does at sizes between its keys."""

    probed: int
    worst_loss: float | None
    """The worst slowdown against the best rival, or None where a neighbour's config failed outright."""
    worst_case: Case


@dataclass(frozen=True)
class Manifest:
    id: str
    created: str
    identity: Point
    """Trials of another identity are never mixed into this run."""
    timer: Timer
    provenance: Point
    axes: Point
    """Each axis of the table, in order, with its rule."""
    knobs: tuple[str, ...]
    constraints: tuple[str, ...]
    context: Point
    default: Config | None
    rows: tuple[Row, ...]
    selector: str | None = None
    """The knob that picks the space's branch."""
    gaps: Gaps | None = None
    finished: bool = False
    wall_s: float | None = None
    disturbances: tuple[str, ...] = ()
    """What may have made the times untrue."""
    command: str | None = None
    """The latest command that worked on this run."""

    def write(self, path: Path) -> None:
        nested = {"rows": [row._asdict() for row in self.rows], "gaps": self.gaps and self.gaps._asdict()}
        write_json(path, {"format": FORMAT, **vars(self), **nested})

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        content: dict[str, Any] = freeze(read_json(path))
        check_format(content.get("format"), FORMAT, path)
        try:
            values = {field.name: content[field.name] for field in fields(cls) if field.name in content}
            values["timer"] = Timer(values["timer"])
            values["rows"] = tuple(Row(**row) for row in values["rows"])
            values["gaps"] = values["gaps"] and Gaps(**values["gaps"])
            return cls(**values)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error!r}). Start anew with fresh=true.") from None
