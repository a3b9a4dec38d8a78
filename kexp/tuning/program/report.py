"""What `kexp tune -- PROGRAM` says: where the time goes, what each kernel got, and how the race ended."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from pathlib import Path

from kexp.core import layout, secrets
from kexp.core.trial import Gain
from kexp.probe.record import ProbeSettings
from kexp.probe.results import GRADIENT, LOSS
from kexp.report.job import capture_doubts
from kexp.report.model import Block, Command, Grid, Heading, Note, factor
from kexp.results.run import Run
from kexp.tuning.program.agreement import TOLERANCE, without_numbers
from kexp.tuning.program.breakdown import Work
from kexp.tuning.program.kernels import NEGLIGIBLE, CapturedKernel
from kexp.tuning.program.race import BUSY, TRITON, WALL, Advice, ProgramRace
from kexp.tuning.program.request import ProgramRequest

RESULTS = {LOSS: "The losses", GRADIENT: "The first step's gradients, at worst"}
UNITS = {LOSS: "loss", GRADIENT: "gradient of the first step"}
STEP_MEASURES = {"A step": WALL, "Its kernels": BUSY, "Its Triton kernels": TRITON}
RUN_MEASURES = {"The run's kernels": BUSY, "Its Triton kernels": TRITON}
LONGEST_LINE = 200
LIKELY_GAIN = 1.2  # an example, since no kernel comes near the bound of taking no time


def where_time_goes(race: ProgramRace, probe: ProbeSettings) -> Iterator[Block]:
    start = race.unpinned[0]
    step, ranks = race.breakdown([start]), sum(bool(record.steps) for record in start.records)
    yield Heading("Where the time goes")
    if not race.has_steps:
        yield Note("No single step could be timed, so this is the run from its first launch, less the autotuning.")
    else:
        steps = f"{len(start.steps)} in each of {ranks} processes" if ranks > 1 else f"{len(start.steps)}"
        yield Note(f"A step takes {_ms(step.wall_us)} ms from one {probe.beat} to the next, as the mean of {steps}.")
    for beat, limit in probe.limits.items():
        if start.count(beat) >= limit:
            yield Note(f"kexp stops the program at its {beat} number {limit:,}.")
    if race.is_interpreted:
        yield Note("The interpreter's launches are timed on the host, and all else counts as idle.")
    rows = [[work.value, _ms(time_us), f"{time_us / step.wall_us:.1%}"] for work, time_us in step.times_us.items()]
    yield Grid(["work", "time (ms)", "share"], rows)
    if step.times_us[Work.COMMUNICATION]:
        yield Note("Communication counts only where no computation hides it.")
    if share := step.triton_us / step.wall_us:
        most = f", so it could gain at most {factor(1 / (1 - share))}" if share < 0.99 else ""
        likely = factor(1 / (1 - share + share / LIKELY_GAIN))
        yield Note(f"Tuning reaches Triton's {share:.1%}{most}. With {LIKELY_GAIN}x there, it would gain {likely}.")


def kernels(
    race: ProgramRace,
    captured: Sequence[CapturedKernel],
    runs: Sequence[Run],
    seconds: Mapping[str, float],
    folder: Path,
) -> Iterator[Block]:
    """Lists each Triton kernel with its time in the program, which is not that of its replay."""
    before, by_name = race.breakdown(race.unpinned), {run.name: run for run in runs}
    after = race.breakdown(race.pinned).triton if race.pinned else {}
    if not before.triton:
        return
    records = []
    for function, time_us in sorted(before.triton.items(), key=lambda item: -item[1]):
        names = [kernel.name for kernel in captured if kernel.function == function]
        tried = sum(by_name[name].configs_tried for name in names if name in by_name)
        further_s = sum(seconds.get(name, 0) for name in names)
        search = f"nearest, and up to {further_s:.0f} s" if further_s else "nearest" if seconds.keys() & names else "-"
        results = [result for name in names if name in by_name for result in by_name[name].results]
        is_kept = all(result.winner.config == result.row.incumbent for result in results)
        gain = factor(time_us / after[function]) if after.get(function) else ""
        records.append(
            {
                "kernel": function,
                "share": f"{before.share(function):.1%}",
                "search": search if names else "not captured",
                "configs tried": tried or "-",
                "unpinned (us)": f"{time_us:,.1f}",
                "pinned (us)": f"{after[function]:,.1f}" if after.get(function) else "",
                "gain": f"config kept ({gain})" if gain and is_kept else gain,
            }
        )
    yield Heading("The kernels")
    yield Grid.of(records)
    if any(record["search"] == "-" for record in records):
        yield Note(
            f"A kernel with under {NEGLIGIBLE:.0%} of the Triton time gets no search beyond its author's configs."
        )
    yield Note(f"{folder / layout.SUMMARY} lists the launches that were captured, and why any was left out.")
    yield from (Note(f"{run.name}: {doubt.text}", doubt.emphasis) for run in runs for doubt in capture_doubts(run))


def nothing_to_pin() -> Iterator[Block]:
    yield Note.alert("There is nothing to pin,", " since no Triton kernel of the program's own was tuned.")


def race(race: ProgramRace) -> Iterator[Block]:
    yield Heading("The race")
    if race.failure:
        return
    before, after = race.breakdown(race.unpinned), race.breakdown(race.pinned)
    rows = []
    for title, measure in (STEP_MEASURES if race.has_steps else RUN_MEASURES).items():
        gain, old, new = race.gain(measure), measure(before), measure(after)
        ratio = f"{gain.ratio if gain else old / new:.3f}x" if new else "-"
        rows.append([title, _ms(old), _ms(new), ratio, _interval(gain)])
    yield Grid(["time of", "unpinned (ms)", "pinned (ms)", "gain", "99% interval"], rows)
    yield from _start_up(race)
    yield from _results(race)


def _start_up(race: ProgramRace) -> Iterator[Block]:
    rows = [
        [
            start.name,
            f"{start.most('first_step_s'):.1f}",
            f"{start.most('autotuning_s'):.1f}",
            start.most("autotuned_configs"),
            _ms(race.breakdown([start]).busy_us),
        ]
        for start in filter(None, chain(*zip_longest(race.unpinned, race.pinned)))
    ]
    first = "start-up and first step (s)" if race.has_steps else "whole process (s)"
    yield Grid(["start", first, "autotuning (s)", "configs autotuned", "kernels (ms)"], rows)
    saved_s = [one.most("autotuning_s") - race.pinned[-1].most("autotuning_s") for one in race.unpinned[:2]]
    configs = race.unpinned[0].most("autotuned_configs") - race.pinned[-1].most("autotuned_configs")
    if configs > 0:
        yield Note(
            f"Start-up saved: {saved_s[0]:.1f} s of autotuning at the first start, and {max(0, saved_s[1]):.1f} s at "
            f"the next. From an empty cache it is more: kexp had already compiled those {configs} configs."
        )
    else:
        yield Note("Start-up saved: none, since the pin spared no autotuning here.")
    if race.missed:
        yield Note(f"Keys with no entry of their own: {race.missed} or more. `kexp pin --list-missed` names them.")


def _results(race: ProgramRace) -> Iterator[Block]:
    distances, printed = race.distances, race.printed
    rows = [[RESULTS[kind], f"{pinned:.2g}", f"{unpinned:.2g}"] for kind, pinned, unpinned in distances]
    yield Grid(["relative difference in the results", "pinned against unpinned", "between two unpinned"], rows)
    for kind in without_numbers(race.unpinned[0]):
        yield Note.alert(f"Unpinned, each {UNITS[kind]} is NaN or infinite,", " so that comparison proves nothing.")
    if any(distance.unpinned > TOLERANCE for distance in distances):
        yield Note.alert(
            "Two unpinned starts differ too much to judge the pin's results closely.",
            " The program may seed itself from the clock, or resume from what the start before it has saved.",
        )
    if printed.steady:
        outcome = f"{len(printed.changed)} lines differ by more" if printed.changed else "none differs by more"
        yield Note(
            f"Both unpinned starts printed {printed.steady} numbers alike. Pinned, {outcome} than {TOLERANCE:.0%}."
        )
    for was, now in printed.changed[:1]:
        yield Note(f"Unpinned: {was[:LONGEST_LINE]}", depth=1)
        yield Note(f"Pinned: {now[:LONGEST_LINE]}", depth=1)
    if not (distances or printed.steady):
        yield Note.alert(
            "The program's results were not compared,",
            " since it has no backward pass and prints no number twice alike. Each kernel's own were checked.",
        )


def verdict(race: ProgramRace, request: ProgramRequest, pins: Path) -> Iterator[Block]:
    advice, kept = race.advice, f" Nothing was written to {request.to}. The tables that were raced are in {pins}."
    if advice is Advice.FAILED:
        yield Note.alert("The pin is not recommended: the pinned program failed.", kept)
        yield Note(f"With the pin, {race.failure}")
        return
    wall, busy = (_gain(race.gain(measure)) for measure in (WALL, BUSY))
    match advice:
        case Advice.CHANGES_RESULTS:
            yield Note.alert("The pin is not recommended: it changes the program's results.", kept)
        case Advice.PRINTS_OTHERWISE:
            rest = f" If those lines are no results, `kexp pin {request.to}` is safe."
            yield Note.alert("The pin is not recommended: the program prints other numbers with it.", rest)
        case Advice.SLOWER:
            yield Note.alert("The pin is not recommended: the program is slower with it.")
        case Advice.UNTIMED:
            cause = (
                "the interpreter's times say nothing of a GPU" if race.is_interpreted else "there are too few samples"
            )
            yield Note(f"No gain is claimed, since {cause}.")
        case Advice.NO_GAIN:
            yield Note.alert(
                "No gain is proved.", " The pin only spares any autotuning, and gives all ranks one config."
            )
        case Advice.LESS_GPU_TIME:
            rest = f" A step's gain is not proved: {wall}." if race.has_steps else ""
            yield Note.alert(f"The kernels are faster: {busy}.", rest)
        case Advice.FASTER:
            yield Note.alert(f"The program is faster: {wall}.")
    if advice not in (Advice.CHANGES_RESULTS, Advice.PRINTS_OTHERWISE, Advice.SLOWER):
        needed = {**({"TRITON_INTERPRET": "1"} if race.is_interpreted else {}), **request.line.variables}
        variables = [f"{name}={secrets.shell_word(value)}" for name, value in needed.items()]
        words = [
            *variables,
            "kexp pin",
            shlex.quote(str(request.to)),
            "--",
            *map(secrets.shell_word, request.line.argv),
        ]
        yield Command("To run it pinned:", " ".join(words))


def _ms(time_us: float) -> str:
    return f"{time_us / 1000:,.3f}" if time_us < 10_000 else f"{time_us / 1000:,.1f}"


def _interval(gain: Gain | None) -> str:
    return f"{gain.low:.3f} to {gain.high:.3f}" if gain else "too few samples"


def _gain(gain: Gain | None) -> str:
    return f"{gain.ratio:.3f}x ({_interval(gain)})" if gain else ""
