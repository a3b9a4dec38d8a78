"""A suite's one table: a row for each case of each of its files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from kexp.core import layout
from kexp.core.errors import InputError
from kexp.core.files import check_format, read_json, write_json
from kexp.core.manifest import Row
from kexp.core.point import format_pairs, without_none
from kexp.results.run import Result, Run
from kexp.results.tabular import as_csv, escape, markdown

Record = dict[str, Any]

FORMAT = 1
SHOWN = {
    "operator": ("operator", "{}"),
    "parameters": ("parameters", "{}"),
    "source": ("source", "{}"),
    "sample": ("sample", "{}"),
    "time_us": ("time (us)", "{:,.1f}"),
    "cycles": ("cycles", "{:,}"),
    "clock_mhz": ("clock (MHz)", "{:g}"),
    "bandwidth_gib_s": ("bandwidth (GiB/s)", "{:,.4g}"),
    "ceiling_share": ("of ceiling", "{:.0%}"),
    "speedup": ("over baseline", "{:.3g}x"),
}
COLUMNS = (*SHOWN, "baseline_us", "config", "status", "timer", "error", "baseline_name")


@dataclass(frozen=True)
class Suite:
    """suite.json, which is written when every file has had its turn."""

    folder: Path
    id: str
    jobs: dict[str, str | None]
    """Each job's folder name, with the reason if it left no run."""
    has_failed_job: bool = False

    @classmethod
    def read(cls, folder: Path) -> "Suite":
        content = read_json(path := folder / layout.SUITE)
        check_format(content.get("format"), FORMAT, path)
        if not isinstance(content.get("jobs"), dict) or "id" not in content:
            raise InputError(f"{path} is damaged. Delete it, and run the suite again.")
        if strange := [name for name in content["jobs"] if Path(name).name != name or name == ".."]:
            raise InputError(f"{path} names the job '{strange[0]}', which is not a folder inside the suite")
        return cls(folder, content["id"], content["jobs"], bool(content.get("has_failed_job")))

    def write(self) -> None:
        write_json(
            self.folder / layout.SUITE,
            {"format": FORMAT, "id": self.id, "jobs": self.jobs, "has_failed_job": self.has_failed_job},
        )

    def runs(self) -> list[Run]:
        return [Run.read(self.folder / name) for name in self.jobs if (self.folder / name / layout.JOURNAL).exists()]


def records(runs: Sequence[Run]) -> list[Record]:
    return [record for run in runs for row in run.manifest.rows if not row.added for record in _records(run, row)]


def suite_csv(runs: Sequence[Run]) -> str:
    return as_csv(records(runs), COLUMNS)


def suite_table(runs: Sequence[Run]) -> str:
    rows = records(runs)
    columns = {name: shown for name, shown in SHOWN.items() if any(name in row for row in rows)}
    cells = [
        [
            form.format(row[name]) if name in row else row["status"] * (name == "time_us")
            for name, (_, form) in columns.items()
        ]
        for row in rows
    ]
    return markdown([title for title, _ in columns.values()], cells) if rows else ""


def summarise_suite(suite: Suite, runs: Sequence[Run]) -> str:
    findings = []
    if speedups := [row["speedup"] for row in records(runs) if row.get("speedup")]:
        mean, worst = geometric_mean(speedups), min(speedups)
        findings.append(f"- Over the baseline: {mean:.3g}x (geometric mean); at worst {worst:.3g}x.")
    return suite_page(suite, runs, suite_table(runs), findings)


def suite_page(suite: Suite, runs: Sequence[Run], table: str, findings: Sequence[str]) -> str:
    """The table, between where it was timed and what went wrong."""
    devices = dict.fromkeys(f"- **{run.label}.**" if run.label else f"- {run.provenance['device']}" for run in runs)
    notes = [*findings, *(f"- {escape(r['source'])}: {escape(r['error'])}" for r in records(runs) if "error" in r)]
    notes += [f"- {escape(name)}: {escape(reason)}" for name, reason in suite.jobs.items() if reason]
    notes += [f"- {escape(run.name)}: **{what}.**" for run in runs for what in run.manifest.disturbances]
    blocks = [f"# {escape(suite.folder.resolve().name)}", "\n".join(devices), table, "\n".join(notes)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _records(run: Run, row: Row) -> Iterator[Record]:
    facts = run.provenance
    parameters = without_none({**facts["shapes"], **facts["settings"], **row.case})
    parameters = {key: str(list(v)).replace(" ", "") if isinstance(v, tuple) else v for key, v in parameters.items()}
    record = {
        "operator": parameters.pop("operator", None) or facts["kernel"] or "replay",
        "parameters": format_pairs(parameters),
        "source": facts.get("file") or "command line",
        "timer": str(run.manifest.timer),
    }
    if not (result := next((result for result in run.results if result.row == row), None)):
        standing = run.standings[row.case]
        failures = [trial for trial in (*standing.raced.values(), *standing.searched.values()) if not trial.ok]
        yield record | (
            {"status": str(failures[0].status), "error": failures[0].error} if failures else {"status": "not run"}
        )
    elif facts.get("average") == "none" and result.winner.samples_us:
        for number, time_us in enumerate(result.winner.samples_us, 1):
            yield record | {"sample": number} | _figures(run, result, time_us)
    else:
        yield record | _figures(run, result, result.winner.time)


def _figures(run: Run, result: Result, time_us: float) -> Record:
    clock, row, baseline_us = run.provenance.get("clock_mhz"), result.row, result.winner.baseline_us
    return without_none(
        {
            "time_us": time_us,
            "cycles": clock and round(time_us * clock),
            "clock_mhz": clock,
            "bandwidth_gib_s": row.moved_bytes and float(f"{row.moved_bytes / time_us * 1e6 / 2**30:.5g}"),
            "ceiling_share": row.floor_us and round(row.floor_us / time_us, 4),
            "speedup": baseline_us and float(f"{baseline_us / time_us:.4g}"),
            "baseline_us": baseline_us,
            "baseline_name": baseline_us and run.baseline_name,
            "config": format_pairs(result.winner.config),
            "status": "ok",
        }
    )
