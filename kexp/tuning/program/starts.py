"""Runs the user's program under the probe, with its output in a log, and reads what its processes recorded."""

import shutil
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, median
from typing import Any

import psutil

from kexp.bench.serving.keeper import LAST_LINES_S
from kexp.bench.serving.server import last_lines, root_cause
from kexp.capture.wrapper import wrapper_environment
from kexp.core import events, secrets
from kexp.core.errors import KexpError
from kexp.core.processes import HelperProcess
from kexp.probe.record import (
    GRACE_S,
    RECORDS,
    RUNNING,
    SHOW_STACKS,
    Beat,
    ProbeRecord,
    ProbeSettings,
    TracedStep,
    process_file,
)
from kexp.tuning.program.request import ProgramRequest

STARTS, LOG = "starts", "output.log"
WARMUP = 3  # torch.compile's CUDA graphs are first replayed in the third step
MICRO_BATCHES = 8  # until the first optimizer step, so many backward passes may all be part of it
MOST_LAUNCHES = 20_000
STALL = 3  # a step that takes this many times the median has compiled, evaluated or saved something
POLL_S = 0.1
SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish")


class ProgramError(KexpError):
    """A start of the program has failed."""


@dataclass(frozen=True)
class Start:
    folder: Path
    wall_s: float
    records: Sequence[ProbeRecord]
    """One for each process that ran a step or launched a kernel."""

    @classmethod
    def read(cls, folder: Path, wall_s: float = 0) -> "Start":
        return cls(folder, wall_s, [ProbeRecord.read(path) for path in sorted(folder.glob(RECORDS))])

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def output(self) -> str:
        return (self.folder / LOG).read_text(errors="replace")

    @cached_property
    def steps(self) -> dict[int, TracedStep]:
        """The steady steps by their numbers, each as the mean of the processes that were traced."""
        ranks = [{step.number: step for step in record.steps} for record in self.records if record.steps]
        steps = [mean_step([rank[n] for rank in ranks if n in rank]) for n in sorted(set().union(*ranks))]
        limit_us = STALL * median(step.wall_us for step in steps) if steps else 0
        return {step.number: step for step in steps if step.wall_us <= limit_us}

    def most(self, figure: str) -> float:
        """Returns a figure of the records, from the process in which it is largest: all ranks wait for that one."""
        return max((getattr(record, figure) for record in self.records), default=0)

    def count(self, beat: str) -> int:
        return max((record.counts.get(beat, 0) for record in self.records), default=0)


def mean_step(steps: Sequence[TracedStep]) -> TracedStep:
    names = dict.fromkeys(name for step in steps for name in step.kernels)
    kernels = {name: fmean(step.kernels.get(name, 0) for step in steps) for name in names}
    return TracedStep(steps[0].number, fmean(step.wall_us for step in steps), kernels)


def counting(request: ProgramRequest) -> ProbeSettings:
    """Returns the settings of the first start, which finds out what ends the program's steps."""
    last = WARMUP + request.steps
    limits: dict[str, int] = {Beat.OPTIMIZER: last, Beat.BACKWARD: MICRO_BATCHES * last}
    return ProbeSettings(limits | {Beat.REPLAY: MICRO_BATCHES * last, Beat.LAUNCH: MOST_LAUNCHES}, request.seed)


def timing(request: ProgramRequest, first: Start) -> ProbeSettings:
    """Returns the settings of the later starts, which go no further than the first did."""
    beat = next((beat for beat in Beat if first.count(beat) > 1), Beat.LAUNCH)
    if beat is Beat.LAUNCH:
        return as_a_whole(ProbeSettings({}, request.seed))
    last = min(WARMUP + request.steps, first.count(beat) if first.most("was_stopped") else WARMUP + request.steps)
    return ProbeSettings({beat: last}, request.seed, beat, warmup=max(1, min(WARMUP, first.count(beat) // 3)))


def as_a_whole(probe: ProbeSettings) -> ProbeSettings:
    """Returns settings that trace the whole run as one step, with the same limits."""
    return ProbeSettings({**probe.limits, Beat.LAUNCH: MOST_LAUNCHES}, probe.seed, Beat.LAUNCH)


def start_folder(request: ProgramRequest, name: str) -> Path:
    return request.folder.absolute() / STARTS / name


def start(request: ProgramRequest, name: str, probe: ProbeSettings, wrapper: Mapping[str, Any]) -> Start:
    """Runs the program to its end, or to the probe's limit. `wrapper` has the settings of a capture or a pin."""
    folder, began = start_folder(request, name), time.monotonic()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / LOG).touch()
    events.status(f"Running the program: {name}")
    # A server's keeper suits a program too: it masks the log, and leaves no rank behind however kexp ends.
    keeper = HelperProcess("kexp.bench.serving.keeper", wrapper_environment(**wrapper) | probe.environment(folder))
    try:
        keeper.connection.send((secrets.reveal(request.line.argv), folder / LOG, secrets.masker(request.line)))
        status = _wait(keeper, folder, began + request.start_s)
    finally:
        keeper.stop()
    done = Start.read(folder, time.monotonic() - began)
    if problem := next((record.problem for record in done.records if record.problem), None):
        events.warning(f"kexp could not follow all of the program: {problem}")
    # Once one rank has been stopped, the others may fail for the lack of it.
    if status != 0 and not done.most("was_stopped"):
        cause = f" ({cause})" if (cause := root_cause(done.output) or last_lines(done.output)) else ""
        again = "" if "capture" in wrapper else " kexp has started it before, so it may have met its own files."
        raise ProgramError(f"the program {_ending(request, status, cause)}.{again} Its output is in {folder / LOG}")
    return done


def _wait(keeper: HelperProcess, folder: Path, deadline: float) -> int | None:
    """Returns the program's exit status, or None if it has not ended in time, or was stopped at its last step."""
    is_stopped = False
    while time.monotonic() < deadline:
        if keeper.connection.poll(POLL_S):
            return int(keeper.connection.recv())
        if not is_stopped and Start.read(folder).most("was_stopped"):
            deadline, is_stopped = time.monotonic() + GRACE_S, True  # it may catch the exit, or hang in a collective
        if is_stopped and not any(folder.glob(RUNNING)):
            break
    if is_stopped:
        _cut_off(keeper, folder)
    else:
        _show_stacks(keeper)
    keeper.connection.poll(LAST_LINES_S)
    return None


def _cut_off(keeper: HelperProcess, folder: Path) -> None:
    """Kills the processes that were stopped, and before them all that wait for another, which may catch a SIGTERM.

    A filter on the program's output is left, and has a moment to write what it holds, unless it is a part of a script.
    """
    for process in psutil.Process(keeper.pid).children(recursive=True):  # parents come first
        with suppress(psutil.Error):
            is_shell = Path(process.exe()).name in SHELLS
            if is_shell or process.children() or process_file(folder, RECORDS, process.pid).exists():
                process.kill()


def _show_stacks(keeper: HelperProcess) -> None:
    """Has each Python write where it is into the log, since a program that hangs says nothing by itself."""
    for process in psutil.Process(keeper.pid).children(recursive=True):
        with suppress(psutil.Error):
            if Path(process.exe()).name.startswith("python"):
                process.send_signal(SHOW_STACKS)
                time.sleep(POLL_S)  # or their lines would be mixed


def _ending(request: ProgramRequest, status: int | None, cause: str) -> str:
    if status is None:
        return (
            f"neither ended nor finished its steps in {request.start_s:g} s. "
            "Give it less to do, or raise timeout.start_s. If it hangs, its output has each Python process's stack"
        )
    return f"died of {signal.Signals(-status).name}{cause}" if status < 0 else f"exited with status {status}{cause}"
