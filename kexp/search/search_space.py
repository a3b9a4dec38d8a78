"""What a strategy sees of a job. Users' strategies depend on every public name here, and on nothing else."""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kexp.core.point import Case, Config, point
from kexp.core.problem import Problem


class SearchSpace:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.knobs: dict[str, Sequence[Any]] = dict(problem.space.knobs)
        """Each knob with its values. Run-time knobs are left out, since kexp sweeps those itself."""
        self.cases: tuple[Case, ...] = problem.cases
        self.size = problem.space.size
        """The number of configs before any constraint."""

    def __contains__(self, config: Mapping[str, Any]) -> bool:
        """Whether the config is one of the space's, and worth a trial on at least one case."""
        config = _as_config(config)
        return config in self._problem.space and self._problem.is_usable(config)

    def cases_for(self, config: Mapping[str, Any]) -> list[Case]:
        """The cases for which the config meets the constraints and the hints."""
        return self._problem.cases_for(_as_config(config))

    def shuffled(self, seed: int) -> Iterator[Config]:
        """Every config that is `in` the space, once, in random order."""
        return self._problem.shuffled(random.Random(seed))


def _as_config(config: Mapping[str, Any]) -> Config:
    return config if isinstance(config, Config) else point(config)
