"""Several jobs under one parent folder: a sweep over keys, or a suite of files. It exits as its worst job."""

import sys
import uuid
from collections.abc import Sequence
from pathlib import Path

from kexp.cli.groups import Groups
from kexp.cli.main import warn
from kexp.cli.run.composer import Composer
from kexp.cli.run.jobs import Job
from kexp.cli.run.launching import launch
from kexp.cli.run.task import Named, Outcome, Task
from kexp.core import layout
from kexp.core.errors import KexpError
from kexp.core.folder import CONTENTS, locked, runs_under, set_aside
from kexp.results.folder import write_suite, write_sweep
from kexp.results.run import Run
from kexp.results.store import Store
from kexp.results.suite import Suite
from kexp.results.tracker import tracker_for

OWN_FILES = (layout.SUMMARY, layout.RESULTS)


class Sweep:
    def __init__(self, jobs: Sequence[Named], default_parent: Path, groups: Groups, is_suite: bool) -> None:
        self._real = [job for _, job in jobs if isinstance(job, Job)]
        self._parent = next((job.out for job in self._real if job.out), default_parent)
        self._task, self._is_suite = Task(jobs, self._parent, groups), is_suite

    def run(self, composer: Composer, overrides: list[str]) -> int:
        """`overrides` are those of any one job, for what they say of the launcher."""
        if all(job.dry_run for job in self._real):
            return max(self._task.run(number).status for number in range(len(self._task.jobs)))
        is_new = not (self._parent / layout.LOCK).exists()
        with locked(self._parent):
            self._make_room(is_new)
            if self._is_suite:
                self._start_anew_if_finished()
            outcomes = dict(
                zip((name for name, _ in self._task.jobs), launch(self._task, composer, overrides), strict=True)
            )
            print(self._end_suite(outcomes) if self._is_suite else self._end_sweep(outcomes))
        print(f"The runs are in {self._parent}")
        return max(outcome.status for outcome in outcomes.values())

    def _make_room(self, is_new: bool) -> None:
        """For the summary and the results, where those of a single run lie, or files of the user's."""
        held = CONTENTS if (self._parent / layout.MANIFEST).exists() else OWN_FILES if is_new else ()
        if not (self._parent / layout.SUITE).exists() and (sibling := set_aside(self._parent, held)):
            print(f"What was in the way in {self._parent} has moved to {sibling}", file=sys.stderr)

    def _start_anew_if_finished(self) -> None:
        if (self._parent / layout.SUITE).exists():
            sibling = set_aside(self._parent, (*OWN_FILES, layout.SUITE, *Suite.read(self._parent).jobs))
            print(f"The suite's last results have moved to {sibling}", file=sys.stderr)
        if any(job.tracking for job in self._real):
            tracker_for(Store.from_environment())  # it starts while the jobs run

    def _end_sweep(self, outcomes: dict[str, Outcome]) -> str:
        folders = [
            folder
            for name, outcome in outcomes.items()
            if not outcome.note
            for folder in runs_under(self._parent / name)
        ]
        notes = [(name, outcome.note) for name, outcome in outcomes.items() if outcome.note]
        return write_sweep(self._parent, list(map(Run.read, folders)), notes)

    def _end_suite(self, outcomes: dict[str, Outcome]) -> str:
        jobs = {name: outcome.note or None for name, outcome in outcomes.items()}
        summary = write_suite(Suite(self._parent, uuid.uuid4().hex, jobs))
        if any(job.tracking for job in self._real):
            try:
                tracker_for(Store.from_environment()).log(self._parent)
            except KexpError as error:
                warn(f"{error}\nNothing is lost. `kexp ui --log-only` logs the suite later.")
        return summary
