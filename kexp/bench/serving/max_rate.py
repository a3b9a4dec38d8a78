"""Searches for the highest rate of arrivals that a server sustains within the limits on its latency."""

import math
import random
from collections.abc import Awaitable, Callable, Sequence
from statistics import median

from kexp.core.point import Point
from kexp.core.serving import MAX_RATE, Objective

STEP = 1.05  # between one rate and the next that may be tried
FIRST_GUESS = 0.7  # of the burst's rate
LONG_STRIDE = 8  # steps. A longer one would overshoot to low rates, whose rounds take longest.
LOWEST = 1 / 32  # of the burst's rate: a round then takes 32 times as long as the burst
KEPT_UP = 0.95  # the backlog of a server that keeps up also varies
SPAN = 4  # arrivals go on for this many times a reply's length, since a shorter round never fills the server


async def find_max_rate(
    send: Callable[[float, int], Awaitable[Point]],
    objective: Objective,
    burst: Point,
    earlier: Sequence[float],
    served: Sequence[float] = (),
) -> tuple[Point, list[Point]]:
    """Returns the metrics at the highest rate that passed, and those at every rate tried. If none passed, it is 0.

    `send` measures a rate, with at least so many requests. `burst` has the metrics of the workload sent all at once.
    `earlier` has what other searches of this server found, and `served` the requests a second of all their rounds.
    """
    burst_rate, reply_s = burst["requests_per_s"], (burst["latency_mean_ms"] - burst["ttft_mean_ms"]) / 1e3
    guess, stride = (median(earlier), 1) if earlier else (FIRST_GUESS * burst_rate, LONG_STRIDE)
    # Each search shifts its steps, so that their coarseness shows in the interval and is not the same error every time.
    guess *= STEP ** random.Random(guess + len(earlier)).uniform(-1, 0)
    latencies, tried = Objective(MAX_RATE, tuple(objective.latency_limits)), dict[int, Point]()
    step: int | None = 0
    while step is not None:
        rate = float(f"{guess * STEP**step:.4g}")
        metrics = await send(rate, math.ceil(rate * SPAN * reply_s))
        # No round serves more than the server's capacity, so the fastest one vouches for every lower rate.
        served = [*served, metrics["requests_per_s"]]
        is_sustained = rate <= max(burst_rate, *served) or metrics.get("kept_up_share", 0) >= KEPT_UP
        tried[step] = Point(metrics, rate=rate, passed=is_sustained and not latencies.unmet(metrics))
        if rate <= LOWEST * burst_rate and not any(point["passed"] for point in tried.values()):
            return Point(metrics, **{MAX_RATE: 0}), list(tried.values())
        step, stride = _next_step(tried, stride), min(2 * stride, LONG_STRIDE)
    best = dict(tried[max(step for step, point in tried.items() if point["passed"])])
    del best["passed"]
    best[MAX_RATE] = best.pop("rate")
    return Point(best), list(tried.values())


def _next_step(tried: dict[int, Point], stride: int) -> int | None:
    """Strides on until one rate has passed and another has failed, and then bisects until they are neighbours."""
    passed = [step for step, point in tried.items() if point["passed"]]
    failed = tried.keys() - passed
    if not failed:
        return max(passed) + stride
    if not passed:
        return min(failed) - stride
    return (max(passed) + min(failed)) // 2 if min(failed) - max(passed) > 1 else None
