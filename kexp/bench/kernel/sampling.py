"""How many samples a config deserves. Plain numbers in, plain numbers out."""

import math
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

BEHIND = 1.15  # times the leader's time; steady load alone can slow the clock by 12%
CLOSE = 1.02  # only a contender's time is worth narrowing down
MIN_SAMPLES = 3
MAX_SAMPLES = 24
PRECISION = 0.005  # enough to pick finalists, who are timed again
PATIENCE_US = 50_000  # a kernel this slow is not noisy, and the interpreter's times mean little

Rounds = Sequence[Sequence[float]]
"""Each round holds one sample of every draw."""


class Reading(NamedTuple):
    time_us: float
    first_draw_us: float


NO_LEADER = Reading(math.inf, math.inf)


def read(rounds: Rounds) -> Reading:
    """The mean over draws of each draw's median: draws differ for real, and repeats only by accident."""
    medians = [median(repeats) for repeats in zip(*rounds, strict=True)]
    return Reading(fmean(medians), medians[0])


def average(rounds: Rounds, takes_mean: bool) -> float:
    return fmean(map(fmean, rounds)) if takes_mean else read(rounds).time_us


def is_behind(first_sample_us: float, leader: Reading) -> bool:
    """Whether one sample of the first draw already rules a config out. Most configs end here."""
    return first_sample_us > BEHIND * max(leader)


def is_enough(rounds: Rounds, leader: Reading) -> bool:
    samples = sum(map(len, rounds))
    if sum(map(sum, rounds)) > PATIENCE_US or samples >= MAX_SAMPLES:
        return True
    if samples < MIN_SAMPLES:
        return False
    return read(rounds).time_us > CLOSE * leader.time_us or (len(rounds) > 1 and _relative_error(rounds) <= PRECISION)


def _relative_error(rounds: Rounds) -> float:
    totals = [sum(times) for times in rounds]
    middle = median(totals)
    spread = 1.48 * median(abs(total - middle) for total in totals)  # a standard deviation that one stall cannot move
    return spread / middle / math.sqrt(len(totals))
