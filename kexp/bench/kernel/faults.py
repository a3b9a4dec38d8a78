"""What can go wrong with a config, and the status that each thing gets."""

import os
import re
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from subprocess import CalledProcessError
from traceback import walk_tb

import torch
import triton

from kexp.backends import backends
from kexp.backends.protocol import Diagnosis
from kexp.core import secrets
from kexp.core.errors import RESUME, InputError, KexpError
from kexp.core.plugins import is_plumbing, own_traceback
from kexp.core.point import Config
from kexp.core.reads import is_installed
from kexp.core.trial import Status, TimeLimit

MAX_REASON = 240
FRAMEWORKS = tuple(f"{package.__path__[0]}/" for package in (torch, triton))  # they may be checkouts
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "alloc_failed")
OUT_OF_REGISTERS = ("insufficient registers", "register allocation failed", "too many resources requested")
# As NVRTC, nvcc, GCC and Clang word an error, from the name of the file on.
COMPILER_ERROR = re.compile(r"[^\s/]+(\(\d+\)|:\d+): (fatal |catastrophic )?error\b.*")


class Stage(Enum):
    SETUP = "setting up"  # the user's import, `inputs` and `reference`: no config is to blame
    COMPILE = "compiling"
    DISCOVERY = "learning what to compile"
    RUN = "running"


@dataclass
class Fault(Exception):
    status: Status
    reason: str
    lethal: bool = False
    """The process cannot be trusted any longer."""
    doubtful: bool = False
    """An earlier config could be the cause, so only a new process can tell."""
    stage: Stage = Stage.RUN
    config: Config | None = None
    time_limit: TimeLimit | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Fault, tuple(vars(self).values())


def classify(error: BaseException, stage: Stage) -> Fault | KexpError:
    """Returns the fault of the config at work, or the error that ends the job where no config is to blame."""
    if isinstance(error, Fault):
        return replace(error, reason=secrets.mask(error.reason))
    if isinstance(error, KexpError):
        error.args = (secrets.mask(str(error)),)
        return error
    reason, text = one_line(error), str(error).lower()
    if "no space left on device" in text or "disk quota exceeded" in text:
        return KexpError(f"the disk is full ({reason}). Free some space. {RESUME}")
    if is_out_of_memory(error):
        return Fault(Status.OUT_OF_RESOURCES, reason, lethal=True, doubtful=True)
    if not device_works():
        return Fault(Status.CRASHED, reason, lethal=True, doubtful=stage is Stage.SETUP)
    if stage is Stage.SETUP:
        details = secrets.mask(own_traceback(error))
        return InputError(f"{_place(error)}the kernel's own code raised, outside any config:\n\n{details}")
    if any(sign in text for sign in OUT_OF_REGISTERS):
        return Fault(Status.OUT_OF_RESOURCES, reason)
    if diagnosis := _diagnose(error):
        return Fault(diagnosis.status, reason)
    return Fault(
        Status.COMPILE_ERROR if stage is Stage.COMPILE or COMPILER_ERROR.search(reason) else Status.ERROR, reason
    )


def is_out_of_memory(error: BaseException) -> bool:
    named = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return named or any(sign in str(error).lower() for sign in OUT_OF_MEMORY)


def device_works() -> bool:
    """An illegal access spoils a CUDA context for good, and every later call reports it."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def one_line(error: BaseException) -> str:
    diagnosis = _diagnose(error)
    cause, message = (diagnosis.cause, diagnosis.message) if diagnosis else (error, str(error))
    lines = [line.strip() for line in secrets.mask(message).splitlines() if line.strip()]
    telling = next((line for line in lines if "fatal" in line), lines[0] if lines else "")
    if found := COMPILER_ERROR.search(secrets.mask(f"{message}\n{_output_of(cause)}")):
        return f"{type(cause).__name__}: {found[0]}"[:MAX_REASON]
    return _place(error) + f"{type(cause).__name__}: {telling}".removesuffix(": ")[:MAX_REASON]


def _place(error: BaseException) -> str:
    """Returns `FILE, line N: ` for the last line of the user's own code that led to the error, if there is one."""
    places = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places.append((error.filename, error.lineno))
    if diagnosis := _diagnose(error):
        places = list(diagnosis.places)
    for name, line in reversed(places):
        path = Path(name)
        is_library = is_plumbing(name) or is_installed(path) or name.startswith(FRAMEWORKS)
        if not is_library and path.is_file():
            return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}, line {line}: "
    return ""


def _output_of(error: BaseException) -> str:
    """Returns what a program printed before it failed, if that was captured."""
    output = (error.stderr or error.output or "") if isinstance(error, CalledProcessError) else ""
    return os.fsdecode(output)


def _diagnose(error: BaseException) -> Diagnosis | None:
    return next(filter(None, (backend.classify(error) for backend in backends())), None)
