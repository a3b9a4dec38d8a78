"""The configs that a search has met. Each gets a row, so that what is known of them can be kept in arrays."""

from collections.abc import Iterable, Set
from itertools import islice

import numpy as np

from kexp.core.point import Config
from kexp.core.problem import LISTING_LIMIT
from kexp.search.knobs import Knobs
from kexp.search.search_space import SearchSpace

LISTED_SAMPLE = 2048  # the whole of a typical kernel's space, and a few milliseconds to score
DRAWN_SAMPLE = 256  # in a space too large to list, one usable config may cost thousands of draws


class Pool:
    def __init__(self, space: SearchSpace, seed: int) -> None:
        self._space = space
        self._unseen = space.shuffled(seed)
        self._sample: list[int] = []
        self._sample_size = LISTED_SAMPLE if space.size <= LISTING_LIMIT else DRAWN_SAMPLE
        self._rows: dict[Config, int] = {}
        self._neighbours: dict[int, list[int]] = {}
        self.knobs = Knobs(space.knobs)
        self.configs: list[Config] = []
        self.features = self.knobs.encode([])
        self.allowed = np.empty((0, len(space.cases)), dtype=bool)

    def rows(self, configs: Iterable[Config]) -> list[int]:
        """The row of each config, added if it is new."""
        configs = list(configs)
        if new := [config for config in dict.fromkeys(configs) if config not in self._rows]:
            self._add(new)
        return [self._rows[config] for config in configs]

    def sample(self, taken: Set[int]) -> list[int]:
        """Usable rows outside `taken`, in random order. None are left only when the space is exhausted."""
        while True:
            self._sample = [row for row in self._sample if row not in taken]
            drawn = self.rows(islice(self._unseen, self._sample_size - len(self._sample)))
            if not drawn:
                return self._sample
            self._sample += drawn

    def neighbours(self, row: int) -> list[int]:
        """The usable rows one step from this one."""
        if row not in self._neighbours:
            around = self.knobs.neighbours(self.configs[row])
            self._neighbours[row] = self.rows(config for config in around if config in self._space)
        return self._neighbours[row]

    def _add(self, configs: list[Config]) -> None:
        self._rows.update({config: row for row, config in enumerate(configs, len(self.configs))})
        self.configs += configs
        self.features = np.concatenate([self.features, self.knobs.encode(configs)])
        self.allowed = np.concatenate([self.allowed, [self._allowed(config) for config in configs]])

    def _allowed(self, config: Config) -> list[bool]:
        cases = set(self._space.cases_for(config))
        return [case in cases for case in self._space.cases]
