"""The report of several jobs: where they were timed, one table of them all, and what went wrong."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from kexp.core import layout
from kexp.core.trial import Timer
from kexp.report import titles
from kexp.report.job import benchmark_grid, benchmark_records, capture_doubts
from kexp.report.model import Block, Grid, Note, Report, decode, factor
from kexp.results.batch import BatchKind, BatchResult
from kexp.results.run import Result, Run


class KernelTime(NamedTuple):
    """The sums over all of a captured kernel's launches."""

    run: Run
    launches: int
    tuned_us: float
    incumbent_us: float

    @classmethod
    def of(cls, run: Run) -> "KernelTime":
        counts = [run.provenance["launches"][result.row.case["launch"]] for result in run.results]
        pairs = list(zip(counts, run.results, strict=True))
        tuned_us = sum(count * result.winner.time for count, result in pairs)
        incumbent_us = sum(count * _incumbent_us(result) for count, result in pairs)
        return cls(run, sum(counts), tuned_us, incumbent_us)


def batch_report(batch: BatchResult) -> Report:
    runs = batch.runs
    body: Iterator[Block]
    if batch.kind is BatchKind.TUNE:
        body = iter(decode(batch.findings, batch.folder / layout.BATCH))
    elif batch.is_capture:
        body = _capture(runs)
    elif batch.kind is BatchKind.SUITE:
        body = _suite(runs)
    else:
        body = _sweep(runs)
    places = dict.fromkeys(Note.alert(f"{run.label}.") if run.label else Note(_device(run)) for run in runs)
    notes = [Note(f"{name}: {note}") for name, note in batch.notes.items()]
    for what in dict.fromkeys(what for run in runs for what in run.manifest.disturbances):
        names = ", ".join(run.name for run in runs if what in run.manifest.disturbances)
        notes.append(Note.alert(what, f": {names}."))
    return Report(batch.folder.resolve().name, [*places, *body, *notes])


def has_own_report(run: Run, batch: BatchResult | None) -> bool:
    """Returns False for a suite's benchmark, which has nothing to show beyond its rows in the suite's table."""
    is_in_suite = batch is not None and batch.kind is BatchKind.SUITE
    return not is_in_suite or run.is_capture or len({trial.config for trial in run.trials}) > 1


def capture_gain(runs: Sequence[Run]) -> float | None:
    """Returns the gain of all captured launches together. Other batches' jobs have no weights by which to add up."""
    kernels = list(map(KernelTime.of, runs))
    tuned_us = sum(kernel.tuned_us for kernel in kernels)
    return sum(kernel.incumbent_us for kernel in kernels) / tuned_us if tuned_us else None


def speedups_over_baseline(runs: Sequence[Run]) -> list[float]:
    return [result.over_baseline for run in runs for result in run.asked_results if result.over_baseline]


def _device(run: Run) -> str:
    return str(run.provenance.get("device") or "an unknown device")


def _sweep(runs: Sequence[Run]) -> Iterator[Block]:
    places = {(_device(run), run.manifest.timer) for run in runs}
    records = []
    for run, name in zip(runs, titles.short_names(runs), strict=True):
        speedups = speedups_over_baseline([run])
        over_baseline = f"{factor(geometric_mean(speedups))} ({factor(min(speedups))})" if speedups else ""
        records.append(
            {
                "job": name,
                "timed on": f"{_device(run)} ({run.manifest.timer})" if len(places) > 1 else "",
                "cases solved": f"{len(run.results)} of {len(run.manifest.rows)}",
                "gain over incumbent": f"{run.mean_gain:.3f}x" if run.mean_gain else "-",
                f"over {run.baseline_title} (at worst)": over_baseline,
            }
        )
    yield from _over_baseline(runs)
    yield Grid.of(records)


def _suite(runs: Sequence[Run]) -> Iterator[Block]:
    yield from _over_baseline(runs)
    yield benchmark_grid(runs)
    yield from _errors(runs)


def _capture(runs: Sequence[Run]) -> Iterator[Block]:
    """Lists the kernels in the order of their share of the program's Triton time."""
    kernels = sorted(map(KernelTime.of, runs), key=lambda kernel: -kernel.tuned_us)
    total_us, timer = sum(kernel.tuned_us for kernel in kernels), runs[0].manifest.timer
    time = "time per launch (us)" if timer is Timer.GPU else f"{timer} time per launch (us)"
    rows = [
        [
            run.name,
            f"{tuned_us / total_us:.0%}" if tuned_us else "-",
            f"{launches:,}",
            f"{len(run.results)} of {len(run.manifest.rows)}",
            f"{tuned_us / launches:,.1f}" if tuned_us else "-",
            f"{incumbent_us / tuned_us:.2f}x" if tuned_us and run.manifest.knobs else "-",
            f"{run.configs_tried} of {run.provenance['configs']}" if run.manifest.knobs else "no space",
        ]
        for run, launches, tuned_us, incumbent_us in kernels
    ]
    if gain := capture_gain(runs):
        yield Note(
            f"Together these kernels are {gain:.2f}x as fast as with no pin: with the fastest of each autotuner's "
            "own configs, or with what the launcher passes."
        )
    yield Grid(["kernel", "share", "launches", "keys", time, "gain", "configs tried"], rows)
    yield from (Note(f"{run.name}: {doubt.text}", doubt.emphasis) for run in runs for doubt in capture_doubts(run))
    yield from _errors(runs)


def _incumbent_us(result: Result) -> float:
    """Returns the incumbent's time. It is derived from the paired gain, which cancels drift."""
    return result.winner.time * result.gain.ratio if result.gain else result.incumbent_us or result.winner.time


def _over_baseline(runs: Sequence[Run]) -> Iterator[Note]:
    if speedups := speedups_over_baseline(runs):
        names = {run.baseline_title for run in runs if run.mean_over_baseline}
        name = names.pop() if len(names) == 1 else "the baselines"
        mean, worst = factor(geometric_mean(speedups)), factor(min(speedups))
        yield Note(f"Over {name}: {mean} (geometric mean); at worst {worst}.")


def _errors(runs: Sequence[Run]) -> Iterator[Note]:
    """Yields the cause for each case that has no time."""
    records = (record for run in runs for record in benchmark_records(run))
    yield from (Note(f"{record['source']}: {record['error']}") for record in records if "error" in record)
