"""The finals: who takes part, and whether the incumbent was beaten by more than the noise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from kexp.core.point import Config
from kexp.core.standings import FINALISTS_WITHIN, Standing
from kexp.core.trial import Gain, Trial, Verdict
from kexp.intervals import TrimmedMean, margin

CHALLENGERS = 4
MIN_GAIN = 1.005  # the draws, and where buffers happen to lie, move a time by about this much in every round alike
MAX_ROUNDS, MIN_ROUNDS = 10, 5
RACE_US = 2e6  # slow kernels get fewer rounds


def finalists(standing: Standing, incumbent: Config | None, challengers: int = CHALLENGERS) -> list[Config]:
    best = standing.ranking()[: challengers + 1]
    close = [t.config for t in best if t.config != incumbent and t.time <= FINALISTS_WITHIN * best[0].time]
    if incumbent is None or incumbent not in standing.searched or standing.has_failed(incumbent):
        return close[:challengers]
    return [incumbent, *close[:challengers]]


def rounds_for(round_us: float) -> int:
    return max(MIN_ROUNDS, min(MAX_ROUNDS, int(RACE_US / max(round_us, 1.0))))


def is_clear_gain(gain: Gain) -> bool:
    return gain.low > 1 and gain.ratio >= MIN_GAIN


def judge(
    trials: Sequence[Trial], incumbent: Config | None, wins: Callable[[Gain], bool] = is_clear_gain
) -> list[Trial]:
    """The race's trials with the winner's last, carrying the verdict. A journal that has it has the whole race."""
    winner = min(trials, key=lambda trial: trial.time)
    verdict = Verdict(tuple(trial.config for trial in trials), incumbent)
    if holder := next((trial for trial in trials if trial.config == incumbent), None):
        gain = None if winner is holder else gain_over(holder, winner)
        if gain is None or not wins(gain):
            winner, gain = holder, Gain(1.0, 1.0, 1.0)
        verdict = replace(verdict, incumbent_us=holder.time, gain=gain)
    return [*(trial for trial in trials if trial is not winner), replace(winner, verdict=verdict)]


def gain_over(holder: Trial, challenger: Trial) -> Gain:
    """Yuen's trimmed t interval on the log ratio, round by round: pairing cancels drift, and trimming one stall."""
    mean = TrimmedMean.of([math.log(a / b) for a, b in zip(holder.samples_us, challenger.samples_us, strict=True)])
    return Gain(*(round(math.exp(mean.value + side * margin(mean)), 4) for side in (0, -1, 1)))
