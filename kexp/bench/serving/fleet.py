"""Decides which servers stay up. A start takes minutes, so one stays while it may be needed and fits."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from itertools import cycle
from pathlib import Path

import psutil

from kexp.bench.serving.check import AnswerCheck
from kexp.bench.serving.command import SHOWN_PORT, command_for, gpu_count
from kexp.bench.serving.server import Failure
from kexp.bench.serving.server_run import Footprint, ServerRun, Traffic
from kexp.core.experiment import Experiment
from kexp.core.point import Case, Config, Point
from kexp.core.processes import usable_cores
from kexp.core.trial import Phase
from kexp.hardware.detect import used_bytes, visible_gpus
from kexp.hardware.sharing import GpuLock

MARGIN = 1.2  # a server takes more while it starts than when it serves
IDLE_SHARE = 0.2  # of the cores: what idle servers may burn before they would slow the one that is measured
CGROUP = Path("/sys/fs/cgroup")


class Fleet:
    def __init__(
        self, experiment: Experiment, traffic: Traffic, folder: Path, regret: Callable[[Config], float]
    ) -> None:
        """`regret` says how far a config is from winning at any load. The server with the most is stopped first."""
        assert experiment.serving is not None
        self._experiment, self._traffic, self._folder, self._regret = experiment, traffic, folder, regret
        self._serving = experiment.serving
        self._gpus = [gpu for gpu in visible_gpus() if gpu.name == experiment.hardware.device_name]
        self._may_share = experiment.serving.engine.shares_gpu or not self._gpus
        self._sets = min(experiment.serving.engine.spread, len(self._gpus) or 1)
        self._locks: AsyncExitStack | None = None
        self._up: dict[Config, ServerRun] = {}
        self._failed: dict[Config, Failure] = {}
        """Those that failed while they started together, and have no trial yet."""
        self._largest = Footprint()
        self._check = AnswerCheck(experiment, traffic.requests, folder)
        self._rounds = defaultdict[tuple[Config, Case], dict[ServerRun, list[Point]]](dict)
        self._counts = Counter[tuple[Config, Case, Phase]]()
        self.checked: dict[Config, Point] = {}
        """The metrics of the check, for each config that has passed it."""
        self.start_times_s: list[float] = []

    def __contains__(self, config: Config) -> bool:
        return config in self._up

    @property
    def configs(self) -> list[Config]:
        return list(self._up)

    @property
    def start_s(self) -> float:
        """The longest that a start has taken."""
        return max(self.start_times_s, default=0.0)

    def host_of(self, config: Config) -> Config | None:
        """Returns the config whose server is up, and could measure this one with no new start."""
        return next((other for other in self._up if self._start_of(other) == self._start_of(config)), None)

    def can_hold(self, configs: Collection[Config]) -> bool:
        """Whether these can all be up at once, if every other server is stopped."""
        missing = sum(config not in self._up for config in configs)
        others = [run for config, run in self._up.items() if config not in configs]
        return not missing or len(configs) == 1 or self._has_room(missing, others)

    def starts(self, config: Config, case: Case) -> list[list[Point]]:
        """Returns the rounds at this load of each start of the config."""
        return list(self._rounds[config, case].values())

    async def measure(
        self,
        config: Config,
        case: Case,
        phase: Phase,
        rounds: int,
        rivals: Collection[Config] = (),
        lost_us: float = math.inf,
    ) -> list[Point]:
        """Returns each round's metrics. A server that fails is stopped, and `rivals` are the last to make room."""
        try:
            if config not in self._up or config not in self.checked:
                await self._start(config, rivals)
            run = self._up[config]
            beside = (other for other in self._up.values() if other is not run and other.gpus[:1] == run.gpus[:1])
            others = sum(other.footprint.gpu_bytes for other in beside)
            done = self._counts[config, case, phase]
            measured = await run.measure(case, phase, range(done, done + rounds), others, len(rivals) > 1, lost_us)
            self._counts[config, case, phase] += rounds
            self._largest = Footprint(*map(max, self._largest, run.footprint))
            self._rounds[config, case].setdefault(run, []).extend(measured)
            return measured
        except BaseException as error:
            self.stop(config)
            if not (isinstance(error, Failure) and error.is_out_of_memory and self._up):
                raise
        # The other servers may have held the memory that it lacked, so it gets a second start, alone.
        self.stop_all()
        measured = await self.measure(config, case, phase, rounds, (), lost_us)
        self._may_share = False
        return measured

    async def start_together(self, configs: Sequence[Config], keep: Config | None = None) -> None:
        """Starts these at once, in the place of all servers but that of `keep`, unless some have been started already.

        It returns when all are up, since a start would disturb a measurement.
        """
        has_begun = any(one in self._up or one in self._failed for one in configs)
        needed = self._without_host(configs)
        if has_begun or len(needed) < 2 or not (self._may_share or len(needed) <= self._sets):
            return
        self.stop_all(but=None if keep is None else self.host_of(keep))
        configs = self._without_host(configs)
        await self._lock_gpus()
        uuids = [gpu.uuid for gpu in self._gpus]
        before = used_bytes(uuids)
        try:
            outcomes = await asyncio.gather(*map(self._run, configs, cycle(range(self._sets))), return_exceptions=True)
        except asyncio.CancelledError:  # the time is up, and they would go on starting during the finals
            self.stop_all()
            raise
        for config, outcome in zip(configs, outcomes, strict=True):
            if isinstance(outcome, Failure):
                self.stop(config)
                if not outcome.is_out_of_memory and config != self._check.today:  # those two get a start of their own
                    self._failed[config] = outcome
            elif isinstance(outcome, BaseException):
                raise outcome
        # Each has counted the others' memory as its own, and the driver tells only their sum.
        grown = {uuid: max(0, now - was) for uuid, now, was in zip(uuids, used_bytes(uuids), before, strict=True)}
        started = [self._up[config] for config in configs if config in self._up]
        users = Counter(gpu.uuid for run in started for gpu in run.gpus)
        for run in started:
            own = {gpu.uuid: grown[gpu.uuid] / users[gpu.uuid] for gpu in run.gpus}
            first = sum(own.get(uuid, 0) for uuid in uuids[:1])
            run.footprint = run.footprint._replace(gpu_bytes=sum(own.values()), first_gpu_bytes=first)

    def stop(self, config: Config) -> None:
        if run := self._up.pop(config, None):
            run.stop()

    def stop_all(self, but: Config | None = None) -> None:
        """Stops them all at once, since each takes seconds."""
        with ThreadPoolExecutor() as threads:
            list(threads.map(self.stop, [config for config in self._up if config != but]))

    async def _start(self, config: Config, rivals: Collection[Config]) -> None:
        """Starts a server, and checks it the first time. Today's server goes first if its answers are not known."""
        if failure := self._failed.pop(config, None):
            raise failure
        if self._check.needs_today and config != self._check.today:
            with suppress(Failure):  # the check has noted it, and that config's own trials will say why
                await self._start(self._check.today, ())
        try:
            run = self._up.get(config) or await self._launch(config, rivals)
            if config not in self.checked:
                had_needed_today = self._check.needs_today
                self.checked[config] = await run.check(self._check)
                if had_needed_today and run.has_ended:  # a prompt of the check's must not cost the incumbent its place
                    self.stop(config)
                    await self._launch(config, rivals)
        except BaseException as error:
            self.stop(config)
            if isinstance(error, Failure) and self._check.needs_today:
                self._check.give_up("today's server failed before it had answered")
            raise

    async def _launch(self, config: Config, rivals: Collection[Config]) -> ServerRun:
        if (host := self.host_of(config)) is not None:
            run = self._up[config] = self._up.pop(host).handed_to(config)
            return run
        await self._lock_gpus()
        while self._up and not self._has_room(1, ()):
            leaving = max(self._up, key=lambda other: (other not in rivals, self._regret(other)))
            self._may_share &= leaving not in rivals  # so that rivals do not take turns at being started
            self.stop(leaving)
        return await self._run(config)

    def _without_host(self, configs: Sequence[Config]) -> list[Config]:
        """Returns the first config of each start that these still need."""
        starts = {self._start_of(one): one for one in reversed(configs) if self.host_of(one) is None}
        return [one for one in configs if one in starts.values()]

    def _start_of(self, config: Config) -> object:
        """Returns what configs have in common if one start of a server can measure them all."""
        if not self._serving.engine.live_options:
            return config
        return str(command_for(self._serving, config, SHOWN_PORT, Path()))

    async def _run(self, config: Config, gpu_set: int = 0) -> ServerRun:
        size = len(self._gpus) // self._sets
        gpus = self._gpus[gpu_set * size :][:size][: gpu_count(self._serving, config)]
        run = self._up[config] = ServerRun(self._experiment, config, self._traffic, self._folder, gpus)
        await run.start()
        self.start_times_s.append(run.start_s)
        return run

    async def _lock_gpus(self) -> None:
        """Takes the GPUs' locks, and holds them until the event loop closes, since some server is nearly always up."""
        if self._locks is None:
            self._locks, degrees = AsyncExitStack(), self._experiment.space.knobs.get("tp", ())
            counts = [gpu_count(self._serving, Point(tp=degree)) or len(self._gpus) for degree in degrees]
            widest = max(counts, default=None) if self._sets == 1 else None
            for uuid in sorted(gpu.uuid for gpu in self._gpus[:widest]):
                await self._locks.enter_async_context(GpuLock(uuid).turn())

    def _has_room(self, count: int, leaving: Collection[ServerRun]) -> bool:
        """Whether so many more servers would fit, each as large as the largest so far."""
        if not self._may_share:
            return False
        idle_cores = (len(self._up) - len(leaving) + count - 1) * self._largest.idle_cores
        host = _free_host_bytes() + sum(run.footprint.host_bytes for run in leaving)
        first_gpu = {gpu.uuid for gpu in self._gpus[:1]}
        device: float = sum(gpu.free_bytes for gpu in visible_gpus() if gpu.uuid in first_gpu)
        device += sum(run.footprint.first_gpu_bytes for run in leaving)
        scale = MARGIN * count
        fits = host >= scale * self._largest.host_bytes and device >= scale * self._largest.first_gpu_bytes
        return fits and idle_cores <= IDLE_SHARE * usable_cores()


def _free_host_bytes() -> int:
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # a container's limit, which says "max" where there is none
        most, used = (int((CGROUP / f"memory.{name}").read_text()) for name in ("max", "current"))
        kinds = dict(map(str.split, (CGROUP / "memory.stat").read_text().splitlines()))
        cached = sum(int(kinds.get(f"{age}_file", 0)) for age in ("active", "inactive"))  # such as the weights' files
        free = min(free, most - used + cached)
    return free
