"""The process that workers and compilers are forked from. It serves one job after another, so a sweep imports once."""

import asyncio
import gc
import os
import signal
import sys
import traceback
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from kexp.backends import jit_backends
from kexp.bench.kernel.read_tracker import direct_records_to
from kexp.core.errors import KexpError
from kexp.core.experiment import Experiment

SWITCH_INTERVAL_S = 0.0005


def serve(connection: Connection) -> None:
    _import_everything()
    from kexp.bench.kernel.child import signal_all

    def leave(*_: object) -> NoReturn:
        signal_all()
        os._exit(0)

    signal.signal(signal.SIGTERM, leave)
    try:
        asyncio.run(_serve_jobs(connection))
    except (EOFError, ConnectionError):
        pass
    except Exception:
        connection.send(("error", RuntimeError(f"the supervisor failed:\n{traceback.format_exc()}")))
    leave()


async def _serve_jobs(connection: Connection) -> NoReturn:
    """All jobs share one event loop, so that the compile pool works on between them."""
    from kexp.bench.kernel.child import readable

    kept = None
    while True:
        await readable(connection)
        experiment, compilers, log, environment = connection.recv()
        os.environ.update(environment)
        direct_records_to(log, experiment)
        kept = await _JobServer(connection).serve(experiment, compilers, kept, log)


def _import_everything() -> None:
    """All that a child would otherwise do for itself, each time one is forked."""
    gc.disable()
    compilers = jit_backends().values()

    # Triton hashes its library and builds a C helper. Both wait outside the GIL, so torch's import hides them, provided
    # that it lets them in often: the hash takes the GIL back after each of its many reads.
    usual_interval_s = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    with ThreadPoolExecutor() as chores:  # it keeps their errors, which the worker will meet too, and report
        for compiler in compilers:
            if os.environ["TRITON_INTERPRET"] == "1":
                compiler.prepare_interpreter()
            else:
                chores.submit(compiler.warm_up)
        import kexp.bench.kernel.scheduler  # noqa: F401
    sys.setswitchinterval(usual_interval_s)
    gc.freeze()  # a collection in a child would touch, and so copy, every page
    gc.enable()


class _JobServer:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._tasks: set[asyncio.Task[object]] = set()

    async def serve(self, experiment: Experiment, compilers: int, kept: Any, log: Path) -> Any:
        """`kept` is the scheduler of the job before, if that asked for its processes to live on. Returns the next."""
        from kexp.bench.kernel.child import readable, signal_all
        from kexp.bench.kernel.scheduler import Scheduler

        scheduler, awake = Scheduler(experiment, compilers, partial(self._send, "warning")), False
        if kept:
            await scheduler.take_over(kept, log)
        while True:
            await readable(self._connection)
            match self._connection.recv():
                case "submit", config, cases:
                    self._spawn(
                        self._reply(scheduler.try_config(config, cases, partial(self._send, "trial")), "durations")
                    )
                case "prepare", case, configs:
                    self._spawn(scheduler.precompile(case, configs))
                    self._spawn(scheduler.prepare([case]))
                case "queue_builds", wanted:
                    self._spawn(self._reply(scheduler.queue_builds(wanted)))
                case "race", *arguments:
                    self._spawn(self._reply(scheduler.race(*arguments)))
                case "confirm", *arguments:
                    self._spawn(self._reply(scheduler.confirm(*arguments)))
                case "ask", *arguments:
                    self._spawn(self._reply(scheduler.ask(*arguments)))
                    if not awake and not experiment.hardware.is_interpreter:
                        self._spawn(scheduler.pool.wake())
                    awake = True
                case ("cancel",):
                    await self._cancel()
                    await scheduler.pool.stop()
                    self._send("reply", None)
                case "close", keep:
                    await self._cancel()
                    self._send("closed", None)
                    if keep:
                        return scheduler
                    signal_all()
                    await scheduler.pool.clear()
                    scheduler.close()
                    return None

    async def _reply(self, work: Coroutine[Any, Any, object], kind: str = "reply") -> None:
        self._send(kind, await work)

    async def _cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, work: Coroutine[Any, Any, object]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    def _finished(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            bug = RuntimeError(f"the supervisor failed:\n{''.join(traceback.format_exception(error))}")
            self._send("error", error if isinstance(error, KexpError) else bug)

    def _send(self, kind: str, value: object) -> None:
        with suppress(ConnectionError):  # kexp is gone, and the signal that says so is on its way
            self._connection.send((kind, value))
