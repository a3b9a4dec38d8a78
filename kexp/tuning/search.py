"""Searches the levers, as an ordinary serving experiment, and shares the time among the stages."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple
from unittest.mock import patch

from kexp.bench.serving.bench import SEARCH_ROUNDS
from kexp.core import events
from kexp.core.experiment import Method
from kexp.core.fields import Fields
from kexp.core.point import Config, Point
from kexp.core.processes import usable_cores
from kexp.core.stats import UNMEASURED_STARTS
from kexp.core.trial import Trial
from kexp.engines import vllm
from kexp.engines.plan import TableRequirement
from kexp.results.batch import BatchResult
from kexp.results.run import Run
from kexp.results.serving import server_record
from kexp.runner.loop import SEARCH_SHARE
from kexp.tuning import climb
from kexp.tuning.experiment import gpu_sets, serving_experiment, side_by_side
from kexp.tuning.levers import Move
from kexp.tuning.request import TuneRequest
from kexp.tuning.script import Edit
from kexp.tuning.stages import run_servers, with_status

LEVERS_SHARE, TABLES_SHARE = 0.65, 0.2  # of the budget. The tables' share comes out of the levers'.
CONFIG_S, ROUND_S = 100, 3  # until they are measured: a start of an 8B model takes 60 to 100 s
THREADS = "OMP_NUM_THREADS"
FAILED = "Today's server failed"
FURTHER_STARTS = 2  # of today's server, to see how its starts differ
RACE_STARTS = 2 + FURTHER_STARTS


class Effect(NamedTuple):
    move: Move
    trials: list[Trial]
    """Those of a config with the move, one for each load."""
    ratios: list[float]
    """Their gains over the same config without it."""


class Found(NamedTuple):
    chosen: Sequence[Move] = ()
    effects: Sequence[Effect] = ()
    untried: Sequence[Move] = ()
    config_s: float = CONFIG_S
    """The longest that it took to start, check and measure today's server or the best."""
    round_s: float = ROUND_S
    """The same, for one round at every load."""
    failure: str | None = None
    """Why there was nothing to compare with."""
    gain: float = 1
    """That of the chosen moves, at the load where it is largest."""


@dataclass(frozen=True)
class Budget:
    seconds: float
    began: float = field(default_factory=time.monotonic)

    def for_search(self, has_tables: bool) -> float:
        return self.seconds * (LEVERS_SHARE - (TABLES_SHARE if has_tables else 0))

    def for_tables(self, found: Found) -> float:
        return max(self._left_s - RACE_STARTS * found.config_s, TABLES_SHARE * self.seconds)

    def for_race(self, found: Found, has_tables: bool) -> dict[str, float]:
        """Returns the race's `timing:`, with as many rounds as the time should allow.

        The race has no clock and keeps all its starts, since all would be wasted if it ended before its verdict. But
        if time is short, today's server starts again only for a gain that could not be proved otherwise.
        """
        servers = 4 if has_tables else 2
        first_s = servers * found.config_s
        spare_s = max(self._left_s - first_s, first_s / 2)
        rounds = max(2 * SEARCH_ROUNDS, int(spare_s / (servers * found.round_s)))
        is_short = first_s + FURTHER_STARTS * found.config_s > self._left_s
        clear_gain = UNMEASURED_STARTS if is_short else Method.clear_gain
        return {"max_rounds": min(rounds, Method.max_rounds), "clear_gain": clear_gain}

    @property
    def _left_s(self) -> float:
        return self.began + self.seconds - time.monotonic()


def search(
    request: TuneRequest, moves: Sequence[Move], requirements: Sequence[TableRequirement], seconds: float
) -> tuple[BatchResult, Found]:
    """Searches with what saves starts. If today's server fails with that, it searches again with plain flags."""
    began, sharing, sets = time.monotonic(), side_by_side(request, moves), gpu_sets(request)
    if sharing or any(move.limits for move in moves):
        count, edits = sharing or (sets, [])
        if sharing and request.served.lora and not request.line.variable(THREADS):
            # With a thread for every core each, five servers took 32 s to load one adapter.
            share = {THREADS: str(max(1, usable_cores() // count))}
            edits = [*edits, Edit("they then share the cores", variables=share)]
        for edit in edits:
            events.status(f"The search's servers have {edit}. The race's servers will not.")
        stage, found = _search(request.with_edits(edits), "search_together", moves, requirements, seconds, count)
        if not (found.failure and found.failure.startswith(FAILED)):
            return stage, found
        events.warning(f"each server now has a start of its own, with your own memory. {found.failure}")
        seconds = max(1, seconds - (time.monotonic() - began))
    return _search(request, "search", [move.as_flags() for move in moves], requirements, seconds, sets)


def _search(
    request: TuneRequest,
    name: str,
    moves: Sequence[Move],
    requirements: Sequence[TableRequirement],
    seconds: float,
    at_once: int,
) -> tuple[BatchResult, Found]:
    folder = (request.folder / name).absolute()
    experiment, _ = serving_experiment(request, folder, moves, requirements)
    experiment["engine"] |= {"starts_at_once": at_once, "spread": gpu_sets(request)}
    # The race is this search's finals. These limits leave out the search's own finals, so it gets all the time.
    # A round for the highest rate takes as long as a start, so it gets one, in which all meet the same arrivals.
    is_rate = "max" in Fields(experiment["cases"], "cases").sequence("rate")
    experiment["timing"] = {"max_rounds": 1 if is_rate else SEARCH_ROUNDS, "max_starts": 1}
    experiment["strategy"] = {"source": climb.__name__, "live": sorted({move.knob for move in moves if move.limits})}
    experiment["budget"] = {"configs": 1 + 3 * len(moves), "seconds": round(seconds / SEARCH_SHARE, 1)}
    overrides, fresh = request.race_overrides.without("timing"), request.overrides.is_set_to("fresh", True)
    with patch.dict(os.environ, _one_triton_cache(request)):  # a folder in `engine.env` would count as an input
        stage = run_servers(request, folder, "search", experiment, overrides, fresh)
    if request.is_dry_run:
        return stage, Found()
    found = _read(stage.runs[0], moves) if stage.runs else Found(failure="No server was measured.")
    return with_status(stage, bool(found.failure)), found


def _one_triton_cache(request: TuneRequest) -> dict[str, str]:
    """Returns the variable with which all of vLLM's starts use Triton's default cache.

    Without it, each start with new flags has an empty cache of its own, and takes 20 s longer.
    """
    if request.engine != vllm.NAME or request.line.variable(vllm.TRITON_CACHE):
        return {}
    home = request.line.variable("TRITON_HOME") or request.line.variable("HOME") or Path.home()
    return {vllm.TRITON_CACHE: str(Path(home, ".triton", "cache"))}


def _read(run: Run, moves: Sequence[Move]) -> Found:
    cases, today = [row.case for row in run.manifest.rows], run.manifest.default
    standings = [run.standings[case] for case in cases]
    trials = {
        config: [run.outcome_of(one.searched[config]) for one in standings]
        for config in standings[0].searched
        if all(config in one.searched for one in standings)
    }
    if today is None or today not in trials:
        advice = "Raise budget.seconds, or shorten the check of its answers with check.seconds or check.max_len."
        return Found(failure=f"The budget ended before today's server was measured. {advice}")
    if failed := next((trial for trial in trials[today] if not trial.ok), None):
        return Found(failure=f"{FAILED}: {failed.error}")
    times = {config: {one.case: one.time if one.is_valid else None for one in own} for config, own in trials.items()}
    winner = climb.best(times, today, cases)
    effects = {}
    for move in moves:
        for config in (config for config in trials if config[move.knob] == move.value):
            without = trials.get(Point(config | {move.knob: today[move.knob]}), [])
            ratios = [
                a.time / b.time for a, b in zip(without, trials[config], strict=False) if a.is_valid and b.is_valid
            ]
            if move.edit.words not in effects or (ratios and config == winner):
                effects[move.edit.words] = Effect(move, trials[config], ratios)
    # In the order of the knobs, in which the search's servers got their flags.
    chosen = [move for knob in winner for move in moves if (move.knob, move.value) == (knob, winner[knob])]
    untried = [move for move in moves if move.edit.words not in effects]
    gains = [a.time / b.time for a, b in zip(trials[today], trials[winner], strict=True) if a.is_valid and b.is_valid]
    config_s, round_s = map(max, _seconds(run, today), _seconds(run, winner))
    return Found(chosen, list(effects.values()), untried, config_s, round_s, gain=max(gains, default=1))


def _seconds(run: Run, config: Config) -> tuple[float, float]:
    """Returns how long a race would take to start, check and measure a config, and then for each further round."""
    record = server_record(run, config)
    if not (rounds := record.get("measurements")):
        return CONFIG_S, ROUND_S
    round_s = len(run.manifest.rows) * fmean(one["seconds"] for one in rounds)
    warm_up_s = sum(one["seconds"] for one in record.get("left_out", ()))
    start_s, check_s = max(record.get("start_s", [0])), record.get("answers", {}).get("seconds", 0)
    return start_s + check_s + warm_up_s + SEARCH_ROUNDS * round_s, round_s
