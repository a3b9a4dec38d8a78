"""Strategies that decide everything before the first trial."""

import random
from collections.abc import Iterable, Sequence, Set
from itertools import islice

from kexp.core.point import Config
from kexp.core.problem import Problem
from kexp.core.trial import Trial


class Listed:
    def __init__(self, configs: Iterable[Config]) -> None:
        self._configs = iter(configs)

    def ask(self, count: int, tried: Set[Config]) -> list[Config]:
        return list(islice((config for config in self._configs if config not in tried), count))

    def tell(self, trials: Sequence[Trial]) -> None:
        """There is nothing to learn."""


def shuffled(problem: Problem, seed: int) -> Listed:
    """Serves the grid too. In knob order, a clock that sags under load would look like the first knob's effect."""
    return Listed(problem.shuffled(random.Random(seed)))
