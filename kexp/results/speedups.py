"""Comparing like with like: a card's clock drifts, so a time is divided only by times of its own phase or race."""

import math
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from kexp.core.manifest import Row
from kexp.core.point import format_pairs
from kexp.core.standings import Standing
from kexp.core.trial import Phase, Timer, Trial
from kexp.results.run import Result, Run
from kexp.results.tabular import escape

NOTABLE_DRIFT = 1.05


class Comparable(NamedTuple):
    """A config's last trial on a case, with the times that it may be compared with."""

    trial: Trial
    is_winner: bool
    incumbent_us: float | None = None
    baseline_us: float | None = None

    def over(self, reference_us: float | None) -> float | None:
        return reference_us and round(reference_us / self.trial.time, 4)

    @property
    def error(self) -> str | None:
        return f"breaks {'; '.join(self.trial.unmet)}" if self.trial.unmet else self.trial.error


def outcomes(run: Run, row: Row, result: Result | None) -> Iterator[Comparable]:
    """The winner, the other raced configs, the searched ones and the failed ones, each by time."""
    standing, winner = run.standings[row.case], result.winner.config if result else None
    in_search = _search_references(standing, row)

    def place(trial: Trial) -> tuple[bool, bool, bool, float]:
        return trial.config != winner, not trial.ok, trial.phase is Phase.SEARCH, trial.time_us or math.inf

    for trial in sorted(standing.latest.values(), key=place):
        is_winner = trial.config == winner
        if not trial.ok:
            yield Comparable(trial, is_winner)
        elif trial.phase is Phase.SEARCH:
            yield Comparable(trial, is_winner, *in_search)
        else:
            verdict = standing.verdicts.get(trial.config)
            incumbent_us = verdict.incumbent_us if verdict and verdict.incumbent == row.incumbent else None
            yield Comparable(trial, is_winner, incumbent_us, trial.baseline_us)


def _search_references(standing: Standing, row: Row) -> tuple[float | None, float | None]:
    """Only races time the baseline. A config that was timed in both phases carries that time over to the search."""
    incumbent = None if row.incumbent is None else standing.searched.get(row.incumbent)
    pairs = sorted(_timed_twice(standing), key=lambda pair: pair[0] is not incumbent)
    carried = (raced.baseline_us * searched.time / raced.time for searched, raced in pairs if raced.baseline_us)
    baseline_us = next(carried, None)
    return incumbent.time_us if incumbent else None, baseline_us and float(f"{baseline_us:.6g}")


def drift_note(run: Run) -> str | None:
    """A sentence, if the same configs took other times in the finals than in the search."""
    if run.manifest.timer is not Timer.GPU:
        return None
    pairs = {row.case: list(_timed_twice(run.standings[row.case])) for row in run.manifest.rows}
    drifts = {case: median(raced.time / first.time for first, raced in own) for case, own in pairs.items() if own}
    sizes = {case: max(drift, 1 / drift) for case, drift in drifts.items()}
    if not (notable := [case for case, size in sizes.items() if size > NOTABLE_DRIFT]):
        return None
    worst = max(notable, key=sizes.__getitem__)
    change = f"{abs(drifts[worst] - 1):.0%} {'longer' if drifts[worst] > 1 else 'less'}"
    where = f" at {escape(format_pairs(worst))}" if worst else ""
    return (
        f"The card's speed drifted on {len(notable)} of {len(drifts)} cases: the same configs took up to {change} "
        f"in the finals than in the search{where}. Compare times only within a phase, as the speed-ups do."
    )


def _timed_twice(standing: Standing) -> Iterator[tuple[Trial, Trial]]:
    for config, raced in standing.raced.items():
        searched = standing.searched.get(config)
        if searched and searched.ok and raced.ok and raced.phase is Phase.FINAL:
            yield searched, raced
