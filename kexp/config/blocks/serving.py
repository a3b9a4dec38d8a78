"""The `engine:`, `workload:` and `objective:` blocks of a serving experiment."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kexp.bench.serving.command import PLACEHOLDERS, given_value, lacks_tokenizer, lacks_weights, own_line
from kexp.bench.serving.requests import FIRST_ID, SALT, make_requests
from kexp.core import events, secrets
from kexp.core.constraints import Constraint
from kexp.core.errors import InputError, NotApplicableError, near_miss, suggest
from kexp.core.experiment import Experiment
from kexp.core.fields import Fields
from kexp.core.point import Point, distinct, point, without_none
from kexp.core.serving import (
    CHECK_METRICS,
    LOADS,
    MAX_RATE,
    METRICS,
    CheckSettings,
    Dummy,
    Engine,
    KnobRule,
    Objective,
    Serving,
    Workload,
)
from kexp.core.space import Space
from kexp.engines import servers
from kexp.engines.registry import SCORINGS
from kexp.models.hf_config import TextConfig
from kexp.models.hub import GGUF, fetch

ENGINE_KEYS = (
    *("name", "command", "args", "env", "venv", "needs", "ready", "request", "exact", "salt", "prompts", "chat"),
    *("knobs", "space", "constraints", "dummy", "shares_gpu", "scoring", "levers"),
    *("starts_at_once", "spread", "live_options"),
)
MAX_SAMPLED = 10_000  # configs, to find which of the engine's constraints bind
NATURAL_LEN = 512  # the default limit on a reply that stops by itself
OWN_FIELDS = {  # the fields of a request that kexp must set itself
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "that is workload.output_len"),
    "ignore_eos": "that is workload.ignore_eos",
    "model": "that is workload.models",
    "n": "each request is timed as one stream",
    "stream": "each request is timed as one stream",
}
WORKLOAD_KEYS = tuple(Workload.__annotations__)


def parse_serving(root: Fields) -> Serving | None:
    """Parses a serving experiment. Returns None for one with no workload."""
    if root.get("workload") is None:
        return None
    if root.get("kernel") or root.get("replay"):
        raise InputError("a workload is sent to a server, so it goes with neither kernel= nor replay=", key="workload")
    engine, source = _engine(root.section("engine", ENGINE_KEYS)), root.section("model").text("config")
    if source is None and any("{model}" in word for word in engine.command):
        raise InputError(f"engine={engine.name} needs a model. Add model.config=PATH, or a Hugging Face id.")
    if source and (path := Path(source).expanduser()).exists():
        source = str((path.parent if path.name == "config.json" else path).absolute())
    asks_for_dummy = bool(engine.dummy.weights) and own_line(engine).has(*engine.dummy.weights)
    has_random_weights = asks_for_dummy or (_needs_dummy(engine, engine.dummy.weights) and lacks_weights(source))
    has_stub_tokenizer, vocab_size = _needs_dummy(engine, engine.dummy.tokenizer) and lacks_tokenizer(source), 0
    if has_stub_tokenizer:
        vocab_size = TextConfig(fetch(str(source))[1]).required("vocab_size", ", and the model has no tokenizer")
    can_stop = not (has_random_weights or engine.request.get("ignore_eos"))
    workload = _workload(root.section("workload", WORKLOAD_KEYS), can_stop, engine.has_chat and not has_stub_tokenizer)
    serving = Serving(
        engine,
        source,
        workload,
        parse_objective(root),
        has_random_weights,
        has_stub_tokenizer,
        vocab_size,
        _check(root),
    )
    is_timed = make_requests(serving.workload, engine.takes_tokens, 0)[0].arrival_s is not None
    if root.section("cases").get("speed") is not None and (not is_timed or root.section("cases").get("rate")):
        raise InputError(
            "cases.speed scales a trace's timestamps, so it needs such a file, and no cases.rate", key="cases.speed"
        )
    return serving


def serving_space(space: Space, serving: Serving, root: Fields, tp: int) -> Space:
    """Checks the space against the engine's knobs, and adds the engine's constraints and the incumbent.

    Unless the space names an incumbent, that has the values of the user's own command, and else each knob's first.
    """
    engine = serving.engine
    for name, values in space.knobs.items():
        _check_knob(engine, name, values)
    if "tp" in engine.knobs and "tp" not in space.knobs:
        own = given_value(engine, "tp") or tp
        if tp not in (1, own):
            raise InputError(f"model.tp is {tp}, and the server's own flags say {own}. Drop one.", key="model.tp")
        space = replace(space, grids=tuple({**grid, "tp": (own,)} for grid in space.grids))
    space = _with_first(space, without_none({name: given_value(engine, name) for name in space.knobs}))
    clashes = (_for_space(str(text), space, serving) for text in root.section("engine").sequence("constraints"))
    configs = list(map(space.at, range(min(space.size, MAX_SAMPLED))))
    binding = (clash for clash in clashes if not all(clash.holds(dict.fromkeys(space.knobs) | one) for one in configs))
    space = replace(space, constraints=(*space.constraints, *binding))
    return replace(space, default=Point(space.at(0) | (space.default or {})))


def _with_first(space: Space, firsts: Mapping[str, Any]) -> Space:
    """Makes each of these its knob's first value. The knob that picks a branch keeps its own."""
    grids = (
        {
            name: distinct([firsts[name], *values]) if name in firsts and name != space.selector else values
            for name, values in grid.items()
        }
        for grid in space.grids
    )
    return replace(space, grids=tuple(grids))


def _check_knob(engine: Engine, name: str, values: Sequence[object]) -> None:
    key = f"space.knobs.{name}"
    if name not in engine.knobs:
        raise InputError(f"{key}: engine={engine.name} has no such knob. {suggest(name, engine.knobs)}", key=key)
    rule = engine.knobs[name]
    for value in (value for value in values if value is not None):
        if rule.flags and str(value).lower() not in rule.flags:
            raise InputError(f"{key}: engine={engine.name} has no '{value}'. {suggest(value, rule.flags)}", key=key)
        if rule.loaded and not Path(str(value)).expanduser().exists():
            raise InputError(f"{key}: there is no {value}", key=key)


def _for_space(text: str, space: Space, serving: Serving) -> Constraint:
    """Returns an engine's constraint, with a value in the place of each name that the space does not have."""

    def value(found: re.Match[str]) -> str:
        if (name := found[0]) == "model_length":
            is_readable = serving.model and not serving.model.endswith(GGUF)
            return str((is_readable and TextConfig(fetch(str(serving.model))[1]).size("max_position_embeddings")) or 0)
        if name in space.knobs or name not in serving.engine.knobs:
            return name
        return repr(given_value(serving.engine, name))

    return Constraint(re.sub(r"\b[a-z_]+\b", value, text))


def _needs_dummy(engine: Engine, flags: tuple[str, ...]) -> bool:
    """Whether the engine has such flags, and the user has not given the first of them to say what to load."""
    return bool(flags) and own_line(engine).values(flags[0]) is None


def check_serving(experiment: Experiment, root: Fields) -> None:
    assert experiment.serving is not None
    for case in experiment.cases:
        loads = Fields(case, "cases", LOADS)
        loads.integer("concurrency"), loads.number("speed")
        if experiment.serving.objective.metric != MAX_RATE:
            if isinstance(case.get("rate"), str):
                raise loads.refuse("rate", "a number above 0, or max")
            loads.number("rate")
    engine, module = experiment.serving.engine, root.section("engine").text("needs")
    _refuse_secret_values(engine, experiment.space.knobs)
    if (line := own_line(engine)).syntax.engine:
        servers.require_startable(line)
        if replaced := servers.other_address(line):
            events.note(f"kexp starts each server on a free loopback port, and so leaves out {', '.join(replaced)}.")
    if not root.flag("dry_run") and not _is_installed(engine, module):
        where = (
            f"in {engine.venv}" if engine.venv else "here. If it is in another environment, name that as engine.venv"
        )
        raise NotApplicableError(
            f"engine={engine.name} needs {module or engine.command[0]}, which is not installed {where}"
        )


def _refuse_secret_values(engine: Engine, knobs: Mapping[str, Sequence[Any]]) -> None:
    implied = (item for rule in engine.knobs.values() for own in rule.implies.values() for item in own.items())
    listed = ((name, value) for name, values in knobs.items() for value in values)
    for name, value in (*implied, *listed):
        if (rule := engine.knobs.get(name)) and secrets.is_secret(rule.env or rule.flag or "", str(value)):
            raise InputError(
                f"the knob {name} sets {rule.env or rule.flag}, and every record has its values. "
                "Give a secret as ${oc.env:NAME}, or put it into engine.env or engine.args."
            )


def _is_installed(engine: Engine, module: str | None) -> bool:
    """Looks for the engine's module or program. An editable install elsewhere shows only in its metadata."""
    if module:
        return any(Path(engine.venv).glob(f"lib/*/site-packages/{module}*")) if engine.venv else bool(find_spec(module))
    return "{" in engine.command[0] or bool(shutil.which(engine.command[0], path=engine.venv and f"{engine.venv}/bin"))


def _engine(fields: Fields) -> Engine:
    if not isinstance(command := fields.get("command"), list) or not command:
        if command is None:
            raise InputError(
                "a workload needs a server. Add engine=transformers, vllm, sglang, llamacpp or trtllm, or a command."
            )
        raise fields.refuse("command", "a list of words, since no shell splits it")
    for word in command:
        if isinstance(word, dict | list):
            raise InputError(
                f'engine.command has {word} for a word. Put a placeholder in quotes: "{{port}}".', key="engine.command"
            )
        for name in re.findall(r"\{(\w+)\}", str(word)):
            if name not in PLACEHOLDERS and (meant := near_miss(name, PLACEHOLDERS)):
                raise InputError(
                    f"engine.command has the unknown placeholder {{{name}}}. Did you mean {{{meant}}}?",
                    key="engine.command",
                )
    if not (ready := fields.text("ready") or "/health").startswith("/"):
        raise fields.refuse("ready", "a path, such as /health")
    if isinstance(fields.get("args"), str) and " " in str(fields.get("args")):
        raise fields.refuse("args", "a list of words, since no shell splits it")
    venv = Path(text).expanduser().absolute() if (text := fields.text("venv")) else None
    if venv and not (venv / "bin").is_dir():
        raise InputError(f"engine.venv: {venv} has no bin folder, so it is no environment", key="engine.venv")
    knobs, dummy = fields.section("knobs"), fields.section("dummy", Dummy.__annotations__)
    return Engine(
        fields.text("name") or Path(str(command[0])).name,
        tuple(map(str, command)),
        ready,
        {name: _rule(knobs.section(name, KnobRule.__annotations__)) for name in knobs.values},
        env=point(fields.section("env").values),
        request=point(fields.section("request").values),
        exact=point(fields.section("exact").values),
        salt=fields.text("salt"),
        takes_tokens=fields.choice("prompts", ("tokens", "text")) == "tokens",
        has_chat=fields.flag("chat"),
        scoring=fields.text("scoring") and fields.choice("scoring", SCORINGS),
        args=_arguments(fields, "args"),
        venv=str(venv) if venv else None,
        dummy=Dummy(_arguments(dummy, "weights"), point(dummy.section("env").values), _arguments(dummy, "tokenizer")),
        shares_gpu=fields.flag("shares_gpu"),
        starts_at_once=fields.integer("starts_at_once") or 1,
        spread=fields.integer("spread") or 1,
        live_options=fields.flag("live_options"),
    )


def _arguments(fields: Fields, key: str) -> tuple[str, ...]:
    """Returns a list of arguments, in which a mapping stands for its JSON, as some flags take."""
    return tuple(word if isinstance(word, str) else json.dumps(word) for word in fields.sequence(key))


def _rule(fields: Fields) -> KnobRule:
    if not any(map(fields.get, ("flag", "flags", "env", "option"))):
        raise InputError(f"{fields.path} needs a flag, flags, env or option", key=fields.path)
    flags, values, implies = fields.section("flags"), fields.section("values").values, fields.section("implies")
    return KnobRule(
        fields.text("flag"),
        point({value.lower(): flags.sequence(value) for value in flags.values}),
        fields.text("env"),
        fields.text("option"),
        point({value.lower(): own for value, own in values.items()}),
        fields.text("loaded"),
        point({value.lower(): implies.section(value).values for value in implies.values}),
        fields.get("default"),
        fields.number("lossy"),
    )


def _workload(fields: Fields, can_stop: bool, has_chat: bool) -> Workload:
    """`can_stop` and `has_chat` say whether the server can end a reply by itself, and apply a chat template."""
    file, warmup = fields.text("file"), fields.integer("warmup", least=0)
    endpoint = fields.choice("endpoint", ("auto", "chat", "completions"))
    ignore_eos = None if fields.get("ignore_eos") is None and can_stop else fields.flag("ignore_eos", default=True)
    sampling = fields.section("sampling").values
    if taken := sampling.keys() & OWN_FIELDS.keys():
        key = min(taken)
        raise InputError(f"workload.sampling cannot set {key}: {OWN_FIELDS[key]}", key=f"workload.sampling.{key}")
    workload = Workload(
        file and str(Path(file).expanduser().absolute()),
        fields.integer("samples"),
        _span(fields, "input_len", 512, least=SALT + 1),
        _span(fields, "output_len", NATURAL_LEN if file and not ignore_eos else 128, least=1),
        fields.integer("shared_prefix", least=0) or 0,
        fields.integer("vocab_size", least=10 * FIRST_ID) or 1000,
        8 if warmup is None else warmup,
        fields.number("memory_interval_s") or 1.0,
        tuple(map(str, fields.sequence("models"))),
        fields.integer("max_len"),
        "completions" if endpoint == "auto" and not has_chat else endpoint,
        ignore_eos,
        point(sampling),
        fields.integer("turns"),
        fields.integer("warmup_len", least=0) or 0,
    )
    if workload.shared_prefix > workload.input_len[0] and not file:
        raise fields.refuse("shared_prefix", f"at most the input length, {workload.input_len[0]}, of which it is part")
    return workload


def _span(fields: Fields, key: str, default: int, least: int) -> tuple[int, int]:
    ends = [Fields({key: end}, fields.path).integer(key, least) or default for end in fields.sequence(key)] or [default]
    if len(ends) > 2 or ends != sorted(ends):
        raise fields.refuse(key, "a length, or [least, most]")
    return ends[0], ends[-1]


def _check(root: Fields) -> CheckSettings:
    fields, default = root.section("check"), CheckSettings()
    if isinstance(fields.get("task"), str) and " " in str(fields.get("task")):
        raise fields.refuse("task", "a list of words, since no shell splits it")
    prompts = fields.integer("prompts", least=0)
    return CheckSettings(
        default.prompts if prompts is None else prompts,
        fields.number("seconds") or default.seconds,
        fields.integer("max_len"),
        _arguments(fields, "task"),
    )


def parse_objective(root: Fields) -> Objective:
    fields = root.section("objective", ("metric", "limits"))
    limits = tuple(Constraint(str(text)) for text in fields.sequence("limits"))
    _refuse_itl(fields.text("metric") or "", "objective.metric")
    for limit in limits:
        for name in limit.names - {*METRICS, *CHECK_METRICS}:
            _refuse_itl(name, "objective.limits")
            raise InputError(
                f"objective.limits: '{name}' is no metric. {suggest(name, METRICS + CHECK_METRICS)}",
                key="objective.limits",
            )
    metric = fields.choice("metric", ("tokens_per_s", *(m for m in METRICS if m != "tokens_per_s"), MAX_RATE))
    cases, highest = root.section("cases"), Objective(MAX_RATE, limits)
    if "max" not in cases.sequence("rate"):
        if metric == MAX_RATE:
            raise InputError(f"objective.metric={MAX_RATE} needs cases.rate=max", key="objective.metric")
        return Objective(metric, limits)
    if len(cases.sequence("rate")) > 1:
        raise cases.refuse("rate", "either numbers or max, since max ranks the configs by another metric")
    if not metric.endswith("_per_s"):
        raise fields.refuse("metric", "left out with cases.rate=max, which ranks the configs by their highest rate")
    if not highest.latency_limits:
        raise InputError(
            "cases.rate=max is the highest rate within a limit on latency, and there is none. "
            "Add one, as in 'objective.limits=[ttft_p99_ms < 1000, token_gap_p99_ms < 50]'.",
            key="cases.rate",
        )
    return highest


def _refuse_itl(metric: str, key: str) -> None:
    """Tools disagree on what ITL is, and a limit on the one would pass servers that break the other."""
    if metric.startswith("itl_"):
        statistic = metric.removeprefix("itl_")
        raise InputError(
            f"{key}: '{metric}' is ambiguous. Use token_gap_{statistic} for the gaps between chunks, which vLLM calls "
            f"ITL, or tpot_{statistic} for each request's mean time per token, which is what '{metric}' used to be.",
            key=key,
        )
