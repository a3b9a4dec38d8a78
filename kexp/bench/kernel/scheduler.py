"""Schedules one job: every core compiles while the worker times what is ready, and a fault costs one config."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from kexp.backends.protocol import Build
from kexp.bench.kernel.builds import Products
from kexp.bench.kernel.child import ChildProcess
from kexp.bench.kernel.client import ConfigDurations
from kexp.bench.kernel.compiler import Compiler
from kexp.bench.kernel.faults import Fault, Stage
from kexp.bench.kernel.worker import Worker
from kexp.core import events
from kexp.core.errors import KexpError
from kexp.core.experiment import Experiment, Kernel
from kexp.core.point import Case, Config, format_pairs
from kexp.core.protocols import CaseFacts, Description
from kexp.core.trial import Phase, Status, Trial
from kexp.hardware.sharing import GpuLock

SETUP_LIMIT_S = 1800.0  # the user's import, inputs and reference, or Triton's whole autotuner: only a hang gets here
MIN_DISCOVERY_S = 0.4
DISCOVERY_SLACK = 3  # times what the last discovery took
MAX_FAULTS_IN_A_ROW = 2  # one crash may be one case's own; after two, a config is not worth a new worker a case
SLOW_DISCOVERY_S = 0.1  # a call that launches nothing takes a millisecond, and a compile takes longer than this
MAX_SLOW_DISCOVERIES = 2  # the first may only have loaded a library
COMPILES_IN_RUN = (
    "run() seems to compile its kernels itself, so configs compile one at a time. To compile on every core, move that "
    "into build(**config), and have run() ask for its result as `built`"
)

Outcome = Fault | bytes | None
"""How a build ended: in the compiler's fault, with the product of a kernel file's `build`, or in a back end's cache."""


class CompilePool:
    """Has one process for each core, and compiles each kernel once however many configs need it."""

    def __init__(self, kernel: Kernel, size: int, limits_s: Mapping[Stage, float]) -> None:
        self._kernel, self._limits_s = kernel, limits_s
        self._builds: dict[str, asyncio.Task[Outcome]] = {}
        self._wanted_by: dict[str, Kernel] = {}
        self.backends_used: set[str | None] = set()
        self._compilers = [ChildProcess(partial(Compiler, kernel), limits_s) for _ in range(size)]
        self._idle = asyncio.LifoQueue[ChildProcess]()
        for compiler in self._compilers:
            self._idle.put_nowait(compiler)

    async def reassign(self, kernel: Kernel, limits_s: Mapping[Stage, float]) -> None:
        """Serves the next job. The builds go on, unless they were begun under another time limit.

        After a kernel file's own `build`, the compilers are replaced, so that the new job records what it reads.
        """
        if limits_s[Stage.COMPILE] != self._limits_s[Stage.COMPILE] or None in self.backends_used:
            await self.clear()
        self._kernel, self._limits_s = kernel, limits_s

    async def wake(self) -> None:
        """Forks the compilers and loads the kernel file now, while the worker is opening the device."""

        async def wake_one() -> None:
            async with self._borrowed() as compiler:
                with suppress(Fault, KexpError):  # the worker reports whatever is wrong with the file
                    await compiler.call("wake")

        await asyncio.gather(*(wake_one() for _ in self._compilers))

    def compile(self, build: Build, limit_s: float = math.inf) -> asyncio.Task[Outcome]:
        """Starts a build, unless it has started already."""
        self.backends_used.add(build.backend)
        self._wanted_by[build.key] = self._kernel
        if build.key not in self._builds or self._builds[build.key].cancelled():
            self._builds[build.key] = asyncio.create_task(self._build(build, limit_s))
        return self._builds[build.key]

    async def stop(self) -> None:
        """Cancels this job's unfinished builds. Those that were queued for a later job's kernel go on."""
        await _cancel([build for key, build in self._builds.items() if self._wanted_by[key] == self._kernel])

    async def clear(self) -> None:
        """Cancels every build, and only then kills the compilers, whose pipes they are listening to."""
        await _cancel(self._builds.values())
        self._builds.clear()
        self.kill()

    def kill(self) -> None:
        for compiler in self._compilers:
            compiler.kill()

    async def _build(self, build: Build, limit_s: float) -> Outcome:
        async with self._borrowed(limit_s) as compiler:
            try:
                product: bytes | None = await compiler.call("build", build)
            except Fault as fault:
                return None if fault.stage is Stage.SETUP else fault
            except asyncio.CancelledError:
                compiler.kill()  # or it would keep its core until the compile ends
                raise
        return product

    @asynccontextmanager
    async def _borrowed(self, limit_s: float = math.inf) -> AsyncIterator[ChildProcess]:
        compiler = await self._idle.get()
        limits_s = {**self._limits_s, Stage.COMPILE: min(limit_s, self._limits_s[Stage.COMPILE])}
        compiler.reassign(partial(Compiler, self._kernel), limits_s)
        try:
            yield compiler
        finally:
            self._idle.put_nowait(compiler)


class Scheduler:
    def __init__(self, experiment: Experiment, compilers: int, warn: Callable[[str], None] = events.warning) -> None:
        assert experiment.kernel is not None
        method = experiment.method
        limits_s = dict.fromkeys(Stage, method.run_s) | {Stage.SETUP: SETUP_LIMIT_S, Stage.COMPILE: method.compile_s}
        self._experiment, self._limits_s = experiment, limits_s
        self._kernel, self._compilers = experiment.kernel, compilers
        self._warn = warn
        self._discovers = not experiment.hardware.is_interpreter
        # Discovery calls `run` with launches suppressed, which may corrupt what it caches. This is true once a right
        # result has shown that it did not.
        self._discovery_is_cleared = not self._discovers
        self._has_build, self._slow_discoveries = False, 0
        self._worker = ChildProcess(partial(Worker, experiment), limits_s)
        self.pool = CompilePool(experiment.kernel, compilers, limits_s)
        self._last_discovery: tuple[int | None, float] = None, 0.0  # in which process, and how long it took
        self._prepared: set[Case] = set()
        self._own: set[Config | None] = set()  # what a captured kernel could get with no pin, on any case
        self._precompiled: dict[tuple[Case, Config], asyncio.Task[dict[str, Outcome]]] = {}
        self._one_preparation = asyncio.Lock()
        # With configs queued at a lock of their own, discovery, which compilers wait for, is always next in line.
        self._one_call = asyncio.Lock()
        self._one_config = asyncio.Lock()
        self._one_unpooled = asyncio.Lock()
        # Held for every call, not only for timing: another job's check would disturb this one's samples as much.
        self._gpu_lock = GpuLock(experiment.hardware.uuid)

    async def ask(self, method: str, *arguments: object) -> Any:
        """Calls the worker for something in which no config runs, so that a fault ends the job."""
        try:
            answer = await self._call(method, *arguments)
        except Fault as fault:
            raise _setup_failed(fault) from None
        if isinstance(answer, Description) and answer.has_build:  # discovery then calls no code of the kernel's
            self._has_build = self._discovers = self._discovery_is_cleared = True
        if isinstance(answer, CaseFacts):
            self._own.update((answer.default, *answer.own))
        return answer

    async def try_config(self, config: Config, cases: Sequence[Case], emit: Callable[[Trial], None]) -> ConfigDurations:
        async with AsyncExitStack() as turn:
            # Until the pool has had work, discovery may be compiling inside `run`. So each config is timed before the
            # next is discovered, or the incumbent would wait for every compile in the queue.
            await turn.enter_async_context(self._one_unpooled)
            submitted = time.monotonic()
            needs, has_died = await self._discover(config, cases)
            builds = {case: self._start(config, needs.get(case, ())) for case in cases}
            if self.pool.backends_used or not self._discovers:
                await turn.aclose()
            await self.prepare(cases)
            outcomes = {case: await _finished(builds[case]) for case in cases}
            faults = {case: _fault_among(outcomes[case]) for case in cases}
            for case, fault in faults.items():
                if fault:
                    emit(_failed_trial(fault, config, case))
            compiled, left = time.monotonic(), [case for case in cases if not faults[case]]
            async with self._one_config:
                started = time.monotonic()
                await self._measure(config, left, _products(outcomes.values()), emit, trusted=has_died)
        return ConfigDurations(compiled - submitted, time.monotonic() - started)

    async def prepare(self, cases: Sequence[Case]) -> None:
        """Runs the references while the first or the last compiles leave the GPU idle."""
        async with self._one_preparation:  # or the incumbent, which does the work, would be overtaken
            for case in [case for case in cases if case not in self._prepared]:
                self._prepared.add(case)
                with suppress(Fault):  # its trials will meet the same fault, and report it
                    await self._call("prepare", case)

    async def precompile(self, case: Case, configs: Sequence[Config]) -> list[dict[str, Outcome]]:
        """Compiles these configs in the pool. A new size may need new kernels, which the worker would build in turn."""
        for config in configs:
            if (case, config) not in self._precompiled:
                self._precompiled[case, config] = asyncio.create_task(self._compile_for(config, case))
        return await asyncio.gather(*(self._precompiled[case, config] for config in configs))

    async def queue_builds(self, wanted: Mapping[Config, Sequence[Case]]) -> None:
        """Starts compiling for trials that a later job will make, and does not wait."""
        for config, cases in wanted.items():
            needs, _ = await self._discover(config, cases)
            self._start(config, chain.from_iterable(needs.values()))

    async def race(self, case: Case, configs: Sequence[Config], rounds: int, phase: Phase) -> list[Trial]:
        if phase is Phase.PROBE:
            await self.precompile(case, configs)
        try:
            products = await self._products_for(case, configs)
            trials: list[Trial] = await self._call(
                "race", case, configs, rounds, phase, products=products, on_item=self._warn
            )
        except Fault as fault:
            return [_failed_trial(fault, configs[0] if fault.config is None else fault.config, case)]
        return trials

    async def confirm(self, case: Case, config: Config) -> Trial | None:
        try:
            products = await self._products_for(case, [config])
            await self._call("confirm", case, config, products=products, on_item=self._warn)
        except Fault as fault:
            return _failed_trial(fault, config, case)
        return None

    async def take_over(self, last: "Scheduler", log: Path) -> None:
        """Reuses the previous job's processes, if they have loaded this job's kernel file with the same settings."""
        if not await last._can_serve(self._kernel, self._compilers):
            await last.pool.clear()
            last.close()
            return
        self._worker, self.pool = last._worker, last.pool
        self._worker.reassign(partial(Worker, self._experiment), self._limits_s)
        await self.pool.reassign(self._kernel, self._limits_s)
        try:
            await self._worker.call("begin", self._experiment, log)
        except (Fault, KexpError):  # a new worker will meet the same trouble, and report it
            self._worker.kill()

    def close(self) -> None:
        self.pool.kill()
        self._worker.kill()

    async def _can_serve(self, kernel: Kernel, compilers: int) -> bool:
        """Whether the processes suit this kernel. A file's hash covers its target, so only a capture may change it."""
        is_alike = (kernel.source, compilers) == (self._kernel.source, self._compilers)
        has_target = (kernel.target or self._kernel.target) and not kernel.is_capture
        if not is_alike or has_target or not self._worker.pid:
            return False
        try:
            return bool(await self._worker.call("is_loaded_for", kernel))
        except (Fault, KexpError):
            return False

    async def _call(
        self,
        method: str,
        *arguments: object,
        products: Products | None = None,
        trusted: bool = False,
        on_item: Callable[[Any], None] = lambda _: None,
    ) -> Any:
        if products:
            method, arguments = "with_products", (products, method, *arguments)
        async with self._one_call, self._gpu_lock.turn():
            call = partial(self._worker.call, method, *arguments, on_item=on_item)
            first_death = None
            while True:
                try:
                    result = await call()
                except Fault as fault:
                    if fault.status is Status.WRONG and not self._discovery_is_cleared:
                        return await self._try_without_discovery(call)
                    # A leak or a stray write strikes later, so a config is blamed only for what befalls a new worker.
                    if not fault.doubtful or (trusted and fault.status is Status.CRASHED):
                        raise
                    first_death = first_death or (fault if fault.status is Status.CRASHED else None)
                else:
                    if first_death:
                        where = format_pairs(first_death.config or {})
                        self._warn(f"at {where}, {first_death.reason}; a new worker did not, so no config is blamed")
                    return result

    async def _try_without_discovery(self, call: Callable[[], Awaitable[Any]]) -> Any:
        """Repeats a refused call in a new worker, in case `run` has cached garbage from discovery."""
        self._worker.kill()
        try:
            return await call()
        finally:
            if self._discovery_is_cleared:  # by a right answer, from this worker that never discovered
                self._discovers = False
                self._warn("run() keeps results from one call to the next, so its configs compile one at a time")
            self._discovery_is_cleared = True

    async def _compile_for(self, config: Config, case: Case) -> dict[str, Outcome]:
        needs, _ = await self._discover(config, [case])
        return await _finished(self._start(config, needs.get(case, ())))

    def _start(self, config: Config, builds: Iterable[Build]) -> dict[str, asyncio.Task[Outcome]]:
        """Starts a config's builds. A derived one has a short limit, or it could hold up a whole suite."""
        is_derived = self._experiment.derived_space and config not in self._own
        limit_s = self._experiment.method.derived_compile_s if is_derived else math.inf
        return {build.key: self.pool.compile(build, limit_s) for build in builds}

    async def _products_for(self, case: Case, configs: Sequence[Config]) -> Products:
        """Returns what the kernel file's `build` makes of these configs, which a resumed run may not have built yet."""
        outcomes = await self.precompile(case, configs) if self._has_build else []
        for config, outcome in zip(configs, outcomes, strict=False):
            if fault := _fault_among(outcome):
                raise replace(fault, config=config)
        return _products(outcomes)

    async def _discover(self, config: Config, cases: Sequence[Case]) -> tuple[dict[Case, list[Build]], bool]:
        """Returns each case's builds, and whether discovery crashed. It runs on garbage, so a crash is no trial."""
        async with self._one_call, self._gpu_lock.turn():
            if not self._discovers:
                return {}, False
            self._limits_s[Stage.DISCOVERY] = self._discovery_limit_s()
            try:
                needs = await self._worker.call("discover", config, cases, on_item=self._warn)
            except Fault as fault:
                if fault.status is Status.TIMEOUT:
                    self._note_slow_discovery()
                return {}, fault.status is Status.CRASHED
            self._last_discovery = self._worker.pid, (seconds := self._worker.stage_s)  # without a new worker's start
            if seconds > SLOW_DISCOVERY_S and not any(needs.values()):
                self._note_slow_discovery()
            return needs, False

    def _note_slow_discovery(self) -> None:
        """Gives up a discovery that takes as long as compiling does, and has never found work for the pool."""
        self._slow_discoveries += 1
        if self._slow_discoveries == MAX_SLOW_DISCOVERIES and not self.pool.backends_used:
            self._discovers = False
            self._warn(COMPILES_IN_RUN)

    def _discovery_limit_s(self) -> float:
        """Returns a short limit once the worker is warm, since a config that hangs gets its full limit in its trial."""
        pid, seconds = self._last_discovery
        is_warm = pid is not None and pid == self._worker.pid
        return min(self._limits_s[Stage.RUN], max(MIN_DISCOVERY_S, DISCOVERY_SLACK * seconds) if is_warm else math.inf)

    async def _measure(
        self, config: Config, left: list[Case], products: Products, emit: Callable[[Trial], None], trusted: bool
    ) -> None:
        streak: list[Trial] = []

        def take(trial: Trial) -> None:
            streak[:] = [*streak, trial] if trial.status in (Status.CRASHED, Status.TIMEOUT) else []
            self._discovery_is_cleared |= trial.ok
            left.remove(trial.case)  # in place, so that a call made again skips what is done
            emit(trial)

        while left and len(streak) < MAX_FAULTS_IN_A_ROW:
            try:
                await self._call("measure", config, left, products=products, trusted=trusted, on_item=take)
            except Fault as fault:
                for case in left[:1]:  # none, if it struck after the last trial
                    take(_failed_trial(fault, config, case))
        for case in left:
            last = streak[-1]
            emit(replace(last, case=case, error=f"not run: at {format_pairs(last.case)}, {last.error}"))


async def _cancel(builds: Collection[asyncio.Task[Outcome]]) -> None:
    for build in builds:
        build.cancel()
    await asyncio.gather(*builds, return_exceptions=True)


async def _finished(builds: Mapping[str, asyncio.Task[Outcome]]) -> dict[str, Outcome]:
    return dict(zip(builds, await asyncio.gather(*builds.values()), strict=True))


def _fault_among(outcomes: Mapping[str, Outcome]) -> Fault | None:
    return next((outcome for outcome in outcomes.values() if isinstance(outcome, Fault)), None)


def _products(outcomes: Iterable[Mapping[str, Outcome]]) -> Products:
    return {key: outcome for some in outcomes for key, outcome in some.items() if isinstance(outcome, bytes)}


def _failed_trial(fault: Fault, config: Config, case: Case) -> Trial:
    if fault.stage is Stage.SETUP and fault.status is not Status.OUT_OF_RESOURCES:
        raise _setup_failed(fault)
    return Trial(case, config, fault.status, error=fault.reason, time_limit=fault.time_limit)


def _setup_failed(fault: Fault) -> KexpError:
    return KexpError(f"the kernel's own code failed outside any config: {fault.reason}")
