"""The geometry of a space, from its values alone: where a config lies, and which configs are one step from it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kexp.core.point import Config, Point, is_number, typed

Floats = NDArray[np.float64]

ABSENT = object()  # the value of a knob that a config lacks
STRIDE = 4  # a long knob also moves by powers of this, or a million values would take a million steps
MAX_SPAN = 8  # and its ends count as only this many steps apart, so that such a move is still a short one


class Knob:
    """One knob's values: numbers, which have an order, and labels, which are only the same or different."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._numbers: Sequence[float]
        if isinstance(values, range):
            self._numbers, self._labels = values if values.step > 0 else values[::-1], []
        else:
            self._numbers = sorted(filter(is_number, values))
            self._labels = [value for value in values if not is_number(value)]
        self._levels: dict[Any, int] = {}
        self.span = min(len(self._numbers) - 1, MAX_SPAN)

    def position(self, value: Any) -> float:
        """A value's position from 0 to 1 by rank, which suits powers of two and counts. Labels take the middle."""
        if not is_number(value) or len(self._numbers) < 2:
            return 0.5
        below, above = self._around(value)
        return (below + above) / 2 / (len(self._numbers) - 1)

    def level(self, value: Any) -> int:
        """A number that only equal values share."""
        return self._levels.setdefault(typed(value), len(self._levels))

    def steps(self, value: Any) -> list[Any]:
        """The values one step away: every other label, and the numbers on either side."""
        count = len(self._numbers)
        below, above = self._around(value) if is_number(value) else (count // 2, count // 2 + 1)
        ranks, stride = [below, above], STRIDE
        while stride * STRIDE <= count:
            ranks += [below + 1 - stride, above - 1 + stride]
            stride *= STRIDE
        numbers = [self._numbers[rank] for rank in ranks if 0 <= rank < count]
        return numbers + [label for label in self._labels if typed(label) != typed(value)]

    def _around(self, number: float) -> tuple[int, int]:
        """The ranks next below and next above a number, which need not be one of the knob's."""
        return bisect_left(self._numbers, number) - 1, bisect_right(self._numbers, number)


class Knobs:
    def __init__(self, knobs: Mapping[str, Sequence[Any]]) -> None:
        self._knobs = {name: Knob(values) for name, values in knobs.items()}

    def encode(self, configs: Sequence[Config]) -> Floats:
        """An array [config, knob, 2] of positions and levels."""
        features = np.empty((len(configs), len(self._knobs), 2))
        for column, (name, knob) in enumerate(self._knobs.items()):
            values = [config.get(name, ABSENT) for config in configs]
            features[:, column, 0] = [knob.position(value) for value in values]
            features[:, column, 1] = [knob.level(value) for value in values]
        return features

    def distance(self, left: Floats, right: Floats) -> Floats:
        """The steps between each pair of encoded configs."""
        total = np.zeros((len(left), len(right)))
        for column, knob in enumerate(self._knobs.values()):
            positions, levels = (np.subtract.outer(left[:, column, part], right[:, column, part]) for part in (0, 1))
            total += np.maximum(np.rint(abs(positions) * knob.span), levels != 0)
        return total

    def neighbours(self, config: Config) -> Iterator[Config]:
        """The configs that differ by one step of one knob, whether or not the space allows them."""
        for name, knob in self._knobs.items():
            if name in config:
                yield from (Point({**config, name: value}) for value in knob.steps(config[name]))
