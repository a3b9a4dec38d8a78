"""What `kexp tune` says: the plan, the estimate, the server's verdict, and the line that starts the server."""

import math
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kexp.core import stats
from kexp.core.point import Point, format_pairs
from kexp.core.serving import MAX_RATE
from kexp.core.trial import Trial
from kexp.engines.dense.file import FOLDER as DENSE_FOLDER
from kexp.engines.plan import TableRequirement, Used
from kexp.engines.registry import ENGINES
from kexp.report.model import Block, Command, Grid, Note, factor
from kexp.results.rows import error_of
from kexp.results.run import Result, Run
from kexp.results.serving import USUAL_METRICS
from kexp.tuning.climb import worth
from kexp.tuning.experiment import side_by_side
from kexp.tuning.levers import Move
from kexp.tuning.request import STREAMS, TuneRequest
from kexp.tuning.script import Edit, edited
from kexp.tuning.search import CONFIG_S, RACE_STARTS, Effect, Found
from kexp.tuning.stages import TunedTable
from kexp.tuning.verify import ALONE, FORCED, TUNED, UNTUNED, Verification

PREFILL = 8192  # the tokens in a chunk, for both engines on an H100
SIZE_AXES = ("M", "batch")
USAGES = {Used.YES: "read", Used.IF_FORCED: "read only if Triton is forced", Used.NO: "nothing to tune"}
VARIANTS = {
    UNTUNED: "the new settings",
    ALONE: "the folder alone",
    TUNED: "the folder",
    FORCED: "the folder and Triton forced",
}


def plan_json(request: TuneRequest, requirements: Sequence[TableRequirement]) -> dict[str, Any]:
    files = [
        {
            "family": one.family,
            "name": name,
            "used": one.usage.used,
            "backend": one.usage.backend,
            "reason": one.usage.reason,
            "layers": one.layers,
            "today": today and str(today),
        }
        for one in requirements
        for name, today in one.files.items() or [(None, None)]
    ]
    return {"engine": request.engine, "version": request.engine_version, "files": files}


def plan(request: TuneRequest, requirements: Sequence[TableRequirement], moves: Sequence[Move]) -> Iterator[Note]:
    served = request.served
    device = "the CPU" if served.hardware.is_interpreter and served.engine not in ENGINES else served.device
    yield Note(f"{served.model.name} on {served.release} and {device}: {_describe(request)}")
    if not request.engine_version and served.engine in ENGINES:
        missing = f"kexp finds no {served.engine} for this command" if request.is_own_command else None
        missing = missing or f"{served.engine} is not installed"
        yield Note(f"{missing}, and there is no --package, so this is for its newest known release.")
    unknown = "the defaults" if request.engine_version else "not known"
    for one in requirements:
        yield Note(f"{one.layers} ({one.usage.backend}): {USAGES[one.usage.used]}")
        yield Note(f"{one.usage.reason}.", depth=1)
        for name, today in one.files.items():
            yield Note(name, depth=1)
            yield Note(f"today: {today or unknown}", depth=2)
        if one.files and one.installed_in:
            yield Note(f"It reads these only from {one.installed_in.configs}.", depth=1)
    files = {name for one in requirements if one.experiment for name in one.files}
    yield Note(f"Files to tune: {len(files)}." if files else "No table to tune." if moves else "Nothing to tune.")
    if moves:
        yield Note(f"Changes to try: {len(moves)}.")
        yield from (Note(f"{move.edit}{' (lossy)' if move.lossy else ''}", depth=1) for move in moves)
        at_once, _ = side_by_side(request, moves) or (1, [])
        turns = math.ceil((1 + len(moves)) / at_once) + 1 + RACE_STARTS  # one more combines or drops the winners
        together = f", with {at_once} starts at a time" if at_once > 1 else ""
        expected = f"about {turns * CONFIG_S / 60:.0f} minutes{together}"
        yield Note(f"If a start took as long as an 8B model's in vLLM, these and the race would take {expected}.")
        limit = f"budget.seconds={request.budget_s:g}"
        yield Note(f"Those at the end are left untried if {limit} is too short, and the same command resumes.")


def lossy_hint(left_out: Sequence[Move]) -> Iterator[Note]:
    if left_out:
        flags = ", ".join(move.edit.words for move in left_out)
        yield Note(f"--lossy also tries what changes the answers a little: {flags}.")


def searched(found: Found) -> Iterator[Block]:
    """Yields what each change gained, over the same command without it."""
    if found.effects:
        records = [_effect_cells(effect, effect.move in found.chosen) for effect in found.effects]
        answers = " The answers are against today's." if any(one["logprob_gap"] for one in records) else ""
        yield Grid.of(records)
        yield Note(f"Each gain is from the search, over the best command so far.{answers}")
    if found.untried:
        yield Note(f"The budget left {len(found.untried)} of the changes untried. The same command goes on with them.")


def _effect_cells(effect: Effect, is_chosen: bool) -> dict[str, str]:
    low, high = min(effect.ratios, default=0), max(effect.ratios, default=0)
    trial = next((trial for trial in effect.trials if not trial.is_valid), effect.trials[0])
    metrics = trial.metrics or Point()
    if is_chosen:
        outcome = "chosen"
    elif not trial.is_valid:
        outcome = f"{trial.status}: {error_of(trial)}".removeprefix("ok: ")
    else:
        bar = worth(one.case for one in effect.trials)
        outcome = f"lost: a change must gain {bar - 1:.0%}" if low >= 1 and high < bar else "lost"
    return {
        "change": effect.move.edit.words,
        "gain": " to ".join(dict.fromkeys(map(factor, (low, high)))) if effect.ratios else "",
        "tokens that differ": f"{metrics['token_mismatch']:.2%}" if "token_mismatch" in metrics else "",
        "logprob_gap": f"{metrics['logprob_gap']:.4f}" if "logprob_gap" in metrics else "",
        "outcome": outcome,
    }


def _describe(request: TuneRequest) -> str:
    """Names the settings of the server that decide its tables."""
    settings, model = request.settings, request.served.model
    parts = [f"tp={settings.tp}", *([model.precision] if model.precision else [])]
    if model.moe and model.ep > 1:
        parts.append(f"expert parallelism over {model.ep} ranks")
    elif model.moe and model.tp != settings.tp:
        parts.append(f"each expert over {model.tp} ranks")
    if lora := settings.lora:
        kind = "fully sharded LoRA" if lora.fully_sharded else "LoRA"
        parts.append(f"{kind} of rank {lora.rank} with {lora.adapters} in a batch")
    return ", ".join(parts)


def estimate(request: TuneRequest, tables: Sequence[TunedTable]) -> Iterator[Block]:
    is_counted = bool(request.served.layers and request.served.layers.is_counted)
    records, totals = [], [0.0, 0.0]
    for requirement, runs in tables:
        if not runs:
            records.append({"layers": requirement.layers, "kernel gain": "no table"})
            continue
        decode, prefill = (sum(saved_us(run, requirement, tokens) for run in runs) for tokens in (STREAMS, PREFILL))
        saved = [decode, prefill / PREFILL if requirement.in_prefill else 0.0]
        is_read = requirement.usage.used is Used.YES
        gains = [result.gain.ratio for result in runs[0].asked_results if result.gain]
        records.append(
            {
                "layers": requirement.layers if is_read else f"{requirement.layers} (if forced)",
                "kernel gain": f"{runs[0].mean_gain:.2f}x" if gains else "not confirmed",
                "at worst": f"{min(gains):.2f}x" if gains else "",
                **(_time_cells(*saved) if is_counted else {}),
            }
        )
        if is_read:
            totals = [total + part for total, part in zip(totals, saved, strict=True)]
    if is_counted:
        yield Grid.of([*records, {"layers": "all that are read", **_time_cells(*totals)}])
        sizes = f"at {STREAMS} streams and for a chunk of {PREFILL:,} tokens"
        yield Note(f"The times saved are an estimate: each kernel's saving times its layers, {sizes}.")
    else:
        yield Grid.of(records)
        yield Note("There is no estimate of the time saved, since the model does not say how many layers it has.")


def saved_us(run: Run, requirement: TableRequirement, tokens: int) -> float:
    """Returns what one step of so many tokens saves, over all layers, going by the nearest size that was tuned."""

    def distance(result: Result) -> float:
        case = result.row.case
        return float(abs(next((case[axis] for axis in SIZE_AXES if axis in case), 0) - tokens))

    total = 0.0
    for layer, count in requirement.launches.items():
        own = [one for one in run.results if one.row.case.get("layer") == layer and one.gain and one.incumbent_us]
        if nearest := min(own, key=distance, default=None):
            assert nearest.gain and nearest.incumbent_us
            total += count * nearest.incumbent_us * (1 - 1 / nearest.gain.ratio)
    return total


def verdict(verification: Verification, has_flags: bool) -> Iterator[Block]:
    for race in verification.races:
        gain, rival = race.gain, VARIANTS[race.variant]
        rival = f"{VARIANTS[UNTUNED]} and {rival}" if has_flags and race.variant in (TUNED, FORCED) else rival
        how = f"99% interval: {gain.low:.3f} to {gain.high:.3f}" if gain else "without finals"
        outcome = f"{race.ratio:.3f}x today's server ({how})"
        if race.today.unmet or race.rival.unmet:
            old, new = (
                f"breaks {' and '.join(one.unmet)}" if one.unmet else "meets all" for one in (race.today, race.rival)
            )
            outcome = f"of the limits, the new server {new}, and today's {old}"
        yield Note(f"With {rival}, at {format_pairs(race.today.case)}: {outcome}.")
        if gain and gain.ratio > 1 and not stats.is_proved(gain, race.noise):
            starts = f"two starts of one server may also differ by {race.noise.bias - 1:.0%}"
            cause = starts if gain.low > 1 else "the rounds differ too much"
            yield Note.alert("That proves no gain", f", since {cause}.")
    for edit in verification.edits:
        yield Note(f"All servers of the race had {edit}.")
    if verification.loaded:
        yield Note(f"The server's log shows {len(verification.loaded)} of the folder's files loaded.")
    if verification.random:
        yield Note(f"Its {' and '.join(verification.random)} were random, since there were none at hand.")
    yield from verification.answers
    yield from map(Note.alert, verification.problems)
    if won := [race for race in verification.races if race.variant == verification.winner]:
        sides = (pair for race in won for pair in (("today's", race.today), ("new", race.rival)))
        yield Grid.of([{**trial.case, "server": name, **_curve_cells(trial)} for name, trial in sides])


def _curve_cells(trial: Trial) -> dict[str, str]:
    """Returns one point of the curve of throughput against latency."""
    metrics = trial.metrics or Point()
    rate = MAX_RATE if MAX_RATE in metrics else "requests_per_s"
    return {name: f"{metrics[name]:,.1f}" for name in (rate, *USUAL_METRICS) if name in metrics}


def other_backends(tuned: Sequence[TableRequirement], was_raced: bool) -> Iterator[Note]:
    advice = "Triton did not win the race, so keep that" if was_raced else "--verify races Triton against it"
    for one in (one for one in tuned if one.usage.used is Used.IF_FORCED):
        yield Note(f"For its {one.layers} the server runs {one.usage.backend}, which reads no table. {advice}.")


def how_to_start(
    request: TuneRequest, used: Sequence[TableRequirement], edits: Sequence[Edit], script: Path | None
) -> Iterator[Block]:
    for installed in {one.installed_in for one in used if one.installed_in}:
        copy = f"cp {shlex.quote(str(request.to.absolute() / DENSE_FOLDER))}/* {shlex.quote(str(installed.configs))}"
        yield Command(
            "The dense tables are read only from the package, which kexp leaves alone. To put them there:", copy
        )
    if edits:
        how = f"Start the server with {script}, which runs:" if script else "Start the server with:"
        yield Command(how, str(edited(request.line, edits)))
    elif script:
        yield Note(f"No change was proved faster, so {script} is your own command.")


def _time_cells(decode_us: float, prefill_us: float) -> dict[str, str]:
    return {"time saved per decode token": f"{decode_us:,.0f} us", "per prefill token": f"{prefill_us:,.2f} us"}
