"""A job's space and cases, cut to what the release can launch from a table."""

from dataclasses import replace

from kexp.core import events
from kexp.core.constraints import Constraint
from kexp.core.experiment import Experiment
from kexp.core.point import Config, Point
from kexp.engines.moe import launch
from kexp.engines.moe.release import Release


def narrowed(experiment: Experiment, release: Release, down: bool) -> Experiment:
    values = experiment.values
    if not launch.has_tma(release, values, down):
        experiment = _without_knob(experiment, launch.TMA)
    if down and (refined := values.get("down_block_shape")):  # a longer step is cut to the same launch
        hints = (*experiment.space.hints, Constraint(f"BLOCK_SIZE_K <= {refined[1]}"))
        experiment = replace(experiment, space=replace(experiment.space, hints=hints))
    limit = launch.cuda_int4_limit(release, values)
    if 0 < len(cases := tuple(case for case in experiment.cases if case["M"] > limit)) < len(experiment.cases):
        events.note(f"Up to {limit} tokens, {release.name} runs a CUDA kernel for INT4, so those cases are left out.")
        experiment = replace(experiment, cases=cases)
    return experiment


def _without_knob(experiment: Experiment, knob: str) -> Experiment:
    def cut(config: Config) -> Config:
        return Point({name: value for name, value in config.items() if name != knob})

    space, search = experiment.space, experiment.search
    constraints, hints = (
        tuple(one for one in ones if knob not in one.names) for ones in (space.constraints, space.hints)
    )
    space = replace(
        space,
        grids=tuple({name: values for name, values in grid.items() if name != knob} for grid in space.grids),
        constraints=constraints,
        hints=hints,
        default=space.default and cut(space.default),
        runtime=tuple(name for name in space.runtime if name != knob),
    )
    return replace(
        experiment, space=space, search=replace(search, configs=tuple(dict.fromkeys(map(cut, search.configs))))
    )
