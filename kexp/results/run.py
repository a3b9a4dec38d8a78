"""A run folder, read: each case's winner, and the table that they make."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from kexp.core import layout
from kexp.core.constraints import Constraint
from kexp.core.journal import read_journal
from kexp.core.manifest import Manifest, Row
from kexp.core.point import Point
from kexp.core.standings import Standing, Standings
from kexp.core.trial import Gain, Phase, Timer, Trial
from kexp.tables import native
from kexp.tables.table import Entry, Rule, Table

LABELS = {
    Timer.INTERPRETER: "Triton interpreter: these are CPU times, and say nothing of any GPU",
    Timer.REPLAY: "Replay: these times come from a recording",
}


@dataclass(frozen=True)
class Result:
    """One case and its winner."""

    row: Row
    standing: Standing
    winner: Trial

    @property
    def gain(self) -> Gain | None:
        """Known once the finals have confirmed the winner."""
        return self.winner.verdict.gain if self.winner.verdict else None

    @property
    def incumbent_us(self) -> float | None:
        if self.winner.verdict:
            return self.winner.verdict.incumbent_us
        trial = None if self.row.incumbent is None else self.standing.searched.get(self.row.incumbent)
        return trial.time_us if trial else None

    @property
    def ceiling_share(self) -> float | None:
        return self.row.floor_us and self.row.floor_us / self.winner.time

    def figures(self) -> dict[str, float]:
        figures = {
            "time_us": self.winner.time,
            "incumbent_us": self.incumbent_us,
            **({"gain": gain.ratio, "gain_low": gain.low, "gain_high": gain.high} if (gain := self.gain) else {}),
            "baseline_us": self.winner.baseline_us,
            "floor_us": self.row.floor_us and round(self.row.floor_us, 3),
            "ceiling_share": self.ceiling_share and round(self.ceiling_share, 4),
        }
        return {name: value for name, value in figures.items() if value is not None}


@dataclass(frozen=True)
class Run:
    folder: Path
    manifest: Manifest
    trials: list[Trial]

    @classmethod
    def read(cls, folder: Path) -> "Run":
        return cls(folder, Manifest.read(folder / layout.MANIFEST), read_journal(folder / layout.JOURNAL))

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @property
    def provenance(self) -> Point:
        return self.manifest.provenance

    @property
    def label(self) -> str | None:
        """What must be said wherever these times are shown."""
        return LABELS.get(self.manifest.timer)

    @cached_property
    def standings(self) -> Standings:
        return Standings(self.trials)

    @cached_property
    def searched(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.phase is Phase.SEARCH]

    @cached_property
    def results(self) -> list[Result]:
        winners = [(row, self.standings[row.case].winner(row.incumbent)) for row in self.manifest.rows]
        return [Result(row, self.standings[row.case], winner) for row, winner in winners if winner]

    @property
    def unsolved(self) -> list[Row]:
        solved = {result.row.case for result in self.results}
        return [row for row in self.manifest.rows if row.case not in solved]

    @property
    def mean_gain(self) -> float | None:
        """Over the cases that were asked for."""
        gains = [result.gain.ratio for result in self.results if result.gain and not result.row.added]
        return geometric_mean(gains) if gains else None

    def table_json(self) -> dict[str, Any]:
        manifest = self.manifest
        state = {"timer": manifest.timer, "created": manifest.created, "finished": manifest.finished}
        table = Table(
            self.name,
            {axis: Rule(rule) for axis, rule in manifest.axes.items()},
            [Entry(result.row.key, result.winner.config) for result in self.results],
            constraints=[Constraint(text) for text in manifest.constraints],
            context=manifest.context,
            default=manifest.default if self._default_is_sound() else None,
            provenance={**manifest.provenance, **state},
        )
        notes = [{**result.figures(), "confirmed": result.winner.verdict is not None} for result in self.results]
        return native.encode(table, notes)

    def _default_is_sound(self) -> bool:
        """A default that gave a wrong answer, or any other failure, is no fallback."""
        default = self.manifest.default
        return default is not None and not any(standing.has_failed(default) for standing in self.standings.values())
