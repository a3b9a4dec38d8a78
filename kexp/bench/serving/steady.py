"""Which of a server's rounds at one load count.

Engines compile kernels and capture graphs while they serve, at the first batch of each new size. That slows the first
rounds at every load, and now and then a later one. A round's pace is its mean latency, which a stall raises whether or
not requests arrive at a fixed rate.
"""

from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

STALL = 1.2  # times the usual pace
STILL_WARMING = 1.05  # a round that beats all before it by this much
MOST_EXTRA_ROUNDS = 6


class Choice(NamedTuple):
    kept: list[int]
    stalled: list[int]
    """The rounds that were slow after the server had been steady. Those before that are its warm-up."""
    has_settled: bool


def choose(paces: Sequence[float], first_new: int, count: int, warmup_rounds: int) -> Choice | None:
    """The `count` rounds to keep of those from `first_new` on, or None if another round is needed."""
    candidates = range(max(first_new, warmup_rounds), len(paces))
    if len(candidates) < count:
        return None
    limit = STALL * median_low(paces[warmup_rounds:])
    steady = [index for index in candidates if paces[index] <= limit]
    is_warming = not first_new and warmup_rounds and STILL_WARMING * paces[-1] < min(paces[:-1])
    if len(steady) >= count and not is_warming:
        since = first_new or steady[0]
        return Choice(steady[-count:], [index for index in candidates if index >= since and index not in steady], True)
    return Choice(list(candidates[-count:]), [], False) if len(candidates) >= count + MOST_EXTRA_ROUNDS else None
