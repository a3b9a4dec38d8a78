"""Between the keys: a server asks for sizes that the table lacks, and gets the nearest entry."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from kexp.core.point import Case, Config, Point
from kexp.core.standings import Standing
from kexp.core.trial import Trial

TOLERATED_LOSS = 0.05
ROUNDS = 3  # enough to see a loss of that size
RUNNERS_UP = 2  # of each neighbour


class Gap(NamedTuple):
    """Two neighbouring keys on the table's last axis."""

    low: Case
    high: Case

    @property
    def middle(self) -> Case:
        """The size that is furthest from both keys. It gets the lower key's entry, and the next size the higher's."""
        axis = list(self.low)[-1]
        return Point({**self.low, axis: (self.low[axis] + self.high[axis]) // 2})

    def halves(self) -> list["Gap"]:
        return list(find_gaps([self.low, self.middle, self.high]))


def find_gaps(cases: Iterable[Case]) -> Iterator[Gap]:
    rows: dict[tuple[object, ...], list[tuple[int, Case]]] = {}
    for case in filter(None, cases):
        *others, last = case.values()
        if type(last) is int:
            rows.setdefault(tuple(others), []).append((last, case))
    for row in rows.values():
        for (below, low), (above, high) in pairwise(sorted(row, key=lambda item: item[0])):
            if above - below > 1:
                yield Gap(low, high)


def runners_up(standing: Standing) -> list[Config]:
    """A key that was itself added has no search trials, only its race."""
    trials = standing.ranking() or sorted((t for t in standing.raced.values() if t.ok), key=lambda t: t.time)
    return [trial.config for trial in trials[:RUNNERS_UP]]


def loss(trials: Sequence[Trial], served: Sequence[Config]) -> float:
    """How much the worse of the entries that would be served here loses to the best rival."""
    times = {trial.config: trial.time for trial in trials}
    return max((times.get(config, math.inf) for config in served), default=math.inf) / min(times.values()) - 1
