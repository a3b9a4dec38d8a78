"""Runs a capture's experiments in up to three stages, each of which resumes the last.

The first tries only what Triton's autotuner would, on every core. The unpinned program then finds its configs in
Triton's cache, where it would have compiled them one at a time. The second tries the neighbours of each winner, for all
the kernels that hold the time at once. The third gives any time that is left to the largest.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kexp.config.batch import NamedJob, load_batch
from kexp.config.experiment_files import COMMON
from kexp.config.job import Job
from kexp.config.request import BatchRequest, Override, Overrides
from kexp.core import events
from kexp.core.experiment import StageEnd
from kexp.core.point import without_none
from kexp.core.processes import HelperProcess
from kexp.engines.loader import read_table
from kexp.results.batch import BatchKind, BatchResult
from kexp.runner.batch import run_batch
from kexp.runner.command import start_device_early
from kexp.runner.isolated import prepared_process, run_isolated
from kexp.tuning.program.request import FOR_THE_STARTS, ProgramRequest
from kexp.tuning.stages import RUNS

CAPTURED = "captured"
NEGLIGIBLE = 0.02  # of the Triton time
SAFETY = 0.9  # a share is a measurement, so one that is just under the line may be over it
LEAST_S = 12  # in less time than two rounds of slow compiles, a search learns nothing
COMPILE_S = 1.5  # of one config, on one core
TYPICAL_USE = 0.8  # of a job's time: it keeps a quarter for finals that need less, and may run out of configs


class CapturedKernel(NamedTuple):
    name: str
    """That of its experiment's file, and of its run."""
    function: str
    own_configs: int


class Allotment(NamedTuple):
    """A kernel's search ends with whichever of its limits it reaches first."""

    ends_after: StageEnd | None = None
    seconds: float | None = None
    configs: int | None = None
    table: Path | None = None
    """The table of the stage before, beside whose winners it starts."""


def worthy(shares: Mapping[str, float]) -> list[str]:
    """Returns the kernels that are worth a search, the largest first."""
    return sorted((name for name in shares if shares[name] >= SAFETY * NEGLIGIBLE), key=lambda name: -shares[name])


def divide(shares: Mapping[str, float], seconds: float) -> dict[str, float]:
    """Divides the time by their shares, among as many of the largest kernels as can each have enough."""
    names, seconds = worthy(shares), seconds / TYPICAL_USE
    while names and seconds * shares[names[-1]] < LEAST_S * sum(map(shares.__getitem__, names)):
        names.pop()
    return {name: round(seconds * shares[name] / sum(map(shares.__getitem__, names)), 1) for name in names}


def process_for_kernels(request: ProgramRequest) -> AbstractContextManager[HelperProcess]:
    """Starts the process of the next stage, which imports kexp and torch, but does not open the GPU yet."""
    return prepared_process(partial(_prepare, request.overrides))


def _prepare(overrides: Overrides) -> None:
    """Unpickling this function imports all that a stage needs."""
    start_device_early(overrides)


def run_kernels(
    request: ProgramRequest, budgets: Mapping[str, Allotment], keys: Sequence[str], process: HelperProcess | None = None
) -> BatchResult:
    """Runs the named experiments, and leaves no worker to hold the GPU's memory."""
    captured, runs = request.folder / CAPTURED, request.folder.absolute() / RUNS
    if not budgets:
        return BatchResult(runs, BatchKind.SUITE, {})
    files = [captured / f"{name}.yaml" for name in budgets]
    overrides = Overrides((*request.overrides.without(*FOR_THE_STARTS).given, *map(Override, keys)))
    paths: tuple[Path, ...] = (*files, *captured.glob(f"{COMMON}.y*ml"))
    batch = BatchRequest(paths, overrides, request.command, config_dir=request.config_dir, out=runs, stage="kernels")
    outside = copy_context()
    with events.listening(lambda event: outside.run(_as_progress, event)):
        return run_isolated(partial(_run, batch, budgets, request.remote_listener), process)


def _as_progress(event: events.Message | events.Progress) -> None:
    """A job's line is no part of the report, which is all that goes to standard output."""
    if isinstance(event, events.Message) and event.kind is events.Kind.RESULT:
        event = event._replace(kind=events.Kind.STATUS)
    events.emit(event)


def _run(request: BatchRequest, budgets: Mapping[str, Allotment], listener: events.Listener) -> BatchResult:
    started = time.monotonic()
    start_device_early(request.overrides)
    batch = load_batch(request)
    jobs = {str(job.experiment.labels["file"]): job for job in batch.applicable}
    named = [NamedJob(name, _with_budget(jobs[f"{name}.yaml"], budget)) for name, budget in budgets.items()]
    return run_batch(replace(batch, kind=BatchKind.SUITE, jobs=named), listener, started)


def _with_budget(job: Job, allotted: Allotment) -> Job:
    """A lower budget that the user has given, in the kernel's file or on the command line, still holds."""
    search, given, tables = job.experiment.search, job.composed["budget"], job.tables
    own = without_none({"seconds": allotted.seconds, "configs": allotted.configs})
    budget = {**given, **{key: min(value, given.get(key) or value) for key, value in own.items()}}
    limits = {"max_configs": budget["configs"] or search.max_configs, "max_seconds": budget["seconds"]}
    if allotted.table and not tables.warm_start:
        tables = tables._replace(warm_start=read_table(allotted.table))
    experiment = replace(job.experiment, search=replace(search, ends_after=allotted.ends_after, **limits))
    return replace(job, experiment=experiment, tables=tables, composed={**job.composed, "budget": budget})
