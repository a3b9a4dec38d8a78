"""kexp's timer against CUPTI, on the Mixtral TP4 layer with a cold L2 cache. Needs a GPU.

CUPTI's time for a call runs from the start of its first kernel to the end of its last.
"""

import json
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch
from common import MIXTRAL_TP4, moe_layers
from torch.profiler import ProfilerActivity, profile

from kexp.bench.kernel.timers import DeviceTimer, TimedCall
from kexp.kernels import fused_moe

REPEATS = 15
FIRST, LAST = "_group_pairs", "_sum_pairs"


def cupti_times(timer: DeviceTimer, launch: TimedCall) -> tuple[float, float]:
    """The median span of a call, and the median sum of its kernels' own times."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        timer.sample([launch] * REPEATS)
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        trace.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    kernels = sorted((event for event in events if event.get("cat") == "kernel"), key=lambda event: event["ts"])
    starts, ends = ([i for i, kernel in enumerate(kernels) if name in kernel["name"]] for name in (FIRST, LAST))
    calls = [kernels[first : last + 1] for first, last in zip(starts, ends, strict=True)]
    spans = [call[-1]["ts"] + call[-1]["dur"] - call[0]["ts"] for call in calls]
    return median(spans), median(sum(kernel["dur"] for kernel in call) for call in calls)


def main() -> None:
    timer = DeviceTimer(cold=True)
    launches = {
        M: TimedCall(partial(fused_moe.run, *arguments, **fused_moe.default(M, MIXTRAL_TP4["E"])), lambda: None)
        for M, arguments in moe_layers(**MIXTRAL_TP4).items()
    }
    for launch in launches.values():
        launch.run()
    # All of kexp's times come first: CUPTI slows launches from its first use on.
    own = {M: median(timer.sample([launch] * REPEATS)) for M, launch in launches.items()}
    print(f"{torch.cuda.get_device_name()}, microseconds\n    M     kexp    CUPTI  difference  kernels alone")
    for M, launch in launches.items():
        span, busy = cupti_times(timer, launch)
        print(f"{M:5} {own[M]:8.1f} {span:8.1f} {own[M] - span:+5.1f} {own[M] / span - 1:+6.1%} {busy:10.1f}")


if __name__ == "__main__":
    main()
