"""A strategy on Optuna's TPE sampler. Each case has a study, the studies propose in turn, and all learn every result.

kexp run kernel=fused_moe model=mixtral_8x7b strategy.source=experiments/extending/optuna_search.py
"""

import math
from collections.abc import Mapping, Set
from itertools import cycle, islice
from typing import Any

import optuna

FAILED = 100.0  # the logarithm of a time that nothing takes


class Strategy:
    def __init__(self, space: Any, seed: int, startup_trials: int = 10) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._knobs = space.knobs
        # Optuna samples each value's place in its knob, so that it knows which values are neighbours.
        self._places = {name: optuna.distributions.IntDistribution(0, len(v) - 1) for name, v in space.knobs.items()}
        self._studies = {
            case: optuna.create_study(
                sampler=optuna.samplers.TPESampler(seed=seed + n, n_startup_trials=startup_trials)
            )
            for n, case in enumerate(space.cases)
        }
        self._turns = cycle(self._studies.values())

    def ask(self, count: int, tried: Set[Mapping[str, Any]]) -> list[dict[str, Any]]:
        return [self._propose(study) for study in islice(self._turns, count)]

    def tell(self, config: Mapping[str, Any], times: Mapping[Any, float | None]) -> None:
        if any(value not in self._knobs[name] for name, value in config.items()):
            return  # an incumbent may lie outside the space
        places = {name: self._knobs[name].index(value) for name, value in config.items()}
        distributions = {name: self._places[name] for name in places}
        for case, study in self._studies.items():
            value = math.log(time_us) if (time_us := times.get(case)) else FAILED
            study.add_trial(optuna.trial.create_trial(params=places, distributions=distributions, value=value))

    def _propose(self, study: optuna.Study) -> dict[str, Any]:
        trial = study.ask(self._places)
        study.tell(trial, state=optuna.trial.TrialState.FAIL)  # its result comes through `tell`, like every other
        return {name: self._knobs[name][place] for name, place in trial.params.items()}
