"""A run's trials as rows: for people, and in the layout that `replay=` reads."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from kexp.core.point import stated
from kexp.core.trial import Timer, Trial
from kexp.results.grids import as_csv
from kexp.results.run import Run

Record = dict[str, Any]

FOR_PEOPLE = ("status", "time_us", "baseline", "baseline_us", "speedup", "winner", "incumbent", "timer", "error")


def recording_csv(run: Run) -> str:
    incumbents = {row.case: row.incumbent for row in run.manifest.rows}
    records = [
        _record(trial) | {"incumbent": int(trial.config == incumbents.get(trial.case)), "timer": run.manifest.timer}
        for searched in run.searched
        for trial in [_after_finals(run, searched, times_too=False)]
    ]
    label = ["timer"] if run.manifest.timer is Timer.INTERPRETER else []
    return as_csv(
        records,
        [*_point_columns(records), "status", "time_us", "incumbent", *label, *_point_columns(records, ("metrics.",))],
    )


def results_csv(runs: Sequence[Run], name_runs: bool = False) -> str:
    records = [
        {
            "run": run.name,
            **record,
            **_prefixed(
                "workload" if run.manifest.timer is Timer.SERVING else "kernel", stated(run.provenance["settings"])
            ),
        }
        for run in runs
        for record in result_records(run)
    ]
    settings = _point_columns(records, ("metrics.", "kernel.", "workload."))
    return as_csv(records, [*(["run"] if name_runs else []), *_point_columns(records), *FOR_PEOPLE, *settings])


def result_records(run: Run) -> list[Record]:
    """Every config on every case: the winner, then the others by time."""
    results = {result.row.case: result for result in run.results}
    records = []
    for row in run.manifest.rows:
        standing, result = run.standings[row.case], results.get(row.case)
        winner = result and result.winner
        baseline_us = result and (result.winner.baseline_us or result.incumbent_us)
        trials = [_after_finals(run, trial, times_too=True) for trial in (standing.raced | standing.searched).values()]
        for trial in sorted(trials, key=lambda t: (not winner or t.config != winner.config, t.time_us or math.inf)):
            record = _record(trial) | {
                "winner": int(bool(winner and trial.config == winner.config)),
                "incumbent": int(trial.config == row.incumbent),
                "timer": str(run.manifest.timer),
            }
            if winner and baseline_us and trial.ok:
                kind = "baseline()" if winner.baseline_us else "incumbent"
                record |= {"baseline": kind, "baseline_us": baseline_us, "speedup": round(baseline_us / trial.time, 4)}
            records.append(record)
    return records


def _after_finals(run: Run, trial: Trial, times_too: bool) -> Trial:
    raced = run.standings[trial.case].raced.get(trial.config)
    return raced if raced and (times_too or not raced.ok) else trial


def _record(trial: Trial) -> Record:
    outcome: Record = {"time_us": trial.time_us} if trial.ok else {"error": trial.error or ""}
    outcome |= _prefixed("metrics", trial.metrics or {}) | (
        {"error": f"breaks {'; '.join(trial.unmet)}"} if trial.unmet else {}
    )
    return {
        **_prefixed("case", trial.case),
        **_prefixed("config", trial.config),
        "status": str(trial.status),
        **outcome,
    }


def _prefixed(prefix: str, values: Mapping[str, Any]) -> Record:
    return {f"{prefix}.{name}": value for name, value in values.items()}


def _point_columns(records: Sequence[Record], prefixes: Sequence[str] = ("case.", "config.")) -> list[str]:
    names = dict.fromkeys(name for record in records for name in record)
    return [name for prefix in prefixes for name in names if name.startswith(prefix)]
