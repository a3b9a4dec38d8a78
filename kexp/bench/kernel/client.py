"""The kernel bench as the runner sees it. The work happens in the supervisor's processes."""

import atexit
import math
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from kexp.core import events
from kexp.core.errors import RESUME, InputError, KexpError
from kexp.core.experiment import Experiment, Hardware
from kexp.core.manifest import LastWinner
from kexp.core.point import Case, Config
from kexp.core.processes import HelperProcess, usable_cores
from kexp.core.protocols import CaseFacts, Description
from kexp.core.trial import Phase, Timer, Trial
from kexp.hardware.detect import driver_version, gpus_with
from kexp.hardware.gpu import visibility

_supervisors: dict[tuple[bool, str | None], HelperProcess] = {}

IN_HAND = 3  # one being timed, and two ready for their turn
RECENT = 16  # the first configs also wait for start-up, so old ones must drop out


def start_supervisor(hardware: Hardware) -> HelperProcess:
    """The supervisor for this hardware, started if need be. Call it early: importing torch takes seconds.

    It learns its GPU from its first job, so one that was started before any was chosen serves the first that is.
    """
    interpreted, _ = key = hardware.is_interpreter, hardware.uuid
    if key not in _supervisors and (interpreted, None) in _supervisors:
        _supervisors[key] = _supervisors.pop((interpreted, None))
    if key not in _supervisors or not _supervisors[key].alive:
        _supervisors[key] = HelperProcess("kexp.bench.kernel.supervisor", {"TRITON_INTERPRET": str(int(interpreted))})
        atexit.register(_supervisors[key].stop)
    return _supervisors[key]


class ConfigDurations(NamedTuple):
    compiling_s: float
    timing_s: float


class Predecessor(NamedTuple):
    """The last version of an edited kernel."""

    experiment: Experiment
    """Its kernel is the copy that its run folder has kept."""
    kernel_hash: str
    edited_files: Mapping[str, Path]
    """The files that it read and that have changed since: each one's name in its record, and its present path."""
    deadline: float
    """After this time on the monotonic clock, no further case is raced."""


class PipelineDepth:
    """Decides how many configs are under way at once: enough to keep the GPU busy, and no more.

    One that queues for the timer was chosen without the results of those ahead of it, which costs the search quality.
    """

    def __init__(self, compilers: int) -> None:
        self._compilers = compilers
        self._recent: deque[ConfigDurations] = deque(maxlen=RECENT)

    def note(self, durations: ConfigDurations) -> None:
        self._recent.append(durations)

    @property
    def capacity(self) -> int:
        """As many must be compiling as the GPU times during a slow compile, or the search ends waiting for one."""
        compiling_s = max((durations.compiling_s for durations in self._recent), default=0)
        timing_s = sum(durations.timing_s for durations in self._recent)
        needed = math.ceil(len(self._recent) * compiling_s / timing_s) if timing_s else self._compilers
        return min(self._compilers, needed) + IN_HAND


class KernelBench:
    def __init__(self, experiment: Experiment, log: Path, keep: bool = False) -> None:
        """With `keep`, the worker lives on for the next job."""
        self._experiment, self._keep = experiment, keep
        # Where cores are plenty the worker gets one to itself: everything waits for it.
        compilers = experiment.method.compile_workers or usable_cores() - (usable_cores() > 4)
        self.timer = Timer.INTERPRETER if experiment.hardware.is_interpreter else Timer.GPU
        self._depth = PipelineDepth(compilers)
        self._supervisor = start_supervisor(experiment.hardware)
        self._warned: set[str] = set()
        self._trials: list[Trial] = []  # those of the search may arrive during a race
        self._sender = ThreadPoolExecutor(1)
        self._send(experiment, compilers, log.absolute(), visibility(gpus_with(experiment.hardware.uuid)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._request("close", self._keep, until="closed")
        elif not (issubclass(kind, InputError) and self._close_after_bad_input()):
            self._supervisor.stop()  # its state is unknown, so the next job gets a new one
        self._sender.shutdown(cancel_futures=True)

    def _close_after_bad_input(self) -> bool:
        """Returns whether the supervisor can serve the next job, which then need not wait for torch's import."""
        self._send("close", False)
        with suppress(KexpError):
            while True:
                with suppress(InputError):  # the other configs under way have met it too
                    if self._receive()[0] == "closed":
                        return True
        return False

    @property
    def capacity(self) -> int:
        compiles = self.timer is Timer.GPU or self.description.has_build
        return self._depth.capacity if compiles else IN_HAND

    @cached_property
    def description(self) -> Description:
        hardware, method = self._experiment.hardware, self._experiment.method
        if hardware.is_interpreter:
            facts = {"device": "Triton interpreter", "driver": None, "timing": f"wall clock{method.sampling}"}
        else:
            timing = f"device events, {'cold' if method.cold_cache else 'warm'} L2{method.sampling}"
            facts = {"device": hardware.device_name, "driver": driver_version(), "timing": timing}
        description: Description = self._request("ask", "describe")
        return replace(description, provenance={**facts, **description.provenance})

    def survey(self, case: Case) -> CaseFacts:
        facts: CaseFacts = self._request("ask", "survey", case)
        return facts

    def submit(self, config: Config, cases: Sequence[Case]) -> None:
        self._send("submit", config, cases)

    def collect(self, timeout_s: float | None) -> list[Trial]:
        # One at a time, so that an error further down the pipe cannot take finished trials with it.
        if not self._trials and self._supervisor.connection.poll(timeout_s):
            self._receive()
        trials, self._trials = self._trials, []
        return trials

    def cancel(self) -> None:
        self._request("cancel")
        self._trials.clear()

    def prepare(self, case: Case, configs: Sequence[Config]) -> None:
        self._send("prepare", case, configs)

    def queue_builds(self, wanted: Mapping[Config, Sequence[Case]]) -> None:
        self._request("queue_builds", wanted)

    def race(self, case: Case, configs: Sequence[Config], rounds: int, phase: Phase) -> list[Trial]:
        trials: list[Trial] = self._request("race", case, configs, rounds, phase)
        return trials

    def confirm(self, case: Case, config: Config) -> Trial | None:
        failure: Trial | None = self._request("confirm", case, config)
        return failure

    def race_last_version(
        self, last: Predecessor, pairs: Sequence[tuple[LastWinner, Config]]
    ) -> dict[Case, LastWinner]:
        """Times each old winner in turns with a present one, or raises why it cannot. No call may follow it."""
        winners: dict[Case, LastWinner] = self._request("ask", "race_last_version", last, pairs)
        return winners

    def _request(self, *message: object, until: str = "reply") -> Any:
        self._send(*message)
        while (answer := self._receive())[0] != until:
            pass
        return answer[1]

    def _send(self, *message: object) -> None:
        """Sends from a thread: with both pipes full, each would wait for the other. `_receive` notices a death."""
        self._sender.submit(self._supervisor.connection.send, message)

    def _receive(self) -> tuple[str, Any]:
        try:
            kind, value = self._supervisor.connection.recv()
        except (EOFError, OSError):
            raise KexpError(f"the process that runs the kernels has died. {RESUME}") from None
        if kind == "error":
            raise value
        if kind == "trial":
            self._trials.append(value)
        if kind == "durations":
            self._depth.note(value)
        if kind == "warning" and value not in self._warned:
            self._warned.add(value)
            events.warning(value)
        return kind, value
