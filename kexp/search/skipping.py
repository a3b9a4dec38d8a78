"""Which cases a guided search times a config on. Most of a GPU's time would go to pairs that cannot win.

A config starts on the cases where it is expected to do well, or on a few spread over the grid if nothing is known yet.
From each case where it is among the leaders, or is catching up, it moves on to the neighbours. So a wrong expectation
is corrected by measurements, and a case is left out only where the nearest one measured is far behind.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from kexp.core.point import Case, Config
from kexp.search.case_grid import FAR, REACH, CaseGrid

LEADERS = 4  # as many as the finals take
NEAR, LEVEL = 0.92, 0.99  # of the best speed: below the first a config is no leader, and above the second it always is
CATCHING_UP = 1.05  # the gain in relative speed, from one measured case to the next, that is worth following
OUT_OF_REACH = 0.8  # a config that is catching up from further behind would not arrive within a few steps
MIN_CASES = 8  # with fewer there is little to save, and each skipped pair is much of what is known


class PairFilter:
    def __init__(self, cases: Sequence[Case]) -> None:
        self._cases, self._grid = cases, CaseGrid(cases)
        self._columns = {case: column for column, case in enumerate(cases)}
        self._speeds: dict[Config, np.ndarray] = {}  # by case: 1/time, 0 for a failure, NaN for no trial
        self._leading = np.zeros(len(cases))
        self._bar = np.full(len(cases), NEAR)  # the relative speed that puts a config among a case's leaders

    def tell(self, config: Config, times: Mapping[Case, float | None]) -> None:
        speeds = self._speeds.setdefault(config, np.full(len(self._cases), np.nan))
        for case, time_us in times.items():
            speeds[self._columns[case]] = 1 / time_us if time_us else 0
        ranked = np.sort(np.nan_to_num(list(self._speeds.values())), axis=0)[::-1]
        self._leading = ranked[0]
        if len(ranked) >= LEADERS:
            self._bar = np.clip(ranked[LEADERS - 1] / np.where(self._leading, self._leading, 1), NEAR, LEVEL)

    def select(self, config: Config, cases: Sequence[Case], expected: Mapping[Case, float] | None) -> list[Case]:
        """Those of the config's untried cases to time next. `expected` has speeds relative to each case's leader."""
        if len(self._cases) < MIN_CASES or not cases:
            return list(cases)
        untried = np.array([self._columns[case] for case in cases])
        if config in self._speeds:
            chosen = self._next(self._speeds[config], untried)
        elif expected is None:
            chosen = self._spread(untried)
        else:
            hopes = np.array([expected[case] for case in cases])
            is_hopeful = (hopes >= self._bar[untried]) | (hopes == hopes.max()) | (self._leading[untried] == 0)
            chosen = np.isin(untried, untried[is_hopeful][self._spread(untried[is_hopeful])])
        return [case for case, is_chosen in zip(cases, chosen, strict=True) if is_chosen]

    def _spread(self, untried: np.ndarray) -> np.ndarray:
        """So few cases that each of the others is within reach of one."""
        within, chosen = self._grid.steps(untried, untried) <= REACH, np.zeros(len(untried), dtype=bool)
        while (uncovered := ~within[:, chosen].any(axis=1)).any():
            chosen[within[uncovered].sum(axis=0).argmax()] = True
        return chosen

    def _next(self, speeds: np.ndarray, untried: np.ndarray) -> np.ndarray:
        tried = np.flatnonzero(~np.isnan(speeds))
        relative = speeds[tried] / np.where(self._leading[tried], self._leading[tried], 1)
        steps, between = self._grid.steps(untried, tried), self._grid.steps(tried, tried)
        nearest = steps.argmin(axis=1)
        # The tried cases that lie just behind the nearest one, as seen from each untried case.
        is_behind = (steps == steps.min(axis=1, keepdims=True) + between[nearest]) & (between[nearest] > 0)
        behind = np.where(is_behind, between[nearest], FAR).argmin(axis=1)
        is_catching_up = is_behind.any(axis=1) & (
            relative[nearest] > np.maximum(CATCHING_UP * relative[behind], OUT_OF_REACH)
        )
        is_beside_a_good_one = ((steps <= REACH) & (relative >= self._bar[tried])).any(axis=1)
        is_unknown = (steps.min(axis=1) >= FAR) | (self._leading[untried] == 0)
        chosen: np.ndarray = is_beside_a_good_one | (is_catching_up & (steps.min(axis=1) <= REACH)) | is_unknown
        return chosen
