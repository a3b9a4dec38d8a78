"""Keeps MLflow's store up to date with run folders: a run for each batch, for each job, and for each case.

A run for each trial would take minutes, so a case's trials are a table. Everything is read from the folder, so a run
can be logged at any time.
"""

import logging
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient

from kexp.core import layout
from kexp.core.files import write_text
from kexp.report import html, titles
from kexp.report.batch import has_own_report
from kexp.report.figures import drawing
from kexp.report.pages import Page, job_page, named_jobs, pages_of
from kexp.results import migrations
from kexp.results.batch import BatchKind, BatchResult, batch_of
from kexp.results.run import Run
from kexp.tracking.runs import PARENT_TAG, MlflowRuns, digest
from kexp.tracking.tracker import SQLITE, Store
from kexp.tracking.ui import RUN_TAG

STATE_TAG = "kexp.state"  # set last, so that a logging that was cut short is done again
FOLDER_TAG = "kexp.folder"

logger = logging.getLogger(__name__)


class Records:
    def __init__(self, store: Store) -> None:
        self._store = store
        with self._lock():
            if store.file and not store.file.exists():
                _create(store.file)
            artifacts = (store.file.parent / "mlartifacts").as_uri() if store.file else None
            self._client = MlflowClient(store.uri)
            self._runs = MlflowRuns(self._client, store.experiment, artifacts)

    def experiment_id(self) -> str:
        return self._runs.experiment_id

    def log(self, folder: Path, leave_report: bool) -> bool:
        """Returns whether there was anything new."""
        batch = BatchResult.read(folder)
        batch.refuse_links()
        if batch.kind is BatchKind.RUN:
            is_new = has_own_report(batch.runs[0], batch_of(folder)) and self._log_job(batch.runs[0])[1]
        else:
            is_new = bool(batch.runs) and self._log_batch(batch)
        if leave_report:
            write_text(folder / layout.HTML, html.report_of(batch))
        return is_new

    def log_ahead(self, folder: Path) -> None:
        """Logs the cases and draws the plots, which take most of the time."""
        run = Run.read(folder)
        page = job_page(run)
        with self._lock(), drawing(page.plots.values()) as png_of:
            logged = self._find(run.manifest.id) or self._create_job(run, page)
            self._runs.write_children(logged.info.run_id, page, logged.info.run_name)
            for plot in page.plots.values():
                png_of(plot)

    def _log_job(self, run: Run, name: str | None = None) -> tuple[Any, bool]:
        """Returns the job's run in the store, and whether anything was new."""
        # Stores hold this hash, so it must not change when a row gains a field.
        rows = [[row.case, row.key, row.incumbent, row.floor_us, row.added] for row in run.manifest.rows]
        state = digest([len(run.trials), rows, run.manifest.finished])
        with self._lock():
            logged = self._find(run.manifest.id)
            if logged and logged.data.tags.get(STATE_TAG) == state:
                return logged, False
            page = job_page(run, name)
            logged = logged or (self._runs.create(page, run.manifest.id) if name else self._create_job(run, page))
            run_id = self._write(logged, [replace(page, name=logged.info.run_name)], run.folder, state)
        return self._client.get_run(run_id), True

    def _create_job(self, run: Run, page: Page) -> Any:
        """Creates a job's run. If its name would start like another job's, it leads with what that one lacks."""
        pattern = re.sub(r"[^A-Za-z0-9 ]", "_", page.name[: titles.SHOWN])  # `_` stands for any character
        alike = self._runs.search(f"attributes.run_name LIKE '{pattern}%' and tags.`{RUN_TAG}` != ''", most=1)
        name = titles.leading_with_difference(titles.words_of(run), [other.info.run_name for other in alike])
        return self._runs.create(replace(page, name=name), run.manifest.id)

    def _log_batch(self, batch: BatchResult) -> bool:
        # The first release gave a suite's benchmarks pages, if `kexp ui` logged them.
        named = [one for one in named_jobs(batch) if has_own_report(one[0], batch) or self._find(one[0].manifest.id)]
        logged_jobs = [self._log_job(run, name) for run, name in named]
        jobs, has_new_job = [job for job, _ in logged_jobs], any(is_new for _, is_new in logged_jobs)
        runs = [[run.manifest.id, len(run.trials), run.manifest.finished] for run in batch.runs]
        state = digest([runs, [job.data.tags[STATE_TAG] for job in jobs], batch.notes, batch.findings])
        own_id = migrations.suite_page_id(batch.folder) or f"{batch.kind}-{batch.runs[0].manifest.id}"
        with self._lock():
            logged = self._parent_of(jobs, batch.kind) or self._find(own_id)
            stored_state = logged and logged.data.tags.get(STATE_TAG)
            is_unchanged = migrations.has_old_page(batch.folder) and logged and not has_new_job
            is_unchanged = is_unchanged and all(job.data.tags.get(PARENT_TAG) == logged.info.run_id for job in jobs)
            is_new = not (stored_state == state or (stored_state and is_unchanged))
            if is_new:
                pages = pages_of(batch)
                parent = self._write(logged or self._runs.create(pages[0], own_id), pages, batch.folder, state)
            else:
                parent = logged.info.run_id
            for job, (_, name) in zip(jobs, named, strict=True):
                if job.data.tags.get(PARENT_TAG) != parent:
                    self._client.set_tag(job.info.run_id, PARENT_TAG, parent)
                if is_new and job.info.run_name != name:
                    self._runs.rename(job, name)
        return is_new or has_new_job

    def _parent_of(self, jobs: Sequence[Any], kind: BatchKind) -> Any:
        """Returns the page that these jobs are under already, which a batch keeps when more jobs extend it."""
        for run_id in dict.fromkeys(job.data.tags[PARENT_TAG] for job in jobs if PARENT_TAG in job.data.tags):
            for parent in self._runs.search(f"attributes.run_id = '{run_id}' and tags.`{RUN_TAG}` LIKE '{kind}-%'"):
                return parent
        return None

    def _write(self, logged: Any, pages: Sequence[Page], folder: Path, state: str) -> str:
        """Writes the first page. The others are its jobs', which its report.html includes."""
        page = pages[0]
        with drawing(plot for one in pages for plot in one.plots.values()) as png_of:
            run_id = self._runs.ready_for(page, logged)
            self._runs.write_children(run_id, page, page.name if (folder / layout.MANIFEST).exists() else "")
            self._runs.write(run_id, page, png_of, html.render(pages, png_of))
        self._client.set_tag(run_id, FOLDER_TAG, str(folder))
        self._client.set_tag(run_id, STATE_TAG, state)
        logger.debug("logged %s as %s", folder, run_id)
        return run_id

    def _find(self, own_id: str) -> Any:
        return next(iter(self._runs.tagged(RUN_TAG, own_id)), None)

    def _lock(self) -> AbstractContextManager[object]:
        """Locks a SQLite store, since processes that create one at once break it for good."""
        return FileLock(f"{self._store.file}.lock") if self._store.file else nullcontext()


def _create(file: Path) -> None:
    """Creates the store under another name first, since a store whose making was cut short never opens again."""
    draft = file.with_name(f".{file.name}.new")
    for leftover in (draft, Path(f"{draft}-journal")):
        leftover.unlink(missing_ok=True)
    MlflowClient(f"{SQLITE}{draft}").search_experiments()
    draft.replace(file)
