"""The pictures of a run."""

import io
import math
import os
import pickle
import signal
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from kexp.core.point import format_pairs, is_number
from kexp.core.processes import end_with
from kexp.core.trial import Timer
from kexp.results.run import Result, Run
from kexp.results.serving_summary import latest_trials, shown_metrics

PANELS_ACROSS = 3
MAX_PANELS = 12
LINES = {
    "time_us": ("tuned", "-o", "tab:blue"),
    "incumbent_us": ("incumbent", "--s", "tab:orange"),
    "baseline_us": ("baseline", "-.^", "tab:green"),
    "floor_us": ("floor", ":", "gray"),
}


@contextmanager
def drawing(run: Run, trials: pd.DataFrame) -> Iterator[Iterator[tuple[str, bytes]]]:
    """Each picture's name and PNG, drawn in other processes meanwhile. `trials` has the rows of results.csv."""
    with ProcessPoolExecutor(len(PLOTS), get_context("fork"), end_with, (os.getpid(), signal.SIGKILL)) as pool:
        # Pickled now: the pool would do it from a thread, while the caller goes on using them.
        subject = pickle.dumps((run, trials))
        names = PLOTS if run.results else ["pareto"] * any(trial.metrics for trial in run.trials)
        pending = {name: pool.submit(_png, name, subject) for name in names}
        yield ((name, png) for name, future in pending.items() if (png := future.result()))


def _png(name: str, subject: bytes) -> bytes:
    buffer = io.BytesIO()
    with rc_context({"text.parse_math": False}):  # a label between two dollar signs is the user's text
        if figure := PLOTS[name](*pickle.loads(subject)):
            figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()


def _times(run: Run, _: pd.DataFrame) -> Figure | None:
    """Time along the last axis, with a panel for each value of the others."""
    if not run.results[0].row.case or run.manifest.timer is Timer.SERVING:
        return None
    *others, axis = run.results[0].row.case
    groups: dict[str, list[Result]] = {}
    for result in run.results:
        groups.setdefault(format_pairs({name: result.row.case[name] for name in others}), []).append(result)
    figure, panels = _panels(run, min(len(groups), MAX_PANELS), (7.5, 4.5) if len(groups) == 1 else (4.5, 3.2))
    for panel, (title, results) in zip(panels, groups.items(), strict=False):
        places = [result.row.case[axis] for result in results]
        on_a_scale = all(is_number(place) and place > 0 for place in places)
        for name, (label, style, colour) in LINES.items():
            times = [result.figures().get(name, math.nan) for result in results]
            if not np.isnan(times).all():
                panel.plot(places if on_a_scale else list(map(str, places)), times, style, c=colour, ms=4, label=label)
        if on_a_scale:
            panel.set_xscale("log", base=2)
            panel.xaxis.set_major_formatter("{x:g}")
        panel.set(title=title, xlabel=axis, ylabel=f"{run.manifest.timer} time (µs)", yscale="log")
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_formatter("")
        panel.grid(alpha=0.3, which="both")
    panels[0].legend()
    return figure


def _knob_effects(run: Run, trials: pd.DataFrame) -> Figure | None:
    """For each value of a knob: on each case, the best time with that value over the best with any."""
    trials = trials[trials["status"] == "ok"]
    knobs = [name for name in trials if name.startswith("config.") and trials[name].nunique() > 1][:MAX_PANELS]
    if not knobs:
        return None
    axes = [name for name in trials if name.startswith("case.")]
    case = trials[axes].astype(str).agg(" ".join, axis=1) if axes else pd.Series("", index=trials.index)
    slowdown = trials["time_us"] / trials["time_us"].groupby(case).transform("min")
    figure, panels = _panels(run, len(knobs), (3.4, 2.6))
    for panel, knob in zip(panels, knobs, strict=True):
        values = sorted(set(trials[knob].dropna()), key=lambda v: (0, v) if is_number(v) else (1, str(v)))
        for place, value in enumerate(values):
            best = slowdown[trials[knob] == value].groupby(case).min()
            panel.plot([place] * len(best), best, ".", c="tab:blue", alpha=0.35)
            panel.plot(place, np.exp(np.log(best).mean()), "_", c="black", ms=18)
        panel.set_xticks(range(len(values)), [f"{v:g}" if is_number(v) else str(v) for v in values])
        panel.set(xlabel=knob.removeprefix("config."), xlim=(-0.5, len(values) - 0.5))
        panel.grid(alpha=0.3, axis="y")
    figure.supylabel("best time with this value / best time, a dot a case", fontsize="medium")
    return figure


def _winners(run: Run, _: pd.DataFrame) -> Figure | None:
    """For cases on two axes: the gain as colour, and the winning branch in each cell."""
    results = [result for result in run.results if not result.row.added]
    if not results or len(axes := list(results[0].row.case)) != 2:
        return None
    down, across = (list(dict.fromkeys(result.row.case[axis] for result in results)) for axis in axes)
    figure, (panel,) = _panels(run, 1, (2 + 1.5 * min(len(across), 10), 1.5 + 0.8 * min(len(down), 10)))
    gains = np.full((len(down), len(across)), np.nan)
    for result in results:
        y, x = down.index(result.row.case[axes[0]]), across.index(result.row.case[axes[1]])
        gains[y, x] = result.gain.ratio if result.gain else np.nan
        lines = [result.winner.config.get(run.manifest.selector or ""), result.gain and f"{result.gain.ratio:.2f}x"]
        panel.text(x, y, "\n".join(map(str, filter(None, lines))), ha="center", va="center")
    most = np.nanmax([1.1, *gains.flat])
    image = panel.imshow(gains, cmap="Wistia", vmin=1, vmax=most, aspect="auto")
    figure.colorbar(image, label="gain over the incumbent")
    panel.set_xticks(range(len(across)), list(map(str, across)))
    panel.set_yticks(range(len(down)), list(map(str, down)))
    panel.set(xlabel=axes[1], ylabel=axes[0])
    return figure


def _pareto(run: Run, _: pd.DataFrame) -> Figure | None:
    """Throughput against the latency that is limited, with the front that no config and load beats on both."""
    if run.manifest.timer is not Timer.SERVING:
        return None
    across = next(name for name in shown_metrics(run) if name.endswith("_ms"))
    points = [
        (trial.metrics[across], trial.metrics["tokens_per_s"], trial) for trial in latest_trials(run) if trial.metrics
    ]
    if not points:
        return None
    figure, (panel,) = _panels(run, 1, (7.5, 5))
    colours = {config: f"C{n % 10}" for n, config in enumerate(dict.fromkeys(trial.config for *_, trial in points))}
    for x, y, trial in points:
        panel.plot(x, y, "o" if trial.is_valid else "x", c=colours[trial.config])
        if len(run.manifest.rows) > 1:
            panel.annotate(format_pairs(trial.case), (x, y), (4, 4), textcoords="offset points", fontsize="xx-small")
    front = sorted((x, y) for x, y, _ in points if not any(a <= x and b > y for a, b, _ in points))
    panel.step(*zip(*front, strict=True), where="post", c="gray", zorder=0)
    names = ["/".join(map(str, config.values())) for config in colours]
    handles = [Line2D([], [], marker="o", ls="", c=colour) for colour in colours.values()]
    panel.legend(
        handles[:MAX_PANELS],
        names[:MAX_PANELS],
        title=" / ".join(run.manifest.knobs),
        fontsize="x-small",
        title_fontsize="xx-small",
    )
    panel.set(xlabel=f"{across} (a cross breaks a limit)", ylabel="tokens_per_s")
    panel.grid(alpha=0.3)
    return figure


def _panels(run: Run, count: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    across = min(count, PANELS_ACROSS)
    down = math.ceil(count / across)
    figure = Figure((max(6.0, size[0] * across), max(4.0, size[1] * down)), layout="constrained")
    figure.suptitle(f"{run.name}\n{run.label or run.provenance['device']}", fontsize="medium")
    return figure, [figure.add_subplot(down, across, index + 1) for index in range(count)]


PLOTS = {"time": _times, "knobs": _knob_effects, "winners": _winners, "pareto": _pareto}
