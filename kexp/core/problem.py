"""A search problem: a space, the cases that its configs serve, and the values that its constraints may name."""

import random
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kexp.core.constraints import Constraint
from kexp.core.errors import InputError
from kexp.core.point import Case, Config
from kexp.core.space import Space

LISTING_LIMIT = 200_000  # larger spaces are sampled and never listed
MAX_MISSES = 100_000  # draws in a row that find nothing new before sampling gives up: about a second


@dataclass(frozen=True)
class Problem:
    space: Space
    cases: tuple[Case, ...]
    context: Mapping[str, Any] = field(default_factory=dict)
    """The kernel's settings, the model's shapes and the `hardware.` figures."""
    only: Mapping[Config, Collection[Case]] | None = None
    """The cases that each config may run on, where something other than a constraint decides that."""

    def validate(self) -> None:
        """Refuse a constraint with an unknown name, and a space of which no config is left."""
        known = {*self.space.knobs, *self.context, *(axis for case in self.cases for axis in case)}
        for constraint in self.space.constraints:
            constraint.check_names(known)
        if next(self.shuffled(random.Random(0)), None) is None:
            rules = "; ".join(constraint.text for constraint in self.space.constraints)
            raise InputError(f"the space is empty: no config meets the constraints on any case ({rules})")

    def allows(self, config: Config, case: Case) -> bool:
        if self.only is not None and case not in self.only.get(config, ()):
            return False
        values = {**self.context, **case, **config}
        return all(constraint.holds(values) for constraint in self.space.constraints)

    def cases_for(self, config: Config) -> list[Case]:
        if self._case_free is None:
            return [case for case in self.cases if self.allows(config, case)]
        return list(self.cases) if self.is_usable(config) else []

    def is_usable(self, config: Config) -> bool:
        """Whether at least one case can run this config."""
        if self._case_free is None:
            return any(self.allows(config, case) for case in self.cases)
        values = {**self.context, **config}
        return all(constraint.holds(values) for constraint in self._case_free)

    def shuffled(self, rng: random.Random) -> Iterator[Config]:
        """Usable configs in random order, each once."""
        if self.space.size <= LISTING_LIMIT:
            indices = rng.sample(range(self.space.size), self.space.size)
            yield from filter(self.is_usable, map(self.space.at, indices))
            return
        seen, misses = set(), 0
        while misses < MAX_MISSES:
            config = self.space.at(rng.randrange(self.space.size))
            if config in seen or not self.is_usable(config):
                misses += 1
            else:
                seen.add(config)
                misses = 0
                yield config

    @cached_property
    def _case_free(self) -> tuple[Constraint, ...] | None:
        """The constraints, if one evaluation of them answers for every case."""
        axes = {axis for case in self.cases for axis in case}
        if self.only is not None or any(constraint.names & axes for constraint in self.space.constraints):
            return None
        return self.space.constraints
