"""One job, from its folder's lock to MLflow."""

import math
import shlex
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from kexp.bench.kernel.client import KernelBench
from kexp.bench.replay import ReplayBench
from kexp.cli.main import warn
from kexp.cli.run.identity import adopt, new_manifest
from kexp.cli.run.jobs import Job
from kexp.cli.run.progress import showing_progress
from kexp.core import layout
from kexp.core.errors import KexpError
from kexp.core.folder import locked
from kexp.core.journal import Journal
from kexp.core.roles import Bench
from kexp.core.trial import Timer
from kexp.hardware.watch import watching
from kexp.results.folder import write_results
from kexp.results.retimed import stale_entries
from kexp.results.run import Run
from kexp.results.store import Store
from kexp.results.tracker import Tracker, tracker_for
from kexp.runner import Runner
from kexp.search.plan import Plan
from kexp.search.strategies import strategy_maker

# Of a time budget, this much is kept for writing the results, without and with MLflow; but never more than a quarter.
CLOSING_S = {False: 0.7, True: 4.0}


def execute(job: Job, folder: Path, started: float) -> int:
    """Returns the exit status. `started` is on the monotonic clock."""
    with locked(folder):
        tracker = tracker_for(Store.from_environment()) if job.tracking else None
        run, stopped = _measure(job, folder, started)
        summary = write_results(run)
        print(_one_line(run) if job.in_suite else summary, flush=True)
        if isinstance(stopped, KeyboardInterrupt):
            print(f"The same command goes on from {folder / layout.JOURNAL}.", file=sys.stderr)
        elif tracker and not (job.in_suite and _is_benchmark(job)):  # the suite's own record has all that it would
            _track(tracker, folder)
    if stopped:
        raise stopped
    if not job.in_suite:
        print(f"The table is {folder / layout.TABLE}", flush=True)
    # That no server bears the highest loads is part of the answer.
    is_unsolved = not run.results if job.experiment.serving else bool(run.unsolved)
    return int(is_unsolved or any(stale_entries(run)))


def _one_line(run: Run) -> str:
    return f"{run.name}: {len(run.results)} of {len(run.manifest.rows)} cases ok"


def _is_benchmark(job: Job) -> bool:
    """There is nothing to search."""
    experiment = job.experiment
    has_own_space = job.recording or (experiment.kernel and experiment.kernel.target and not experiment.space.knobs)
    return not has_own_space and (experiment.space.size == 1 or (job.in_suite and experiment.search.max_configs == 1))


def _measure(job: Job, folder: Path, started: float) -> tuple[Run, BaseException | None]:
    """The run as far as it got, and what stopped it, if anything did."""
    experiment, run = job.experiment, None
    seconds = (experiment.search.max_seconds or math.inf) / (2 if job.is_followed else 1)
    deadline = started + seconds - min(CLOSING_S[job.tracking], seconds / 4)
    try:
        with (
            _bench(job, folder, deadline) as bench,
            showing_progress(folder.name, deadline) as progress,
            watching(experiment.hardware.uuid, is_one_process=not experiment.serving) as watch,
        ):
            make_strategy = strategy_maker(experiment.search)  # its imports overlap the bench's
            plan = Plan(experiment, bench, job.in_use, job.seed_table, job.retimed)
            manifest = adopt(folder, new_manifest(plan, bench), job, is_benchmark=plan.problem.space.size == 1)
            with Journal(folder / layout.JOURNAL, bench.timer) as journal:
                run = Run(folder, manifest, journal.trials)
                _mention_old_failures(run)
                strategy = make_strategy(plan.problem.for_strategies, experiment.seed)
                rows, gaps = Runner(plan, bench, strategy, journal, deadline, progress).run()
    except (KexpError, KeyboardInterrupt) as error:
        if run is None or not run.trials:
            raise
        return run, error
    wall_s = round(time.monotonic() - started, 2)
    manifest = replace(
        manifest, rows=tuple(rows), gaps=gaps, finished=True, wall_s=wall_s, disturbances=watch.disturbances
    )
    manifest.write(folder / layout.MANIFEST)
    return replace(run, manifest=manifest), None


def _mention_old_failures(run: Run) -> None:
    """Where a server failed, or everything did, the cause may have been outside the config, and be mended by now."""
    failed = sum(not trial.ok for trial in run.trials)
    if failed and (run.manifest.timer is Timer.SERVING or failed == len(run.trials)):
        warn(f"{failed} earlier trials failed, and are not made again. If their cause is mended, add fresh=true.")


def _bench(job: Job, folder: Path, deadline: float) -> AbstractContextManager[Bench]:
    if job.experiment.serving:
        from kexp.bench.serving.bench import ServingBench  # a kernel's job need not wait for aiohttp

        return ServingBench(job.experiment, folder, deadline)
    if job.recording:
        return nullcontext(ReplayBench(job.recording, job.experiment.hardware.device_name))
    return KernelBench(job.experiment, folder / layout.LOG, keep=job.in_suite)


def _track(tracker: Tracker, folder: Path) -> None:
    try:
        tracker.log(folder)
    except KexpError as error:
        warn(f"{error}\nNothing is lost. To log the run later: kexp ui --log-only {shlex.quote(str(folder))}")
