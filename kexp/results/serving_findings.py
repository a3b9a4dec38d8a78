"""How far to trust a serving run: how its finals ended, what was unsteady, and what the engine warned of."""

from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

from kexp.core.point import Config, format_pairs
from kexp.core.serving import WHOLE
from kexp.core.trial import Phase
from kexp.results.run import Result, Run
from kexp.results.serving_summary import report_of
from kexp.results.tabular import escape

WARNINGS_SHOWN = 5
BUDGETS = {"rounds": "timing.rounds or timing.max_rounds", "seconds": "budget.seconds"}


def serving_findings(run: Run) -> Iterator[str]:
    reports = {config: report_of(run, config) for config in dict.fromkeys(trial.config for trial in run.trials)}
    for result in run.results:
        if result.winner.verdict and len(result.winner.verdict.rivals) > 1:
            yield f"- {escape(_finals(result, reports[result.winner.config]))}"
    yield from _rounds(run, reports)
    yield from _prompt_lengths(run)
    warnings = list(dict.fromkeys(text for report in reports.values() for text in report.get("warnings", ())))
    yield from (f"- The engine warned: {escape(text)}" for text in warnings[-WARNINGS_SHOWN:])
    if len(warnings) > WARNINGS_SHOWN:
        yield f"- {len(warnings) - WARNINGS_SHOWN} earlier warnings are in servers/*/report.json."


def _finals(result: Result, report: Mapping[str, Any]) -> str:
    assert result.winner.verdict is not None
    case, ending = result.row.case, result.winner.verdict.ending
    own = [one for one in report.get("measurements", ()) if one["case"] == dict(case) and one["phase"] == Phase.FINAL]
    count, how = len(result.winner.samples_us), "from the search"
    if len(own) >= count:
        how = "in turns" if own[-1].get("in_turns") else "one server after another"
    rounds = f"{count} rounds, {how}"
    where = f"The finals{f' at {format_pairs(case)}' if case else ''}"
    if ending == "clear":
        return f"{where} were clear after {rounds}."
    raced = (result.standing.raced[config] for config in result.winner.verdict.rivals)
    ratio = result.winner.time / min(trial.time for trial in raced if trial.ok)
    lead = f" A rival looked {ratio:.2f}x as good." * (ratio > 1.005)
    if ending not in BUDGETS:  # an older run does not say
        return f"{where} took {rounds}.{lead}"
    return f"{where} were not clear when {BUDGETS[ending]} ended them, after {rounds}.{lead}"


def _rounds(run: Run, reports: Mapping[Config, Mapping[str, Any]]) -> Iterator[str]:
    causes = [one["cause"] for report in reports.values() for one in report.get("left_out", ())]
    if starts := sum(report.get("starts", 0) for report in reports.values()):
        left_out = f"{causes.count('warm-up')} to warm up, {causes.count('stall')} stalled"
        yield f"- Server starts: {starts}. Rounds left out: {left_out}."
    for config, report in reports.items():
        unsettled = (format_pairs(one["case"]) for one in report.get("measurements", ()) if one.get("settled") is False)
        if loads := dict.fromkeys(unsettled):
            where = f"{run.values_of(config) or 'The server'}{' at ' * any(loads)}{'; '.join(loads)}"
            yield f"- **{escape(where)} never settled**, so its figures there are unsure."


def _prompt_lengths(run: Run) -> Iterator[str]:
    counted = [
        trial.metrics["input_len_mean"]
        for trial in run.trials
        if "input_len_mean" in (trial.metrics or ()) and trial.metrics
    ]
    if counted and (asked := run.provenance["settings"].get("input_len")):
        low, high = (asked, asked) if isinstance(asked, int) else asked
        if not WHOLE * low <= (real := fmean(counted)) <= high / WHOLE:
            yield f"- **The server counted {real:,.0f} tokens in a prompt**, where workload.input_len is {asked}."
