"""What `kexp.run` and `kexp.open_run` return."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from kexp.core import layout
from kexp.core.errors import InputError
from kexp.core.folder import find_runs
from kexp.core.trial import Timer
from kexp.results import suite
from kexp.results.retimed import stale_entries
from kexp.results.roster import missing_jobs
from kexp.results.run import Run
from kexp.results.sheets import results_sheet
from kexp.tables.table import Table

if TYPE_CHECKING:
    import pandas as pd


class Results:
    """The results of one run, or of all the jobs of a sweep or a suite, as they were when it was opened."""

    def __init__(self, folder: Path, runs: Sequence[Run], ok: bool) -> None:
        self.folder = folder.absolute()
        self.ok = ok
        """Whether every job finished with a valid config for each case, which is when `kexp run` exits with 0."""
        self._runs = runs
        self._is_suite = (folder / layout.SUITE).exists()

    @classmethod
    def open(cls, folder: Path) -> "Results":
        runs = list(map(Run.read, find_runs([folder])))
        has_failed_job = (folder / layout.SUITE).exists() and suite.Suite.read(folder).has_failed_job
        has_failed_job |= any(job.has_failed for job in missing_jobs(folder).values())
        return cls(
            folder, runs, not has_failed_job and all(run.manifest.finished and has_succeeded(run) for run in runs)
        )

    @cached_property
    def frame(self) -> "pd.DataFrame":
        """The rows and columns of results.csv."""
        import pandas as pd

        if self._is_suite:
            return pd.DataFrame(suite.records(self._runs), columns=suite.COLUMNS)
        own = [run for run in self._runs if run.folder.absolute() == self.folder]
        sheet = results_sheet(own or self._runs, name_runs=not own)
        return pd.DataFrame(sheet.rows, columns=sheet.columns)

    @cached_property
    def tables(self) -> dict[str, Table]:
        """Each job's table, by the job's name. Where two jobs have one name, their paths stand for them."""
        names = [run.name for run in self._runs]
        return {
            name if names.count(name) == 1 else str(run.folder.absolute().relative_to(self.folder)): run.table
            for name, run in zip(names, self._runs, strict=True)
        }

    @property
    def table(self) -> Table:
        """The table of the only job."""
        jobs = [run for run in self._runs if not run.is_follow_up] or self._runs
        if not jobs:
            raise InputError(f"no job has run in {self.folder}, so there is no table")
        if len(jobs) > 1:
            raise InputError(
                f"{self.folder} holds {len(jobs)} jobs. Take one of results.tables: {', '.join(self.tables)}"
            )
        return jobs[0].table

    def __repr__(self) -> str:
        return f"Results(folder={str(self.folder)!r}, ok={self.ok}, tables={list(self.tables)})"


def has_succeeded(run: Run) -> bool:
    # That no server bears the highest loads is part of a serving run's answer.
    is_solved = bool(run.results) and (run.manifest.timer is Timer.SERVING or not run.unsolved)
    return is_solved and not any(stale_entries(run))
