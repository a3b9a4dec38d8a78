"""The kernel bench as the runner sees it. The work happens in the supervisor's processes."""

import atexit
import os
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from kexp.bench.kernel.pace import Pace
from kexp.core.errors import KexpError
from kexp.core.experiment import Experiment, Hardware
from kexp.core.point import Case, Config
from kexp.core.processes import Helper, usable_cores
from kexp.core.roles import CaseFacts
from kexp.core.space import Space
from kexp.core.trial import Phase, Timer, Trial
from kexp.hardware.detect import driver_version

_supervisors: dict[tuple[bool, str | None], Helper] = {}


def start_supervisor(hardware: Hardware) -> Helper:
    """The supervisor for this hardware, started if need be. Call it early: importing torch takes seconds."""
    interpreted, uuid = key = hardware.is_interpreter, hardware.uuid
    if key not in _supervisors or not _supervisors[key].alive:
        environment = {"TRITON_INTERPRET": str(int(interpreted)), "CUDA_VISIBLE_DEVICES": uuid or ""}
        if "HIP_VISIBLE_DEVICES" in os.environ:  # on AMD, it would win
            environment["HIP_VISIBLE_DEVICES"] = uuid or ""
        _supervisors[key] = Helper("kexp.bench.kernel.supervisor", environment)
        atexit.register(_supervisors[key].stop)
    return _supervisors[key]


class KernelBench:
    def __init__(self, experiment: Experiment, log: Path, keep: bool = False) -> None:
        """With `keep`, the worker lives on for the next job."""
        self._experiment, self._keep = experiment, keep
        interpreted = experiment.hardware.is_interpreter
        # Where cores are plenty the worker gets one to itself: everything waits for it.
        compilers = 0 if interpreted else experiment.method.compile_workers or usable_cores() - (usable_cores() > 4)
        self.timer = Timer.INTERPRETER if interpreted else Timer.GPU
        self._pace = Pace(compilers)
        self._supervisor = start_supervisor(experiment.hardware)
        self._sender = ThreadPoolExecutor(1)
        self._send(experiment, compilers, log.absolute())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._request("close", self._keep, until="closed")
        else:  # its state is unknown, so the next job gets a new one
            self._supervisor.stop()
        self._sender.shutdown(cancel_futures=True)

    @property
    def capacity(self) -> int:
        return self._pace.capacity

    @property
    def provenance(self) -> Mapping[str, str | None]:
        hardware, cache = self._experiment.hardware, "cold" if self._experiment.method.cold_cache else "warm"
        sampling = self._experiment.method.sampling
        if hardware.is_interpreter:
            return {
                "device": "Triton interpreter",
                "driver": None,
                "timing": f"wall clock{sampling}",
                **self._description[0],
            }
        timing = f"device events, {cache} L2{sampling}"
        return {"device": hardware.device_name, "driver": driver_version(), "timing": timing, **self._description[0]}

    @property
    def own_space(self) -> Space | None:
        return self._description[1]

    def survey(self, case: Case) -> CaseFacts:
        facts: CaseFacts = self._request("ask", "survey", case)
        return facts

    def submit(self, config: Config, cases: Sequence[Case]) -> None:
        self._send("submit", config, cases)

    def collect(self, timeout_s: float | None) -> list[Trial]:
        # One at a time, so that an error further down the pipe cannot take finished trials with it.
        if not self._supervisor.connection.poll(timeout_s):
            return []
        kind, trial = self._receive()
        return [trial] if kind == "trial" else []

    def cancel(self) -> None:
        self._request("cancel")

    def race(self, case: Case, configs: Sequence[Config], rounds: int, phase: Phase) -> list[Trial]:
        trials: list[Trial] = self._request("race", case, configs, rounds, phase)
        return trials

    @cached_property
    def _description(self) -> tuple[dict[str, str], Space | None]:
        description: tuple[dict[str, str], Space | None] = self._request("ask", "describe")
        return description

    def _request(self, *message: object, until: str = "reply") -> Any:
        self._send(*message)
        while (answer := self._receive())[0] != until:
            pass
        return answer[1]

    def _send(self, *message: object) -> None:
        """From a thread: with both pipes full, each side would wait for the other to read. `_receive` sees a death."""
        self._sender.submit(self._supervisor.connection.send, message)

    def _receive(self) -> tuple[str, Any]:
        try:
            kind, value = self._supervisor.connection.recv()
        except (EOFError, OSError):
            raise KexpError("the process that runs the kernels has died. The same command goes on.") from None
        if kind == "error":
            raise value
        if kind == "spent":
            self._pace.note(value)
        if kind == "warning":
            warnings.warn(value, stacklevel=1)
        return kind, value
