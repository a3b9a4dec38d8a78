"""Running one job, alone or as its turn in a sweep."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from omegaconf import DictConfig

from kexp.bench.kernel.client import start_supervisor
from kexp.cli.groups import Groups
from kexp.cli.main import report
from kexp.cli.run.dry_run import describe
from kexp.cli.run.engine_jobs import second_gemm, with_engines_tables
from kexp.cli.run.jobs import Job, placed
from kexp.core import layout
from kexp.core.errors import KexpError, NotApplicableError
from kexp.core.point import spell
from kexp.results.run import Run

NUMBER = "job_number"


class Named(NamedTuple):
    name: str
    job: Job | NotApplicableError


class Outcome(NamedTuple):
    status: int
    note: str = ""
    """Why the job was skipped, or failed."""


def run_job(job: Job, folder: Path, started: float) -> int:
    if profile := job.experiment.labels.get("profile"):
        precision = job.experiment.values.get("dtype")
        print(f"Profile {profile}: one rank of {spell(job.experiment.sharding)}" + f" in {precision}" * bool(precision))
    job, incumbents = with_engines_tables(job)
    for line in incumbents:
        print(line)
    if job.dry_run:
        print(*describe(job, folder), sep="\n")
        return 0
    if job.experiment.kernel and not job.recording:
        start_supervisor(job.experiment.hardware)
    from kexp.cli.run.execute import execute  # imported while the supervisor imports torch

    status = execute(job, folder, started)
    if job.is_followed and not status:
        print()
        return execute(second_gemm(job, Run.read(folder)), folder / layout.DOWN, started)
    return status


@dataclass(frozen=True)
class Task:
    """What a launcher calls for each job, perhaps on another machine."""

    jobs: Sequence[Named]
    parent: Path
    groups: Groups

    def __call__(self, config: DictConfig) -> Outcome:
        return self.run(config[NUMBER])

    def run(self, number: int) -> Outcome:
        name, job = self.jobs[number]
        try:
            if isinstance(job, NotApplicableError):
                raise job
            return Outcome(run_job(placed(job, self.groups), self.parent / name, time.monotonic()))
        except NotApplicableError as reason:
            print(f"Skipped {name}: {reason}")
            return Outcome(0, f"skipped: {reason}")
        except (KexpError, OSError) as error:
            return Outcome(report(error), f"failed: {error}")
        finally:
            print(end="" if isinstance(job, Job) and job.in_suite and not job.dry_run else "\n", flush=True)
