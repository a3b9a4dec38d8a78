"""The stages of `kexp tune -- PROGRAM`, in their order."""

import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

from kexp.capture.experiments import begin_capture, end_capture
from kexp.capture.store import CaptureFolder, Limits
from kexp.config.request import exists
from kexp.core import events, layout, secrets
from kexp.core.errors import RESUME, InputError, KexpError
from kexp.core.files import write_text
from kexp.core.processes import HelperProcess, usable_cores
from kexp.pinning.folder import Misses
from kexp.probe.record import Beat, ProbeSettings
from kexp.report.folder import write_batch
from kexp.report.launches import summarise_launches
from kexp.report.model import Block, encode
from kexp.report.text import markdown
from kexp.results.batch import BatchKind, BatchResult, JobOutcome, claimed
from kexp.results.export import replace_file
from kexp.results.run import Run
from kexp.tracking.tracker import start_tracker, track, track_in_background
from kexp.tuning.program import report, starts
from kexp.tuning.program.kernels import (
    CAPTURED,
    COMPILE_S,
    Allotment,
    CapturedKernel,
    divide,
    process_for_kernels,
    run_kernels,
    worthy,
)
from kexp.tuning.program.race import Advice, ProgramRace
from kexp.tuning.program.request import ProgramRequest
from kexp.tuning.program.starts import ProgramError, Start
from kexp.tuning.stages import show, with_jobs

UNFINISHED, MISSES = "unfinished", "misses.jsonl"
BUDGET_S = 110
SEARCH_SHARE = 0.25  # of the time of all else, which the search gets by default where starts are slow
SPARE_CORES = 8  # with so many, kexp's imports and logging do not slow the starts that are timed
CLOSING_S = 8  # the last stage's own start, and the report


def tune_program(request: ProgramRequest) -> BatchResult:
    # The command's variables may choose the GPU, Triton's cache and the kernels' constants, so the tuning has them too.
    interpreted = {"TRITON_INTERPRET": "1"} if request.overrides.value("hardware") == "cpu" else {}
    with patch.dict(os.environ, interpreted | secrets.reveal(dict(request.line.variables))):
        if not shutil.which(program := secrets.reveal(request.line.argv[0])):
            raise InputError(f"there is no program {program}")
        with claimed(request.folder, BatchKind.TUNE), _resumable(request.folder / UNFINISHED):
            result = ProgramTuning(request).run()
            result.write()
            write_batch(result)
            if result.runs and request.is_tracked:
                track(request.folder)
    return result


@contextmanager
def _resumable(marker: Path) -> Iterator[None]:
    """Only an interruption leaves the marker. After any other end, the user may change the program."""
    try:
        yield
    except KeyboardInterrupt:
        events.status(RESUME)
        raise
    except Exception:
        marker.unlink(missing_ok=True)
        raise
    marker.unlink()


class ProgramTuning:
    def __init__(self, request: ProgramRequest) -> None:
        self._request, self._started = request, time.monotonic()
        self._store = CaptureFolder(request.folder.absolute() / CAPTURED, Limits())
        self._result = BatchResult(request.folder.absolute(), BatchKind.TUNE, {})

    def run(self) -> BatchResult:
        request = self._request
        with process_for_kernels(request) as process:
            first = self._capture()
            functions = {name: function for record in first.records for name, function in record.functions.items()}
            kernels = self._captured(functions)
            # A job that logged itself would keep back a quarter of its time for that.
            keys = ["tracking.enabled=false", *(["hardware=cpu"] if first.most("is_interpreted") else [])]
            own = {kernel.name: Allotment("own configs") for kernel in kernels if kernel.own_configs > 1}
            self._add(run_kernels(request, own, keys, process))

        with process_for_kernels(request) if usable_cores() >= SPARE_CORES else nullcontext() as next_process:
            probe, unpinned = self._profile(first)
            race = ProgramRace(set(functions.values()), [unpinned], has_steps=probe.beat != Beat.LAUNCH)
            profile = race.breakdown(race.unpinned)
            shown = [*show(report.where_time_goes(race, probe))]
            shares = {kernel.name: profile.share(kernel.function) for kernel in kernels}
            seconds = self._search(shares, time.monotonic() + self._search_s(unpinned), keys, next_process)

        runs = [run for run in self._result.runs if run.results and run.manifest.finished]
        pins = _write_pins(request.folder / layout.RACED, runs)
        if pins:
            self._race(race, probe)
        ending = self._conclude(race, pins) if pins else report.nothing_to_pin()
        events.result("")
        shown += show([*report.kernels(race, kernels, runs, seconds, self._store.folder), *ending])
        return replace(self._result, findings=encode(shown))

    def _capture(self) -> Start:
        """Captures the program, unless this same command has done so with the same scripts, and was interrupted."""
        request, store, marker = self._request, self._store, self._request.folder / UNFINISHED
        scripts = [Path(word).stat().st_mtime_ns for word in request.line.argv if word.endswith(".py") and exists(word)]
        line, folder = f"{Path.cwd()}: {request.line} {scripts}", starts.start_folder(request, "capture")
        is_resumed = marker.exists() and marker.read_text() == line and not request.overrides.is_set_to("fresh", True)
        if is_resumed and (first := Start.read(folder)).records:
            events.status(f"Resuming {request.folder}")
            return first
        events.status(f"The program will be started about four times. Its output goes to {folder.parent}")
        marker.unlink(missing_ok=True)
        begin_capture(store)
        wrapper = {"capture": store.folder, "limits": store.limits, "started": time.time()}
        first = starts.start(request, "capture", starts.counting(request), wrapper)
        with store.locked():
            write_text(store.folder / layout.SUMMARY, markdown(summarise_launches(store.folder, end_capture(store))))
        if not first.records:
            raise KexpError(
                "the program ran no training step and launched no Triton kernel, in any Python 3.11 or later that had "
                "kexp's PYTHONPATH. A script that sets that variable must keep its old value. "
                f"The program's output is in {folder / starts.LOG}"
            )
        write_text(marker, line)
        return first

    def _captured(self, functions: Mapping[str, str]) -> list[CapturedKernel]:
        with self._store.locked():
            records = self._store.records()
        return [
            CapturedKernel(place.name, functions[record.name], record.configs)
            for place, record in records.items()
            if record.launches and record.name in functions
        ]

    def _profile(self, first: Start) -> tuple[ProbeSettings, Start]:
        """Returns how the program can be timed, and its first unpinned start."""
        probe = starts.timing(self._request, first)
        start, beat = starts.start(self._request, "unpinned_1", probe, {}), str(probe.beat)
        if not start.steps and beat != Beat.LAUNCH and start.count(beat) >= min(first.count(beat), probe.limits[beat]):
            events.status("In every step the autotuner or a profiler was at work, so the run is traced as a whole.")
            probe = starts.as_a_whole(probe)
            start = starts.start(self._request, "unpinned_1", probe, {})
        return probe, _require_steps(start)

    def _search(
        self, shares: Mapping[str, float], until: float, keys: Sequence[str], process: HelperProcess | None
    ) -> dict[str, float]:
        """Searches the kernels that hold the time. Returns the seconds that each had beyond its nearest configs."""
        logs_ahead = self._request.is_tracked and usable_cores() >= SPARE_CORES
        if logs_ahead:
            start_tracker()  # its imports pass during the search
        tables = {run.name: run.folder / layout.TABLE for run in self._result.runs if run.results}
        nearest = {name: Allotment("seeds", table=tables.get(name)) for name in worthy(shares)}
        self._add(run_kernels(self._request, nearest, keys, process))
        tried = {run.name: run.configs_tried for run in self._result.runs if run.results}
        seconds = divide({name: shares[name] for name in nearest if name in tried}, until - time.monotonic())
        further = {
            name: Allotment(seconds=own, configs=tried[name] + round(own * usable_cores() / COMPILE_S))
            for name, own in seconds.items()
        }
        self._add(run_kernels(self._request, further, keys))
        for run in self._result.runs if logs_ahead else ():
            track_in_background(run.folder)
        return dict.fromkeys(nearest, 0.0) | seconds

    def _search_s(self, unpinned: Start) -> float:
        """Returns what is left of the budget, less two more starts. Those find their configs compiled."""
        race_s = 2 * (unpinned.wall_s - unpinned.most("autotuning_s"))
        others_s = time.monotonic() - self._started + race_s + CLOSING_S
        return (self._request.budget_s or max(BUDGET_S, (1 + SEARCH_SHARE) * others_s)) - others_s

    def _race(self, race: ProgramRace, probe: ProbeSettings) -> None:
        """Starts the pinned and the unpinned program in turns. The profile was the first turn."""
        request, misses = self._request, starts.start_folder(self._request, MISSES)
        for earlier in set(misses.parent.glob("*pinned_[0-9]*")) - {race.unpinned[0].folder}:
            shutil.rmtree(earlier)
        write_text(misses, "")
        pin = {"pin": request.folder.absolute() / layout.RACED, "strict": False, "misses": misses}
        for name, side, wrapper in cycle([("pinned", race.pinned, pin), ("unpinned", race.unpinned, {})]):
            if len(race.unpinned) > 1:
                left_s = self._started + (request.budget_s or BUDGET_S) - time.monotonic()
                if len(side) >= request.max_starts or not race.wants_more_starts(left_s > race.unpinned[-1].wall_s):
                    break
            try:
                side.append(_require_steps(starts.start(request, f"{name}_{len(side) + 1}", probe, wrapper)))
            except ProgramError as error:
                if side is race.unpinned:
                    raise
                race.failure = str(error)
                break
        race.missed = len(list(Misses(misses).lines())) - 1

    def _conclude(self, race: ProgramRace, pins: Sequence[Path]) -> Iterator[Block]:
        """Gives the user's folder the tables that were raced, unless they broke the program."""
        request, advice, raced = self._request, race.advice, self._request.folder / layout.RACED
        if advice in (Advice.FAILED, Advice.CHANGES_RESULTS):
            self._result = replace(self._result, jobs={**self._result.jobs, starts.STARTS: JobOutcome(1)})
        else:
            for path in pins:
                if backup := replace_file(request.to / path.relative_to(raced), path.read_bytes()):
                    events.status(f"The earlier table differed, and is kept as {backup}")
        yield from report.race(race)
        yield from report.verdict(race, request, raced)

    def _add(self, stage: BatchResult) -> None:
        self._result = with_jobs(self._result, stage)


def _require_steps(start: Start) -> Start:
    if not start.steps:
        raise ProgramError(
            "the program took too few steps to be timed, unlike at its first start. If it resumes from what it has "
            f"saved, turn that off. Its output is in {start.folder / starts.LOG}"
        )
    return start


def _write_pins(folder: Path, runs: Sequence[Run]) -> list[Path]:
    """Copies this command's tables to a folder of their own, since earlier commands may have left other runs."""
    for earlier in folder.glob(f"*/{layout.TABLE}"):
        earlier.unlink()
    tables = {folder / run.name / layout.TABLE: run.folder / layout.TABLE for run in runs if run.manifest.knobs}
    for copy, table in tables.items():
        replace_file(copy, table.read_bytes())
    return list(tables)
