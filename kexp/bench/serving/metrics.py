"""A measurement's figures, and the memory that the server used during it."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean, median
from threading import Event, Thread
from typing import Any

import numpy as np

from kexp.bench.serving.load import LoadResult
from kexp.core.point import Point
from kexp.core.serving import PERCENTILES
from kexp.hardware.detect import used_bytes

GIB = 2**30


def summed_up(outcome: LoadResult, memory: Sequence[Mapping[str, Any]]) -> Point:
    replies = outcome.replies
    figures = {"requests_per_s": len(replies) / outcome.seconds}
    figures["tokens_per_s"] = sum(reply.tokens for reply in replies) / outcome.seconds
    latencies = {
        "ttft": [reply.first_s for reply in replies],
        "itl": [(r.last_s - r.first_s) / (r.tokens - 1) for r in replies if r.tokens > 1] or [0.0],
        "latency": [reply.last_s for reply in replies],
    }
    for name, seconds in latencies.items():
        figures[f"{name}_mean_ms"] = 1e3 * fmean(seconds)
        figures |= {f"{name}_p{p}_ms": 1e3 * float(np.percentile(seconds, p)) for p in PERCENTILES}
    figures["host_memory_gib"] = max(sample["host_gib"] for sample in memory)
    figures["gpu_memory_gib"] = max(sum(sample["gpu_gib"]) for sample in memory)
    counts = {"requests": len(replies), "tokens": sum(reply.tokens for reply in replies)}
    return Point({name: float(f"{value:.6g}") for name, value in figures.items()} | counts)


def medians(rounds: Sequence[Point]) -> Point:
    return Point({name: round(median(metrics[name] for metrics in rounds), 6) for name in rounds[0]})


@contextmanager
def sampling_memory(
    host_bytes: Callable[[], int], gpus: Sequence[str], every_s: float
) -> Iterator[list[dict[str, Any]]]:
    """Sample the memory from a thread, since a sample takes milliseconds, which the load generator cannot spare."""
    samples: list[dict[str, Any]] = []
    started, done = time.monotonic(), Event()

    def look() -> None:
        on_gpus = [round(used / GIB, 3) for used in used_bytes(gpus)]
        samples.append(
            {
                "time_s": round(time.monotonic() - started, 3),
                "host_gib": round(host_bytes() / GIB, 3),
                "gpu_gib": on_gpus,
            }
        )

    def keep_looking() -> None:
        while not done.wait(every_s):
            look()

    look()
    (thread := Thread(target=keep_looking, daemon=True)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()
        look()
