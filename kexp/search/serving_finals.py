"""A server's finals, which add rounds until the verdict is clear or a budget ends."""

import math
from collections.abc import Sequence
from dataclasses import replace

from kexp.core.experiment import Method
from kexp.core.point import Case, Config
from kexp.core.protocols import Bench
from kexp.core.trial import Gain, Phase, Trial
from kexp.search import finals

FIRST_ROUNDS = 4
BETWEEN_STARTS = 1.03  # two starts of one config may differ by this much in every round alike
NO_GAIN = 1.05  # a rival whose whole interval is under this is not worth more rounds


def is_proved(gain: Gain) -> bool:
    """The interval is over rounds, and cannot see how starts differ. Both errors count, as independent ones add up."""
    rounds, starts = gain.high / gain.ratio, BETWEEN_STARTS
    return math.log(gain.ratio) > math.hypot(math.log(rounds), math.log(starts))


def race(bench: Bench, case: Case, rivals: Sequence[Config], incumbent: Config | None, method: Method) -> list[Trial]:
    """The judged trials, or the one trial of a config that failed, or none if there was no time.

    The rounds double from one look to the next, since each look is another chance for luck to pass for a gain.
    """
    trials = bench.race(
        case, rivals, max(method.rounds or min(FIRST_ROUNDS, method.max_rounds), min(len(rivals), 2)), Phase.FINAL
    )
    while trials and trials[0].is_valid:
        judged, rounds = finals.judge(trials, incumbent, is_proved), len(trials[0].samples_us)
        if _is_clear(judged, incumbent):
            return _ended(judged, "clear")
        if method.rounds or rounds >= method.max_rounds:
            return _ended(judged, "rounds")
        if not (trials := bench.race(case, rivals, min(2 * rounds, method.max_rounds), Phase.FINAL)):
            return _ended(judged, "seconds")
    return trials


def _is_clear(judged: Sequence[Trial], incumbent: Config | None) -> bool:
    """Either the winner has beaten the incumbent, or no other rival could be notably better than the winner."""
    *others, winner = judged
    if winner.config != incumbent and any(trial.config == incumbent for trial in others):
        return True
    return all(finals.gain_over(winner, other).high < NO_GAIN for other in others)


def _ended(judged: Sequence[Trial], ending: str) -> list[Trial]:
    *others, winner = judged
    assert winner.verdict is not None
    return [*others, replace(winner, verdict=replace(winner.verdict, ending=ending))]
