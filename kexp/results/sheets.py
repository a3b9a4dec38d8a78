"""A run's trials as rows: for people, and in the layout that `replay=` reads.

A journal may hold hundreds of thousands, so rows are made one at a time, from cells that each case and config share.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

from kexp.core.cells import ABSENT, csv_cell, unexplained_gap
from kexp.core.point import Point, without_none
from kexp.core.trial import Resources, Timer, Trial
from kexp.results.run import Run
from kexp.results.speedups import outcomes
from kexp.results.tabular import csv_text

FOR_PEOPLE = ("status", "time_us", "baseline", "baseline_us", "speedup", "winner", "incumbent", "timer", "error")
# These come last, since programs may read the first release's columns by their places.
COMPARISONS = ("phase", "incumbent_us", "over_incumbent", "baseline_name", "over_baseline")


class Sheet(NamedTuple):
    columns: list[str]
    rows: Iterator[list[Any]]
    """None is an empty cell."""


class _Columns:
    """One column for each name that any of these points has."""

    def __init__(
        self, prefix: str, points: Iterable[Point | None], cell: Callable[[Any], Any], absent: str | None = None
    ) -> None:
        names = dict.fromkeys(name for point in dict.fromkeys(points) for name in point or ())
        self.titles = [f"{prefix}.{name}" for name in names]
        self.cells = cache(lambda point: [cell(point[name]) if point and name in point else absent for name in names])


def recording_csv(run: Run) -> str:
    incumbents = {row.case: row.incumbent for row in run.manifest.rows}
    cases, configs, metrics = _point_columns(run.searched, csv_cell)
    label = [run.manifest.timer] * (run.manifest.timer is Timer.INTERPRETER)

    def row(trial: Trial) -> list[Any]:
        trial = run.outcome_of(trial)
        outcome = [trial.status, trial.time_us, int(trial.config == incumbents.get(trial.case)), *label]
        return cases.cells(trial.case) + configs.cells(trial.config) + outcome + metrics.cells(trial.metrics)

    outcome = ["status", "time_us", "incumbent", *["timer"] * len(label)]
    return csv_text([*cases.titles, *configs.titles, *outcome, *metrics.titles], map(row, run.searched))


def results_csv(runs: Sequence[Run], name_runs: bool = False) -> str:
    return csv_text(*results_sheet(runs, name_runs, csv_cell))


def results_sheet(
    runs: Sequence[Run], name_runs: bool = False, cell: Callable[[Any], Any] = lambda value: value
) -> Sheet:
    """Every config on every case, in the order of `outcomes`."""
    cases, configs, metrics = _point_columns([trial for run in runs for trial in run.trials], cell, len(runs) == 1)
    own = [Point(without_none(run.provenance["settings"])) for run in runs]
    serves = any(run.manifest.timer is Timer.SERVING for run in runs)
    settings = _Columns("workload" if serves else "kernel", own, cell)

    usage = Resources._fields * any(trial.resources for run in runs for trial in run.trials)

    def rows() -> Iterator[list[Any]]:
        for run, its_settings in zip(runs, own, strict=True):
            results = {result.row.case: result for result in run.results}
            timer, baseline_name = str(run.manifest.timer), cell(run.baseline_name)
            for row in run.manifest.rows:
                first, last = [cell(run.name)] * name_runs + cases.cells(row.case), settings.cells(its_settings)
                for outcome in outcomes(run, row, results.get(row.case)):
                    trial, baseline_us = outcome.trial, outcome.baseline_us or outcome.incumbent_us
                    yield [
                        *first,
                        *configs.cells(trial.config),
                        str(trial.status),
                        trial.time_us,
                        baseline_us and ("baseline()" if outcome.baseline_us else "incumbent"),
                        baseline_us,
                        outcome.over(baseline_us),
                        int(outcome.is_winner),
                        int(trial.config == row.incumbent),
                        timer,
                        outcome.error and cell(outcome.error),
                        *metrics.cells(trial.metrics),
                        *last,
                        *(trial.resources or [None] * len(usage)),
                        str(trial.phase),
                        outcome.incumbent_us,
                        outcome.over(outcome.incumbent_us),
                        outcome.baseline_us and baseline_name,
                        outcome.over(outcome.baseline_us),
                    ]

    points = [*["run"] * name_runs, *cases.titles, *configs.titles]
    return Sheet([*points, *FOR_PEOPLE, *metrics.titles, *settings.titles, *usage, *COMPARISONS], rows())


def _point_columns(
    trials: Sequence[Trial], cell: Callable[[Any], Any], is_one_run: bool = True
) -> tuple[_Columns, _Columns, _Columns]:
    cases, metrics = (_Columns(part, map(attrgetter(part), trials), cell) for part in ("case", "metrics"))
    configs = [trial.config for trial in trials]
    # A replay would take an empty cell that no branch explains for a damaged one.
    absent = ABSENT if cell is csv_cell and is_one_run and unexplained_gap(configs) else None
    return cases, _Columns("config", configs, cell, absent), metrics
