"""Where a sweep's jobs run: here in turn, here side by side, or wherever a Hydra launcher sends them."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

from hydra.core.utils import JobReturn, JobStatus

from kexp.cli.run.composer import Composer
from kexp.cli.run.jobs import Job
from kexp.cli.run.overrides import key_of, quoted
from kexp.cli.run.side_by_side import run_side_by_side
from kexp.cli.run.task import NUMBER, Outcome, Task
from kexp.core.errors import InputError
from kexp.core.point import Point

GPU_REQUESTS = ("gres", "gpus_per_node", "gpus_per_task")
COMPILE_CORES = 8  # Slurm would give one, and compiling is most of a job


def launch(task: Task, composer: Composer, overrides: list[str]) -> list[Outcome]:
    # The task carries its jobs, so Hydra needs only what chooses the launcher.
    overrides = [word for word in overrides if key_of(word).startswith(("hydra", "experiment"))]
    launcher = composer.launcher(overrides)
    kind = str(launcher["_target_"]).rpartition(".")[2]
    parallel = next((job.parallel for _, job in task.jobs if isinstance(job, Job) and job.parallel != 1), 1)
    if kind == "BasicLauncher":
        return (
            [task.run(number) for number in range(len(task.jobs))]
            if parallel == 1
            else run_side_by_side(task, parallel)
        )
    if parallel != 1:
        raise InputError("parallel= runs jobs on this machine, and a launcher elsewhere. Give one of the two.")
    outcomes = {n: task.run(n) for n, (_, job) in enumerate(task.jobs) if not isinstance(job, Job)}
    launches: dict[Point, list[int]] = {}
    for number, (_, job) in enumerate(task.jobs):
        if isinstance(job, Job):
            launches.setdefault(_request(job, kind, launcher), []).append(number)
    for count, (request, numbers) in enumerate(launches.items()):
        settings = [f"++hydra.launcher.{key}={quoted(v) if isinstance(v, str) else v}" for key, v in request.items()]
        folder = quoted(str(task.parent / ".hydra" / str(count)))
        sweep = [f"hydra.sweep.dir={folder}", *overrides, *settings, f"++{NUMBER}={','.join(map(str, numbers))}"]
        with _outliving_deaths("submitit" in str(launcher["_target_"])):
            outcomes |= zip(numbers, composer.launch(task, sweep), strict=True)
    return [outcomes[number] for number in range(len(task.jobs))]


def _request(job: Job, kind: str, launcher: dict[str, Any]) -> Point:
    """What the job's hardware asks of submitit. A launcher is configured once a launch, so each request is one."""
    hardware = job.experiment.hardware
    needs_gpu = not job.recording and not hardware.is_interpreter and not any(map(launcher.get, GPU_REQUESTS))
    if kind == "LocalLauncher":  # it hides the GPUs unless one is asked for
        return Point(gpus_per_node=1) if needs_gpu else Point()
    if kind != "SlurmLauncher":
        return Point()
    gres = {"gres": "gpu:1" if hardware.name == "auto" else f"gpu:{hardware.name}:1"} if needs_gpu else {}
    cores = {"cpus_per_task": COMPILE_CORES} if needs_gpu and not launcher.get("cpus_per_task") else {}
    return Point(gres | cores | dict(hardware.slurm))


@contextmanager
def _outliving_deaths(is_submitit: bool) -> Iterator[None]:
    """Hydra's plugin stops waiting at the first job that died, which would abandon the others."""
    if not is_submitit:
        yield
        return
    submitit = import_module("submitit")
    results = submitit.Job.results

    def results_or_death(job: Any) -> list[Any]:
        try:
            return list(results(job))
        except (submitit.core.utils.UncompletedJobError, submitit.core.utils.FailedJobError):
            outcome = Outcome(1, f"failed: it died, and its log is {job.paths.stderr}. The same command goes on.")
            return [JobReturn(status=JobStatus.COMPLETED, _return_value=outcome)]

    with patch.object(submitit.Job, "results", results_or_death):
        yield
