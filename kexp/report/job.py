"""The report of one job."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from statistics import median
from typing import Any

from kexp.core.manifest import Ending, Row
from kexp.core.point import format_pairs, without_none
from kexp.core.trial import Phase, Status, Timer
from kexp.report import serving
from kexp.report.changes import last_version_blocks
from kexp.report.model import Block, Grid, Note, Report, factor
from kexp.results.rows import NOT_RUN, CaseLabels, case_rows
from kexp.results.run import Result, Run

REASONS_SHOWN = 5
NOTABLE_LEAD = 1.1
NOTABLE_DRIFT = 1.05
# The columns of results.csv that a table of benchmarks shows, each with its heading and its format.
BENCHMARK_COLUMNS = {
    "operator": ("operator", ""),
    "parameters": ("parameters", ""),
    "source": ("source", ""),
    "sample": ("sample", ""),
    "time_us": ("time (us)", ",.1f"),
    "cycles": ("cycles", ","),
    "clock_mhz": ("clock (MHz)", "g"),
    "bandwidth_gib_s": ("bandwidth (GiB/s)", ",.4g"),
    "ceiling_share": ("of roofline", ".0%"),
}


def job_report(run: Run) -> Report:
    blocks: list[Block] = [*_verdict(run), *last_version_blocks(run), *_context(run), _winners(run), *_findings(run)]
    if run.manifest.timer is Timer.SERVING:
        blocks += serving.details(run)
    if "operator" in run.provenance["settings"]:
        blocks.append(benchmark_grid([run]))
    return Report(run.name, blocks)


def benchmark_records(run: Run) -> Iterator[dict[str, Any]]:
    """Yields the rows of results.csv that stand for each case: its winner's, or else its first failure's."""
    for row in (row for row in run.manifest.rows if not row.added):
        labels = CaseLabels.of(run, row)._asdict()
        chosen = list(takewhile(lambda pair: pair[1].winner, case_rows(run, row)))
        chosen = chosen or [pair for pair in case_rows(run, row) if pair[0] and not pair[0].ok][:1]
        for trial, figures in chosen:
            assert trial is not None
            yield without_none(
                {**figures._asdict(), **labels, "config": format_pairs(trial.config), "error": trial.error}
            )
        if not chosen:
            yield without_none({"status": NOT_RUN, **labels})


def benchmark_grid(runs: Sequence[Run]) -> Grid:
    rows = []
    for record in (record for run in runs for record in benchmark_records(run)):
        cells = {
            title: format(record[name], style) if name in record else ""
            for name, (title, style) in BENCHMARK_COLUMNS.items()
        }
        cells["time (us)"] = cells["time (us)"] or str(record["status"])
        cells["over baseline"] = factor(record["over_baseline"]) if "over_baseline" in record else ""
        rows.append(cells)
    return Grid.of(rows)


def capture_doubts(run: Run) -> Iterator[Note]:
    """Yields each reason to trust a captured kernel's winners, or its gain, less."""
    yield from _authors_gaps(run)
    if any(run.standings[row.case].lacks(config) for row in run.manifest.rows for config in row.own[1:]):
        advice = "so its autotuner may choose a faster one than the incumbent. Run it again, or with a larger budget."
        yield Note.alert("Some of the kernel's own configs were not timed,", f" {advice}")
    for row in run.manifest.rows if run.is_capture else ():
        others = [trial for config, trial in run.standings[row.case].searched.items() if config != row.incumbent]
        statuses = Counter(run.outcome_of(trial).status for trial in others)
        wrong, right = statuses[Status.WRONG], statuses[Status.OK]
        if wrong > right:
            yield Note.alert(
                "Most other configs disagree with the captured one",
                f" at {format_pairs(row.key)} ({wrong} of {wrong + right}). "
                "It may be wrong itself, or the output may depend on the config.",
            )


def _authors_gaps(run: Run) -> Iterator[Note]:
    wins = [result for result in run.results if result.winner.config in result.row.authors_gaps]
    for key, config in dict.fromkeys((result.row.key, result.winner.config) for result in wins):
        yield Note.alert(
            "A gap in the author's configs wins",
            f" at {format_pairs(key)}: {format_pairs(config)}. It passed every check here, but authors leave "
            "combinations out because they miscompile. Find out why before you pin it.",
        )
    tried = {gap for row in run.manifest.rows for gap in row.authors_gaps if gap in run.standings[row.case].searched}
    if tried and not wins:
        yield Note(f"Gaps in the author's configs: {len(tried)} tried, and none wins.")


def _verdict(run: Run) -> Iterator[Note]:
    """Yields what a reader wants first. MLflow folds a description away after five lines."""
    if run.label:
        yield Note.alert(f"{run.label}.")
    if run.mean_gain and run.manifest.knobs:
        raced = [result for result in run.asked_results if result.gain]
        gains = [one.gain for one in raced if one.gain and one.winner.config != one.row.incumbent]
        outcome = "No config beat it by more than the noise"
        if gains:  # launches with one key share a winner, which may lose on some of them
            fate = "beaten by more than the noise" if all(gain.low >= 1 for gain in gains) else "replaced"
            outcome = f"It was {fate} on {len(gains)} of {len(raced)} cases"
        yield Note(f"Gain over the incumbent: {run.mean_gain:.3f}x (geometric mean). {outcome}.")
    if run.mean_over_baseline and run.manifest.knobs:
        yield Note(f"Over {run.baseline_title}: {factor(run.mean_over_baseline)} (geometric mean).")
    yield from _unsolved(run)


def _context(run: Run) -> Iterator[Note]:
    facts = run.provenance
    if run.manifest.timer is Timer.GPU:
        yield Note(f"{facts['device']}, Triton {facts['triton']}; {facts['timing']}")
    if run.manifest.timer is Timer.SERVING:
        yield from serving.context(run)
    if "engine_hash" in facts:
        yield Note(f"{facts['engine']} {facts['engine_version']}'s own kernel, source {facts['engine_hash']}")
    if subject := format_pairs(without_none(facts["shapes"]) | without_none(facts["settings"])):
        yield Note(subject)
    if run.shown_knobs:
        yield Note(f"config: {' / '.join(run.shown_knobs)}")


def _winners(run: Run) -> Grid:
    axes = list(run.results[0].row.case) if run.results else []
    grid = Grid.of([_winner_cells(run, result) for result in run.results])
    cases = [[str(result.row.case.get(axis, "")) for axis in axes] for result in run.results]
    for case, result in zip(cases, run.results, strict=True):
        if result.row.added:
            case[-1] = f"+{case[-1]}"
    return Grid([*axes, *grid.columns], [[*case, *cells] for case, cells in zip(cases, grid.rows, strict=True)])


def _winner_cells(run: Run, result: Result) -> dict[str, str]:
    timer = run.manifest.timer
    if timer is Timer.SERVING:
        figures = serving.winner_cells(run, result)
    else:
        figures = {"time (us)" if timer is Timer.GPU else f"{timer} time (us)": f"{result.winner.time:,.1f}"}
    return {
        "best config": run.values_of(result.winner.config),
        **figures,
        "gain over incumbent (99% interval)": _gain(result) if run.manifest.knobs else "",
        f"over {run.baseline_title}": factor(result.over_baseline) if result.over_baseline else "",
        "of roofline": f"{result.ceiling_share:.0%}" if result.ceiling_share else "",
        "registers / spills / shared KiB / occupancy": _resources(result),
    }


def _gain(result: Result) -> str:
    if result.winner.verdict is None:
        return "not confirmed"
    if result.winner.config == result.winner.verdict.incumbent:
        return "incumbent kept"
    if gain := result.gain:
        return f"{gain.ratio:.3f}x ({gain.low:.3f} to {gain.high:.3f})"
    return "" if result.row.incumbent is None else "incumbent failed"


def _resources(result: Result) -> str:
    used = result.winner.resources
    if not used:
        return ""
    occupancy = "-" if used.occupancy is None else f"{used.occupancy:.0%}"
    return f"{used.registers} / {used.spills} / {used.shared_bytes / 1024:.0f} / {occupancy}"


def _findings(run: Run) -> Iterator[Note]:
    manifest = run.manifest
    if gaps := manifest.gaps:
        added = sum(row.added for row in manifest.rows)
        worst = "a config that fails" if gaps.worst_loss is None else f"{gaps.worst_loss:.1%}"
        where = f"the worst loss left is {worst}, at {format_pairs(gaps.worst_case)}"
        yield Note(f"Between the keys: {gaps.probed} sizes timed and {added} keys added (+); {where}.")
    statuses = Counter(run.outcome_of(trial).status for trial in run.searched)
    counts = ", ".join(f"{statuses[status]:,} {status}" for status in Status if statuses[status]) or "none"
    configs = "1 config" if run.configs_tried == 1 else f"{run.configs_tried:,} configs"
    yield Note(f"{configs}{_took(run)}. Trials: {counts}.")
    yield from _failure_examples(run)
    if manifest.ending and manifest.knobs and run.results:
        yield Note(_why_it_stopped(manifest.ending))
    yield from _doubts(run)


def _doubts(run: Run) -> Iterator[Note]:
    """Yields each reason to trust the winners less."""
    rows = run.manifest.rows
    if refused := sum(_incumbent_is_wrong(run, row) for row in rows):
        advice = "If you trust it, the tolerance or reference() may be at fault: see check.rtol and check.compare."
        if run.manifest.last_version:  # that one passed the same check, so the edit is the likelier cause
            advice = ""
        yield Note.alert(
            "The incumbent itself fails the check", f" on {refused} of {len(rows)} cases. {advice}".rstrip()
        )
    if axes := " and ".join(run.exact_axes):
        yield Note.alert(
            f"A config is right at one {axes}, and wrong at another.",
            " So a pin serves only those that were tuned, and a lookup of another may get a wrong config."
            " State the rule in space.constraints.",
        )
    yield from capture_doubts(run)
    if run.manifest.timer is Timer.SERVING:
        yield from serving.findings(run)
    elif (lead := max(map(_unproved_lead, run.results), default=1.0)) > NOTABLE_LEAD:
        advice = "More timing.rounds, with fresh=true, may settle it."
        yield Note(f"An incumbent was kept against a rival that looked {lead:.2f}x as fast, within the noise. {advice}")
    if run.manifest.timer is Timer.GPU:
        yield from _drift(run)
    yield from (Note.alert(f"{disturbance}.", " Times may be off.") for disturbance in run.manifest.disturbances)
    if any(row.retimed for row in rows):
        stale = [Note.alert(f"{_name(row)}: {cause}.") for row, cause in run.stale_entries.items()]
        yield from stale or [Note("The table is still good: no entry fails, or is slower than the incumbent.")]


def _unsolved(run: Run) -> Iterator[Note]:
    if run.held:
        yield Note.alert(
            f"The incumbent stays untimed on {len(run.held)} of the cases", ": the run ended before it was reached."
        )
    for row in run.unsolved[:REASONS_SHOWN]:
        cause = "" if run.standings[row.case].searched else ": no trial reached it, for the constraints or the budget"
        yield Note.alert("No valid config", f" for {_name(row)}{cause}.")
    if len(run.unsolved) > REASONS_SHOWN:
        yield Note.alert("No valid config", f" for {len(run.unsolved) - REASONS_SHOWN} more cases.")


def _name(row: Row) -> str:
    return format_pairs(row.case) or "the one case"


def _took(run: Run) -> str:
    if not run.manifest.finished:
        return ", and the run is not finished"
    seconds = f"{run.manifest.wall_s:.1f} s"
    return f", with {seconds} since the run was last resumed" if run.manifest.resumed else f" in {seconds}"


def _why_it_stopped(ending: Ending) -> str:
    if ending.cause == "exhausted":
        return "The search stopped because no config was left to try."
    cause, advice = {
        "converged": ("by itself", ""),
        "cap": ("at its cap", "set budget.configs above it"),
        "configs": ("at budget.configs", "raise that budget, or leave it out"),
        "seconds": ("at budget.seconds", "run the same command again"),
    }[ending.cause]
    if ending.recent_configs:
        cause += f": its last {ending.recent_configs} configs gained {ending.recent_gain:.1%}"
    outlook = f"More might help: {advice}" if ending.may_gain else "More is unlikely to help"
    return f"The search stopped {cause}. {outlook}."


def _unproved_lead(result: Result) -> float:
    """Returns how much faster the best loser of the finals looked than their winner."""
    return result.winner.time / result.runner_up.time if result.runner_up else 1.0


def _incumbent_is_wrong(run: Run, row: Row) -> bool:
    """Returns whether the incumbent failed this run's check. A replay's statuses are only its recording's."""
    trial = None if row.incumbent is None else run.standings[row.case].latest.get(row.incumbent)
    return trial is not None and trial.status is Status.WRONG and run.manifest.timer is not Timer.REPLAY


def _drift(run: Run) -> Iterator[Note]:
    """Yields a note if the same configs took other times in the finals than in the search."""
    pairs = {row.case: run.standings[row.case].timed_twice() for row in run.manifest.rows}
    drifts = {case: median(raced.time / first.time for first, raced in own) for case, own in pairs.items() if own}
    sizes = {case: max(drift, 1 / drift) for case, drift in drifts.items()}
    if notable := [case for case, size in sizes.items() if size > NOTABLE_DRIFT]:
        worst = max(notable, key=sizes.__getitem__)
        change = f"{abs(drifts[worst] - 1):.0%} {'longer' if drifts[worst] > 1 else 'less'}"
        where = f" at {format_pairs(worst)}" if worst else ""
        yield Note(
            f"The GPU's speed drifted on {len(notable)} of {len(drifts)} cases: the same configs took up to {change} "
            f"in the finals than in the search{where}. Compare times only within a phase, as the speed-ups do."
        )


def _failure_examples(run: Run) -> Iterator[Note]:
    """Yields one example of each status. results.csv has them all."""
    raced = [trial for trial in run.trials if trial.phase is not Phase.SEARCH]
    examples = {trial.status: trial for trial in reversed(run.searched + raced) if trial.error}
    for status, trial in examples.items():
        yield Note(f"{status}, such as {format_pairs({**trial.case, **trial.config})}: {trial.error}", depth=1)
