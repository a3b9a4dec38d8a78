"""What got faster or slower: between two runs, or since the last version of a kernel."""

from collections import Counter
from collections.abc import Iterator, Sequence

from kexp.core.point import format_pairs
from kexp.core.trial import Gain, Trial
from kexp.report.model import Block, Grid, Note
from kexp.results.compare import Comparison, Line, against_last_version, worst
from kexp.results.run import Run

WIDEST = 10  # an interval whose ends are further apart than this factor says nothing


def comparison_blocks(comparison: Comparison) -> Iterator[Block]:
    lines = comparison.lines
    yield Note(f"Before: {_when(comparison.before)}")
    yield Note(f"After: {_when(comparison.after)}")
    yield from (Note.alert("Warning:", f" {warning}") for warning in comparison.warnings())
    has_several_jobs = len({line.job for line in lines}) > 1
    yield Grid.of([{"job": line.job if has_several_jobs else "", **_cells(line)} for line in lines])
    yield from _label(lines)
    regressions = sum(line.is_regression for line in lines)
    total = f"Regressions, with a threshold of {comparison.threshold * 100:g}%: {regressions}"
    yield Note(f"{_counts(lines)}. {total}.", total)


def last_version_blocks(run: Run) -> Iterator[Block]:
    """Yields the verdict on an edit, how it was reached, and each case's change."""
    if not (last := run.manifest.last_version):
        return
    lines = against_last_version(run)
    cases = f" ({_counts(lines)})" if len(lines) > 1 else ""
    how = " The two took turns." if any(line.is_raced for line in lines) else ""
    if last.why_not_raced:
        how = f" Each has its own run's times. They were not raced, since {last.why_not_raced}."
    yield Note.alert(
        f"Against the last version: {worst(lines).verdict}", f"{cases}.{how} That version is in {last.folder}."
    )
    yield Grid.of(list(map(_cells, lines)))
    yield from _label(lines)


def _label(lines: Sequence[Line]) -> Iterator[Block]:
    if any(line.on_cpu for line in lines):
        yield Note("This compares CPU times, and says nothing of any GPU.")


def _counts(lines: Sequence[Line]) -> str:
    return ", ".join(f"{count} {verdict}" for verdict, count in Counter(line.verdict for line in lines).items())


def _cells(line: Line) -> dict[str, str]:
    before, after = (f"{side.time:,.1f}" if isinstance(side, Trial) else side for side in (line.before, line.after))
    bounds = f" ({_interval(line.bounds)})" if line.bounds else ""
    return {
        "case": format_pairs(line.case),
        "before (us)": before,
        "after (us)": after,
        "change (99% interval)": f"{line.ratio - 1:+.1%}{bounds}" if line.ratio else "",
        "verdict": line.verdict,
    }


def _interval(bounds: Gain) -> str:
    return "too noisy" if bounds.high > WIDEST * bounds.low else f"{bounds.low - 1:+.1%} to {bounds.high - 1:+.1%}"


def _when(runs: Sequence[Run]) -> str:
    first = min(runs, key=lambda run: run.manifest.created)
    facts, unfinished = first.provenance, "" if all(run.manifest.finished for run in runs) else ", not finished"
    software = "".join(f", {name} {facts[name]}" for name in ("triton", "torch") if facts.get(name))
    return f"measured {first.manifest.created}{unfinished}; {first.label or facts['device']}{software}"
