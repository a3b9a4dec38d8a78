"""Writing the files of a run folder that are derived from its journal."""

import re
from collections.abc import Sequence
from pathlib import Path

from kexp.core import layout
from kexp.core.files import write_json, write_text
from kexp.results.captured import is_capture, summarise_capture
from kexp.results.run import Run
from kexp.results.sheets import results_csv
from kexp.results.suite import Suite, suite_csv, summarise_suite
from kexp.results.summary import summarise, summarise_sweep


def write_results(run: Run) -> str:
    """Returns the summary."""
    write_json(run.folder / layout.TABLE, run.table_json())
    write_text(run.folder / layout.RESULTS, results_csv([run]))
    write_summary(run.folder, summary := summarise(run))
    if run.provenance["strategy"] == "autotune":
        _write_choices(run)
    return summary


def write_sweep(parent: Path, runs: Sequence[Run], others: Sequence[tuple[str, str]]) -> str:
    """Returns the overview. summary.md has each job's own summary after it."""
    overview = summarise_sweep(parent.resolve().name, runs, others)
    write_text(parent / layout.RESULTS, results_csv(runs, name_runs=True))
    write_summary(parent, "\n".join([overview, *(f"#{summarise(run)}" for run in runs)]))
    return overview


def write_suite(suite: Suite) -> str:
    """Returns the summary."""
    runs = suite.runs()
    write_text(suite.folder / layout.RESULTS, suite_csv(runs))
    write_summary(suite.folder, summary := suite_summary(suite, runs))
    suite.write()
    return summary


def write_summary(folder: Path, summary: str) -> None:
    """Any report.html is of the earlier results. Logging writes it anew, as `kexp report` does."""
    (folder / layout.HTML).unlink(missing_ok=True)
    write_text(folder / layout.SUMMARY, summary)


def suite_summary(suite: Suite, runs: Sequence[Run]) -> str:
    return summarise_capture(suite, runs) if is_capture(runs) else summarise_suite(suite, runs)


def _write_choices(run: Run) -> None:
    """What Triton's autotuner chose, in one file for each of its keys."""
    for result in run.results:
        name = re.sub(r"[^\w.=-]+", "_", "_".join(map(str, result.row.key.values())))[:200]
        content = {
            "key": result.row.key,
            "config": result.winner.config,
            "reference_us": result.winner.baseline_us,
            "kernel_us": result.winner.time,
            "timer": run.manifest.timer,
        }
        write_json(run.folder / layout.AUTOTUNE / f"{name}.json", content)
