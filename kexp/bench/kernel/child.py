"""A forked process that serves one object's methods, and may die or hang at any call."""

import asyncio
import os
import signal
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from kexp.bench.kernel.faults import Fault, Stage, classify
from kexp.core.point import Config
from kexp.core.processes import end_with
from kexp.core.trial import Status

GRACE_S = 0.3  # waiting this long for a cancelled call is cheaper than replacing the process

_running: set[int] = set()


class Reporter:
    """The child's way to say what it is doing, so that the parent knows the time limit and whom to blame."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.stage = Stage.SETUP
        self.config: Config | None = None
        self.retiring = False

    def enter(self, stage: Stage, config: Config | None = None) -> None:
        """Each call starts the stage's time limit anew."""
        self.stage, self.config = stage, config
        self._connection.send(("stage", (stage, config)))

    @contextmanager
    def during(self, stage: Stage) -> Iterator[None]:
        """An exception leaves the stage as it is, since that says what kind of failure it was."""
        outer = self.stage
        self.enter(stage, self.config)
        yield
        self.enter(outer, self.config)


class Child:
    """The parent's handle. The process is forked at the first call, and again at the first call after it was lost."""

    def __init__(self, build: Callable[[Reporter], object], limits_s: Mapping[Stage, float]) -> None:
        self._build, self._limits_s = build, limits_s
        self._process: tuple[int, Connection] | None = None
        self._mid_call = False
        self.has_run = False
        """Whether this process has run any config."""

    async def call(self, method: str, *arguments: object) -> Any:
        if self._mid_call:
            await self._abandon_call()
        _, connection = self._process or self._fork()
        with suppress(OSError):  # a death since the last call shows as the end of the answers
            connection.send((method, arguments))
        return await self._answer(connection)

    def kill(self) -> int:
        """End the process and all that it started. Returns its exit code."""
        if self._process is None:
            return 0
        (pid, connection), self._process = self._process, None
        self._mid_call = self.has_run = False
        _signal_group(pid)
        _running.discard(pid)
        connection.close()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    async def _answer(self, connection: Connection) -> Any:
        self._mid_call = True
        stage, config = Stage.SETUP, None
        try:
            while (message := await self._receive(connection, stage))[0] == "stage":
                stage, config = message[1]
                self.has_run |= stage is Stage.RUN
            self._mid_call = False
            kind, value = message
            if kind == "last":
                self.kill()
            if kind == "raise":
                raise value
            return value
        except Fault as fault:
            fault.stage, fault.config = stage, config
            if fault.lethal:
                self.kill()
            raise

    async def _receive(self, connection: Connection, stage: Stage) -> Any:
        limit_s = self._limits_s[stage]
        try:
            if not connection.poll():
                await asyncio.wait_for(readable(connection), limit_s)
            return connection.recv()
        except TimeoutError:
            raise Fault(Status.TIMEOUT, f"{stage.value} took longer than {limit_s:g} s", lethal=True) from None
        except (EOFError, OSError):
            code = self.kill()
            how = f"died of {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            status = Status.COMPILE_ERROR if stage is Stage.COMPILE else Status.CRASHED
            raise Fault(status, f"the process {how} while {stage.value}", lethal=True, doubtful=True) from None

    async def _abandon_call(self) -> None:
        assert self._process is not None
        try:
            await asyncio.wait_for(self._answer(self._process[1]), GRACE_S)
        except TimeoutError:
            self.kill()
        except Fault:
            pass

    def _fork(self) -> tuple[int, Connection]:
        near_end, far_end = Pipe()
        parent = os.getpid()
        pid = os.fork()
        if pid == 0:
            _live(far_end, self._build, parent)
        _running.add(pid)
        far_end.close()
        self._process = pid, near_end
        return self._process


async def readable(connection: Connection) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    descriptor = connection.fileno()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


def signal_all() -> None:
    """End every child without waiting for any: a GPU process takes a while to go, and they can go together."""
    for pid in _running:
        _signal_group(pid)


def _signal_group(pid: int) -> None:
    # The child has not been waited for, so its number cannot belong to a stranger.
    for send in (os.kill, os.killpg):
        with suppress(ProcessLookupError):
            send(pid, signal.SIGKILL)


def _live(connection: Connection, build: Callable[[Reporter], object], parent: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        end_with(parent, signal.SIGKILL)
        _serve(connection, build)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve(connection: Connection, build: Callable[[Reporter], object]) -> None:
    reporter, subject = Reporter(connection), None
    while True:
        method, arguments = connection.recv()
        reporter.stage, reporter.config = Stage.SETUP, None
        try:
            subject = subject or build(reporter)
            value = getattr(subject, method)(*arguments)
        except BaseException as error:
            with suppress(OSError):
                if not isinstance(error, Fault):
                    traceback.print_exc()
            connection.send(("raise", classify(error, reporter.stage)))
        else:
            connection.send(("last" if reporter.retiring else "value", value))
