"""Decides whether one config is faster than another. Plain numbers go in.

There is one test. A gain is proved when it exceeds the 99% margin of Yuen's trimmed t interval on the logarithms of the
samples, combined with the bias that no number of samples can reveal. It stops a race, judges a race, and compares runs.
"""

import math
from collections.abc import Sequence
from enum import StrEnum
from statistics import fmean
from typing import NamedTuple

from kexp.core.point import Point
from kexp.core.trial import Gain, Trial

CONFIDENCE = 0.99  # so strict because a challenger is the luckiest of several, and a comparison has many cases
TRIMMED = 10  # one sample in this many is cut from each end, so that one stall does not make everything unsure
FIRST_LOOK = 5  # a kernel's race can stop after this many rounds
FIRST_LOOK_T = 4.605  # Student's t for five rounds. Keeping it for later ones makes up for looking after each.
USUAL_ROUNDS = 10  # a race that goes on after these is judged as a LONG_RACE
UNSAMPLED_LEAD = 1.05  # the lead that displaces an incumbent on search times alone, which are taken minutes apart

THRESHOLD = 0.03  # the least change between two runs that counts, unless the user gives another
MIN_SAMPLES = 3
MEDIAN_ERROR = 1.25  # the standard error of a median over that of a mean: runs are compared by their medians
LARGE = 1.5  # no scatter excuses a ratio past this
LARGE_UNSAMPLED = 1.1  # with too few rounds to know the scatter, a GPU's is taken to be under this
LARGE_ON_CPU = 5  # a run that shares its core with a few other processes takes so many times as long
CPU_WANDER = 10  # other work moves a CPU's time between runs by this many times the scatter within a run


class Noise(NamedTuple):
    """What is known of a kind of measurement before any sample is taken, as ratios."""

    bias: float
    """How far two equal configs may differ in every round alike."""
    negligible: float
    """A rival that cannot gain more than this is not worth more rounds."""


KERNEL = Noise(1.005, 1.005)  # the input samples differ, and so do the addresses of the buffers
LONG_RACE = KERNEL._replace(negligible=1.03)  # the rounds beyond the usual ones are not spent on a near tie
SERVER = Noise(1.02, 1.05)  # the least, however well its starts agree: `start_bias` measures it
BETWEEN_RUNS = Noise(1.01, 1.02)  # the GPU's temperature differs too

START_MARGIN = "start_margin"  # the metric in which a server's finals record their bias, less 1
START_CONFIDENCE = 0.95  # one-sided, and lower than that of the rounds, since each start takes minutes
HOPE = 1.3  # two more starts, however alike, cannot bring the bias under this many of the present deviation
UNMEASURED_STARTS = 1.2  # where there was no second start: two of a small model have differed by 17%


class Timing(NamedTuple):
    """One rival's time, and the samples that it comes from."""

    time: float
    samples: Sequence[float]

    @classmethod
    def of(cls, trial: Trial) -> "Timing":
        return cls(trial.time, trial.samples_us)


class Change(StrEnum):
    FASTER = "faster"
    SLOWER = "slower"
    SAME = "same"
    UNSURE = "unsure"


class TrimmedMean(NamedTuple):
    value: float
    squared_error: float
    kept: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> "TrimmedMean":
        ordered, cut = sorted(samples), len(samples) // TRIMMED
        kept = ordered[cut : len(ordered) - cut]
        winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
        return cls(fmean(kept), _variance(winsorised) * (len(ordered) - 1) / (len(kept) * (len(kept) - 1)), len(kept))


def paired_gain(before: Sequence[float], after: Sequence[float], t: float | None = None) -> Gain:
    """Returns before over after, from rounds in which both were timed. Pairing the rounds cancels drift."""
    mean = TrimmedMean.of([math.log(old / new) for old, new in zip(before, after, strict=True)])
    width = _margin(mean) if t is None else t * math.sqrt(mean.squared_error)
    return Gain(*(round(math.exp(mean.value + side * width), 4) for side in (0, -1, 1)))


def is_proved(gain: Gain, noise: Noise) -> bool:
    """Returns whether the gain exceeds the sampling error and the bias."""
    return with_bias(gain, noise.bias).low > 1


def winner(rivals: Sequence[Timing], incumbent: int | None, noise: Noise, t: float | None = None) -> int:
    """Returns the index of the fastest rival if its gain over the incumbent is proved, and else the incumbent's."""
    fastest = min(range(len(rivals)), key=lambda index: rivals[index].time)
    if incumbent is None or incumbent == fastest:
        return fastest
    gain = paired_gain(rivals[incumbent].samples, rivals[fastest].samples, t)
    return fastest if is_proved(gain, noise) else incumbent


def is_settled(rivals: Sequence[Timing], incumbent: int | None, noise: Noise, t: float | None = None) -> bool:
    """Returns whether more rounds are pointless, because no rival could be notably faster than today's winner."""
    best = rivals[winner(rivals, incumbent, noise, t)]
    others = (rival for rival in rivals if rival is not best)
    return all(paired_gain(best.samples, other.samples, t).high < noise.negligible for other in others)


def with_bias(gain: Gain, bias: float) -> Gain:
    """Widens the gain's interval by a bias. That is independent of the sampling error, so the two add in quadrature."""
    width = math.exp(math.hypot(math.log(gain.high / gain.ratio), math.log(bias)))
    return Gain(gain.ratio, gain.ratio / width, gain.ratio * width)


def start_bias(starts: Sequence[Sequence[float]], least: float = SERVER.bias) -> float:
    """Returns the ratio by which one start may beat another of the same command. `starts` has each config's times."""
    from scipy.special import stdtrit

    deviation, freedom = _start_deviation(starts)
    if not freedom:
        return UNMEASURED_STARTS
    # Student's t is so large for two starts that it would deny even a LARGE gain, which they have never come near.
    bound = min(float(stdtrit(freedom, START_CONFIDENCE)) * deviation, max(math.log(LARGE), 2 * deviation))
    return max(math.exp(bound), least)


def needs_more_starts(gain: Gain, starts: Sequence[Sequence[float]], clear_gain: float = LARGE) -> bool:
    """Returns whether the rounds prove a gain that the starts so far do not, and that further starts could.

    A gain that is proved past `clear_gain` needs no second start.
    """
    deviation, freedom = _start_deviation(starts)
    noise = SERVER._replace(bias=start_bias(starts) if freedom else clear_gain)
    return is_proved(gain, SERVER) and not is_proved(gain, noise) and math.log(gain.ratio) > HOPE * deviation


def server_noise(trial: Trial) -> Noise:
    """Returns the noise of the race that a server's trial was in. Earlier releases took starts to differ by 3%."""
    return SERVER._replace(bias=1 + (trial.metrics or Point()).get(START_MARGIN, 0.03))


def _start_deviation(starts: Sequence[Sequence[float]]) -> tuple[float, int]:
    """Returns the standard deviation of the log of two starts' ratio, pooled over the configs, and its freedom."""
    repeated = [list(map(math.log, times)) for times in starts if len(times) > 1]
    freedom = sum(len(times) - 1 for times in repeated)
    squares = sum((len(times) - 1) * _variance(times) for times in repeated)
    return math.sqrt(2 * squares / max(freedom, 1)), freedom


def relative_margin(samples: Sequence[float]) -> float | None:
    """Returns half the width of the interval around these samples' mean, as a share of it. None if they are too few."""
    if len(samples) < MIN_SAMPLES:
        return None
    return math.expm1(_margin(TrimmedMean.of(list(map(math.log, samples)))))


def slowdown(before: Timing, after: Timing, on_cpu: bool = False) -> Gain | None:
    """Returns after over before, for two runs whose rounds do not pair up. None if the samples are too few."""
    if min(len(before.samples), len(after.samples)) < MIN_SAMPLES:
        return None
    sides = [TrimmedMean.of(list(map(math.log, side.samples))) for side in (before, after)]
    bias = math.log(BETWEEN_RUNS.bias)
    if on_cpu:
        bias = max(bias, *(CPU_WANDER * math.sqrt(side.squared_error * side.kept) for side in sides))
    ratio, width = after.time / before.time, math.hypot(MEDIAN_ERROR * _margin(*sides), bias)
    return Gain(ratio, ratio * math.exp(-width), ratio * math.exp(width))


def paired_slowdown(before: Timing, after: Timing, on_cpu: bool = False, t: float | None = None) -> Gain:
    """Returns after over before, for two versions that took turns. The interval is that of `is_proved`."""
    mean = TrimmedMean.of([math.log(new / old) for old, new in zip(before.samples, after.samples, strict=True)])
    margin, bias = _margin(mean) if t is None else t * math.sqrt(mean.squared_error), math.log(KERNEL.bias)
    if on_cpu:  # two copies of the same code differ there by about as much as two rounds do
        bias = max(bias, math.sqrt(mean.squared_error * mean.kept))
    return Gain(*(math.exp(mean.value + side * math.hypot(margin, bias)) for side in (0, -1, 1)))


def change(before: Timing, after: Timing, threshold: float, on_cpu: bool = False) -> Change:
    """Compares two runs."""
    interval = slowdown(before, after, on_cpu)
    large = LARGE_ON_CPU if on_cpu else LARGE if interval else LARGE_UNSAMPLED
    return _change(after.time / before.time, interval, threshold, large)


def paired_change(
    before: Timing, after: Timing, threshold: float, on_cpu: bool = False, t: float | None = None
) -> Change:
    """Compares two versions that took turns. A large ratio counts only between medians, which no stall can move.

    On a CPU it does not count even there, since another process may take the core in every other round.
    """
    by_medians = _change(after.time / before.time, None, threshold, math.inf if on_cpu else LARGE)
    interval = paired_slowdown(before, after, on_cpu, t)
    return _change(interval.ratio, interval, threshold, math.inf) if by_medians is Change.UNSURE else by_medians


def _change(ratio: float, interval: Gain | None, threshold: float, large: float) -> Change:
    """A change must be past the threshold, and either proved or too large to be noise."""
    large = max(1 + threshold, large)
    if not 1 / large <= ratio <= large:
        return Change.SLOWER if ratio > 1 else Change.FASTER
    if interval is None:
        return Change.UNSURE
    if interval.low > 1 and ratio > 1 + threshold:
        return Change.SLOWER
    if interval.high < 1 and ratio < 1 / (1 + threshold):
        return Change.FASTER
    slack = max(1 + threshold, BETWEEN_RUNS.negligible)
    return Change.SAME if 1 / slack <= interval.low and interval.high <= slack else Change.UNSURE


def _variance(samples: Sequence[float]) -> float:
    """The standard library's computes with exact fractions, which takes longer than a round of a small kernel."""
    mean = fmean(samples)
    return math.fsum((sample - mean) ** 2 for sample in samples) / (len(samples) - 1)


def _margin(*means: TrimmedMean) -> float:
    """Returns half the width of the interval around one mean, or around the difference of two."""
    from scipy.special import stdtrit  # it takes a quarter of a second, which most commands need not wait for

    total = sum(mean.squared_error for mean in means)
    if total < 1e-30:
        return 0.0
    freedom = total**2 / sum(mean.squared_error**2 / (mean.kept - 1) for mean in means)  # Welch and Satterthwaite
    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(total)
