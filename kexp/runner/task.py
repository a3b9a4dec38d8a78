"""Runs one job of a batch, here or wherever a launcher sends it, and all its jobs in turn."""

import logging
import random
import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from omegaconf import DictConfig

from kexp.bench.kernel.client import KernelBench
from kexp.config.batch import Batch
from kexp.config.job import Job, placed
from kexp.core import events, layout
from kexp.core.errors import KexpError, NotApplicableError, report
from kexp.core.folder import locked
from kexp.results.batch import JobOutcome
from kexp.runner.job import run_job
from kexp.search.plan import Plan
from kexp.tracking.tracker import track_in_background

NUMBER = "job_number"
MOST_PRECOMPILED = 64  # configs of one job: a search would leave much of a larger space untried

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """What a launcher calls for each job, perhaps on another machine."""

    batch: Batch
    remote_listener: events.Listener

    def __call__(self, config: DictConfig) -> JobOutcome:
        with events.listening(self.remote_listener):
            return self.run(config[NUMBER])

    def run(self, number: int) -> JobOutcome:
        name, job = self.batch.jobs[number]
        try:
            if isinstance(job, NotApplicableError):
                raise job
            return run_job(placed(job, self.batch.groups), self.batch.folder / name, time.monotonic())
        except NotApplicableError as reason:
            events.result(f"Skipped {name}: {reason}")
            return JobOutcome(0, f"skipped: {reason}")
        except (KexpError, OSError) as error:
            logger.debug("%s failed", name, exc_info=True)
            return JobOutcome(report(error), f"failed: {error}")
        finally:
            if not (isinstance(job, Job) and job.in_suite and not job.dry_run):  # a suite's jobs take a line each
                events.result("")


def run_in_turn(task: Task) -> list[JobOutcome]:
    """Runs the jobs one after another in this process, and logs each while the next one runs.

    A capture is many short jobs, each with too few configs to fill the cores. So all their kernels are sent to the
    compile pool before the first job starts.
    """
    batch = task.batch
    captured = {name: job for name, job in batch.jobs if isinstance(job, Job) and _is_of_a_capture(job)}
    for name, job in captured.items():
        try:
            with events.listening(lambda _: None):
                _precompile(placed(job, batch.groups), batch.folder / name)
        except (KexpError, OSError) as error:  # the job will meet the same warnings and errors in its turn
            logger.debug("%s was not precompiled: %s", name, error)
    outcomes = []
    for number, (name, one) in enumerate(batch.jobs):
        outcomes.append(task.run(number))
        if isinstance(one, Job) and one.in_suite and one.tracking and not outcomes[-1].note:
            track_in_background(batch.folder / name)
    return outcomes


def _is_of_a_capture(job: Job) -> bool:
    kernel = job.experiment.kernel
    return bool(kernel and kernel.is_capture and job.in_suite and not job.dry_run and not job.recording)


def _precompile(job: Job, folder: Path) -> None:
    experiment = job.experiment
    is_resumed = (folder / layout.JOURNAL).exists() and not job.fresh
    if (is_resumed and experiment.search.ends_after != "seeds") or experiment.search.strategy == "autotune":
        return
    with locked(folder), KernelBench(experiment, folder / layout.LOG, keep=True) as bench:
        try:
            plan = Plan(experiment, bench, job.tables)
            configs = list(islice(plan.problem.for_strategies.shuffled(random.Random(0)), MOST_PRECOMPILED + 1))
            will_try_all = len(configs) <= min(MOST_PRECOMPILED, plan.budget) and not experiment.search.configs
            configs = [*plan.seeds[: plan.budget], *(configs if will_try_all else ())]
            configs = [config for config in configs if not (is_resumed and config in plan.own)]
            bench.queue_builds({config: cases for one in configs for config, cases in plan.trials_for(one).items()})
        except KexpError as error:  # caught in here, so that the bench keeps its worker for the next job
            logger.debug("%s was not precompiled: %s", folder.name, error)
