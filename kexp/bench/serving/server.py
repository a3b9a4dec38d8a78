"""A server, from its start on a free loopback port until it has been stopped."""

import asyncio
import re
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import aiohttp
import psutil

from kexp.bench.serving.command import ServerCommand
from kexp.core.point import Case, Config
from kexp.core.processes import HelperProcess
from kexp.core.trial import Phase, Status, TimeLimit, Trial

HOST = "127.0.0.1"
POLL_S = 0.05
TAIL_BYTES, TAIL_LINES, TAIL_CHARACTERS = 20_000, 3, 500
OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|MemoryError|can(no|')t allocate memory|No available memory", re.I
)


class Failure(Exception):
    def __init__(self, status: Status, reason: str, time_limit: TimeLimit | None = None) -> None:
        self.status, self.reason, self.time_limit = status, reason, time_limit

    def trial(self, case: Case, config: Config, phase: Phase) -> Trial:
        return Trial(case, config, self.status, error=self.reason, phase=phase, time_limit=self.time_limit)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


class Server:
    def __init__(self, launch: ServerCommand, port: int, devices: dict[str, str], log: Path) -> None:
        self.url, self._log = f"http://{HOST}:{port}", log
        self._code: int | None = None
        self._was_ready = False
        with log.open("a") as file:
            file.write(f"$ {launch}\n")
        self._log_start = log.stat().st_size  # an earlier start's lines prove nothing about this one
        self._keeper = HelperProcess("kexp.bench.serving.keeper", {"PYTHONUNBUFFERED": "1", **devices, **launch.env})
        self._keeper.connection.send((launch.words, log))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._keeper.stop()

    async def wait_until_ready(self, path: str, limit: TimeLimit) -> None:
        deadline = time.monotonic() + limit.seconds
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(min(limit.seconds, 30))) as session:
            while time.monotonic() < deadline:
                if ending := self.ending():
                    raise Failure(Status.CRASHED if (self._code or 0) < 0 else Status.ERROR, f"{ending} while starting")
                with suppress(aiohttp.ClientError, TimeoutError):
                    async with session.get(self.url + path, allow_redirects=False) as answer:
                        if answer.status == 200:
                            self._was_ready = True
                            return
                await asyncio.sleep(POLL_S)
        raise Failure(Status.TIMEOUT, str(limit), limit)

    def ending(self, patience_s: float = 0) -> str | None:
        """How the server ended, if it has."""
        if self._code is None and self._keeper.connection.poll(patience_s):
            with suppress(EOFError):
                self._code = self._keeper.connection.recv()
        if (code := self._code) is None:
            return None
        return (
            f"the server died of {signal.Signals(-code).name}" if code < 0 else f"the server exited with status {code}"
        )

    def explained(self, failure: Failure) -> Failure:
        """The failure with the end of the server's log added, and with the status that the log gives away."""
        if failure.status is Status.ERROR and self._was_ready and (ending := self.ending(0.5)):
            failure = Failure(Status.CRASHED, f"{ending} under load")
        tail = self.log()[-TAIL_BYTES:]
        lines = " | ".join([line.strip() for line in tail.splitlines() if line.strip()][-TAIL_LINES:])
        status = Status.OUT_OF_RESOURCES if OUT_OF_MEMORY.search(tail) else failure.status
        return Failure(
            status,
            failure.reason + (f". Its log ends: {lines[-TAIL_CHARACTERS:]}" if lines else ""),
            failure.time_limit,
        )

    def log(self) -> str:
        with self._log.open("rb") as file:
            file.seek(self._log_start)
            return file.read().decode(errors="replace")

    def host_bytes(self) -> int:
        total = 0
        with suppress(psutil.Error):
            for process in psutil.Process(self._keeper.pid).children(recursive=True):
                with suppress(psutil.Error):
                    total += process.memory_info().rss
        return total
