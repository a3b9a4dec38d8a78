"""Yuen's trimmed t interval, on which the finals and `kexp compare` both rest."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

CONFIDENCE = 0.99  # so strict because a challenger is the luckiest of several, and a comparison has many cases
TRIMMED = 10  # one sample in this many is cut from each end, so that one stall does not make everything unsure


class TrimmedMean(NamedTuple):
    value: float
    squared_error: float
    kept: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> "TrimmedMean":
        ordered, cut = sorted(samples), len(samples) // TRIMMED
        kept = ordered[cut : len(ordered) - cut]
        winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
        return cls(fmean(kept), variance(winsorised) * (len(ordered) - 1) / (len(kept) * (len(kept) - 1)), len(kept))


def margin(*means: TrimmedMean) -> float:
    """Half the width of the interval around one mean, or around the difference of two."""
    from scipy.special import stdtrit  # it takes a quarter of a second, which most commands need not wait for

    total = sum(mean.squared_error for mean in means)
    if total < 1e-30:
        return 0.0
    freedom = total**2 / sum(mean.squared_error**2 / (mean.kept - 1) for mean in means)  # Welch and Satterthwaite
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(total)
