"""The summary of a tuned capture: its kernels, in the order of their share of the program's Triton time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kexp.core.point import format_pairs
from kexp.core.trial import Status, Timer
from kexp.results.run import Result, Run
from kexp.results.suite import Suite, suite_page
from kexp.results.tabular import escape, markdown


class KernelTime(NamedTuple):
    """The sums over all of a kernel's launches."""

    run: Run
    launches: int
    tuned_us: float
    captured_us: float

    @classmethod
    def of(cls, run: Run) -> "KernelTime":
        counts = [run.provenance["launches"][result.row.case["launch"]] for result in run.results]
        pairs = list(zip(counts, run.results, strict=True))
        tuned_us = sum(count * result.winner.time for count, result in pairs)
        captured_us = sum(count * _captured_us(result) for count, result in pairs)
        return cls(run, sum(counts), tuned_us, captured_us)


def _captured_us(result: Result) -> float:
    """The paired gain cancels drift, which the ratio of two medians does not."""
    return result.winner.time * result.gain.ratio if result.gain else result.incumbent_us or result.winner.time


def is_capture(runs: Sequence[Run]) -> bool:
    return bool(runs) and all("launches" in run.provenance for run in runs)


def summarise_capture(suite: Suite, runs: Sequence[Run]) -> str:
    kernels = sorted(map(KernelTime.of, runs), key=lambda kernel: -kernel.tuned_us)
    tuned_us, captured_us = sum(one.tuned_us for one in kernels), sum(one.captured_us for one in kernels)
    timer = runs[0].manifest.timer
    header = ["kernel", "share", "launches", "keys", f"{'' if timer is Timer.GPU else f'{timer} '}us a launch", "gain"]
    rows = [
        [
            run.name,
            f"{own_us / tuned_us:.0%}" if own_us else "-",
            f"{launches:,}",
            f"{len(run.results)} of {len(run.manifest.rows)}",
            f"{own_us / launches:,.1f}" if own_us else "-",
            f"{before_us / own_us:.2f}x" if own_us and run.manifest.knobs else "-",
            f"{len({trial.config for trial in run.searched})} of {run.provenance['configs']}"
            if run.manifest.knobs
            else "no space",
        ]
        for run, launches, own_us, before_us in kernels
    ]
    findings = (
        [
            f"- Together they are {captured_us / tuned_us:.2f}x as fast as with the captured configs. "
            "An autotuned kernel's is its first, and not what the autotuner would choose."
        ]
        if tuned_us
        else []
    )
    findings += [f"- {escape(run.name)}: {doubt[2:]}" for run in runs for doubt in doubts(run)]
    return suite_page(suite, runs, markdown([*header, "configs tried"], rows), findings)


def doubts(run: Run) -> Iterator[str]:
    """The captured config is the reference only by default. Where it is outvoted, it may be the one at fault."""
    for row in run.manifest.rows if is_capture([run]) else ():
        others = [trial for config, trial in run.standings[row.case].searched.items() if config != row.incumbent]
        wrong, right = (sum(run.outcome_of(t).status is status for t in others) for status in (Status.WRONG, Status.OK))
        if wrong > right:
            yield (
                f"- **Most other configs disagree with the captured one** at {escape(format_pairs(row.key))} "
                f"({wrong} of {wrong + right}). It may be wrong itself, or the output may depend on the config."
            )
