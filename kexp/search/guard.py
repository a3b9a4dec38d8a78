"""A user's strategy, kept to the rules that the runner relies on."""

from collections.abc import Callable, Mapping, Set
from typing import Any

from kexp.core import events
from kexp.core.errors import InputError, suggest
from kexp.core.plugins import running_code_of
from kexp.core.point import Case, Config, Point, flatten, format_pairs, point
from kexp.core.problem import Problem
from kexp.search.search_space import SearchSpace

MAX_USELESS = 1000  # proposals in a row that were tried before or that no case can run


class _Tried(frozenset[Config]):
    def __contains__(self, config: object) -> bool:
        """A plain dict may be looked for too."""
        return super().__contains__(point(config) if isinstance(config, Mapping) else config)


class GuardedStrategy:
    """Every proposal gets one `tell`. A repeat and a config that no case can run get theirs for free."""

    def __init__(self, source: str, make: Callable[[SearchSpace, int], Any], problem: Problem, seed: int) -> None:
        self._source, self._problem, self._space = source, problem, SearchSpace(problem)
        self._times: dict[Config, Mapping[Case, float | None]] = {}
        self._repeats_waiting: list[Config] = []
        self._useless = 0
        self._untried = self._space.shuffled(seed)
        self._next_untried = next(self._untried, None)
        with running_code_of(source):
            self._strategy = make(self._space, seed)
        for method in ("ask", "tell"):
            if not callable(getattr(self._strategy, method, None)):
                raise InputError(
                    f"the class Strategy in {source} must have the methods ask and tell; it lacks {method}"
                )

    def ask(self, count: int, tried: Set[Config]) -> list[Config]:
        chosen: list[Config] = []
        while len(chosen) < count and self._useless < MAX_USELESS and self._has_untried({*tried, *chosen}):
            with running_code_of(self._source):
                answer = self._strategy.ask(count - len(chosen), _Tried({*tried, *chosen}))
                proposals = [answer] if isinstance(answer, Mapping) else list(answer or ())
            if len(proposals) > count - len(chosen):
                raise InputError(
                    f"ask() in {self._source} returned {len(proposals)} configs, and count was {count - len(chosen)}"
                )
            is_waiting = not proposals
            for config in map(self._checked, proposals):
                self._useless += 1
                if config in self._times or config not in self._space:
                    self._pass_on(config, self._times.get(config, {}))
                elif config in tried or config in chosen:
                    self._repeats_waiting.append(config)
                    is_waiting = True  # it will learn more from a result than from being asked again
                else:
                    chosen.append(config)
                    self._useless = 0
            if is_waiting:
                break
        if self._useless >= MAX_USELESS:
            events.note(f"the search ends, because {self._source} proposed nothing new {MAX_USELESS:,} times in a row")
        return chosen

    def tell(self, config: Config, times: Mapping[Case, float | None]) -> None:
        self._times[config] = times
        for _ in range(1 + self._repeats_waiting.count(config)):
            self._pass_on(config, times)
        self._repeats_waiting = [other for other in self._repeats_waiting if other != config]

    def _has_untried(self, tried: Set[Config]) -> bool:
        """A sampler cannot tell that the space is exhausted, and would go on proposing repeats."""
        while self._next_untried in tried:
            self._next_untried = next(self._untried, None)
        return self._next_untried is not None

    def _pass_on(self, config: Config, times: Mapping[Case, float | None]) -> None:
        with running_code_of(self._source):
            self._strategy.tell(config, dict(times))

    def _checked(self, proposal: object) -> Config:
        """The proposal as a config of the space. Knobs of other branches are dropped, as a sampler sets them all."""
        where, space = f"ask() in {self._source}", self._problem.space
        if not isinstance(proposal, Mapping):
            raise InputError(f"{where} must return a list of dicts; the list held {proposal!r:.80}")
        given = point(flatten(proposal))
        for name, value in given.items():
            if name not in space.knobs:
                raise InputError(f"{where} proposed '{name}', which is not a knob. {suggest(name, space.knobs)}")
            if value not in space.knobs[name]:
                raise InputError(f"{where} proposed {name}={value!r}, which is not one of that knob's values")
        if not space.is_whole(config := space.narrow(given)):
            raise InputError(f"{where} must set every knob; it proposed only {format_pairs(given)}")
        # The space's own values take the place of equal ones, such as NumPy's, which JSON and Triton would refuse.
        return Point(
            {
                name: value if type(value) in (bool, int) else space.knobs[name][space.knobs[name].index(value)]
                for name, value in config.items()
            }
        )
