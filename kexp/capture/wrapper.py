"""Running the user's program as if nothing stood between it and the shell."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from kexp.core.errors import InputError
from kexp.core.processes import end_with

PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
FROM_TERMINAL = 0x80  # Linux's SI_KERNEL
POLL_S = 0.05


def run_program(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns the program's exit status, or minus the signal that ended it. It keeps this process's open files."""
    wrapper, mask = os.getpid(), signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)

    def prepare() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        end_with(wrapper, signal.SIGKILL)

    try:
        try:
            program = subprocess.Popen(command, env={**os.environ, **environment}, close_fds=False, preexec_fn=prepare)
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
        while program.poll() is None:
            # A terminal sends its Ctrl-C to the program too, and a second one would cut the clean-up short.
            if (sent := signal.sigtimedwait(PASSED_ON, POLL_S)) and sent.si_code != FROM_TERMINAL:
                program.send_signal(sent.si_signo)
        while signal.sigtimedwait(PASSED_ON, 0):
            pass
        return program.returncode
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def end_like(status: int) -> int:
    """Die of the program's signal, if it had one, so that a scheduler or a shell sees the same end."""
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status
