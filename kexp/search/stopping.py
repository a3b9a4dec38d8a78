"""When a guided search with no budget has done enough.

Its progress is the time of the table that it would give after each config. Where seeds gave a table that the search
can hardly improve, the kernel behaves as it did when they were made, and a short look around them is enough. Otherwise
the ground is unknown, gains come in steps that lie far apart, and the search waits much longer for the next.
"""

import math
from collections.abc import Mapping, Sequence, Set

import numpy as np

from kexp.core.point import Case, Config

WORTHWHILE = 0.01  # of the table's time, as a geometric mean over the cases
SEEDS_HOLD = 0.02  # the most that a search may gain over its seeds, if they are to count as right
SHORT_PATIENCE = 20  # configs without a worthwhile gain
LONG_PATIENCE = 3  # times the square root of the space's size: in a large space, the same wait is weaker evidence
MAX_PATIENCE = 200


class StoppingRule:
    def __init__(self, cases: Sequence[Case], incumbents: Set[Config], seeds: Set[Config], space_size: int) -> None:
        self._columns = {case: column for column, case in enumerate(cases)}
        self._given, self._has_seeds = incumbents | seeds, bool(seeds - incumbents)
        self._logs: dict[Config, np.ndarray] = {}  # each case's log time, in the order in which the configs came
        self._long_patience = min(MAX_PATIENCE, SHORT_PATIENCE + round(LONG_PATIENCE * math.isqrt(space_size)))
        self._allowance: int | None = None

    def note(self, base: Config) -> None:
        if base not in self._logs:
            self._logs[base] = np.full(len(self._columns), np.inf)

    def tell(self, base: Config, times: Mapping[Case, float | None]) -> None:
        self.note(base)
        for case, time_us in times.items():
            self._logs[base][self._columns[case]] = math.log(time_us) if time_us else math.inf
        self._allowance = None

    def allowance(self) -> int:
        """How many configs in all the results so far call for."""
        if self._allowance is None:
            losses = self._losses()
            seeds_hold = self._has_seeds and losses[min(len(self._given), len(losses) - 1)] < SEEDS_HOLD
            self._allowance = self._last_gain(losses) + (SHORT_PATIENCE if seeds_hold else self._long_patience)
        return self._allowance

    def recent_gain(self) -> tuple[int, float]:
        """How many configs came after the last worthwhile gain, and what they gained together."""
        losses = self._losses()
        start = min(self._last_gain(losses), len(losses) - 1)
        return len(self._logs) - start, float(1 - math.exp(-losses[start]))

    def _last_gain(self, losses: np.ndarray) -> int:
        return max(len(self._given), int((losses < WORTHWHILE).argmax()))

    def _losses(self) -> np.ndarray:
        """After each number of configs, from none up, how far the table was from today's. Given ones come first."""
        in_order = sorted(self._logs, key=lambda base: base not in self._given)
        best = np.minimum.accumulate([np.full(len(self._columns), np.inf), *(self._logs[base] for base in in_order)])
        is_solved = np.isfinite(best[-1])
        if not is_solved.any():
            return np.append(np.full(len(best) - 1, np.inf), 0.0)
        losses: np.ndarray = (best[:, is_solved] - best[-1, is_solved]).mean(axis=1)
        return losses
