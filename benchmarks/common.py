"""What the benchmarks share."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

RECORDINGS = Path(__file__).parent / "recordings"
MIXTRAL_TP4 = {"E": 8, "N": 3584, "K": 4096, "topk": 2}
BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)


def cold_run(*words: str, checkout: Path | None = None, verb: str = "run") -> float:
    """The wall time of one whole `kexp VERB`, from an empty Triton cache. `checkout` holds another version of kexp."""
    with tempfile.TemporaryDirectory() as cache:
        started = time.monotonic()
        command, environment = [sys.executable, "-m", "kexp", verb, *words], os.environ | {"TRITON_CACHE_DIR": cache}
        subprocess.run(command, env=environment, cwd=checkout, stdout=sys.stderr, check=True)
        return time.monotonic() - started


def graph_times(*calls: Callable[[], object], rounds: int = 15) -> list[float]:
    """The median time of each call in microseconds, as a CUDA graph with a cold L2 cache. The calls take turns."""
    import torch

    from kexp.bench.kernel.timers import DeviceTimer, TimedCall

    launches = []
    for call in calls:
        call()  # nothing can be compiled during a capture
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call()
        launches.append(TimedCall(graph.replay, reset=lambda: None))
    times = DeviceTimer(cold=True).sample(launches * rounds)
    return [median(times[number :: len(calls)]) for number in range(len(calls))]


def moe_layers(E: int, N: int, K: int, topk: int, sizes: tuple[int, ...] = BATCH_SIZES) -> dict[int, tuple[Any, ...]]:
    """The arguments of `fused_moe` at each batch size."""
    import torch

    from kexp.kernels import fused_moe

    torch.manual_seed(0)
    weights = fused_moe.shared("cuda", "bf16", E, N, K)
    return {M: fused_moe.inputs(weights, M, topk, 1, "uniform") for M in sizes}
