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
from kexp.core.point import Config, Point, nest
from kexp.core.standings import Standing, Standings
from kexp.core.trial import Gain, Timer, Trial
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
        if self.winner.metrics:
            return {**self.winner.metrics, **({"gain": self.gain.ratio} if self.gain else {})}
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

    @cached_property
    def name(self) -> str:
        folder = self.folder.resolve()
        return f"{folder.parent.name}-{folder.name}" if self.provenance.get("down") else folder.name

    @property
    def second_gemm(self) -> bool:
        """Whether the run for the `_down` table was made beside this run's entries, as they now are."""
        path, entries = (
            self.folder / layout.DOWN / layout.MANIFEST,
            tuple((r.key["M"], c) for r, c in self.entries.items()),
        )
        return path.exists() and Manifest.read(path).identity.get("main_table") == entries

    @property
    def is_outdated(self) -> bool:
        """A run for a `_down` table is, once the main table has changed."""
        main = self.folder.resolve().parent
        return (
            bool(self.provenance.get("down")) and (main / layout.MANIFEST).exists() and not Run.read(main).second_gemm
        )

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
        """A timeout that was tried again under a longer limit counts once."""
        return [trial for standing in self.standings.values() for trial in standing.searched.values()]

    @cached_property
    def results(self) -> list[Result]:
        winners = [(row, self.standings[row.case].winner(row.incumbent)) for row in self.manifest.rows]
        return [Result(row, self.standings[row.case], winner) for row, winner in winners if winner]

    @cached_property
    def held(self) -> list[Row]:
        """Cases whose incumbent the budget did not reach. They keep it: anything else might be slower."""
        untried = [row for row in self.manifest.rows if self.standings[row.case].lacks(row.incumbent)]
        return [row for row in untried if self._never_failed(row.incumbent)]

    @cached_property
    def entries(self) -> dict[Row, Config]:
        chosen = {row: row.incumbent for row in self.held} | {won.row: won.winner.config for won in self.results}
        return {row: config for row in self.manifest.rows if (config := chosen.get(row)) is not None}

    @property
    def unsolved(self) -> list[Row]:
        return [row for row in self.manifest.rows if row not in self.entries]

    @property
    def mean_gain(self) -> float | None:
        """Over the cases that were asked for."""
        gains = [result.gain.ratio for result in self.results if result.gain and not result.row.added]
        return geometric_mean(gains) if gains else None

    def values_of(self, config: Config) -> str:
        """`16/64/128`, in the order of the knobs."""
        return "/".join(str(config.get(knob, "-")) for knob in self.manifest.knobs)

    def table_json(self) -> dict[str, Any]:
        manifest = self.manifest
        state: dict[str, Any] = {"timer": manifest.timer, "created": manifest.created, "finished": manifest.finished}
        state |= {"disturbances": manifest.disturbances} if manifest.disturbances else {}
        table = Table(
            self.name,
            {axis: Rule(rule) for axis, rule in manifest.axes.items()},
            [Entry(row.key, nest(config)) for row, config in self.entries.items()],
            constraints=[Constraint(text) for text in manifest.constraints],
            context=manifest.context,
            default=nest(manifest.default or {}) if self._never_failed(manifest.default) else None,
            failures=self._failures(),
            provenance={**manifest.provenance, **state},
        )
        notes = {won.row: {**won.figures(), "confirmed": won.winner.verdict is not None} for won in self.results}
        return native.encode(table, [notes.get(row, {"confirmed": False}) for row in self.entries])

    def _failures(self) -> dict[Point, list[Config]]:
        """For each case, the table's configs that failed on it."""
        configs = dict.fromkeys(self.entries.values())
        failed = {row.key: list(filter(self.standings[row.case].has_failed, configs)) for row in self.manifest.rows}
        return {key: list(map(nest, configs)) for key, configs in failed.items() if configs}

    def _never_failed(self, config: Config | None) -> bool:
        return config is not None and not any(standing.has_failed(config) for standing in self.standings.values())
