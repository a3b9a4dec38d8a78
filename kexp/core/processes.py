"""Helper processes that cannot outlive kexp."""

import ctypes
import math
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO

from kexp.core import logs

PR_SET_PDEATHSIG = 1
PATIENCE_S = 10
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
LOG_FILTER = """
import contextlib, os, pickle, sys
masks = pickle.load(sys.stdin.buffer)
for line in sys.stdin.buffer:
    text = line.decode(errors="replace")
    for mask in masks:
        text = mask(text)
    with contextlib.suppress(OSError):  # on a full disk, the writers must still not wait for the pipe
        os.write(1, text.encode())
"""


class HelperProcess:
    """A fresh interpreter that runs `module.serve(connection)`, with this process at the other end."""

    def __init__(self, module: str, environment: dict[str, str]) -> None:
        self.connection, far_end = Pipe()
        entry = f"enter({module!r}, {far_end.fileno()}, {os.getpid()})"
        code = f"import sys; sys.path[:] = {_import_path()!r}; from {__name__} import enter; {entry}"
        with far_end:
            # Its own session keeps Ctrl-C from it: this process decides when it ends.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        self.terminate()
        self.wait(PATIENCE_S)
        self.kill()

    def terminate(self) -> None:
        self._process.terminate()

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def kill(self) -> None:
        if self.alive:
            os.killpg(self.pid, signal.SIGKILL)  # its children too, since it can no longer end them
        self._process.wait()
        self.connection.close()


def _import_path() -> list[str]:
    """Returns this process's import path, without the working directory that an interactive caller has on it."""
    asked_for = [str(Path(__file__).parents[2]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    is_wanted = any(entry and Path(entry).resolve() == Path.cwd() for entry in asked_for)
    return [entry for entry in sys.path if is_wanted or Path(entry).resolve() != Path.cwd()]


def enter(module: str, descriptor: int, parent: int) -> None:
    """Starts a helper process's work."""
    end_with(parent, signal.SIGTERM)
    with logs.verbose():
        logs.root.debug("process started for %s", module)
        import_module(module).serve(Connection(descriptor))


def end_with(parent: int, how: signal.Signals) -> None:
    """Has Linux send this signal when the parent ends, even by `kill -9`."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(how))
    if os.getppid() != parent:  # it ended before the request was made
        os._exit(1)


def usable_cores() -> int:
    """Counts the cores that this process may use. Slurm and containers may grant a share, and still show them all."""
    grants = [len(os.sched_getaffinity(0))]
    with suppress(KeyError, ValueError):
        grants.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    with suppress(OSError, ValueError):  # with no quota it says "max"
        quota, period = map(int, CPU_QUOTA.read_text().split())
        grants.append(math.ceil(quota / period))
    return max(1, min(grants))


def write_output_to(log: Path, masks: Sequence[Callable[[str], str]] = ()) -> None:
    """Redirects this process's output to a log, since a failing compiler prints pages of IR.

    The `masks` are applied by a process of its own, which ends with its last writer. It so sees what native code and
    other programs print, and the last lines before a crash.
    """
    with log.open("ab") as file, ExitStack() as stack:
        target: IO[bytes] = file
        if masks:
            command = [sys.executable, "-I", "-S", "-c", LOG_FILTER]
            pipe = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file, stderr=file, start_new_session=True)
            assert pipe.stdin is not None
            target = stack.enter_context(pipe.stdin)
            pickle.dump(tuple(masks), target)
            target.flush()
        for stream in (sys.stdout, sys.stderr):
            os.dup2(target.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)  # type: ignore[union-attr]
