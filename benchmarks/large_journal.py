"""Resuming and exporting a journal of up to 350,000 trials, ten times vLLM's whole grid. Needs no GPU.

The run is a replay of a synthetic recording, so resuming includes reading that too.
"""

import math
import os
import random
import subprocess
import sys
import tempfile
import time
from itertools import islice, product
from pathlib import Path

from common import BATCH_SIZES

from kexp.engines.moe.file import KNOBS

SIZES = (35_000, 175_000, 350_000)
REPEATS = 5
LABELS = ("kernel=fused_moe", "model=mixtral_8x7b", "hardware=h100")
RUN = ("run", "replay=large.csv", "strategy=grid", *LABELS, "out=run", "tracking.enabled=false")
EXPORT = ("export", "run", "--format", "vllm", "--to", "tuned")


def write_recording(path: Path, trials: int) -> None:
    rng = random.Random(0)
    configs = list(islice(product(range(1, 7), repeat=len(KNOBS)), math.ceil(trials / len(BATCH_SIZES))))
    with path.open("w") as file:
        print("case.M", *(f"config.{knob}" for knob in KNOBS), "status", "time_us", "incumbent", sep=",", file=file)
        for config, M in product(configs, BATCH_SIZES):
            print(M, *config, "ok", f"{rng.uniform(100, 900):.2f}", int(config == configs[0]), sep=",", file=file)


def cost(folder: str, *words: str) -> tuple[float, float]:
    """Seconds, and the peak memory in GB."""
    started = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-m", "kexp", *words], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.monotonic() - started, usage.ru_maxrss / 1e6


def main() -> None:
    for trials in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            write_recording(Path(folder, "large.csv"), trials)
            steps = {"first run": [cost(folder, *RUN)]}
            for name, words in {"resume": RUN, "export": EXPORT}.items():
                steps[name] = sorted(cost(folder, *words) for _ in range(REPEATS))
        print(f"{trials:,} trials")
        for name, costs in steps.items():
            seconds, gigabytes = costs[len(costs) // 2]
            print(f"  {name:10}{seconds:5.1f} s ({costs[0][0]:.1f} to {costs[-1][0]:.1f}), {gigabytes:.2f} GB")


if __name__ == "__main__":
    main()
