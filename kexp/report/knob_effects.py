"""How much each knob mattered in the search.

A search does not vary its knobs independently, so the configs that have a value may be slow for another reason. A value
is therefore compared only with configs that differ from it in that knob alone, on the same case.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

from kexp.core.point import Case, Config, Point, is_number, typed
from kexp.core.stats import TRIMMED
from kexp.core.trial import Timer, Trial
from kexp.results.run import Run
from kexp.results.serving import latest_trials

MIN_COMPARISONS = 3  # with fewer, one stall or one cold start would pass for an effect


class KnobEffect(NamedTuple):
    branch: str | None
    knob: str
    slowdowns: list[tuple[Any, float]]
    """Each value, best first, with its time over the best of those that it was compared with.

    It is empty if the knob was varied, but too seldom with all other knobs equal.
    """

    @property
    def size(self) -> float:
        return self.slowdowns[-1][1] if self.slowdowns else 0.0


def knob_effects(run: Run) -> list[KnobEffect]:
    """Returns the choice of branch first, then the knobs of the best branch by their effect, and so on."""
    # A server's finals take its rounds again, so they replace a search trial that met it cold.
    measured = latest_trials(run) if run.manifest.timer is Timer.SERVING else map(run.outcome_of, run.searched)
    trials = [trial for trial in measured if trial.ok]
    selector = run.manifest.selector or _evident_selector(trials)
    if not selector:
        return _ranked(None, trials)
    branches: dict[Any, list[Trial]] = defaultdict(list)
    for trial in trials:
        branches[trial.config.get(selector)].append(trial)
    slowdowns = _branch_slowdowns(branches)
    effects = [KnobEffect(None, selector, slowdowns)] if len(branches) > 1 else []
    for branch in dict.fromkeys([*dict(slowdowns), *branches]):
        effects += _ranked(str(branch), branches[branch])
    return effects


def _ranked(branch: str | None, trials: Sequence[Trial]) -> list[KnobEffect]:
    times: dict[Config, dict[Case, float]] = defaultdict(dict)
    for trial in trials:
        times[trial.config][trial.case] = trial.time
    knobs = dict.fromkeys(knob for config in times for knob in config)
    varied = [knob for knob in knobs if len({typed(config[knob]) for config in times if knob in config}) > 1]
    return sorted((KnobEffect(branch, knob, _slowdowns(knob, times)) for knob in varied), key=lambda one: -one.size)


def _slowdowns(knob: str, times: Mapping[Config, Mapping[Case, float]]) -> list[tuple[Any, float]]:
    matched: dict[Config, list[Config]] = defaultdict(list)
    for config in (config for config in times if knob in config):
        matched[Point({name: value for name, value in config.items() if name != knob})].append(config)
    ratios: dict[tuple[bool, Any], dict[Config, list[float]]] = defaultdict(lambda: defaultdict(list))
    for others, configs in (group for group in matched.items() if len(group[1]) > 1):
        for value, ratio in _over_the_best({typed(config[knob]): times[config] for config in configs}):
            ratios[value][others].append(ratio)
    compared = ((value, _comparisons(list(own.values()))) for (_, value), own in ratios.items())
    return _best_first((value, _trimmed(own)) for value, own in compared if len(own) >= MIN_COMPARISONS)


def _comparisons(by_config: Sequence[Sequence[float]]) -> list[float]:
    """Counts each config once if there are enough, so that one which spills on all its cases is trimmed as one."""
    if len(by_config) >= MIN_COMPARISONS:
        return list(map(geometric_mean, by_config))
    return [ratio for ratios in by_config for ratio in ratios]


def _branch_slowdowns(branches: Mapping[Any, Sequence[Trial]]) -> list[tuple[Any, float]]:
    """Compares the branches by their best configs on each case, since they have different knobs."""
    best: dict[Any, dict[Case, float]] = defaultdict(dict)
    for branch, trials in branches.items():
        for trial in trials if len(trials) >= MIN_COMPARISONS else ():
            best[branch][trial.case] = min(trial.time, best[branch].get(trial.case, math.inf))
    ratios: dict[Any, list[float]] = defaultdict(list)
    for branch, ratio in _over_the_best(best):
        ratios[branch].append(ratio)
    return _best_first((branch, geometric_mean(own)) for branch, own in ratios.items())


def _over_the_best(rivals: Mapping[Any, Mapping[Case, float]]) -> Iterable[tuple[Any, float]]:
    """Yields each rival's time over the best, on each case that at least two of them were timed on."""
    for case in dict.fromkeys(case for times in rivals.values() for case in times):
        present = {rival: times[case] for rival, times in rivals.items() if case in times}
        if len(present) > 1:
            best = min(present.values())
            yield from ((rival, time_us / best) for rival, time_us in present.items())


def _trimmed(ratios: Sequence[float]) -> float:
    cut = max(1, len(ratios) // TRIMMED)
    return geometric_mean(sorted(ratios)[cut:-cut])


def _best_first(slowdowns: Iterable[tuple[Any, float]]) -> list[tuple[Any, float]]:
    ranked = sorted(slowdowns, key=lambda pair: pair[1])
    return ranked if len(ranked) > 1 else []


def _evident_selector(trials: Sequence[Trial]) -> str | None:
    """Returns the knob whose value decides which knobs a config has, since a recording does not name it."""
    configs = list(dict.fromkeys(trial.config for trial in trials))
    kinds = set(map(frozenset, configs))
    if len(kinds) < 2:
        return None
    for knob in sorted(frozenset.intersection(*kinds), key=lambda knob: (is_number(configs[0][knob]), knob)):
        branches = {(config[knob], frozenset(config)) for config in configs}
        if len(branches) == len(dict(branches)):
            return knob
    return None
