"""A run folder in MLflow: a run for the job, and a child for each case with its trials as a table.

A run for each trial would take minutes. Everything is read from the folder, so a run can be logged at any time.
"""

import hashlib
import json
import logging
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from kexp.core import layout
from kexp.core.errors import InputError
from kexp.core.folder import is_inside
from kexp.core.point import format_pairs
from kexp.core.trial import Timer
from kexp.results import plots
from kexp.results.run import Result, Run
from kexp.results.sheets import results_sheet
from kexp.results.store import SQLITE, Store
from kexp.results.suite import Suite, records, summarise_suite
from kexp.results.summary import summarise

RUN_TAG = "kexp.run"
STATE_TAG = "kexp.state"  # set last, so that a logging that was cut short is done again
RESULTS_TAG = "kexp.results"
PARENT_TAG = "mlflow.parentRunId"
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}  # or the UI shows its pages for GenAI
TRIALS = "trials.json"
# What `log_table` would set, after three more trips to the store. It makes the UI show the file as a table.
TABLE_TAG = {"mlflow.loggedArtifacts": json.dumps([{"path": TRIALS, "type": "table"}])}
MAX_NOTE = 5000


def serve(connection: Connection) -> None:
    """The far end of `Tracker`."""
    logging.disable(logging.WARNING)
    store = connection.recv()
    with suppress(Exception):  # the first request tries again, and reports it
        _records(store)
    with suppress(EOFError, ConnectionError):
        while True:
            method, *arguments = connection.recv()
            try:
                answer = None, getattr(_records(store), method)(*arguments)
            except Exception as error:
                answer = f"{type(error).__name__}: {' '.join(str(error).split())}"[:300], None  # type: ignore[assignment]
            connection.send(answer)


class Records:
    def __init__(self, store: Store) -> None:
        self._store = store
        with self._lock():
            if store.file and not store.file.exists():
                _create(store.file)
            self._client = MlflowClient(store.uri)
            self._experiment = self._open_experiment()

    def experiment_id(self) -> str:
        return self._experiment

    def log(self, folder: Path) -> bool:
        if (folder / layout.SUITE).exists():
            return self._log_suite(Suite.read(folder))
        _refuse_links(folder, folder)
        run = Run.read(folder)
        # Stores hold this hash, so it must not change when a row gains a field.
        rows = [[row.case, row.key, row.incumbent, row.floor_us, row.added] for row in run.manifest.rows]
        state = _digest(json.dumps([len(run.trials), rows, run.manifest.finished]))
        with self._lock():
            parent, logged_state = self._find_or_create(run)
            if logged_state == state:
                return False
            self._log_results(parent, run)
            self._log_job(parent, run)
            self._client.set_terminated(parent, "FAILED" if run.unsolved else "FINISHED")
            self._client.set_tag(parent, STATE_TAG, state)
        return True

    def log_ahead(self, folder: Path) -> None:
        run = Run.read(folder)
        with self._lock():
            self._log_results(self._find_or_create(run)[0], run)

    def _log_results(self, parent: str, run: Run) -> None:
        """The cases and the pictures, which take most of the time. What is logged already is left as it is."""
        sheet = results_sheet([run])
        trials = pd.DataFrame(sheet.rows, columns=sheet.columns)
        if self._client.get_run(parent).data.tags.get(RESULTS_TAG) == (state := _digest(trials.to_json())):
            return
        with plots.drawing(run, trials) as pictures, TemporaryDirectory() as drafts:
            self._log_cases(parent, run, trials)
            for name, png in pictures:
                Path(drafts, f"{name}.png").write_bytes(png)
            self._client.log_artifacts(parent, drafts)
        self._client.set_tag(parent, RESULTS_TAG, state)

    def _log_suite(self, suite: Suite) -> bool:
        """A run with the suite's table, and a child for each of its rows."""
        for name in ("", *suite.jobs):
            _refuse_links(suite.folder / name, suite.folder)
        runs = suite.runs()
        rows = records(runs)
        with self._lock():
            for unfinished in self._tagged(RUN_TAG, suite.id):
                if STATE_TAG in unfinished.data.tags:
                    return False
                for logged in (*self._tagged(PARENT_TAG, unfinished.info.run_id), unfinished):
                    self._client.delete_run(logged.info.run_id)
            where = ", ".join(dict.fromkeys(map(_where, runs)))
            note = {"mlflow.note.content": summarise_suite(suite, runs)[:MAX_NOTE]}
            parent = self._create_run(f"{suite.folder.name} suite ({where})", {RUN_TAG: suite.id, **TABLE_TAG, **note})
            self._client.log_text(parent, pd.DataFrame(rows).to_json(orient="split", index=False), TRIALS)
            self._log_files(parent, suite.folder)
            for row in (row for row in rows if row.get("sample", 1) == 1):
                child = self._create_run(f"{row['source']} {row['parameters']}", {PARENT_TAG: parent})
                texts = {key: value for key, value in row.items() if isinstance(value, str)}
                prefix = "interpreter_" * (row["timer"] == Timer.INTERPRETER)
                self._log_batch(child, {prefix + key: row[key] for key in row.keys() - texts.keys()}, texts, {})
                self._client.set_terminated(child, "FINISHED" if row["status"] == "ok" else "FAILED")
            self._client.set_terminated(parent)
            self._client.set_tag(parent, STATE_TAG, suite.id)
        return True

    def _lock(self) -> AbstractContextManager[object]:
        """Processes that create one store at once break it for good, and SQLite has one writer anyway."""
        return FileLock(f"{self._store.file}.lock") if self._store.file else nullcontext()

    def _open_experiment(self) -> str:
        found = self._client.get_experiment_by_name(self._store.experiment)
        if found is None:
            artifacts = self._store.file and (self._store.file.parent / "mlartifacts").as_uri()
            return str(self._client.create_experiment(self._store.experiment, artifacts, EXPERIMENT_TAGS))
        if found.lifecycle_stage == "deleted":
            self._client.restore_experiment(found.experiment_id)
        return str(found.experiment_id)

    def _find_or_create(self, run: Run) -> tuple[str, str | None]:
        for found in self._tagged(RUN_TAG, run.manifest.id):
            return found.info.run_id, found.data.tags.get(STATE_TAG)
        return self._create_run(_title(run), {RUN_TAG: run.manifest.id}), None

    def _log_job(self, parent: str, run: Run) -> None:
        facts = run.provenance
        plain = {name: value for name, value in facts.items() if not isinstance(value, dict) and value is not None}
        params = {**plain, **facts["sharding"], **facts["shapes"], **facts["settings"], "timer": run.manifest.timer}
        totals = {
            "configs": len({trial.config for trial in run.searched}),
            "trials": len(run.searched),
            "failed_trials": sum(not trial.ok for trial in run.searched),
            "gain": run.mean_gain,
            "wall_s": run.manifest.wall_s,
            "worst_loss_between_keys": run.manifest.gaps and run.manifest.gaps.worst_loss,
        }
        tags = {"mlflow.note.content": summarise(run)[:MAX_NOTE], "kexp.folder": str(run.folder)}
        # A param cannot change, and a resumed run may come from a newer kexp or under another label.
        logged = self._client.get_run(parent).data.params
        self._log_batch(parent, totals, {name: v for name, v in params.items() if _key(name) not in logged}, tags)
        self._client.log_dict(parent, run.table_json(), layout.TABLE)
        self._log_files(parent, run.folder)

    def _log_files(self, run_id: str, folder: Path) -> None:
        for path in (folder / name for name in (layout.EXPERIMENT, layout.SUMMARY, layout.RESULTS)):
            if path.is_file() and is_inside(path, folder):
                self._client.log_artifact(run_id, str(path))

    def _log_cases(self, parent: str, run: Run, trials: pd.DataFrame) -> None:
        logged = {child.info.run_id: child.data.tags.get(RESULTS_TAG) for child in self._tagged(PARENT_TAG, parent)}
        current = set()
        results = {result.row.case: result for result in run.results}
        first = 0
        for row in run.manifest.rows:
            standing = run.standings[row.case]
            own, first = trials.iloc[first : (end := first + len(standing.latest))], end
            result, table = results.get(row.case), _for_the_ui(own).to_json(orient="split", index=False)
            name, metrics = f"{format_pairs(row.case)} {_title(run)}".strip(), _metrics(run, result)
            current.add(state := _digest(json.dumps([name, metrics, table])))
            if state not in logged.values():
                child = self._create_run(name, {PARENT_TAG: parent, **TABLE_TAG})
                self._client.log_text(child, table, TRIALS)
                self._client.set_terminated(child, "FINISHED" if result else "FAILED")
                params = {**row.case, **(result.winner.config if result else {}), "timer": run.manifest.timer}
                self._log_batch(child, metrics, params, {RESULTS_TAG: state})
        # A param cannot change, and a case's params are its winner.
        for outdated in (child for child, state in logged.items() if state not in current):
            self._client.delete_run(outdated)

    def _tagged(self, tag: str, value: str) -> Iterable[Any]:
        runs: Iterable[Any] = self._client.search_runs(
            [self._experiment], f"tags.`{tag}` = '{value}'", max_results=20000
        )
        return runs

    def _create_run(self, name: str, tags: dict[str, str]) -> str:
        return str(self._client.create_run(self._experiment, tags=tags, run_name=name[:250]).info.run_id)

    def _log_batch(
        self, run_id: str, metrics: Mapping[str, float | None], params: Mapping[str, object], tags: Mapping[str, str]
    ) -> None:
        now = int(time.time() * 1000)
        self._client.log_batch(
            run_id,
            [Metric(name, value, now, 0) for name, value in metrics.items() if value is not None],
            [Param(name, text) for name, text in {_key(k): str(v)[:500] for k, v in params.items()}.items()],
            [RunTag(name, value) for name, value in tags.items()],
        )


_records = cache(Records)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _refuse_links(folder: Path, root: Path) -> None:
    for path in (folder / name for name in (layout.MANIFEST, layout.JOURNAL, layout.SUITE)):
        if not is_inside(path, root):
            raise InputError(f"{path} is a link that leads out of {root}")


def _create(file: Path) -> None:
    """Create the store under another name first, since a store whose making was cut short never opens again."""
    draft = file.with_name(f".{file.name}.new")
    for leftover in (draft, Path(f"{draft}-journal")):
        leftover.unlink(missing_ok=True)
    MlflowClient(f"{SQLITE}{draft}").search_experiments()
    draft.replace(file)


def _title(run: Run) -> str:
    """The run list shows little but the start of each name, so the model and its sharding come first."""
    kernel = run.provenance["kernel"]
    name = f"{run.name.removeprefix(f'{kernel}-')} {kernel}" if run.name.startswith(f"{kernel}-") else run.name
    return f"{name} ({_where(run)})"


def _where(run: Run) -> str:
    return str(run.provenance["device"] if run.manifest.timer in (Timer.GPU, Timer.SERVING) else run.manifest.timer)


def _for_the_ui(trials: pd.DataFrame) -> pd.DataFrame:
    """The UI shows empty cells under a name with a dot."""
    trials = trials.dropna(axis=1, how="all").filter(regex=r"^(?!kernel\.|workload\.)")  # the params have the settings
    short = [name.partition(".")[2] or name for name in trials]
    names = short if len(set(short)) == len(short) else list(trials)
    return trials.set_axis([name.replace(".", "_") for name in names], axis=1)


def _metrics(run: Run, result: Result | None) -> dict[str, float]:
    figures = result.figures() if result else {}
    # Under the same name, MLflow would chart an interpreter's time beside a GPU's.
    prefix = "interpreter_" if run.manifest.timer is Timer.INTERPRETER else ""
    return {prefix + name: value for name, value in figures.items()}


def _key(name: str) -> str:
    return re.sub(r"[^\w .:-]", "_", name)
