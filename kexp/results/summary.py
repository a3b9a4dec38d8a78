"""The report that ends a run, on the terminal and in summary.md."""

from collections import Counter
from collections.abc import Iterator, Sequence

from kexp.core.manifest import Ending, Row
from kexp.core.point import format_pairs, without_none
from kexp.core.trial import Phase, Status, Timer
from kexp.results.captured import doubts
from kexp.results.retimed import stale_entries
from kexp.results.run import Result, Run
from kexp.results.serving_findings import serving_findings
from kexp.results.serving_summary import serving_blocks, shown_metrics
from kexp.results.speedups import drift_note
from kexp.results.suite import suite_table
from kexp.results.tabular import escape, markdown

REASONS_SHOWN = 5
NOTABLE_LEAD = 1.1


def summarise(run: Run) -> str:
    blocks = [f"# {escape(run.name)}", "\n".join(_context(run)), _winners(run), "\n".join(_findings(run))]
    if run.manifest.timer is Timer.SERVING:
        blocks += serving_blocks(run)
    if "operator" in run.provenance["settings"]:
        blocks.append(suite_table([run]))
    return "\n\n".join(filter(None, blocks)) + "\n"


def summarise_sweep(name: str, runs: Sequence[Run], others: Sequence[tuple[str, str]]) -> str:
    """`others` has the name and the reason of each job that left no run."""
    rows = [
        [
            run.name,
            f"{run.provenance.get('device') or '-'} ({run.manifest.timer})",
            f"{len(run.results)} of {len(run.manifest.rows)}",
            f"{run.mean_gain:.3f}x" if run.mean_gain else "-",
        ]
        for run in runs
    ]
    table = markdown(["job", "timed on", "cases solved", "gain"], rows) if rows else ""
    notes = "\n".join(f"- {escape(job)}: {escape(reason)}" for job, reason in others)
    return "\n\n".join(filter(None, [f"# {escape(name)}", table, notes])) + "\n"


def _context(run: Run) -> Iterator[str]:
    facts = run.provenance
    if run.label:
        yield f"- **{run.label}.**"
    if run.manifest.timer is Timer.GPU:
        yield f"- {facts['device']}, Triton {facts['triton']}; {facts['timing']}"
    if run.manifest.timer is Timer.SERVING:
        weights = "; random weights" * (facts.get("weights") == "random")
        server = " ".join(filter(None, map(facts.get, ("engine", "engine_version"))))
        yield escape(f"- {facts['model'] or 'The server'}{f' on {server}' * bool(server)}; {facts['device']}{weights}")
        yield escape(f"- objective: {facts['objective']}" + "".join(f"; {limit}" for limit in facts["limits"]))
    if "engine_hash" in facts:
        yield f"- {facts['engine']} {facts['engine_version']}'s own kernel, source {facts['engine_hash']}"
    if subject := format_pairs(without_none(facts["shapes"]) | without_none(facts["settings"])):
        yield f"- {escape(subject)}"
    if run.shown_knobs:
        yield f"- config: {escape(' / '.join(run.shown_knobs))}"


def _winners(run: Run) -> str:
    if not run.results:
        return ""
    time = "time (us)" if run.manifest.timer is Timer.GPU else f"{run.manifest.timer} time (us)"
    figures = {time: [result.winner.time for result in run.results]}
    if run.manifest.timer is Timer.SERVING:
        figures = {name: [result.figures()[name] for result in run.results] for name in shown_metrics(run)}
    columns = {
        "best config": [run.values_of(result.winner.config) for result in run.results],
        **{title: [f"{value:,.1f}" for value in values] for title, values in figures.items()},
        "gain over incumbent (99% interval)": [_gain(result) if run.manifest.knobs else "" for result in run.results],
        f"over {run.baseline_title}": [_over_baseline(result) for result in run.results],
        "of ceiling": [f"{result.ceiling_share:.0%}" if result.ceiling_share else "" for result in run.results],
        "registers / spills / shared KiB / occupancy": [_resources(result) for result in run.results],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    axes = list(run.results[0].row.case)
    cases = [[str(result.row.case.get(axis, "")) for axis in axes] for result in run.results]
    for case, result in zip(cases, run.results, strict=True):
        if result.row.added:
            case[-1] = f"+{case[-1]}"
    rows = [[*case, *cells] for case, cells in zip(cases, zip(*columns.values(), strict=True), strict=True)]
    return markdown([*axes, *columns], rows)


def _gain(result: Result) -> str:
    if result.winner.verdict is None:
        return "not confirmed"
    if result.winner.config == result.winner.verdict.incumbent:
        return "incumbent kept"
    if gain := result.gain:
        return f"{gain.ratio:.3f}x ({gain.low:.3f} to {gain.high:.3f})"
    return "" if result.row.incumbent is None else "incumbent failed"


def _over_baseline(result: Result) -> str:
    return f"{result.over_baseline:.2f}x" if result.over_baseline else ""


def _resources(result: Result) -> str:
    if not (used := result.winner.resources):
        return ""
    occupancy = "-" if used.occupancy is None else f"{used.occupancy:.0%}"
    return f"{used.registers} / {used.spills} / {used.shared_bytes / 1024:.0f} / {occupancy}"


def _findings(run: Run) -> Iterator[str]:
    if run.mean_gain and run.manifest.knobs:
        yield f"- Gain over the incumbent: {run.mean_gain:.3f}x (geometric mean)."
    if run.mean_over_baseline and run.manifest.knobs:
        yield f"- Over {escape(run.baseline_title)}: {run.mean_over_baseline:.2f}x (geometric mean)."
    if gaps := run.manifest.gaps:
        added = sum(row.added for row in run.manifest.rows)
        worst = "a config that fails" if gaps.worst_loss is None else f"{gaps.worst_loss:.1%}"
        where = f"the worst loss left is {worst}, at {escape(format_pairs(gaps.worst_case))}"
        yield f"- Between the keys: {gaps.probed} sizes timed and {added} keys added (+); {where}."
    statuses = Counter(run.outcome_of(trial).status for trial in run.searched)
    counts = ", ".join(f"{statuses[status]:,} {status}" for status in Status if statuses[status]) or "none"
    yield f"- {len({trial.config for trial in run.searched}):,} configs{_took(run)}. Trials: {counts}."
    yield from _failures(run)
    if run.manifest.ending and run.manifest.knobs and run.results:
        yield f"- {_why_it_stopped(run.manifest.ending)}"
    if refused := sum(_is_wrong(run, row) for row in run.manifest.rows):
        advice = "If you trust it, the tolerance or reference() may be at fault: see check.rtol and check.compare."
        yield f"- **The incumbent itself fails the check** on {refused} of {len(run.manifest.rows)} cases. {advice}"
    yield from doubts(run)
    if run.manifest.timer is Timer.SERVING:
        yield from serving_findings(run)
    elif lead := max(map(_unconfirmed_lead, run.results), default=0.0):
        advice = "More timing.rounds, with fresh=true, may settle it."
        yield f"- An incumbent was kept against a rival that looked {lead:.2f}x as fast, within the noise. {advice}"
    if drift := drift_note(run):
        yield f"- {drift}"
    yield from (f"- **{disturbance}.** Times may be off." for disturbance in run.manifest.disturbances)
    if any(row.retimed for row in run.manifest.rows):
        stale = [f"- **{line}.**" for line in stale_entries(run)]
        yield from stale or ["- The table is still good: no entry fails, or is slower than the incumbent."]
    if run.held:
        yield f"- **{len(run.held)} cases keep their incumbent untimed**: the run ended before it was reached."
    for row in run.unsolved[:REASONS_SHOWN]:
        yield f"- **No valid config** for {escape(format_pairs(row.case)) or 'the one case'}{_if_untried(run, row)}."
    if len(run.unsolved) > REASONS_SHOWN:
        yield f"- **No valid config** for {len(run.unsolved) - REASONS_SHOWN} more cases."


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
    gain = f": its last {ending.recent_configs} configs gained {ending.recent_gain:.1%}" * bool(ending.recent_configs)
    outlook = f"More might help: {advice}" if ending.may_gain else "More is unlikely to help"
    return f"The search stopped {cause}{gain}. {outlook}."


def _unconfirmed_lead(result: Result) -> float:
    """How much faster the best loser of the finals was than their winner, if that is worth a second look."""
    rivals = result.winner.verdict.rivals if result.winner.verdict else ()
    times = [trial.time for config, trial in result.standing.raced.items() if config in rivals and trial.is_valid]
    lead = result.winner.time / min(times, default=result.winner.time)
    return lead if lead > NOTABLE_LEAD else 0.0


def _is_wrong(run: Run, row: Row) -> bool:
    """Whether the case's incumbent was refused by this run's own check."""
    trial = None if row.incumbent is None else run.standings[row.case].latest.get(row.incumbent)
    return trial is not None and trial.status is Status.WRONG and run.manifest.timer is not Timer.REPLAY


def _if_untried(run: Run, row: Row) -> str:
    return "" if run.standings[row.case].searched else ": no trial reached it, for the constraints or the budget"


def _failures(run: Run) -> Iterator[str]:
    """One example of each status; results.csv has them all."""
    raced = [trial for trial in run.trials if trial.phase is not Phase.SEARCH]
    examples = {trial.status: trial for trial in reversed(run.searched + raced) if trial.error}
    for status, trial in examples.items():
        example = format_pairs({**trial.case, **trial.config})
        yield f"  - {status}, such as {escape(example)}: {escape(trial.error or '')}"
