"""A composed config as an Experiment. Whatever can be refused without running anything is refused here."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from kexp.bench.replay import Recording
from kexp.cli.groups import Groups
from kexp.cli.run.kernel_block import SHIPPED, check_applies, check_names, parse_kernel
from kexp.cli.run.method import parse_method, reporting
from kexp.cli.run.serving_block import check_serving, parse_serving, serving_space
from kexp.cli.run.shapes import served
from kexp.core.dtypes import short_name
from kexp.core.errors import InputError, NotApplicableError, suggest
from kexp.core.experiment import Experiment, Search
from kexp.core.fields import Fields, whole
from kexp.core.point import Case, Point
from kexp.core.problem import Problem
from kexp.core.space import Space
from kexp.core.space_yaml import parse_config, parse_space
from kexp.core.values import parse_values
from kexp.hardware.choose import for_planning, parse_hardware
from kexp.kernels.engines.package import Package
from kexp.models.model import Model
from kexp.search.strategies import BUDGETS, SERVING_BUDGET
from kexp.tables.table import Rule

RULES = (Rule.NEAREST, Rule.ROUND_UP, Rule.EXACT)
FP8_CAPABILITY = 89
MAX_CASES = 10_000
MAX_GRID = 200_000  # a day of compiling on 16 cores is not far off


@dataclass(frozen=True)
class Origin:
    """What validation needs to know of where a config's parts came from."""

    groups: Groups
    kernel_folder: Path
    default_cases: bool
    undeclared: Collection[str]


def make_experiment(root: Fields, origin: Origin, recording: Recording | None) -> Experiment:
    model = Model.parse(root.get("model"))
    if model and recording is None:
        check_applies(root.section("kernel"), model)
    kernel = parse_kernel(root.section("kernel"), origin.kernel_folder)
    serving = parse_serving(root)
    if kernel is None and recording is None and serving is None:
        shipped = ", ".join(sorted(set(origin.groups.options("kernel")) - {"none"}))
        raise InputError(f"there is nothing to run. Give an experiment file, experiment=NAME, or kernel= ({shipped}).")
    hardware = parse_hardware(root.get("hardware"))
    space, cases = parse_space(root.get("space")), _cases(root.section("cases"))
    if kernel and kernel.source.startswith(SHIPPED):  # their numbers are sizes, and torch refuses 16.0 for one
        cases = tuple(dict.fromkeys(Point({axis: whole(value) for axis, value in case.items()}) for case in cases))
    if serving:
        space = serving_space(space, serving.engine, model.tp if model else 1)
    elif root.get("objective"):
        raise InputError("an objective is for a server, and there is no workload. A kernel's is its time.")
    between_keys = origin.default_cases and recording is None and not hardware.is_interpreter
    shapes, labels = served(root, model, kernel, required=recording is None)
    experiment = Experiment(
        hardware,
        kernel,
        space,
        cases,
        model.name if model else None,
        Point(tp=model.tp, ep=model.ep) if model else Point(),
        shapes,
        Point(labels, **reporting(root)),
        _search(root, recording.space if recording else space, between_keys),
        parse_method(root, hardware),
        root.integer("seed", least=0) or 0,
        {axis: root.section("lookup").choice(axis, RULES) for axis in root.section("lookup").values},
        serving,
    )
    if serving:
        check_serving(experiment, root)
        Problem(space, experiment.cases, experiment.context).validate()
        return replace(experiment, shapes=Point(), labels=Point(experiment.labels, precision=model and model.precision))
    if kernel:
        check_names(experiment, kernel, root.section("kernel").section("choices"), origin.undeclared)
    if recording:
        return replace(experiment, space=Space(), cases=recording.cases)
    _check_runnable(experiment, origin.groups)
    return experiment


def _check_runnable(experiment: Experiment, groups: Groups) -> None:
    assert experiment.kernel is not None
    kernel, space = experiment.kernel, experiment.space
    if experiment.hardware.is_interpreter and short_name(kernel.settings.get("dtype")) == "bf16":
        advice = "Use kernel.dtype=fp16, or model=tiny."
        raise InputError(f"hardware=cpu refuses bf16, which Triton's interpreter computes wrongly. {advice}")
    if kernel.engine:
        Package(kernel.engine, kernel.settings.get("package")).verify()
        _check_fp8(experiment)
    if experiment.search.strategy == "autotune" and not kernel.target:
        raise InputError("strategy=autotune needs kernel.target, the kernel under @triton.autotune")
    if kernel.target:  # its knobs and the table's axes may be the autotuner's, which only the worker can tell
        return
    for axis in experiment.lookup:
        if axis not in experiment.cases[0]:
            raise InputError(f"lookup.{axis} is no case axis. {suggest(axis, experiment.cases[0])}")
    if space.default is not None:
        space.complete(space.default, "space.default")
    planned = replace(experiment, hardware=for_planning(experiment.hardware, groups.hardware()))
    Problem(space, experiment.cases, planned.context).validate()


def _check_fp8(experiment: Experiment) -> None:
    hardware, values = experiment.hardware, experiment.values
    if values["dtype"] != "fp8":
        if values["block_shape"]:
            raise InputError(f"kernel.block_shape is for fp8, and kernel.dtype is {values['dtype']}")
    elif hardware.is_interpreter and values["activation_dtype"] == "bf16":
        raise InputError(
            "hardware=cpu refuses bf16, which Triton's interpreter computes wrongly. Use model.dtype=fp16."
        )
    elif hardware.vendor == "amd":
        raise NotApplicableError("kexp has no FP8 for AMD GPUs, where the engines may use another 8-bit format")
    elif (hardware.capability or FP8_CAPABILITY) < FP8_CAPABILITY:
        raise NotApplicableError(f"{hardware.name} has no FP8 units, so the engine would not use this kernel there")


def _cases(fields: Fields) -> tuple[Case, ...]:
    axes = {name: parse_values(spec, fields.name(name)) for name, spec in fields.values.items()}
    if (count := math.prod(map(len, axes.values()))) > MAX_CASES:
        raise InputError(f"cases makes {count:,} cases, and the limit is {MAX_CASES:,}")
    return tuple(Point(zip(axes, values, strict=True)) for values in product(*axes.values()))


def _search(root: Fields, space: Space, between_keys: bool) -> Search:
    strategy, budget = root.section("strategy", ["name", "configs"]), root.section("budget", ["configs", "seconds"])
    name = strategy.choice("name", tuple(BUDGETS))
    configs = [parse_config(config, "each of strategy.configs") for config in strategy.sequence("configs")]
    if bool(configs) != (name == "list"):
        raise InputError("strategy=list and strategy.configs, a list of configs, go together: give both or neither")
    if name == "grid" and budget.get("configs") is None and space.size > MAX_GRID:
        raise InputError(f"a grid of {space.size:,} configs is past the limit of {MAX_GRID:,}. Set budget.configs.")
    if root.get("workload") is not None:  # a server's listed config need name only what differs from the default
        configs = [Point({**(space.default or {}), **config}) for config in configs]
    bases = space.without_runtime()  # listed or not, run-time knobs are swept
    configs = [Point({k: v for k, v in config.items() if k not in space.runtime}) for config in configs]
    return Search(
        name,
        tuple(bases.complete(config, "strategy.configs") if space.knobs else config for config in configs),
        budget.integer("configs")
        or (SERVING_BUDGET if BUDGETS[name] and root.get("workload") is not None else BUDGETS[name]),
        budget.number("seconds"),
        between_keys,
    )
