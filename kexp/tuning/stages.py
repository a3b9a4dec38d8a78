"""A stage of `kexp tune` is ordinary experiments, written as files and run as one batch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from kexp.config.interpolation import as_literal
from kexp.config.request import BatchRequest, Override, Overrides
from kexp.core import events
from kexp.core.errors import InputError
from kexp.core.files import read_text, write_text
from kexp.core.folder import set_aside
from kexp.engines.plan import TableRequirement
from kexp.report import text
from kexp.report.model import Block
from kexp.results.batch import BatchResult, JobOutcome
from kexp.results.export import replace_file
from kexp.results.run import Run
from kexp.runner.command import run_request
from kexp.runner.isolated import run_isolated
from kexp.tracking.tracker import start_tracker
from kexp.tuning.request import TuneRequest

EXPERIMENTS, RUNS = "experiments", "runs"


class TunedTable(NamedTuple):
    requirement: TableRequirement
    runs: list[Run]
    """The job's run, and then any follow-up's. There is none if the job gave no table."""


class Wanted(NamedTuple):
    """The tables of one command."""

    request: TuneRequest
    requirements: Sequence[TableRequirement]


def tune_tables(commands: Sequence[Wanted], seconds: float | None) -> tuple[BatchResult, list[list[TunedTable]]]:
    """Runs a job for each table, and returns each command's. A job that gives none has failed, except in a dry run."""
    request = commands[0].request
    if not request.engine_version:
        raise InputError(
            f"{request.engine} is not installed. Its source is enough: unzip its wheel, and give --package."
        )
    jobs, names = dict[str, dict[str, Any]](), dict[str, str]()

    def job_for(command: TuneRequest, requirement: TableRequirement) -> str:
        """Commands share the job of a table that both read. A file's name tells its shapes, unless it has many."""
        content = _experiment(command, requirement)
        kernel, table = content["kernel"]["name"], str(content if requirement.is_merged else list(requirement.files))
        name = names.setdefault(table, f"{kernel}_{len(jobs)}" if kernel in jobs else kernel)
        jobs.setdefault(name, content)
        return name

    named = [[(one, job_for(command, one)) for one in requirements] for command, requirements in commands]
    folder = request.folder / EXPERIMENTS
    write_experiments(folder, jobs)
    if not request.is_dry_run and not request.overrides.within("tracking").given:
        start_tracker()
    overrides = request.tuning_overrides
    if seconds:
        overrides = Overrides((*overrides.given, Override(f"budget.seconds={seconds / len(jobs):.1f}")))
    batch = BatchRequest((folder,), overrides, request.command, out=request.folder / RUNS, stage="tables")
    stage = run_stage(request, batch)
    runs = {name: [run for run in stage.runs_of(name) if run.results] for name in jobs}
    failed = {
        name: JobOutcome(outcome.status or 1, outcome.note)
        for name, outcome in stage.jobs.items()
        if not runs[name] and not request.is_dry_run
    }
    tables = [[TunedTable(one, runs[name]) for one, name in own] for own in named]
    return replace(stage, jobs={**stage.jobs, **failed}), tables


def keep_hidden_tables(to: Path, tuned: Sequence[TableRequirement]) -> list[Path]:
    """Copies into the folder the tables that the server reads today and would then miss. Returns the copies.

    A file that is about to be tuned is left out, unless the export merges into it.
    """
    replaced = {name for one in tuned if not one.is_merged for name in one.files}
    taken = replaced | {path.name for path in to.rglob("*.json")}
    copies = {to / place: path for one in tuned for place, path in one.hidden.items() if path.name not in taken}
    for copy, path in copies.items():
        replace_file(copy, path.read_bytes())
    return list(copies)


def write_experiments(folder: Path, contents: Mapping[str, Mapping[str, Any]]) -> None:
    """Writes NAME.yaml for each. Files that say anything else are moved aside, since the user may have edited them."""
    texts = {
        f"{name}.yaml": yaml.safe_dump(as_literal(content, keep_secrets=True), sort_keys=False, default_flow_style=None)
        for name, content in contents.items()
    }
    others = [path.name for path in folder.glob("*.y*ml") if read_text(path) != texts.get(path.name)]
    if others and (sibling := set_aside(folder, others)):
        events.status(f"The earlier {', '.join(others)} moved to {sibling}")
    for name, content in texts.items():
        write_text(folder / name, content)


def run_servers(
    request: TuneRequest, folder: Path, name: str, experiment: Mapping[str, Any], overrides: Overrides, fresh: bool
) -> BatchResult:
    """Runs a serving experiment as a stage. A launcher gets it as a sweep of one job."""
    write_experiments(folder, {name: experiment})
    launcher = request.launcher_keys
    paths, overrides = (folder / f"{name}.yaml",), Overrides((*overrides.given, *launcher))
    batch = BatchRequest(paths, overrides, request.command, bool(launcher), out=folder / "run", fresh=fresh, stage=name)
    return run_stage(request, batch)


def with_status(stage: BatchResult, has_failed: bool) -> BatchResult:
    """Gives a stage's job the status of the whole question, since a rival that fails has only lost."""
    return replace(stage, jobs={name: JobOutcome(int(has_failed), one.note) for name, one in stage.jobs.items()})


def run_stage(request: TuneRequest, batch: BatchRequest) -> BatchResult:
    """Runs the batch. Before a race it gets a process of its own, so that no worker keeps the GPU's memory."""
    run = partial(run_request, replace(batch, config_dir=request.config_dir), request.remote_listener)
    return run_isolated(run) if request.races else run()


def with_jobs(result: BatchResult, stage: BatchResult) -> BatchResult:
    jobs: dict[str, JobOutcome] = {
        str((stage.folder / name).relative_to(result.folder)): outcome for name, outcome in stage.jobs.items()
    }
    return replace(result, jobs={**result.jobs, **jobs})


def show(blocks: Iterable[Block]) -> Sequence[Block]:
    """Prints a part of the report as soon as it is known, and returns it for the whole."""
    shown = list(blocks)
    if shown:
        events.result(text.for_terminal(shown))
    return shown


def _experiment(request: TuneRequest, requirement: TableRequirement) -> dict[str, Any]:
    own, source = dict(requirement.experiment or {}), request.served.source
    content = {
        **({"hardware": request.hardware} if request.hardware != "auto" else {}),
        "model": request.model_block | own.get("model", {}),
        "kernel": own["kernel"] | ({"package": str(source)} if source else {}),
    }
    if "cases" in own:  # a file's cases replace all of the kernel's
        content["cases"] = request.groups.content("cases", own["kernel"]["name"]) | own["cases"]
    return content
