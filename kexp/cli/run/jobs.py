"""A job: an experiment, with the files that it reads, where it writes, and the card that it gets."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kexp.bench.replay import Recording
from kexp.cli.groups import GROUPS, Groups
from kexp.cli.run.experiment import Origin, make_experiment
from kexp.core import layout
from kexp.core.errors import InputError
from kexp.core.experiment import Experiment, Search
from kexp.core.fields import Fields
from kexp.core.point import Point, stated
from kexp.hardware.choose import choose, for_planning
from kexp.hardware.detect import visible_gpus
from kexp.tables.loader import pick_table, read_table
from kexp.tables.table import Table

ROOT_KEYS = (
    *GROUPS,
    *("seed", "budget", "incumbent", "warm_start", "replay", "check", "timing", "timeout", "compile", "lookup"),
    *("profile", "deployment", "retime", "parallel", "workload", "objective"),
    *("out", "fresh", "dry_run", "tracking"),
)
TABLE_KEYS = ("incumbent", "warm_start", "retime")


@dataclass(frozen=True)
class Job:
    experiment: Experiment
    composed: Mapping[str, Any]
    out: Path | None
    fresh: bool
    dry_run: bool
    tracking: bool
    recording: Recording | None
    in_use: Table | None
    seed_table: Table | None
    retimed: Table | None = None
    parallel: int | None = 1
    """Jobs at once; None is one for each GPU."""
    in_suite: bool = False
    tunes_down: bool = False
    is_followed: bool = False
    """By a job for the second GEMM, with which it shares a time budget."""


def make_job(composed: Mapping[str, Any], origin: Origin) -> Job:
    root = Fields(composed, "", ROOT_KEYS)
    recording = Recording(path) if (path := _path(root, "replay")) else None
    experiment = make_experiment(root, origin, recording)
    in_use, seed_table, retimed = (
        _table(path, experiment) if (path := _path(root, key)) else None for key in TABLE_KEYS
    )
    out = _path(root, "out")
    if retimed:
        if out and out.resolve() in Path(retimed.name).resolve().parents:
            raise InputError(f"out={out} holds the table to retime. Give another out=.")
        experiment = _for_retiming(experiment, retimed, keeps_cases=not origin.default_cases)
    return Job(
        experiment,
        composed,
        out,
        root.flag("fresh") or retimed is not None,
        root.flag("dry_run"),
        root.section("tracking", ["enabled"]).flag("enabled", True),
        recording,
        in_use,
        seed_table,
        retimed,
        parallel=None if root.get("parallel") == "gpus" else _count(root, "parallel"),
        tunes_down=bool(
            experiment.kernel and experiment.kernel.engine and root.section("kernel").flag("down") and not retimed
        ),
    )


def _count(root: Fields, key: str) -> int:
    try:
        return root.integer(key) or 1
    except InputError:
        raise root.refuse(key, "gpus, or a whole number of at least 1") from None


def _for_retiming(experiment: Experiment, table: Table, keeps_cases: bool) -> Experiment:
    is_keyed_alike = set(table.axes) == set(experiment.cases[0]) and table.entries and not keeps_cases
    cases = tuple(entry.case for entry in table.entries) if is_keyed_alike else experiment.cases
    return replace(experiment, cases=cases, search=Search("list", max_seconds=experiment.search.max_seconds))


def placed(job: Job, groups: Groups) -> Job:
    """The job on this machine's hardware. Raises NotApplicableError if that is not here."""
    if job.recording:  # the hardware is only a label, and `auto` must not lend it this machine's name
        return job
    wanted, catalogue, gpus = job.experiment.hardware, groups.hardware(), visible_gpus()
    if job.dry_run and (wanted.name != "auto" or not gpus):
        hardware = for_planning(wanted, catalogue)
    else:
        hardware = choose(wanted, gpus, catalogue)
    clocks = stated({"clock_mhz": next((gpu.clock_mhz for gpu in gpus if gpu.uuid == hardware.uuid), None)})
    return replace(
        job, experiment=replace(job.experiment, hardware=hardware, labels=Point(clocks | job.experiment.labels))
    )


def _table(path: Path, experiment: Experiment) -> Table:
    """A file, a run folder, or a folder of several tables, of which one has this job's shape."""
    if not path.is_dir() or (path / layout.TABLE).exists():
        return read_table(path)
    device = experiment.hardware.device_name or next((gpu.name for gpu in visible_gpus()), None)
    return pick_table(path, {**experiment.shapes, "dtype": experiment.values.get("dtype", "bf16")}, device, None)


def _path(root: Fields, key: str) -> Path | None:
    return Path(text).expanduser() if (text := root.text(key)) else None
