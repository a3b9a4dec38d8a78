"""How many configs should be under way at once: enough to keep the GPU busy, and no more.

One that queues for the timer was chosen without the results of all those ahead of it, which costs the search quality.
"""

import math
from collections import deque
from typing import NamedTuple

IN_HAND = 3  # one being timed, and two ready for their turn
RECENT = 16  # the first configs also wait for start-up, so old ones must drop out


class ConfigDurations(NamedTuple):
    compiling_s: float
    timing_s: float


class PipelineDepth:
    def __init__(self, compilers: int) -> None:
        self._compilers = compilers
        self._recent: deque[ConfigDurations] = deque(maxlen=RECENT)

    def note(self, durations: ConfigDurations) -> None:
        self._recent.append(durations)

    @property
    def capacity(self) -> int:
        """As many must be compiling as the GPU times during a slow compile, or the search ends waiting for one."""
        compiling_s = max((durations.compiling_s for durations in self._recent), default=0)
        timing_s = sum(durations.timing_s for durations in self._recent)
        needed = math.ceil(len(self._recent) * compiling_s / timing_s) if timing_s else self._compilers
        return min(self._compilers, needed) + IN_HAND
