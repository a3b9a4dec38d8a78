"""What the report of a serving run says: each config's figures, the rate that it bears, and how to start the winner."""

import math
from collections.abc import Iterator
from typing import Any

from kexp.core import layout
from kexp.core.files import read_json
from kexp.core.folder import is_inside
from kexp.core.point import Config, Point, format_pairs
from kexp.core.serving import WHOLE, config_id
from kexp.core.trial import Trial
from kexp.results.run import Run
from kexp.results.tabular import escape, markdown

SHOWN = ("tokens_per_s", "ttft_p99_ms", "tpot_p99_ms", "token_gap_p99_ms")
SHOWN_BY_FIRST_RELEASE = ("tokens_per_s", "ttft_p99_ms", "itl_p99_ms")
# What the server really got and gave, each with its format.
WORK = {"requests_per_s": ",.2f", "input_len_mean": ",.0f", "output_len_mean": ",.0f", "cache_hit_rate": ".0%"}


def shown_metrics(run: Run) -> list[str]:
    has_all = all(SHOWN[-1] in trial.metrics for trial in run.trials if trial.metrics)
    usual = SHOWN if has_all else SHOWN_BY_FIRST_RELEASE
    return list(dict.fromkeys([run.provenance["objective"], *run.provenance["limited"], *usual]))


def serving_blocks(run: Run) -> Iterator[str]:
    yield _all_configs(run)
    yield _highest_rates(run)
    for config in dict.fromkeys(result.winner.config for result in run.results):
        if command := command_of(run, config):
            cases = "; ".join(format_pairs(result.row.case) for result in run.results if result.winner.config == config)
            indented = command.replace("\n", "\n    ")
            yield f"To start the winner{f' at {escape(cases)}' if cases else ''}:\n\n    {indented}"


def report_of(run: Run, config: Config) -> dict[str, Any]:
    path = run.folder / layout.SERVERS / config_id(config) / layout.REPORT
    return read_json(path) if path.exists() and is_inside(path, run.folder) else {}


def command_of(run: Run, config: Config) -> str | None:
    return report_of(run, config).get("command")


def latest_trials(run: Run) -> list[Trial]:
    """Each config at each load, best first, by the finals where it was in them."""
    by_case = [run.standings[row.case].latest.values() for row in run.manifest.rows]
    return [t for trials in by_case for t in sorted(trials, key=lambda t: (not t.is_valid, t.time_us or math.inf))]


def _all_configs(run: Run) -> str:
    trials, rows = latest_trials(run), []
    work = {name: style for name, style in WORK.items() if any(name in (trial.metrics or ()) for trial in trials)}
    styles = dict.fromkeys(shown_metrics(run), ",.1f") | work
    for trial in trials:
        metrics = trial.metrics or Point()
        figures = [format(metrics[name], style) if name in metrics else "" for name, style in styles.items()]
        verdict = f"breaks {'; '.join(trial.unmet)}" if trial.unmet else str(trial.status)
        if (share := metrics.get("output_share", 1)) < WHOLE:
            verdict += f", replies cut to {share:.0%}"
        rows.append(
            [*map(str, trial.case.values()), run.values_of(trial.config), config_id(trial.config), *figures, verdict]
        )
    return markdown([*run.manifest.axes, "config", "server", *styles, "status"], rows) if rows else ""


def _highest_rates(run: Run) -> str:
    if not {"rate", "speed"} & run.manifest.axes.keys():
        return ""
    highest: dict[Config, tuple[float, str]] = {}
    for trial in latest_trials(run):
        highest[trial.config] = max(highest.get(trial.config, (0, "none")), _sustained(trial))
    ranked = sorted(highest.items(), key=lambda item: -item[1][0])
    rows = [[run.values_of(config), text] for config, (_, text) in ranked]
    return markdown(["config", "highest rate sustained within the limits (requests/s)"], rows) if rows else ""


def _sustained(trial: Trial) -> tuple[float, str]:
    """A server that falls behind the requests has shown only the rate at which it finished them."""
    if not trial.is_valid or not trial.metrics:
        return 0, "none"
    achieved = trial.metrics["requests_per_s"]
    offered = trial.case.get("rate") or trial.metrics.get("offered_per_s", achieved)
    if achieved >= WHOLE * offered:
        return offered, f"{offered:.4g}"
    return achieved, f"{achieved:.3g}, of {offered:.4g} offered"
