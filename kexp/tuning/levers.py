"""Reads an engine's `levers:`, and finds the changes that are worth a trial for this command, GPU and load."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kexp.bench.serving.command import fill_in
from kexp.bench.serving.samples import read_samples
from kexp.config.groups import overlaid
from kexp.core import events, secrets
from kexp.core.constraints import Constraint
from kexp.core.errors import InputError, suggest
from kexp.core.fields import Fields, unquote
from kexp.core.point import Point, is_number
from kexp.core.serving import LATENCIES
from kexp.engines import vllm
from kexp.engines.command_line import FLAG, CommandLine, parse_size, quantity
from kexp.engines.plan import Used
from kexp.models.hf_config import TextConfig
from kexp.tuning.request import TuneRequest
from kexp.tuning.script import Edit

LEVER_KEYS = ("flags", "env", "values", "when", "why", "lossy", "live", "group")
MTP_FIELDS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
GIVEN = "given."
NEWEST = "999"  # stands for the release of an engine that is not installed


class Move(NamedTuple):
    """One value of one lever. In an experiment it is a value of a knob, which the levers of a group share."""

    knob: str
    value: Any
    edit: Edit
    lossy: float | None
    limits: Mapping[str, Any] = Point()
    """The scheduler's limits with which a running server does the same, if there are such."""

    def as_flags(self) -> "Move":
        return self._replace(limits={})


def find_moves(request: TuneRequest) -> list[Move]:
    """Returns the moves that apply, lossy ones included, in the order of their promise."""
    if not request.is_own_command:
        return []
    if deleted := [one.key for one in request.overrides.given if one.text.startswith("~engine.levers")]:
        raise InputError(f"~ does not drop a lever. Give {deleted[0]}=null.")
    own = request.race_values.get("engine", {})
    shipped = request.groups.content("engine", request.engine)
    engine = Fields(overlaid(shipped, own), "engine")
    levers, facts, known = engine.section("levers"), _facts(request), shipped.get("levers") or {}
    if strange := [name for name, lever in levers.values.items() if lever is None and name not in known]:
        raise InputError(f"{levers.name(strange[0])}: there is no such lever to drop. {suggest(strange[0], known)}")
    moves = []
    for name in (name for name, lever in levers.values.items() if lever is not None):
        lever = levers.section(name, LEVER_KEYS)
        found = list(_moves(name, lever, facts, request.line))
        if not found and lever.get("when") and name in (own.get("levers") or ()):
            cause = f"either `{lever.get('when')}` is false here, or it would change nothing in the command"
            events.warning(f"{lever.path} is not tried: {cause}")
        for move in found:
            if move.knob in engine.section("knobs").values:
                raise InputError(f"{levers.name(name)}: the engine has a knob named {move.knob}. Choose another name.")
            moves.append(move)
    if any("PYTHONPATH" in move.edit.variables for move in moves):  # a server finds kexp's scheduler by it
        return [move.as_flags() for move in moves]
    return moves


def _moves(name: str, lever: Fields, facts: dict[str, Any], line: CommandLine) -> Iterator[Move]:
    words, variables = list(map(_text, lever.sequence("flags"))), _variables(lever.section("env"))
    if not (words or variables):
        raise InputError(f"{lever.path} changes nothing. Give it flags or env, or drop it with {lever.path}=null.")
    if words and not FLAG.fullmatch(words[0]):
        raise lever.refuse("flags", "a list of words that starts with a flag")
    when = Constraint(str(lever.get("when") if lever.get("when") is not None else True))
    group, live = lever.text("group"), lever.text("live")
    given = {one: _given(line, one.removeprefix(GIVEN)) for one in when.names if one.startswith(GIVEN)}
    when.check_names(facts | given)
    applies = when.holds(facts | given)
    for value in [True] if lever.get("values") is None else lever.sequence("values"):
        known = {"value": _text(value), "tp": str(facts["tp"]), "streams": str(facts["streams"])}
        flags = tuple(fill_in(word, known) for word in words)
        env = {variable: fill_in(own, known) for variable, own in variables.items()}
        # A run stores every lever, so this goes for one that does not apply too.
        if _would_be_masked(known["value"], [*(f"{variable}={own}" for variable, own in env.items()), *flags]):
            raise InputError(
                f"{lever.name('values')} name the trials in every report, so none may be a secret or an interpolation. "
                "Put that into flags or env."
            )
        if not applies:
            continue
        label = name if value is True else f"{name}_{known['value']}" if group else known["value"]
        if line.has(*flags):  # a knob with the command's own flags would stand for today's server
            flags = ()
        if flags or any(line.variable(variable) != own for variable, own in env.items()):
            edit = Edit(fill_in(lever.text("why") or f"the lever {name}", known), flags, env)
            limits = {live: value} if live and not env and _can_lower(line, flags[0], value) else {}
            yield Move(group or name, unquote(label), edit, lever.number("lossy"), limits)


def _would_be_masked(value: str, words: Sequence[str]) -> bool:
    return "${" in value or " ".join(secrets.mask_words(words)).count(value) < " ".join(words).count(value)


def _variables(env: Fields) -> dict[str, str]:
    for name, value in env.values.items():
        if not (name.isascii() and name.isidentifier()):
            raise InputError(f"{env.path}: {name!r} is not the name of a variable")
        if isinstance(value, list | tuple | Mapping):
            raise env.refuse(name, "text or a number")
    return {name: _text(value) for name, value in env.values.items() if value is not None}


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _can_lower(line: CommandLine, flag: str, value: Any) -> bool:
    """Whether kexp's scheduler can take the place of the command's own, and the value is within the command's limit."""
    is_free = line.syntax.engine == vllm.NAME and not line.value(vllm.SCHEDULER_FLAG)
    return is_free and is_number(value) and value <= (parse_size(line.value(flag) or "") or value)


def _given(line: CommandLine, name: str) -> Any:
    """Returns what the command says of a flag: its value, or true if it has none. A flag that it lacks is 0."""
    flag = f"--{name.replace('_', '-')}"
    if line.value(flag) == "auto":  # the engine then decides, as it does without the flag
        return 0
    return quantity(line.value(flag)) or line.switch(flag) or bool(line.mapping(flag))


def _facts(request: TuneRequest) -> dict[str, Any]:
    """Returns what a lever's `when` may name."""
    hardware, model, load = request.served.hardware, request.served.model, request.load
    objective = Fields(request.race_values.get("objective"), "objective")
    goals = " ".join(map(str, [objective.get("metric"), *objective.sequence("limits")]))
    file = load["workload"].get("file")
    first = next(read_samples(Path(str(file)).expanduser(), Counter()), None) if file else None
    return {
        **{name: 0 if hardware.is_interpreter else figure or 0 for name, figure in hardware.figures().items()},
        "gpu": not hardware.is_interpreter,
        "release": tuple(map(int, re.findall(r"\d+", request.engine_version or NEWEST)[:3])),
        "tp": request.settings.tp,
        "quantized": bool(request.settings.quantization) or model.precision not in (None, "bf16", "fp16", "fp32"),
        "moe": bool(model.moe),
        "triton_experts": any(one.family == "moe" and one.usage.used is Used.YES for one in request.requirements),
        "mla": bool(model.mla),
        "mtp": bool(request.config and any(map(TextConfig(request.config).get, MTP_FIELDS))),
        "streams": request.streams,
        "latency": any(name in goals for name in LATENCIES),
        "real": bool(first and isinstance(first.prompt, str | tuple)) and not request.has_random_weights,
    }
