"""Pages as runs of one MLflow experiment."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag, ViewType

from kexp.core import layout
from kexp.report import text
from kexp.report.figures import Plot
from kexp.report.model import Grid, Report
from kexp.report.pages import Page
from kexp.tracking import ui
from kexp.tracking.ui import MAX_TAG, RUN_TAG

PARENT_TAG = "mlflow.parentRunId"
NOTE_TAG = "mlflow.note.content"
TABLES_TAG = "mlflow.loggedArtifacts"  # it makes the UI show a file as a table; `log_table` needs three trips to set it
COMMAND_TAG = "kexp.command"
CONTENT_TAG = "kexp.results"
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}  # or the UI shows its pages for GenAI


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


class MlflowRuns:
    def __init__(self, client: MlflowClient, experiment: str, artifacts: str | None) -> None:
        self.client = client
        found = client.get_experiment_by_name(experiment)
        if found and found.lifecycle_stage == "deleted":
            client.restore_experiment(found.experiment_id)
        self.experiment_id = str(
            found.experiment_id if found else client.create_experiment(experiment, artifacts, EXPERIMENT_TAGS)
        )
        self._show_curves(())

    def search(self, condition: str, most: int = 20000) -> list[Any]:
        return list(self.client.search_runs([self.experiment_id], condition, max_results=most))

    def tagged(self, tag: str, value: str) -> list[Any]:
        return self.search(f"tags.`{tag}` = '{value}'")

    def create(self, page: Page, own_id: str) -> Any:
        """Creates a run, which adopts the children of any deleted one with this ID. The UI deletes no children."""
        deleted = self.client.search_runs([self.experiment_id], f"tags.`{RUN_TAG}` = '{own_id}'", ViewType.DELETED_ONLY)
        return self._successor(page, {RUN_TAG: own_id}, [run.info.run_id for run in deleted])

    def _successor(self, page: Page, tags: Mapping[str, str], old_ids: Iterable[str]) -> Any:
        new = self.client.create_run(self.experiment_id, page.started_ms, dict(tags), page.name[:250])
        for child in (child for old in old_ids for child in self.tagged(PARENT_TAG, old)):
            self.client.set_tag(child.info.run_id, PARENT_TAG, new.info.run_id)
        return new

    def ready_for(self, page: Page, logged: Any) -> str:
        """Returns the run in which to write the page. MLflow cannot change a param, so a used run is replaced."""
        old = logged.info.run_id
        if not logged.data.params:
            return str(old)
        kept = {key: value for key, value in logged.data.tags.items() if not key.startswith(("kexp.", "mlflow."))}
        kept |= {key: value for key, value in logged.data.tags.items() if key in (RUN_TAG, PARENT_TAG)}
        new = self._successor(page, kept, [old]).info.run_id
        self.client.delete_run(old)
        return str(new)

    def write(self, run_id: str, page: Page, png_of: Callable[[Plot], bytes], report: str) -> None:
        """Writes all of a page but its children, to a run that `ready_for` gave."""
        files = {name: content.encode() for name, content in {**page.files, layout.HTML: report}.items()}
        self._upload(run_id, page, files | {f"{name}.png": png_of(plot) for name, plot in page.plots.items()})
        tags = {NOTE_TAG: _description(page.report), COMMAND_TAG: page.command}
        self._log_batch(run_id, page, {key: value for key, value in tags.items() if value})
        self.client.set_terminated(run_id, page.status, page.ended_ms)
        self._show_curves(page.curves)

    def write_children(self, parent: str, page: Page, suffix: str = "") -> None:
        """Writes a page's children. One that is logged already is left alone, unless it has changed."""
        children = (child for child in self.tagged(PARENT_TAG, parent) if RUN_TAG not in child.data.tags)
        logged = {child.data.tags.get(CONTENT_TAG, child.info.run_id): child.info for child in children}
        for place, child in enumerate(page.children):
            state = digest([child.name, _params(child), child.metrics, list(map(_as_json, child.grids.values()))])
            if not (info := logged.pop(state, None)):
                name = f"{child.name} {suffix}".strip()[:250]
                started_ms = child.started_ms - place  # the UI lists children by their starts, the latest first
                info = self.client.create_run(self.experiment_id, started_ms, {PARENT_TAG: parent}, name).info
                self._upload(info.run_id, child, {})
                self._log_batch(info.run_id, child, {CONTENT_TAG: state})
            if info.end_time != child.ended_ms:
                self.client.set_terminated(info.run_id, child.status, child.ended_ms)
        for outdated in logged.values():
            self.client.delete_run(outdated.run_id)

    def rename(self, run: Any, name: str) -> None:
        """Renames a run, and those of its children whose names end with its own."""
        old = run.info.run_name
        for one in (*self.tagged(PARENT_TAG, run.info.run_id), run):
            if one.info.run_name.endswith(old):
                self.client.update_run(one.info.run_id, name=f"{one.info.run_name.removesuffix(old)}{name}"[:250])

    def _upload(self, run_id: str, page: Page, files: Mapping[str, bytes]) -> None:
        grids = {f"{name}.json": _as_json(grid).encode() for name, grid in page.grids.items()}
        with TemporaryDirectory() as drafts:
            for name, content in {**files, **grids}.items():
                (path := Path(drafts, name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            if files or grids:
                self.client.log_artifacts(run_id, drafts)

    def _log_batch(self, run_id: str, page: Page, tags: Mapping[str, str]) -> None:
        metrics = [Metric(name, value, page.ended_ms, 0) for name, value in page.metrics.items()]
        for name, points in page.curves.items():
            metrics += [Metric(name, value, page.ended_ms, size) for size, value in points.items()]
        tables = json.dumps([{"path": f"{name}.json", "type": "table"} for name in page.grids])
        self.client.log_batch(
            run_id,
            metrics,
            [Param(name, value) for name, value in _params(page).items()],
            [RunTag(name, value[:MAX_TAG]) for name, value in {TABLES_TAG: tables, **tags}.items()],
        )

    def _show_curves(self, curves: Iterable[str]) -> None:
        view = self.client.get_experiment(self.experiment_id).tags.get(ui.VIEW_TAG)
        if (wanted := ui.with_charts(view, curves)) != view:
            self.client.set_experiment_tag(self.experiment_id, ui.VIEW_TAG, wanted)


def _params(page: Page) -> dict[str, str]:
    texts = {name: ", ".join(map(str, v)) if isinstance(v, tuple) else str(v) for name, v in page.params.items()}
    return {re.sub(r"[^\w .:-]", "_", name): value[:500] for name, value in texts.items()}


def _as_json(grid: Grid) -> str:
    """Returns the layout of MLflow's `log_table`. Its UI prints None as "null", and nothing under a name with a dot."""
    has_text = [any(isinstance(cell, str) for cell in column) for column in zip(*grid.rows, strict=True)]
    rows = [
        ["" if cell is None and blank else cell for cell, blank in zip(row, has_text, strict=True)] for row in grid.rows
    ]
    return json.dumps({"columns": [name.replace(".", "_") for name in grid.columns], "data": rows})


def _description(report: Report) -> str:
    """Returns as much of the report as a tag holds. MLflow has the page's name as its heading already."""
    whole, rest = text.for_mlflow(report.blocks), f"\n\n{layout.HTML}, among the artifacts, has the rest."
    return whole if len(whole) <= MAX_TAG else whole[: MAX_TAG - len(rest)].rpartition("\n")[0] + rest
