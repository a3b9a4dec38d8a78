"""The serving bench: one start of a server measures a config at every load."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median
from typing import Self

from kexp.bench.serving.metrics import medians
from kexp.bench.serving.requests import make_requests
from kexp.bench.serving.server_run import ServerRun
from kexp.core.experiment import Experiment
from kexp.core.point import Case, Config, Point
from kexp.core.protocols import CaseFacts, Description
from kexp.core.serving import digest
from kexp.core.trial import Phase, Status, Timer, Trial
from kexp.hardware.detect import driver_version


class ServingBench:
    """Its event loop runs only inside `collect` and `race`, which return between two measurements and never in one."""

    timer, capacity = Timer.SERVING, 1

    def __init__(self, experiment: Experiment, folder: Path, deadline: float) -> None:
        assert experiment.serving is not None
        self._experiment, self._serving, self._folder, self._deadline = experiment, experiment.serving, folder, deadline
        self._requests = make_requests(self._serving.workload, self._serving.engine.takes_tokens, experiment.seed)
        self._runner = asyncio.Runner()
        self._work: asyncio.Task[None] | None = None
        self._done: deque[Trial] = deque()
        self._news = asyncio.Event()
        self._raced: dict[Config, dict[Case, Trial]] = {}
        self._longest_s = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._runner.close()  # which cancels the work, and so stops the server

    @property
    def description(self) -> Description:
        hardware, engine = self._experiment.hardware, self._serving.engine
        facts = {
            "device": hardware.device_name or "CPU",
            "driver": hardware.uuid and driver_version(),
            "timing": f"a client's wall clock{self._experiment.method.sampling}",
            "server_hash": digest([engine, self._serving.model]),
            "requests_hash": digest(self._requests),
        }
        with suppress(PackageNotFoundError, ValueError):
            facts["engine_version"] = version(engine.name)
        return Description(facts)

    def survey(self, case: Case) -> CaseFacts:
        return CaseFacts()

    def submit(self, config: Config, cases: Sequence[Case]) -> None:
        def emit(trial: Trial) -> None:
            self._done.append(trial)
            self._news.set()

        async def after(last: asyncio.Task[None] | None) -> None:
            await (last or asyncio.sleep(0))  # its server must be gone first
            await self._run_server(config, cases, Phase.SEARCH, 1, emit)

        self._work = self._runner.get_loop().create_task(after(self._work))
        self._work.add_done_callback(lambda _: self._news.set())

    def collect(self, timeout_s: float | None) -> list[Trial]:
        async def wait() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    while not self._done and self._work and not self._work.done():
                        self._news.clear()
                        await self._news.wait()

        self._runner.run(wait())
        if not self._done and self._work and self._work.done():
            self._work.result()  # a bug of kexp's is raised
        trials, self._done = list(self._done), deque()
        return trials

    def cancel(self) -> None:
        async def stop(work: asyncio.Task[None]) -> None:
            work.cancel()
            await asyncio.wait([work])

        if self._work:
            self._runner.run(stop(self._work))
        self._work, self._done = None, deque()

    def foresee(self, case: Case, configs: Sequence[Config]) -> None:
        """A server that started now would disturb the one that is being measured."""

    def race(self, case: Case, configs: Sequence[Config], rounds: int, phase: Phase) -> list[Trial]:
        """Two servers cannot share a GPU, so rivals do not take turns. Each is started once, for all the loads."""
        self.cancel()
        for config in configs:
            if config not in self._raced:
                if time.monotonic() + rounds * self._longest_s > self._deadline:
                    return []
                trials: list[Trial] = []
                self._runner.run(self._run_server(config, self._experiment.cases, phase, rounds, trials.append))
                self._raced[config] = {trial.case: trial for trial in trials}
            if not self._raced[config][case].is_valid:
                return [self._raced[config][case]]
        return [self._raced[config][case] for config in configs]

    def confirm(self, case: Case, config: Config) -> None:
        """A server's replies have no reference to be checked against."""

    async def _run_server(
        self, config: Config, cases: Sequence[Case], phase: Phase, rounds: int, emit: Callable[[Trial], None]
    ) -> None:
        started, left = time.monotonic(), list(cases)
        while left:  # a server that fails at one load is started again for the next
            async with AsyncExitStack() as stack:
                server = ServerRun(self._experiment, config, self._requests, self._folder)
                if failure := await server.start(stack):
                    for case in left:
                        emit(failure.trial(case, config, phase))
                    return
                while left and not failure:
                    case = left.pop(0)
                    measured, failure = await server.measure(case, phase, rounds)
                    self._longest_s = max(self._longest_s, (time.monotonic() - started) / rounds)
                    emit(failure.trial(case, config, phase) if failure else self._trial(case, config, phase, measured))

    def _trial(self, case: Case, config: Config, phase: Phase, rounds: Sequence[Point]) -> Trial:
        objective, metrics = self._serving.objective, medians(rounds)
        costs = tuple(map(objective.cost_us, rounds))
        trial = Trial(
            case, config, Status.OK, median(costs), phase=phase, metrics=metrics, unmet=objective.unmet(metrics)
        )
        return trial if phase is Phase.SEARCH else replace(trial, samples_us=costs)
