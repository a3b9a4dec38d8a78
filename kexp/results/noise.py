"""Whether two sets of samples, taken in different runs, differ by more than their noise."""

import math
from collections.abc import Sequence
from enum import StrEnum
from statistics import fmean, variance
from typing import NamedTuple

CONFIDENCE = 0.99
BETWEEN_RUNS = 0.01  # where buffers lie, and how warm the card is, move every sample of a run alike by about this much
MIN_SAMPLES = 3
MEDIAN_ERROR = 1.25  # times a mean's: the times compared are medians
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
    """Around the ratio of the two times, by Yuen's test on the samples' logarithms. None if they are too few."""
    from scipy.special import stdtrit  # a quarter of a second, which `kexp compare --help` need not wait for

    if min(len(before), len(after)) < MIN_SAMPLES:
        return None
    sides = [_squared_error(samples) for samples in (before, after)]
    total = sum(error for error, _ in sides)
    freedom = total**2 / sum(error**2 / (kept - 1) for error, kept in sides) if total > 1e-30 else 1
    scatter = max(math.sqrt(error * kept) for error, kept in sides)
    between_runs = max(BETWEEN_RUNS, CPU_WANDER * scatter * on_cpu)
    margin = math.hypot(float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * MEDIAN_ERROR * math.sqrt(total), between_runs)
    return Interval(ratio * math.exp(-margin), ratio * math.exp(margin))


def judge(ratio: float, bounds: Interval | None, threshold: float) -> Change:
    """A change must be both certain and past the threshold."""
    if bounds is None:
        return Change.UNSURE
    if bounds.low > 1 and ratio > 1 + threshold:
        return Change.SLOWER
    if bounds.high < 1 and ratio < 1 / (1 + threshold):
        return Change.FASTER
    slack = 1 + max(threshold, 2 * BETWEEN_RUNS)
    return Change.SAME if 1 / slack <= bounds.low and bounds.high <= slack else Change.UNSURE


def _squared_error(samples: Sequence[float]) -> tuple[float, int]:
    """Of the mean without a tenth at each end, so that one stall does not make everything unsure; and how many stay."""
    logs, cut = sorted(map(math.log, samples)), len(samples) // 10
    kept = logs[cut : len(logs) - cut]
    winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
    return variance(winsorised, fmean(winsorised)) * (len(logs) - 1) / (len(kept) * (len(kept) - 1)), len(kept)
