"""sweep.json: the jobs that a sweep was asked for, with the reason for each that left no run."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from kexp.core import layout
from kexp.core.errors import InputError
from kexp.core.files import check_format, read_json, write_json
from kexp.core.folder import runs_under
from kexp.results.suite import Suite

FORMAT = 1


class JobNote(NamedTuple):
    reason: str
    """Why the job was skipped or failed. It is empty if the job ran."""
    has_failed: bool


NOT_STARTED = JobNote("the sweep stopped before it", has_failed=True)


def record_jobs(parent: Path, notes: Mapping[str, JobNote]) -> None:
    """A sweep may be extended, so the jobs of earlier commands stay."""
    jobs = {name: note._asdict() for name, note in {**_recorded(parent), **notes}.items()}
    write_json(parent / layout.SWEEP, {"format": FORMAT, "jobs": jobs})


def missing_jobs(parent: Path) -> dict[str, JobNote]:
    """The jobs of a sweep or a suite that have no run in its folder."""
    notes = _recorded(parent)
    if (parent / layout.SUITE).exists():
        suite = Suite.read(parent)
        notes = {name: JobNote(reason or "", suite.has_failed_job) for name, reason in suite.jobs.items()}
    present = {run.relative_to(parent).parts[:1] for run in runs_under(parent)} if notes else set()
    return {name: note for name, note in notes.items() if note.reason and (name,) not in present}


def _recorded(parent: Path) -> dict[str, JobNote]:
    if not (path := parent / layout.SWEEP).exists():
        return {}
    content = read_json(path)
    check_format(content.get("format"), FORMAT, path)
    try:
        return {name: JobNote(**note) for name, note in content["jobs"].items()}
    except (KeyError, AttributeError, TypeError):
        raise InputError(f"{path} is damaged. Delete it: it only says which jobs left no run.") from None
