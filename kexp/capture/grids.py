"""A launch's grid for each config. It is a closure over the program's variables, so only its answers can be saved."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

from kexp.core.point import Config, Point
from kexp.tables.steering import Arguments, Steering, key_value

# The values that a user's space may give a knob that the grid follows: for one or two knobs, and for three.
PROBES = {1: sorted({*range(1, 17), *(2**power for power in range(17))}), 2: [2**power for power in range(15)]}
PROBES[3] = [2**power for power in range(10)]


class _Watched(dict[str, Any]):
    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.update(self.keys() & {name})
        return super().get(name, default)


def grids_of(
    steering: Steering, arguments: Arguments, configs: Sequence[Config]
) -> list[tuple[dict[str, Any], list[int]]]:
    """Each set of values of the knobs that the grid follows, with the grid. The first config's comes first."""
    if not callable(grid := arguments["grid"]):
        return [({}, list(map(int, grid)))]
    knobs = {*steering.constants, *(name for config in configs for name in config)}
    found: dict[Point, list[int]] = {}

    def evaluate(config: Mapping[str, Any]) -> None:
        meta = _Watched(_with_heuristics(steering, {**_defaults(steering), **arguments, **config}))
        sizes = list(map(int, grid(meta)))
        found[Point({name: key_value(meta[name]) for name in sorted(meta.read & knobs)})] = sizes

    evaluate(configs[0])
    for config in configs[1:]:
        with suppress(Exception):  # a trial of that config will say that it has no grid
            evaluate(config)
    for probe in _probes([name for name, value in next(iter(found)).items() if type(value) is int]):
        with suppress(Exception):
            evaluate({**configs[0], **probe})
    evaluate(configs[0])  # some closures also set a descriptor's block
    return [(dict(values), sizes) for values, sizes in found.items()]


def _probes(names: Sequence[str]) -> Iterator[dict[str, int]]:
    for values in product(PROBES.get(len(names), ()), repeat=len(names)):
        yield dict(zip(names, values, strict=True))


def _defaults(steering: Steering) -> dict[str, Any]:
    function = steering.layers[-1].fn
    return dict(zip(reversed(steering.names), reversed(function.__defaults__ or ()), strict=False))


def _with_heuristics(steering: Steering, meta: dict[str, Any]) -> dict[str, Any]:
    for name, heuristic in steering.heuristics.items():
        meta[name] = heuristic(meta)
    return meta
