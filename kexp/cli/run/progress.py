"""The progress bar, with the time left. Off a terminal it is a plain line now and then."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from kexp.core import roles

LINE_EVERY_S = 10.0


class _Forecast:
    def __init__(self, deadline: float) -> None:
        self._deadline, self._step, self._since, self._done_before = deadline, "", 0.0, 0.0

    def left(self, step: str, done: float, total: float) -> str:
        now = time.monotonic()
        if step != self._step:
            self._step, self._since, self._done_before = step, now, done
        rate = (done - self._done_before) / max(now - self._since, 1e-9)
        seconds = min((total - done) / rate if rate else math.inf, self._deadline - now)
        return "" if seconds == math.inf else f"about {max(1, math.ceil(seconds))} s left"


@contextmanager
def showing_progress(name: str, deadline: float) -> Iterator[roles.Progress]:
    forecast, console = _Forecast(deadline), Console(stderr=True)
    if not console.is_terminal:
        last_line = time.monotonic()

        def log(step: str, done: float, total: float) -> None:
            nonlocal last_line
            left = forecast.left(step, done, total)
            if time.monotonic() - last_line > LINE_EVERY_S:
                last_line = time.monotonic()
                print(f"{name}: {step} {done}/{total} {left}", file=sys.stderr)

        yield log
        return
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, TextColumn("{task.fields[left]}"), console=console, transient=True) as bar:
        task = bar.add_task(f"{name}: starting", total=None, left="")

        def draw(step: str, done: float, total: float) -> None:
            left = forecast.left(step, done, total)
            bar.update(task, description=f"{name}: {step}", completed=done, total=total, left=left)

        yield draw
