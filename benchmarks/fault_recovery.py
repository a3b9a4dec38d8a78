"""What a fault costs: the time from submitting a config that faults to the trial of a good one behind it, less any
time limit that had to run out. Needs a GPU. The kernel is the tests' own.
"""

import tempfile
import time
from pathlib import Path

from kexp.bench.kernel.client import KernelBench
from kexp.core.experiment import Experiment, Hardware, Kernel, Method
from kexp.core.point import Point
from kexp.core.space import Space
from kexp.core.trial import Status
from kexp.hardware.choose import choose
from kexp.hardware.detect import visible_gpus

SOURCE = Path(__file__).resolve().parents[1] / "tests" / "data" / "faulty.py"
LIMIT_S = 1.0
CASE = Point(n=16)


def attempt(bench: KernelBench, mode: str) -> Status:
    bench.submit(Point(mode=mode), [CASE])
    while not (trials := bench.collect(None)):
        pass
    return trials[0].status


def main() -> None:
    hardware = choose(Hardware("auto"), visible_gpus(), [])
    experiment = Experiment(hardware, Kernel("faulty", str(SOURCE)), Space(), (CASE,), method=Method(run_s=LIMIT_S))
    print(hardware.device_name)
    with tempfile.TemporaryDirectory() as folder, KernelBench(experiment, Path(folder, "log")) as bench:
        for mode in ("best", "stray", "spin"):  # compiling is no part of recovery
            attempt(bench, mode)
        attempt(bench, "best")
        for mode in ("stray", "abort", "segfault", "memory", "spin", "hang"):
            started = time.monotonic()
            status, after = attempt(bench, mode), attempt(bench, "best")
            waited = LIMIT_S if status is Status.TIMEOUT else 0
            print(f"{mode:9} {status:17} next config {after} after {time.monotonic() - started - waited:.2f} s")


if __name__ == "__main__":
    main()
