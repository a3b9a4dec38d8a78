"""The strategy for a server's levers, where each trial costs a start. Only the trials' times go in.

Levers are tried on top of the best config so far, as many at once as can start together, and so the search can be cut
short at any point. It keeps no state but the times, so a resumed search goes on where it stopped.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from itertools import islice
from statistics import fmean
from typing import Any

from kexp.core.point import Case, Config, Point
from kexp.core.serving import is_max_rate
from kexp.search.interface import SearchSpace

BEHIND = 1.01  # a server that is further behind today's at any load is slower

Times = Mapping[Config, Mapping[Case, float | None]]
"""A time is None where the config failed, or broke a limit."""


class Strategy:
    """Today's config has each knob's first value. The knobs, and their other values, are in the order of promise.

    The values of the `live` knobs come first, since today's server can try them all, and the next starts build on that.
    """

    def __init__(self, space: SearchSpace, seed: int, live: Sequence[str] = ()) -> None:
        self._space, self._times = space, dict[Config, Mapping[Case, float | None]]()
        self._today = Point({knob: values[0] for knob, values in space.knobs.items()})
        self._live = [Point(self._today | {knob: value}) for knob in live for value in space.knobs[knob][1:]]

    def ask(self, count: int, tried: Set[Config]) -> list[Config]:
        if live := [config for config in self._live if config not in tried]:
            return live[:count]
        if (self._times or self._live) and any(config not in self._times for config in tried):
            return []  # the next starts build on all of these
        new = (config for config in dict.fromkeys(self._proposals(tried)) if config not in tried)
        return list(islice(new, count))

    def tell(self, config: Config, times: Mapping[Case, float | None]) -> None:
        self._times[config] = times

    def _proposals(self, tried: Set[Config]) -> Iterator[Config]:
        """Yields the best config with the other winners, with its levers' other values, and with each other lever.

        Then comes the best config without each of its changes, since a later one may have made an earlier one needless.
        Last, it gets each change that made no difference to a slower config, since it may help a faster one.
        """
        leader = best(self._times, self._today, self._space.cases)
        changed = changes(leader, self._today)
        winners = {knob: value for knob, value in self._winners() if knob not in changed}
        yield Point(leader | winners)
        if winners and Point(leader | winners) in self._times:  # they did not add up, though some of them may
            yield from (Point(leader | {knob: value}) for knob, value in winners.items())
        moves = [
            ((knob not in changed, place), knob, value)
            for knob, values in self._space.knobs.items()
            for place, value in enumerate(values[1:])
        ]
        for _, knob, value in sorted(moves, key=lambda move: move[0]):
            if not any(config[knob] == value for config in tried):
                yield Point(leader | {knob: value})
        yield from (Point(leader | {knob: self._today[knob]}) for knob in changed)
        yield from (Point(leader | {knob: value}) for knob, value in self._ties() if knob not in changed)

    def _winners(self) -> Iterator[tuple[str, Any]]:
        """Yields the changes that beat the same config without them, the fastest config's last."""
        for knob, config, without in self._pairs():
            if best({one: self._times[one] for one in (without, config)}, without, self._space.cases) == config:
                yield knob, config[knob]

    def _ties(self) -> list[tuple[str, Any]]:
        """Returns the changes that have been tried once, and then slowed no load by more than the noise."""
        tries, bar = Counter(item for config in self._times for item in config.items()), worth(self._space.cases)
        return [
            (knob, config[knob])
            for knob, config, without in self._pairs()
            if tries[knob, config[knob]] == 1 and _is_within(bar, self._times[config], self._times[without])
        ]

    def _pairs(self) -> Iterator[tuple[str, Config, Config]]:
        """Yields each knob, with a config that changes it and the same config without that. The fastest come last."""
        cases = self._space.cases
        for config in sorted(self._times, key=lambda one: _cost(self._times, one, self._today, cases), reverse=True):
            for knob in changes(config, self._today):
                if (without := Point(config | {knob: self._today[knob]})) in self._times:
                    yield knob, config, without


def best(times: Times, today: Config, cases: Sequence[Case]) -> Config:
    """Returns the config that meets the limits at the most loads, and is then the fastest for its number of changes.

    One that is slower than today's at any load is out.
    """
    sound = (one for one in times if _is_within(BEHIND, times[one], times.get(today, {})))
    return min(sound, key=lambda config: _cost(times, config, today, cases), default=today)


def worth(cases: Iterable[Case]) -> float:
    """Returns what a change must gain to earn its place in the command. The highest rate is known less exactly."""
    return 1.15 if any(map(is_max_rate, cases)) else 1.03


def _is_within(factor: float, own: Mapping[Case, float | None], other: Mapping[Case, float | None]) -> bool:
    return all((own.get(case) or math.inf) <= factor * time for case, time in other.items() if time)


def _cost(times: Times, config: Config, today: Config, cases: Sequence[Case]) -> tuple[int, float]:
    logs = [math.log(time) for case in cases if (time := times[config].get(case))]
    return -len(logs), fmean(logs or [0]) + len(changes(config, today)) * math.log(worth(cases))


def changes(config: Config, today: Config) -> list[str]:
    return [knob for knob in config if config[knob] != today[knob]]
