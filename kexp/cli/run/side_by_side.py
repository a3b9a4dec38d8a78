"""`parallel=`: a sweep on all of this machine's GPUs, with a process and a share of the cores for each."""

import io
import os
import sys
import warnings
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait

from kexp.cli.main import warn
from kexp.cli.run.jobs import Job
from kexp.cli.run.task import Outcome, Task
from kexp.core.processes import Helper
from kexp.hardware.detect import Gpu, visible_gpus

DIED = Outcome(1, "failed: its process died. The same command goes on.")


@dataclass
class _Slot:
    gpu: Gpu | None
    cores: list[int]
    helper: Helper | None = None

    def start(self, task: Task, number: int) -> Connection:
        if not self.helper or not self.helper.alive:
            listing = "HIP_VISIBLE_DEVICES" if self.gpu and self.gpu.vendor == "amd" else "CUDA_VISIBLE_DEVICES"
            self.helper = Helper(__name__, {listing: self.gpu.uuid} if self.gpu else {})
            self.helper.connection.send((task, self.cores))
        with suppress(OSError):  # a death shows when the answer is read
            self.helper.connection.send(number)
        return self.helper.connection

    def stop(self) -> None:
        if helper := self.helper:
            self.helper = None
            helper.stop()


def run_side_by_side(task: Task, count: int | None) -> list[Outcome]:
    """`count` is how many at once; None is one for each GPU."""
    slots, waiting, outcomes = _slots(count, len(task.jobs)), list(range(len(task.jobs))), dict[int, Outcome]()
    busy: dict[object, tuple[_Slot, int]] = {}
    with ExitStack() as stack:
        for slot in slots:
            stack.callback(slot.stop)
        while waiting or busy:
            for slot in (slot for slot in slots if all(slot is not other for other, _ in busy.values())):
                if (number := next((n for n in waiting if _suits(task, n, slot, slots)), None)) is not None:
                    waiting.remove(number)
                    busy[slot.start(task, number)] = slot, number
            for connection in wait([slot.helper.connection for slot, _ in busy.values() if slot.helper]):
                slot, number = busy.pop(connection)
                outcomes[number] = _outcome(slot)
    return [outcomes[number] for number in range(len(task.jobs))]


def serve(connection: Connection) -> None:
    """A slot's process. It keeps each job's report until the job ends, so that two reports never interleave."""
    task, cores = connection.recv()
    os.sched_setaffinity(0, cores)
    warnings.showwarning = lambda message, *_: warn(str(message))
    os.environ["TTY_COMPATIBLE"] = "0"  # several progress bars cannot share a terminal
    with suppress(EOFError):
        while True:
            number = connection.recv()
            with redirect_stdout(said := io.StringIO()):
                outcome = task.run(number)
            connection.send((outcome, said.getvalue()))


def _slots(count: int | None, jobs: int) -> list[_Slot]:
    gpus, cores = visible_gpus(), sorted(os.sched_getaffinity(0))
    total = min(count or len(gpus) or 1, max(jobs, len(gpus)))
    shares = [
        cores[n * len(cores) // total : (n + 1) * len(cores) // total] or [cores[n % len(cores)]] for n in range(total)
    ]
    return [_Slot(gpus[n % len(gpus)] if gpus else None, share) for n, share in enumerate(shares)]


def _suits(task: Task, number: int, slot: _Slot, slots: list[_Slot]) -> bool:
    """A job for a named card waits for one. If there is none, any slot may say so."""
    job = task.jobs[number].job
    wanted = job.experiment.hardware.device_name if isinstance(job, Job) and not job.recording else None
    fitting = [one for one in slots if one.gpu and one.gpu.name == wanted]
    return not fitting or any(slot is one for one in fitting)


def _outcome(slot: _Slot) -> Outcome:
    assert slot.helper is not None
    try:
        outcome, said = slot.helper.connection.recv()
    except (EOFError, OSError):
        slot.stop()
        return DIED
    sys.stdout.write(said)
    sys.stdout.flush()
    return Outcome(*outcome)
