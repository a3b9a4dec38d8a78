"""What the report of a serving run says: each config's figures, the rate that it bears, and how to start the winner."""

import math
from collections.abc import Iterator

from kexp.core import layout
from kexp.core.files import read_json
from kexp.core.folder import is_inside
from kexp.core.point import Config, format_pairs
from kexp.core.serving import config_id
from kexp.core.trial import Trial
from kexp.results.run import Run
from kexp.results.tabular import escape, markdown

SHOWN = ("tokens_per_s", "ttft_p99_ms", "itl_p99_ms")


def shown_metrics(run: Run) -> list[str]:
    return list(dict.fromkeys([run.provenance["objective"], *run.provenance["limited"], *SHOWN]))


def serving_blocks(run: Run) -> Iterator[str]:
    yield _all_configs(run)
    if "rate" in run.manifest.axes:
        yield _highest_rates(run)
    for config in dict.fromkeys(result.winner.config for result in run.results):
        if command := command_of(run, config):
            cases = "; ".join(format_pairs(result.row.case) for result in run.results if result.winner.config == config)
            indented = command.replace("\n", "\n    ")
            yield f"To start the winner{f' at {escape(cases)}' if cases else ''}:\n\n    {indented}"


def command_of(run: Run, config: Config) -> str | None:
    path = run.folder / layout.SERVERS / config_id(config) / layout.REPORT
    return read_json(path).get("command") if path.exists() and is_inside(path, run.folder) else None


def latest_trials(run: Run) -> list[Trial]:
    """Each config at each load, best first, by the finals where it was in them."""
    by_case = [run.standings[row.case].latest.values() for row in run.manifest.rows]
    return [t for trials in by_case for t in sorted(trials, key=lambda t: (not t.is_valid, t.time_us or math.inf))]


def _all_configs(run: Run) -> str:
    metrics, rows = shown_metrics(run), []
    for trial in latest_trials(run):
        figures = [f"{trial.metrics[name]:,.1f}" if trial.metrics else "" for name in metrics]
        verdict = f"breaks {'; '.join(trial.unmet)}" if trial.unmet else str(trial.status)
        rows.append(
            [*map(str, trial.case.values()), run.values_of(trial.config), config_id(trial.config), *figures, verdict]
        )
    return markdown([*run.manifest.axes, "config", "server", *metrics, "status"], rows) if rows else ""


def _highest_rates(run: Run) -> str:
    highest: dict[Config, float] = {}
    for trial in latest_trials(run):
        highest[trial.config] = max(highest.get(trial.config, 0), trial.case["rate"] if trial.is_valid else 0)
    ranked = sorted(highest.items(), key=lambda item: -item[1])
    rows = [[run.values_of(config), f"{rate:g}" if rate else "none"] for config, rate in ranked]
    return markdown(["config", "highest rate within the limits (requests/s)"], rows) if rows else ""
