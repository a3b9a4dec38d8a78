"""Capture, tuning and pinning of the gated delta rule, against Triton's autotuner. Needs a GPU and fla-core.

python benchmarks/capture_proof.py [kexp | autotuner] --out DIR

Each side starts from an empty Triton cache. A step's device time is the sum of its kernels', the median of many steps.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

PROGRAM = Path(__file__).parents[1] / "experiments" / "capture" / "gated_delta.py"
KEXP = [sys.executable, "-m", "kexp"]
STEPS = 30


def measure(heads: int) -> dict[str, float]:
    sys.path.append(str(PROGRAM.parent))
    import gated_delta as program
    import torch
    from triton.runtime import Autotuner

    benchmarks, bench = [], Autotuner._bench
    Autotuner._bench = lambda *args, **kwargs: benchmarks.append(1) or bench(*args, **kwargs)
    data, started = program.batch(2048, heads, 128), time.monotonic()
    program.step(program.fused, *data)
    torch.cuda.synchronize()
    first_s, times = time.monotonic() - started, []
    for _ in range(STEPS):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            program.step(program.fused, *data)
            torch.cuda.synchronize()
        times.append(sum(event.self_device_time_total for event in profile.key_averages()))
    figures = {"first_step_s": first_s, "device_us": statistics.median(times), "error": program.worst_error(*data)}
    return {name: round(value, 4) for name, value in figures.items()} | {"autotuning_benchmarks": len(benchmarks)}


def timed(label: str, cache: Path, *command: object) -> None:
    started = time.monotonic()
    subprocess.run(list(map(str, command)), env=os.environ | {"TRITON_CACHE_DIR": str(cache)}, check=True)
    print(f"{label}: {time.monotonic() - started:.1f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("sides", nargs="*", default=["kexp", "autotuner"])
    parser.add_argument("--out", type=Path, default=Path("outputs/capture_proof"))
    parser.add_argument("--measure", type=int, metavar="HEADS", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps({"heads": options.measure} | measure(options.measure)))
        sys.exit()
    out, again = options.out.absolute(), [sys.executable, __file__, "--measure"]
    for side in options.sides:
        (cache := out / f"{side}_cache").mkdir(parents=True)  # one that is there already would not be cold
        if side == "autotuner":
            timed("autotuned", cache, *again, 16)
            continue
        timed("capture", cache, *KEXP, "capture", "--to", out / "captured", "--", sys.executable, PROGRAM)
        timed("tuning", cache, *KEXP, "run", out / "captured", f"out={out / 'tuned'}")
        for heads in (16, 12):
            timed(f"pinned, {heads} heads", cache, *KEXP, "pin", out / "tuned", "--", *again, heads)
