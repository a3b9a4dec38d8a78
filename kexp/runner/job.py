"""One job, from its folder's lock to MLflow."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from kexp.bench.kernel.client import KernelBench
from kexp.bench.replay import ReplayBench
from kexp.config.job import Job
from kexp.core import events, layout
from kexp.core.errors import RESUME, KexpError
from kexp.core.folder import locked
from kexp.core.journal import Journal
from kexp.core.point import format_pairs
from kexp.core.protocols import Bench, ReportProgress
from kexp.core.trial import Timer
from kexp.engines.tuning import Tuning, tuning_module
from kexp.hardware.sharing import watching
from kexp.report import text
from kexp.report.folder import write_run
from kexp.results.batch import JobOutcome
from kexp.results.run import Run
from kexp.runner.dry_run import describe
from kexp.runner.identity import new_manifest, resume_or_start
from kexp.runner.last_version import raced
from kexp.runner.loop import Runner
from kexp.runner.standalone import copy_read_files, save_experiment
from kexp.search.plan import Plan
from kexp.search.strategies import strategy_maker
from kexp.tracking.tracker import Tracker, start_tracker, track

# Of a time budget, this much is kept for writing the results, without and with MLflow; but never more than a quarter.
CLOSING_S = {False: 0.7, True: 4.0}

logger = logging.getLogger(__name__)


def run_job(job: Job, folder: Path, started: float) -> JobOutcome:
    """Runs a job and any follow-up. `started` is on the monotonic clock."""
    experiment, kernel = job.experiment, job.experiment.kernel
    if profile := experiment.labels.get("profile"):
        precision = f" in {dtype}" if (dtype := experiment.values.get("dtype")) else ""
        events.result(f"Profile {profile}: one rank of {format_pairs(experiment.sharding)}{precision}")
    family = tuning_module(kernel.family) if kernel and kernel.family and not job.recording else None
    if family:
        prepared = family.prepare(Tuning(experiment, job.tables))
        job = _retuned(job, family.main_job(prepared) if family.FOLLOW_UP else prepared)
    if job.dry_run:
        events.result("\n".join(describe(job, folder)))
        return JobOutcome(0, "skipped: it is a dry run")
    budget_s = experiment.search.max_seconds or math.inf
    if not (family and kernel and kernel.wants_follow_up and family.has_follow_up(experiment)) or job.tables.retimed:
        return _outcome(_execute(job, folder, started, budget_s))
    main = _execute(job, folder, started, budget_s / 2)
    if not main.has_succeeded:
        return _outcome(main)
    events.result("")
    follow_up = _retuned(job, family.follow_up(prepared, main.table))
    now = time.monotonic()
    return _outcome(_execute(follow_up, folder / str(family.FOLLOW_UP), now, started + budget_s - now))


def _outcome(run: Run) -> JobOutcome:
    return JobOutcome(0 if run.has_succeeded else 1)


def _retuned(job: Job, tuning: Tuning) -> Job:
    return replace(job, experiment=tuning.experiment, tables=tuning.tables)


def _execute(job: Job, folder: Path, started: float, budget_s: float) -> Run:
    deadline = started + budget_s - min(CLOSING_S[job.tracking], budget_s / 4)
    with locked(folder):
        tracker = start_tracker() if job.tracking and not job.in_suite else None
        run, stopped = _measure(job, folder, started, deadline, tracker)
        report = write_run(run)
        events.result(
            f"{run.name}: {len(run.results)} of {len(run.manifest.rows)} cases ok"
            if job.in_suite
            else text.for_terminal(report)
        )
        if isinstance(stopped, KeyboardInterrupt):
            events.status(f"The trials so far are in {folder / layout.JOURNAL}. {RESUME}")
        elif tracker:  # a suite logs its jobs when they have all run
            track(folder)
    if stopped:
        raise stopped
    if run.entries and not job.in_suite:
        events.result(f"The table is {folder / layout.TABLE}")
    return run


def _measure(
    job: Job, folder: Path, started: float, deadline: float, tracker: Tracker | None
) -> tuple[Run, BaseException | None]:
    """Returns the run as far as it got, and what stopped it, if anything did."""
    experiment, run = job.experiment, None
    try:
        with (
            _bench(job, folder, deadline) as bench,
            _progress(folder.name, deadline) as progress,
            watching(experiment.hardware.uuid, is_one_process=not experiment.serving) as watch,
        ):
            make_strategy = strategy_maker(experiment.search)  # its imports overlap the bench's
            plan = Plan(experiment, bench, job.tables)
            manifest = resume_or_start(
                folder, new_manifest(plan, bench), job, is_benchmark=plan.problem.space.size == 1
            )
            logger.debug(
                "%s: %d cases, a space of %d configs, a budget of %d",
                folder,
                len(plan.rows),
                plan.problem.space.size,
                plan.budget,
            )
            save_experiment(folder, job, bench.description.files)
            with Journal(folder / layout.JOURNAL, bench.timer, manifest.check_config) as journal:
                run = Run(folder, manifest, journal.trials)
                _mention_old_failures(run)
                strategy = make_strategy(plan.problem.for_strategies, experiment.seed)
                runner = Runner(plan, bench, strategy, journal, deadline, progress)
                if tracker:
                    runner.on_finals = partial(tracker.start_on, folder)
                rows, gaps = runner.run()
            copy_read_files(folder, job)
            if (last := manifest.last_version) and isinstance(bench, KernelBench):
                if tracker:
                    tracker.start_on(folder)
                manifest = replace(manifest, last_version=raced(last, run, experiment, bench, deadline))
    except (KexpError, KeyboardInterrupt) as error:
        if run is None or not run.trials:
            raise
        copy_read_files(folder, job)  # `kexp launch` needs them most when every config fails
        return run.settled(), error
    wall_s = round(time.monotonic() - started, 2)
    manifest = replace(
        manifest,
        rows=tuple(rows),
        gaps=gaps,
        ending=runner.ending,
        finished=True,
        wall_s=wall_s,
        disturbances=watch.disturbances,
    )
    manifest.write(folder / layout.MANIFEST)
    return replace(run, manifest=manifest).settled(), None


@contextmanager
def _progress(name: str, deadline: float) -> Iterator[ReportProgress]:
    def report(step: str, done: float, total: float) -> None:
        events.emit(events.Progress(name, step, done, total, deadline - time.monotonic()))

    report("starting", 0, 0)
    try:
        yield report
    finally:
        events.emit(events.Progress(name, None))


def _mention_old_failures(run: Run) -> None:
    """Warns of old failures whose cause may lie outside the config: a server's, or those of every trial."""
    failed = sum(not trial.ok for trial in run.trials)
    if failed and (run.manifest.timer is Timer.SERVING or failed == len(run.trials)):
        events.warning(
            f"{failed} earlier trials failed, and are not made again. If their cause is mended, add fresh=true."
        )


def _bench(job: Job, folder: Path, deadline: float) -> AbstractContextManager[Bench]:
    if job.experiment.serving:
        from kexp.bench.serving.bench import ServingBench  # a kernel's job need not wait for aiohttp

        return ServingBench(job.experiment, folder, deadline)
    if job.recording:
        return nullcontext(ReplayBench(job.recording, job.experiment.hardware.device_name))
    return KernelBench(job.experiment, folder / layout.LOG, keep=job.in_suite)
