"""`kexp launch`"""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kexp.cli.main import command_parser
from kexp.config.batch import load_batch
from kexp.config.groups import ConfigGroups
from kexp.config.job import Job, placed
from kexp.config.request import BatchRequest, Overrides
from kexp.core import events, layout
from kexp.core.cells import parse_cell
from kexp.core.errors import InputError, suggest
from kexp.core.experiment import Experiment
from kexp.core.folder import find_runs
from kexp.core.manifest import Row
from kexp.core.point import Config, Point, format_pairs
from kexp.core.trial import Timer
from kexp.hardware.detect import gpus_with
from kexp.hardware.gpu import visibility
from kexp.results.run import Run

CASES_LISTED = 8


def main(argv: list[str]) -> int:
    parser = command_parser(
        "launch",
        "compute-sanitizer --padding 1024 --report-api-errors no --error-exitcode 1 kexp launch outputs/softmax",
        "ncu --profile-from-start off --set full -o softmax kexp launch outputs/softmax rows=4096 num_warps=8",
    )
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("values", nargs="*", metavar="NAME=VALUE", help="an axis of the case, or a knob to change")
    options = parser.parse_intermixed_args(argv)
    run = _only_run(options.run.expanduser())
    axes, knobs = _split(options.values, run)
    row = _chosen_row(run, axes)
    config, role = _config(run, row, knobs)
    experiment = _experiment(run)
    events.status(" ".join(filter(None, ["Launching", role, format_pairs(config), "at", _name(row)])))

    # torch and Triton read these when they are first used. Its caching allocator carves tensors out of large blocks,
    # and a sanitizer can see only an access that leaves the block.
    hardware = experiment.hardware
    os.environ.update(visibility(gpus_with(hardware.uuid)), TRITON_INTERPRET=str(int(hardware.is_interpreter)))
    os.environ.setdefault("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    from kexp.bench.kernel.launching import launch_once

    launch_once(experiment, row.case, config)
    return 0


def _only_run(path: Path) -> Run:
    folders = [path] if (path / layout.MANIFEST).exists() else find_runs([path])
    if len(folders) > 1:
        raise InputError(f"{path} holds {len(folders)} runs. Name one, such as {folders[0]}")
    run = Run.read(folders[0])
    if run.manifest.timer is Timer.SERVING or not run.provenance["kernel"]:
        raise InputError(f"{run.folder} is not a kernel's run, so there is nothing to launch")
    return run


def _split(words: list[str], run: Run) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the values given for the case's axes, and those for knobs."""
    row, values = run.manifest.rows[0], {}
    known = [*row.case, *row.key, *run.manifest.knobs]
    for word in words:
        name, equals, text = word.removeprefix("cases.").partition("=")
        if not equals or name not in known:
            raise InputError(f"'{word}' must be NAME=VALUE, for an axis or a knob. {suggest(name, set(known))}")
        values[name] = parse_cell(text) if not text.startswith("[") else text
    knobs = {name: values.pop(name) for name in run.manifest.knobs if name in values}
    return values, knobs


def _chosen_row(run: Run, axes: Mapping[str, Any]) -> Row:
    """Returns the case that has these values. Of several, one with no winner comes first: it needs the sanitizer."""
    rows = run.manifest.rows
    if not (matching := [row for row in rows if axes.items() <= {**row.key, **row.case}.items()]):
        listed = "; ".join(map(_name, rows[:CASES_LISTED])) + ("; and more" if len(rows) > CASES_LISTED else "")
        raise InputError(f"{run.folder} has no case with {format_pairs(axes)}. It has {listed}.")
    return min(matching, key=lambda row: run.result_for(row) is not None)


def _config(run: Run, row: Row, knobs: Mapping[str, Any]) -> tuple[Config, str]:
    """Returns the case's winner, or else the config that failed there, with these knobs changed; and what it is."""
    if result := run.result_for(row):
        config, role = result.winner.config, "the winner"
    elif failure := run.failure_on(row.case):
        config, role = failure.config, f"a config that failed ({failure.status})"
    elif row.incumbent is not None:
        config, role = row.incumbent, "the incumbent"
    else:
        raise InputError(f"{run.folder} has no trial at {_name(row)}. Finish the run first.")
    return (Point(config | dict(knobs)), "") if knobs else (config, role)


def _experiment(run: Run) -> Experiment:
    """Returns the run's saved experiment on this machine. Its kernel is the folder's copy: the code that was timed."""
    job = load_batch(BatchRequest((run.folder / layout.EXPERIMENT,), Overrides(), "kexp launch")).jobs[0].job
    if not isinstance(job, Job):
        raise job
    return placed(replace(job, recording=None), ConfigGroups()).experiment


def _name(row: Row) -> str:
    return format_pairs(row.case) or "the one case"
