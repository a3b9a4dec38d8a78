"""How many samples a config deserves. Plain numbers in, plain numbers out."""

import math
from collections.abc import Sequence
from statistics import fmean, median

HOPELESS = 1.5  # times the best so far: more than noise, clock drift and one draw's luck together
BEHIND = 1.15  # after a sample of every draw; the clock alone can cost 12% under steady load
MIN_SAMPLES = 3
MAX_SAMPLES = 32
PRECISION = 0.005  # enough to pick finalists, who are timed again
PATIENCE_US = 50_000  # a kernel this slow is not noisy, and the interpreter's times mean little


def estimate(rounds: Sequence[Sequence[float]]) -> float:
    """The mean over draws of each draw's median: draws differ for real, and repeats only by accident."""
    return fmean(median(repeats) for repeats in zip(*rounds, strict=True))


def is_enough(rounds: Sequence[Sequence[float]], best_us: float) -> bool:
    """Whether to stop after these rounds, each of which holds one sample of every draw."""
    samples = sum(map(len, rounds))
    if estimate(rounds) > BEHIND * best_us or sum(map(sum, rounds)) > PATIENCE_US or samples >= MAX_SAMPLES:
        return True
    return samples >= MIN_SAMPLES and len(rounds) > 1 and _relative_error(rounds) <= PRECISION


def _relative_error(rounds: Sequence[Sequence[float]]) -> float:
    totals = [sum(times) for times in rounds]
    middle = median(totals)
    spread = 1.48 * median(abs(total - middle) for total in totals)  # a standard deviation that one stall cannot move
    return spread / middle / math.sqrt(len(totals))
