"""The strategy `list`, which tries the configs that it is given, in order."""

from collections.abc import Iterable, Mapping, Set
from itertools import islice

from kexp.core.point import Case, Config
from kexp.search.search_space import SearchSpace


class Listed:
    def __init__(self, configs: Iterable[Config]) -> None:
        self._configs = iter(configs)

    def ask(self, count: int, tried: Set[Config]) -> list[Config]:
        return list(islice((config for config in self._configs if config not in tried), count))

    def tell(self, config: Config, times: Mapping[Case, float | None]) -> None:
        """A list has nothing to learn."""


def _usable(space: SearchSpace, seed: int, configs: Iterable[Config] = ()) -> Listed:
    return Listed(dict.fromkeys(filter(space.cases_for, configs)))


Strategy = _usable
