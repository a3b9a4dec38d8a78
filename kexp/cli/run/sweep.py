"""All the jobs of one `kexp run`: each is validated before the first starts, and a sweep exits as its worst job."""

import argparse
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from kexp.bench.kernel.client import start_supervisor
from kexp.cli.groups import Groups
from kexp.cli.main import report
from kexp.cli.run.composer import Composer, swept_keys
from kexp.cli.run.dry_run import describe
from kexp.cli.run.engine_jobs import second_gemm, with_engines_tables
from kexp.cli.run.files import ExperimentFile, register
from kexp.cli.run.jobs import Job, Origin, make_job, placed
from kexp.cli.run.names import job_name, sweep_name
from kexp.cli.run.overrides import for_hydra, key_of, quoted, split_words, value_of, without_others_keys
from kexp.cli.run.settle import resolved, settle
from kexp.core import layout
from kexp.core.errors import InputError, KexpError, NotApplicableError
from kexp.core.folder import runs_under
from kexp.core.point import spell
from kexp.hardware.detect import visible_gpus
from kexp.results.folder import write_sweep
from kexp.results.run import Run
from kexp.results.store import DEFAULT_FOLDER


class Named(NamedTuple):
    name: str
    job: Job | NotApplicableError


class Outcome(NamedTuple):
    status: int
    note: str = ""


def run_command(options: argparse.Namespace) -> int:
    started = time.monotonic()
    groups = Groups(options.config_dir and options.config_dir.expanduser().absolute())
    composer = Composer(groups)
    files, overrides = _read_words(options.words, groups, options.multirun)
    if options.cfg:
        composer.show(overrides, options.cfg, options.package, options.resolve)
        return 0
    if options.info:
        composer.show_info(overrides, options.info)
        return 0
    combinations = composer.combinations(overrides)
    swept = swept_keys(combinations)
    if not options.multirun and (several := swept - {"experiment"}):
        raise InputError(f"{min(several)} has several values. Add -m to sweep them, or write a list as [a,b].")
    combinations = without_others_keys(combinations, groups)
    jobs = [_named_job(composer.compose(own), own, swept, files, groups) for own in combinations]
    if options.multirun or len(jobs) > 1:
        return _run_sweep(_apart(jobs), composer, overrides, groups)
    name, job = jobs[0]
    if isinstance(job, NotApplicableError):
        raise job
    return _run_job(placed(job, groups), job.out or DEFAULT_FOLDER / name, started)


def _read_words(words: list[str], groups: Groups, multirun: bool) -> tuple[dict[str, ExperimentFile], list[str]]:
    paths, given = split_words(words)
    latest = {key_of(override): override for override in given}
    if chosen := latest.pop("experiment", None):
        paths += map(groups.experiment, value_of(chosen).split(","))
    hardware = value_of(latest.get("hardware", "=auto"))
    interpreted = hardware == "cpu" or (hardware == "auto" and bool(paths) and not visible_gpus())
    files = {file.option: file for n, path in enumerate(paths) for file in [register(path, n, groups, interpreted)]}
    if hardware == "auto" and any(file.content.get("hardware") == "cpu" for file in files.values()) and interpreted:
        latest.pop("hardware", None)
    overrides = [for_hydra(override, multirun) for override in latest.values()]
    return files, [*([f"experiment={','.join(files)}"] if files else []), *overrides]


def _named_job(
    config: DictConfig, overrides: list[str], swept: set[str], files: dict[str, ExperimentFile], groups: Groups
) -> Named:
    choices, keys = config.hydra.runtime.choices, set(map(key_of, overrides))
    file = files.get(choices.experiment)
    kernel_file = None if "kernel.source" in keys else groups.options("kernel").get(choices.kernel)
    origin = Origin(
        groups,
        kernel_file.parent if kernel_file else Path(),
        bool(kernel_file) and choices.cases == choices.kernel and not any(key.startswith("cases") for key in keys),
        keys - file.keys if file else keys,
    )
    job: Job | NotApplicableError
    try:
        job = make_job(settle(config, groups, keys | (file.keys if file else set())), origin)
    except NotApplicableError as reason:
        job = reason
    except InputError as error:
        raise InputError(f"{file.path}: {error}" if file else str(error)) from None
    return Named(job_name(resolved(config), file.path if file else None, overrides, swept), job)


def _apart(jobs: Sequence[Named]) -> list[Named]:
    """Two files of one name, in different folders, must not share a run folder."""
    seen: Counter[str] = Counter()
    renamed = []
    for name, job in jobs:
        seen[name] += 1
        renamed.append(Named(name if seen[name] == 1 else f"{name}-{seen[name]}", job))
    return renamed


def _run_job(job: Job, folder: Path, started: float) -> int:
    if profile := job.experiment.deployment.get("profile"):
        precision = job.experiment.values.get("dtype")
        print(f"Profile {profile}: one rank of {spell(job.experiment.sharding)}" + f" in {precision}" * bool(precision))
    job, incumbents = with_engines_tables(job)
    for line in incumbents:
        print(line)
    if job.dry_run:
        print(*describe(job, folder), sep="\n")
        return 0
    if not job.recording:
        start_supervisor(job.experiment.hardware)
    from kexp.cli.run.execute import execute  # imported while the supervisor imports torch

    status = execute(job, folder, started)
    if job.is_followed and not status:
        print()
        return execute(second_gemm(job, Run.read(folder)), folder / layout.DOWN, started)
    return status


@dataclass(frozen=True)
class _Task:
    """What a launcher calls for each job, perhaps on another machine."""

    jobs: Sequence[Named]
    parent: Path
    groups: Groups

    def __call__(self, _: DictConfig) -> Outcome:
        return self.run(HydraConfig.get().job.num)

    def run(self, number: int) -> Outcome:
        name, job = self.jobs[number]
        try:
            if isinstance(job, NotApplicableError):
                raise job
            return Outcome(_run_job(placed(job, self.groups), self.parent / name, time.monotonic()))
        except NotApplicableError as reason:
            print(f"Skipped {name}: {reason}")
            return Outcome(0, f"skipped: {reason}")
        except (KexpError, OSError) as error:
            return Outcome(report(error), f"failed: {error}")
        finally:
            print(flush=True)


def _run_sweep(jobs: Sequence[Named], composer: Composer, overrides: list[str], groups: Groups) -> int:
    real = [job for _, job in jobs if isinstance(job, Job)]
    parent = next((job.out for job in real if job.out), DEFAULT_FOLDER / sweep_name([name for name, _ in jobs]))
    task = _Task(jobs, parent, groups)
    if all(job.dry_run for job in real):
        return max(task.run(number).status for number in range(len(jobs)))
    outcomes: list[Outcome] = composer.launch(task, [f"hydra.sweep.dir={quoted(str(parent / '.hydra'))}", *overrides])
    ended = [(name, outcome.note) for (name, _), outcome in zip(jobs, outcomes, strict=True)]
    runs = [Run.read(folder) for name, note in ended if not note for folder in runs_under(parent / name)]
    print(write_sweep(parent, runs, [(name, note) for name, note in ended if note]))
    print(f"The runs are in {parent}")
    return max(outcome.status for outcome in outcomes)
