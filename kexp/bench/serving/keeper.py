"""The process between kexp and a server. However kexp ends, this ends the server and all that it started."""

import ctypes
import logging
import os
import signal
import subprocess
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import psutil

from kexp.core.processes import write_output_to

PR_SET_CHILD_SUBREAPER = 36
LEADER_S, GRACE_S = 5, 3
NOT_FOUND = 127


def serve(connection: Connection) -> None:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # a child that makes itself a daemon then stays ours
    signal.signal(signal.SIGTERM, _leave)
    with suppress(EOFError, ConnectionError):
        words, log = connection.recv()
        connection.send(_run(words, log))
    _leave()


def _run(words: list[str], log: Path) -> int:
    write_output_to(log)
    try:
        return subprocess.call(words)
    except OSError as error:
        logging.error("cannot run %s: %s", words[0], error.strerror)
        return NOT_FOUND


def _leave(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # The server gets to stop its own workers. If they were signalled with it, it would report them as crashed.
    leaders = sorted(psutil.Process().children(), key=psutil.Process.create_time)[:1]
    for leader in leaders:
        with suppress(psutil.Error):
            leader.terminate()
    psutil.wait_procs(leaders, LEADER_S)
    how = signal.SIGTERM
    while family := psutil.Process().children(recursive=True):
        for process in family:
            with suppress(psutil.Error):
                process.send_signal(how)
        psutil.wait_procs(family, GRACE_S)
        how = signal.SIGKILL
    os._exit(0)
