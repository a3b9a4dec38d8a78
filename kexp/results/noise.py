"""Whether two sets of samples, taken in different runs, differ by more than their noise."""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from kexp.intervals import TrimmedMean, margin

BETWEEN_RUNS = 0.01  # where buffers lie, and how warm the card is, move every sample of a run alike by about this much
MIN_SAMPLES = 3
MEDIAN_ERROR = 1.25  # times a mean's: the times compared are medians
LARGE = 1.5  # no scatter excuses a ratio past this
LARGE_UNSAMPLED = 1.1  # with too few rounds to know the scatter, a GPU's is taken to be under this
CPU_WANDER = 10  # times the scatter within a run: by this much, other work moves a CPU's time between runs


class Change(StrEnum):
    FASTER = "faster"
    SLOWER = "slower"
    SAME = "same"
    UNSURE = "unsure"


class Interval(NamedTuple):
    low: float
    high: float


def interval(ratio: float, before: Sequence[float], after: Sequence[float], on_cpu: bool = False) -> Interval | None:
    """The interval around the ratio of two times, from their samples' logarithms. None if the samples are too few."""
    if min(len(before), len(after)) < MIN_SAMPLES:
        return None
    sides = [TrimmedMean.of(list(map(math.log, samples))) for samples in (before, after)]
    scatter = max(math.sqrt(side.squared_error * side.kept) for side in sides)
    width = math.hypot(MEDIAN_ERROR * margin(*sides), max(BETWEEN_RUNS, CPU_WANDER * scatter * on_cpu))
    return Interval(ratio * math.exp(-width), ratio * math.exp(width))


def judge(ratio: float, bounds: Interval | None, threshold: float, on_cpu: bool = False) -> Change:
    """A change must be past the threshold, and either certain or too large to be passed as noise."""
    large = max(1 + threshold, LARGE_UNSAMPLED if bounds is None and not on_cpu else LARGE)
    if not 1 / large <= ratio <= large:
        return Change.SLOWER if ratio > 1 else Change.FASTER
    if bounds is None:
        return Change.UNSURE
    if bounds.low > 1 and ratio > 1 + threshold:
        return Change.SLOWER
    if bounds.high < 1 and ratio < 1 / (1 + threshold):
        return Change.FASTER
    slack = 1 + max(threshold, 2 * BETWEEN_RUNS)
    return Change.SAME if 1 / slack <= bounds.low and bounds.high <= slack else Change.UNSURE
