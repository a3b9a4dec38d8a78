"""Runs a command's work in a process of its own.

The caller may have a running event loop, a Hydra application or a CUDA context, and may have edited a file or changed
its folder since the last call. A new process meets none of that, and takes all its children along when it ends.
"""

import logging
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from types import SimpleNamespace

import psutil

from kexp.core import events, logs
from kexp.core.errors import RESUME, KexpError, as_kexp_error
from kexp.core.processes import HelperProcess
from kexp.results.batch import BatchResult

PATIENCE_S = 30  # for writing the results so far, and for the children to end


@contextmanager
def prepared_process(prepare: Callable[[], None]) -> Iterator[HelperProcess]:
    """Starts a process for `run_isolated` ahead of its work, so that its imports pass while the caller is busy."""
    helper = HelperProcess(__name__, {})
    try:
        helper.connection.send(prepare)
        yield helper
    finally:
        helper.stop()


def run_isolated(work: Callable[[], BatchResult], prepared: HelperProcess | None = None) -> BatchResult:
    """Emits the work's events, handles its log records and raises its errors in this process. `work` is pickled."""
    helper = prepared or HelperProcess(__name__, {})
    try:
        helper.connection.send((work, logs.root.getEffectiveLevel()))
        answer = _relay_events(helper.connection, None)
    except BaseException:
        _stop(helper, interrupt=True)
        raise
    _stop(helper, interrupt=False)
    if isinstance(answer, BatchResult):
        return answer
    raise answer or KexpError(f"the process that runs the experiment has died. {RESUME}")


def serve(connection: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    answer: BatchResult | BaseException
    try:
        with events.listening(connection.send), events.warnings_as_events():
            while callable(message := connection.recv()):
                message()
            work, level = message
            logs.root.handlers = [QueueHandler(SimpleNamespace(put_nowait=connection.send))]
            logs.root.setLevel(level)
            answer = replace(work())  # the copy leaves behind any runs that have been read
    except KeyboardInterrupt as interrupt:
        answer = interrupt
    except (KexpError, OSError) as error:
        answer = as_kexp_error(error)
    except Exception:
        answer = RuntimeError(f"kexp failed:\n{traceback.format_exc()}")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # from here on it only stops its children, and must finish that
    with suppress(OSError):  # the caller is gone
        connection.send(answer)


def _relay_events(connection: Connection, patience_s: float | None) -> BatchResult | BaseException | None:
    """Pass events on until the answer comes. There is no answer if the process has died."""
    while connection.poll(patience_s):
        try:
            item = connection.recv()
        except (EOFError, OSError):
            break
        if isinstance(item, BatchResult | BaseException):
            return item
        if isinstance(item, logging.LogRecord):
            logging.getLogger(item.name).handle(item)
        else:
            events.emit(item)
    return None


def _stop(helper: HelperProcess, interrupt: bool) -> None:
    """Ends the helper and all its descendants: politely at first, and by force if that takes too long."""
    family = []
    with suppress(psutil.Error):
        family = psutil.Process(helper.pid).children(recursive=True)
    try:
        if interrupt:
            helper.terminate()
            with suppress(Exception):  # the interrupt may have struck in the middle of an event
                _relay_events(helper.connection, PATIENCE_S)
        helper.wait(PATIENCE_S)
    finally:
        helper.kill()
        for process in family:
            with suppress(psutil.Error):
                process.kill()
