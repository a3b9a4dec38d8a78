"""The geometry of a job's cases. A config's standing changes little from one case to its neighbour."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kexp.core.point import Case, is_number

REACH = 2  # a case says something of those that are at most this many steps away
FAR = 10**6  # the steps between cases that say nothing of each other


class CaseGrid:
    """A step leads to the next size on an axis, and at most doubles it. Labels, such as dtypes, lie far apart."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self._places = np.zeros((len(cases), len(cases[0])), dtype=np.int64)
        for column, axis in enumerate(cases[0]):
            places = _places(list(dict.fromkeys(case[axis] for case in cases)))
            self._places[:, column] = [places[case[axis]] for case in cases]

    def steps(self, rows: NDArray[np.intp], columns: NDArray[np.intp]) -> NDArray[np.int64]:
        """The steps along the axes from each of some cases to each of some others."""
        steps: NDArray[np.int64] = np.abs(self._places[rows, None] - self._places[None, columns]).sum(axis=-1)
        return steps

    def fill(self, values: NDArray[np.float64], is_wanted: NDArray[np.bool_]) -> NDArray[np.float64]:
        """One config's values by case, where each wanted one that is NaN takes that of the nearest known case."""
        known, gaps = np.flatnonzero(~np.isnan(values)), np.flatnonzero(np.isnan(values) & is_wanted)
        if not len(known) or not len(gaps):
            return values
        steps, filled = self.steps(gaps, known), values.copy()
        filled[gaps] = np.where(steps.min(axis=1) < FAR, values[known[steps.argmin(axis=1)]], np.nan)
        return filled


def _places(values: list[Any]) -> dict[Any, int]:
    if not all(map(is_number, values)):
        return {value: number * FAR for number, value in enumerate(values)}
    sizes = sorted(values)
    gaps = [math.ceil(math.log2(high / low)) if low > 0 else FAR for low, high in pairwise(sizes)]
    return dict(zip(sizes, accumulate((gap if gap <= REACH else FAR for gap in gaps), initial=0), strict=True))
