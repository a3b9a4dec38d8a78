"""A composed config as a job: its experiment, the tables that it starts from, and the GPU that it gets."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kexp.bench.replay import Recording
from kexp.config.experiment import Origin, make_experiment
from kexp.config.groups import CONF, GROUPS, ConfigGroups
from kexp.config.overrides import as_values
from kexp.config.request import Overrides
from kexp.config.warm_start import nearest_winners
from kexp.config.yamlfile import read_yaml
from kexp.core import layout
from kexp.core.errors import InputError
from kexp.core.experiment import Experiment, Hardware, Search
from kexp.core.fields import Fields
from kexp.core.plugins import is_file
from kexp.core.point import Point, without_none
from kexp.core.space import Problem
from kexp.engines.loader import pick_table, read_table, table_files
from kexp.engines.plan import INTERPRETER
from kexp.engines.tuning import tuning_module
from kexp.hardware.choose import choose, for_planning
from kexp.hardware.detect import visible_gpus
from kexp.tables.table import GivenTables, Table

ROOT_KEYS = (
    *GROUPS,
    *("seed", "budget", "incumbent", "warm_start", "replay", "check", "timing", "timeout", "compile", "lookup"),
    *("profile", "deployment", "retime", "parallel", "workload", "objective", "derived_space"),
    *("out", "fresh", "dry_run", "tracking"),
)
TABLE_KEYS = ("incumbent", "warm_start", "retime")


@dataclass(frozen=True)
class Job:
    experiment: Experiment
    composed: Mapping[str, Any]
    """The YAML as Hydra composed it, which the run folder keeps."""
    out: Path | None = None
    fresh: bool = False
    dry_run: bool = False
    tracking: bool = True
    recording: Recording | None = None
    tables: GivenTables = field(default_factory=GivenTables)
    input_files: Mapping[str, Path] = field(default_factory=dict)
    """The data files that it reads, each by the dotted key that names it."""
    parallel: int | None = 1
    """How many jobs run at once. None is one for each GPU."""
    in_suite: bool = False
    """Whether it prints one line and leaves the report and MLflow to its batch."""
    command: str | None = None
    validated_for: Hardware | None = None


def make_job(composed: Mapping[str, Any], origin: Origin) -> Job:
    root = Fields(composed, "", ROOT_KEYS)
    recording = Recording(path) if (path := _path(root, "replay")) else None
    experiment = make_experiment(root, origin, recording)
    tables = GivenTables(*(_table(key, path, experiment) if (path := _path(root, key)) else None for key in TABLE_KEYS))
    out = _path(root, "out")
    if retimed := tables.retimed:
        place = Path(retimed.name).resolve()
        if out and out.resolve() in place.parents and layout.INPUTS not in place.parts:
            raise InputError(f"out={out} holds the table to retime. Give another out=.")
        experiment = _for_retiming(experiment, retimed, keeps_cases=not origin.default_cases)
    job = Job(
        _with_exact_axes(experiment, tables),
        composed,
        out,
        root.flag("fresh") or retimed is not None,
        root.flag("dry_run"),
        root.section("tracking", ["enabled"]).flag("enabled", True),
        recording,
        tables,
        _input_files(root, experiment, tables),
        parallel=None if root.get("parallel") == "gpus" else _count(root, "parallel"),
    )
    return validated_early(job, origin.groups, origin.runs_here and job.parallel == 1)


def _input_files(root: Fields, experiment: Experiment, tables: GivenTables) -> dict[str, Path]:
    kernel, strategy = experiment.kernel, experiment.search.source
    # A capture's launches are of no use without its tensors, which are the user's data and stay where they are.
    copied = kernel.file_hashes if kernel and not kernel.is_capture else ()
    files = {
        **{key: table.name for key, table in zip(TABLE_KEYS, tables, strict=True) if table},
        **({f"kernel.{name}": kernel.settings[name] for name in copied} if kernel else {}),
        "replay": root.text("replay"),
        "workload.file": experiment.serving and experiment.serving.workload.file,
        "deployment.manifest": root.section("deployment").text("manifest"),
        "strategy.source": strategy if strategy and is_file(strategy) else None,
    }
    return {key: Path(name).expanduser().absolute() for key, name in files.items() if name}


def _count(root: Fields, key: str) -> int:
    try:
        return root.integer(key) or 1
    except InputError:
        raise root.refuse(key, "gpus, or a whole number of at least 1") from None


def _for_retiming(experiment: Experiment, table: Table, keeps_cases: bool) -> Experiment:
    is_keyed_alike = set(table.axes) == set(experiment.cases[0]) and table.entries and not keeps_cases
    cases = tuple(entry.case for entry in table.entries) if is_keyed_alike else experiment.cases
    return replace(experiment, cases=cases, search=Search("list", max_seconds=experiment.search.max_seconds))


def _with_exact_axes(experiment: Experiment, tables: GivenTables) -> Experiment:
    """Keeps what the tables' runs found of configs that are wrong at some sizes, which fewer cases may not show.

    A new constraint that names the axis is the user's answer to that.
    """
    known = set[str]()
    for table in filter(None, tables):
        old = [rule.text for rule in table.constraints]
        answered = {name for rule in experiment.space.constraints if rule.text not in old for name in rule.names}
        known |= set(table.provenance.get("exact_axes", ())) - answered
    return (
        replace(experiment, labels=Point(experiment.labels, exact_axes=tuple(sorted(known)))) if known else experiment
    )


def _table(key: str, path: Path, experiment: Experiment) -> Table:
    """Reads the table in a file or a run folder. From a folder of several, it takes the one for this job's shape."""
    if not path.is_dir() or (path / layout.TABLE).exists():
        return read_table(path)
    device = experiment.hardware.device_name or next((gpu.name for gpu in visible_gpus()), None)
    values = experiment.values
    # An absent block shape is stated too, or a job with a scale for each tensor would take a table for blocks.
    precision = {
        "dtype": values.get("dtype", "bf16"),
        **{key: values.get(key) for key in ("block_shape", "cache_dtype")},
    }
    if key == "warm_start":
        labels = {"kernel": experiment.kernel.name} if experiment.kernel else {}
        return nearest_winners(path, {**labels, **values, **precision}, device, experiment.space)
    if experiment.kernel and experiment.kernel.family:  # a file's name does not always say its precision and width
        files = table_files(path)
        for name in tuning_module(experiment.kernel.family).file_names(experiment, device or INTERPRETER):
            if len(named := [file for file in files if file.name == name]) == 1:
                return read_table(named[0])
        if experiment.kernel.family != "moe":  # any MoE kernel's table will do for another, if it has the shape
            return pick_table(path, {"kernel": experiment.kernel.name}, device, None)
    return pick_table(path, {**experiment.shapes, **precision}, device, None)


def _path(root: Fields, key: str) -> Path | None:
    return Path(text).expanduser() if (text := root.text(key)) else None


def validated_early(job: Job, groups: ConfigGroups, runs_here: bool) -> Job:
    """Validates a job before any starts: against its GPU if that is known, and else in all that needs no GPU."""
    if job.recording:
        return job
    hardware = job.experiment.hardware
    if hardware.name == "auto" and (job.dry_run or (runs_here and visible_gpus())):
        hardware = _gpu(job, groups)
    _validate(replace(job.experiment, hardware=hardware))
    return replace(job, validated_for=hardware)


def placed(job: Job, groups: ConfigGroups) -> Job:
    """Returns the job on this machine's GPU, validated for it. Raises NotApplicableError if its GPU is not here."""
    if job.recording:  # the hardware is only a label, and `auto` must not lend it this machine's name
        return job
    hardware = _gpu(job, groups)
    clock = without_none(
        {"clock_mhz": next((gpu.clock_mhz for gpu in visible_gpus() if gpu.uuid == hardware.uuid), None)}
    )
    experiment = replace(job.experiment, hardware=hardware, labels=Point(clock | job.experiment.labels))
    if job.validated_for is None or job.validated_for.figures() != hardware.figures():
        _validate(experiment)
    return replace(job, experiment=experiment)


def _gpu(job: Job, groups: ConfigGroups) -> Hardware:
    wanted, gpus = job.experiment.hardware, visible_gpus()
    if job.dry_run and (wanted.name != "auto" or not gpus):
        return for_planning(wanted, groups.hardware())
    return choose(wanted, gpus, groups.hardware())


def _validate(experiment: Experiment) -> None:
    kernel, hardware, space = experiment.kernel, experiment.hardware, experiment.space
    if kernel and kernel.family:
        tuning_module(kernel.family).validate(experiment)
    if kernel and kernel.target:  # its knobs may be the autotuner's, which only the worker can tell
        return
    Problem(space, experiment.cases, experiment.context).check_names()
    if hardware.name == "auto" and hardware.uuid is None:  # no GPU has been chosen, so conditions on it must wait
        figures = hardware.figures().keys()
        constraints, hints = (
            tuple(one for one in ones if not one.names & figures) for ones in (space.constraints, space.hints)
        )
        space = replace(space, constraints=constraints, hints=hints)
    Problem(space, experiment.cases, experiment.context).validate()


def refuse_unknown_keys(overrides: Overrides) -> None:
    """Refuses a key that no experiment has, for a command whose first experiment may be minutes away."""
    given = Fields(as_values(overrides), "", ROOT_KEYS)
    for block, keys in read_yaml(CONF / "config.yaml").items():
        if keys and isinstance(keys, dict):
            given.section(block, keys)
