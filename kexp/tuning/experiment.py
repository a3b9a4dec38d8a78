"""The serving experiment in which the search and the race start the user's server."""

import math
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from kexp.bench.serving.command import lacks_weights
from kexp.core.fields import Fields, as_number
from kexp.core.files import read_json
from kexp.core.point import is_number
from kexp.core.processes import usable_cores
from kexp.engines import servers, vllm
from kexp.engines.command_line import CommandLine, parse_size
from kexp.engines.plan import TableRequirement
from kexp.engines.registry import engine_module
from kexp.hardware.detect import visible_gpus
from kexp.models.hf_config import TextConfig, is_mistral_params
from kexp.models.hf_layers import read_layers
from kexp.models.hub import CONFIG, MISTRAL_CONFIG, SIDE_FILE, config_file, side_file
from kexp.profiles.derive import serving_bytes
from kexp.tuning.levers import Move
from kexp.tuning.request import LENGTHS, TuneRequest
from kexp.tuning.script import Edit, edited
from kexp.tuning.stubs import write_adapter

TODAY = "today"  # the value of a knob that leaves the command as it is
IMPLIED = "implied_"  # opens the knob of a variable or a live limit, since a lever may be named after either
LIMITS = {"max_length": 4096, "max_requests": 128}  # so that the cache needs little memory, and a start few graphs
SHARE, ROOM_GB = 0.4, 14  # two servers stay up together if this share holds the weights and so much else
MEMORY_FLAG, CACHE_FLAG = "--gpu-memory-utilization", "--kv-cache-memory-bytes"
WHOLE_GPU = 0.9  # a server with a smaller share has been limited on purpose
WORKING_GB, START_CORES, START_HOST_GB = 8, 3, 16  # for each server: five 8B ones start together on an H200's host
FILE_TOKENS, CACHE_SLACK = 4096, 1.25  # a request of a file's is taken to be so long; a draft needs cache too


def serving_experiment(
    request: TuneRequest, folder: Path, moves: Sequence[Move], requirements: Sequence[TableRequirement]
) -> tuple[dict[str, Any], list[str]]:
    """Returns an experiment with a knob for each lever, and what is random in it. Stubs are written to the folder."""
    served, workload = request.served, dict(request.load["workload"])
    workload.pop("file", None)  # its override gives it, from the working directory
    line, random = edited(_raced_line(request), sharing_limits(request)), []
    model = (
        request.model_block.get("config") if request.is_own_command else str(_model_folder(request, folder / "model"))
    )
    if lacks_weights(model) or request.has_random_weights:
        random.append("weights")
    if served.lora and not workload.get("models"):
        engine, names = engine_module(request.engine), list(request.settings.adapters)
        if not names or any(map(lacks_weights, request.settings.adapters.values())):
            names, random = [f"adapter{number}" for number in range(served.lora.adapters)], [*random, "adapters"]
            _write_adapter(request, folder / "adapter", requirements)
            line = line.with_flags(*engine.adapter_flags(names, folder / "adapter"))
        workload["models"] = list(map(engine.adapter_model, names))
    knobs: dict[str, Any] = {}
    for move in moves:
        rule = knobs.setdefault(move.knob, {"flags": {TODAY: []}})
        rule["flags"][str(move.value)] = [] if move.limits else list(move.edit.flags)
        if implied := move.limits or move.edit.variables:
            rule.setdefault("implies", {})[str(move.value)] = {IMPLIED + name: implied[name] for name in implied}
        if move.lossy:
            rule["lossy"] = max(move.lossy, rule.get("lossy", 0))
    settable = {IMPLIED + name: {"env": name} for move in moves for name in move.edit.variables}
    block: dict[str, Any] = {"name": request.engine, "knobs": knobs | settable}
    if limits := {IMPLIED + name: {"option": name} for move in moves for name in move.limits}:
        flags, variables = vllm.live_hook(line.variable("PYTHONPATH"), "{options}")
        line = line.with_flags(*flags).with_variables(variables)
        block |= {"knobs": block["knobs"] | limits, "live_options": True}
    block |= {"command": line.argv, "env": dict(line.variables)}
    venv = next((str(path) for path in (served.source or Path()).parents if (path / "pyvenv.cfg").exists()), None)
    experiment = {
        "hardware": "cpu" if served.hardware.is_interpreter else request.hardware,
        "engine": block | ({"needs": None} if request.is_own_command else {"venv": venv}),
        **({"model": {"config": model, "name": served.model.name, "tp": request.settings.tp}} if model else {}),
        "workload": workload,
        "cases": request.load["cases"],
        "space": {"knobs": {knob: list(rule["flags"]) for knob, rule in knobs.items()}},
    }
    return experiment, random


def _raced_line(request: TuneRequest) -> CommandLine:
    """Returns the user's own command. The short form has none, so its flags go after the shipped command."""
    if request.is_own_command:
        return request.line
    flags = request.line.argv[len(engine_module(request.engine).LAUNCH) + 1 :]
    shipped = request.groups.content("engine", request.engine)["command"]
    return servers.read_command([*shipped, *flags], request.line.variables)


def _write_adapter(request: TuneRequest, folder: Path, requirements: Sequence[TableRequirement]) -> None:
    lora, whole = request.served.lora, replace(request.served.model, tp=1, ep=1)
    assert lora and request.config
    layers = read_layers(request.config, whole)
    layers = replace(layers, linears=tuple(one for one in layers.linears if one.is_among(lora.targets)))
    with_experts = any(one.adapts_experts for one in requirements)
    write_adapter(folder, whole, layers, lora.expert_rank or lora.rank, with_experts)


def _model_folder(request: TuneRequest, own: Path) -> Path:
    """Returns the model's folder if that has weights, or else one with only its config, which gets random ones."""
    if (file := config_file(request.settings.model)).name in (CONFIG, MISTRAL_CONFIG) and not lacks_weights(
        str(file.parent)
    ):
        return file.parent.absolute()
    own.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, own / (MISTRAL_CONFIG if is_mistral_params(read_json(file)) else CONFIG))
    if side_file(file).exists():
        shutil.copyfile(side_file(file), own / SIDE_FILE)
    return own


def side_by_side(request: TuneRequest, moves: Sequence[Move]) -> tuple[int, list[Edit]] | None:
    """Returns how many vLLM servers can start at once, if several fit one GPU, and any flags that they then need.

    Each needs a fixed cache, since vLLM cannot tell what is free while others take memory. Unless the command has one,
    they get one that holds the whole load.
    """
    served, line = request.served, request.line
    model, fraction = served.model, as_number(line.value(MEMORY_FLAG))
    is_about_memory = "memory" in str(request.race_values.get("objective"))
    is_about_memory |= any({MEMORY_FLAG, CACHE_FLAG} & set(move.edit.flags) for move in moves)
    if request.engine != vllm.NAME or served.hardware.is_interpreter or servers.gpu_count(line) != 1 or is_about_memory:
        return None
    if not (re.search(r"\d", model.precision or "bf16") and model.size):  # `awq`, say, names no number of bits
        return None
    size = partial(serving_bytes, replace(model, precision=model.precision or "bf16"), model.size)
    own_cache, is_limited = parse_size(line.value(CACHE_FLAG) or ""), is_number(fraction) and fraction < WHOLE_GPU
    if is_limited != bool(own_cache):  # kexp adds both flags or neither, and overrides none of the user's
        return None
    if not (cache := own_cache or int(size(_cached_tokens(request)) - size(0))):
        return None
    memory_gb, sets = served.hardware.memory_gb or 0, gpu_sets(request)
    each_gb = max((size(0) + cache) / 2**30 + WORKING_GB, fraction * memory_gb if is_limited else 0)
    host_gb = psutil.virtual_memory().total / 2**30
    count = int(min(sets * (WHOLE_GPU * memory_gb // each_gb), usable_cores() / START_CORES, host_gb / START_HOST_GB))
    flags = (MEMORY_FLAG, "0.05", CACHE_FLAG, str(cache))  # the share then need only be free
    return (count, [] if own_cache else [Edit(f"{count} then start at once", flags)]) if count > sets else None


def _cached_tokens(request: TuneRequest) -> int:
    """Returns how many tokens a cache must hold for the load, or 0 where tokens do not tell its size."""
    layers, workload = request.served.layers, Fields(request.load["workload"], "workload")
    if not (layers and request.config) or layers.mamba or layers.linear_attentions or layers.unknown:
        return 0
    stated = parse_size(request.line.value("--max-model-len") or "")
    longest = stated or TextConfig(request.config).size("max_position_embeddings") or 0
    lengths = [max(filter(is_number, workload.sequence(key)), default=0) for key in LENGTHS]
    each = workload.integer("max_len") or (FILE_TOKENS if workload.get("file") else sum(lengths))
    return math.ceil(CACHE_SLACK * max(longest, request.streams * each))


def gpu_sets(request: TuneRequest) -> int:
    """Returns how many servers can each have GPUs of their own, of those that `parallel=` allows."""
    allowed, each = request.overrides.value("parallel") or "1", servers.gpu_count(request.line)
    alike = sum(gpu.name == request.served.hardware.device_name for gpu in visible_gpus())
    most = min(alike // each if each else 1, usable_cores() // START_CORES)
    return max(1, min(most, int(allowed)) if allowed.isdecimal() else most)


def sharing_limits(request: TuneRequest) -> list[Edit]:
    """Returns the limits that let two servers of the short form share a GPU. A user's own command is left as it is."""
    if request.is_own_command:
        return []
    assert request.config is not None
    engine, line, model = request.groups.content("engine", request.engine), request.line, request.served.model
    flags = {knob: rule.get("flag") for knob, rule in engine["knobs"].items()}
    longest = TextConfig(request.config).size("max_position_embeddings") or LIMITS["max_length"]
    limits = LIMITS | {"max_length": min(LIMITS["max_length"], longest)}
    edits = [
        Edit("it keeps the cache small and the start short", (flags[knob], str(value)))
        for knob, value in limits.items()
        if line.value(flags[knob]) is None
    ]
    length = parse_size(line.value(flags["max_length"]) or "") or limits.get("max_length") or longest
    memory_gb, has_fixed_cache = request.served.hardware.memory_gb, line.value("--kv-cache-memory-bytes")
    if not (engine.get("shares_gpu") and model.size and memory_gb) or has_fixed_cache:
        return edits
    needed_gb = (
        serving_bytes(replace(model, tp=request.settings.tp, precision=model.precision or "bf16"), model.size, length)
        / 2**30
        + ROOM_GB
    )
    if needed_gb <= SHARE * memory_gb and line.value(flags["memory_fraction"]) is None:
        edits.append(Edit("two servers then fit on one GPU, and take turns", (flags["memory_fraction"], str(SHARE))))
    return edits
