"""Clocks: device time on a GPU, and wall time in the interpreter."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

EVICTION_FACTOR = 3  # times the L2's size: replacement is not strictly oldest first
CYCLES_PER_US = 2000  # a slower clock only makes the hold longer
MAX_HOLD_US = 4000.0
HOLD_MARGIN = 1.15  # over what queueing took last time; a hold that proves too short costs a sample
HOLD_DECAY = 0.7  # how fast one slow moment of the host is forgotten


class TimedCall(NamedTuple):
    run: Callable[[], object]
    reset: Callable[[], object]
    """Puts back the inputs that `run` changes. It is never timed."""


class WallTimer:
    def sample(self, launches: Sequence[TimedCall], expected_us: float = 0.0) -> list[float]:
        times = []
        for launch in launches:
            launch.reset()
            start = time.perf_counter()
            launch.run()
            times.append((time.perf_counter() - start) * 1e6)
        return times


class DeviceTimer:
    """Times launches between two events, as a server sees them: a cold L2 cache, and no waiting for Python.

    The stream is held by a spinning kernel while Python queues the launch, and a sample counts only if the first
    event was still waiting when the second was queued. Unlike a CUDA graph, this works for any code.
    """

    def __init__(self, cold: bool) -> None:
        size = EVICTION_FACTOR * torch.cuda.get_device_properties(0).L2_cache_size
        # Evicting by writing would leave dirty lines for the timed kernel to write back, so this is only read.
        self._ballast = torch.ones(size // 4, device="cuda") if cold else None
        self._stream = torch.cuda.current_stream()
        self._hold_us = 200.0
        self._spare_events: list[torch.cuda.Event] = []

    def sample(self, launches: Sequence[TimedCall], expected_us: float = 0.0) -> list[float]:
        """`expected_us` is about what one launch takes. While it runs, the next is queued at no cost."""
        spans = [self._queue(launch, expected_us if number else 0.0) for number, launch in enumerate(launches)]
        torch.cuda.synchronize()
        times = [start.elapsed_time(end) * 1e3 for start, end in spans]
        self._spare_events += [event for span in spans for event in span]
        return times

    def _queue(self, launch: TimedCall, head_start_us: float) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        start, end = self._event(), self._event()
        while True:
            began = time.perf_counter()
            self._prepare_cache(launch)
            if self._hold_us > head_start_us:
                torch.cuda._sleep(int((self._hold_us - head_start_us) * CYCLES_PER_US))
            start.record(self._stream)
            launch.run()
            end.record(self._stream)
            if not start.query():
                queued_us = (time.perf_counter() - began) * 1e6
                self._hold_us = min(MAX_HOLD_US, max(HOLD_DECAY * self._hold_us, HOLD_MARGIN * queued_us))
                return start, end
            if self._hold_us == MAX_HOLD_US and not head_start_us:
                return start, end  # `run` waits for the device itself, and a server would wait too
            self._hold_us, head_start_us = min(MAX_HOLD_US, 2 * self._hold_us), 0.0

    def _event(self) -> torch.cuda.Event:
        return self._spare_events.pop() if self._spare_events else torch.cuda.Event(enable_timing=True)

    def _prepare_cache(self, launch: TimedCall) -> None:
        launch.reset()
        if self._ballast is None:
            launch.run()
            launch.reset()
        else:
            self._ballast.sum()
