"""Plans, tunes, exports and checks vLLM's LoRA files for linear layers: one for the shrink, and one for the expand."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kexp.core.errors import NoConfigError
from kexp.core.experiment import Experiment
from kexp.core.point import Config, Point
from kexp.engines import vllm
from kexp.engines.checks import CheckedTable, CompileTarget, Finding, Level, check_named_file, engine_target
from kexp.engines.lora import file
from kexp.engines.plan import DETERMINISTIC, ServedModel, TableRequirement, Usage, Used, nothing_to_tune
from kexp.engines.source import Function, Interface, Probe, find_package, shows
from kexp.engines.tuning import (
    Tuning,
    check_server_triton,
    layers_of,
    package_of,
    safe_entries,
    tuned_device_for,
    with_engine_tables,
)
from kexp.models.layers import Layers, Linear, Projection, Split, count_launches
from kexp.tables.table import Entry, Table

_OPS = "lora.ops.triton_ops"
_BATCH = (
    *("inputs", "output_tensor", "token_lora_mapping", "token_indices_sorted_by_lora_ids", "num_tokens_per_lora"),
    *("lora_token_start_loc", "lora_ids", "no_lora_flag_cpu"),
)
_ACTIVE = ("num_active_loras",)

INTERFACE = Interface(
    "vllm",
    "0.36.0",
    "0.11",
    {
        "shrink": Function((f"{_OPS}.lora_shrink_op:_lora_shrink",), (*_BATCH, "lora_a_weights", "scaling"), _ACTIVE),
        "expand": Function(
            (f"{_OPS}.lora_expand_op:_lora_expand",), (*_BATCH, "lora_b_weights", "add_inputs"), _ACTIVE
        ),
        "default": Function(
            (f"{_OPS}.utils:get_lora_op_configs",),
            ("op_type", "max_loras", "batch", "hidden_size", "rank", "num_slices"),
        ),
    },
    tables_beside="default",
    helpers=(f"{_OPS}.utils", "utils.math_utils"),
)

DUAL_STREAM = "VLLM_LORA_ENABLE_DUAL_STREAM"
HAS_DUAL_STREAM = Probe("lora/layers/base_linear.py", DUAL_STREAM)
MERGED_LAYERS_USE_IT = Probe("lora/layers/column_parallel_linear.py", r"super\(\)\.apply\(")

FOLLOW_UP = None
UNTUNED_KEYS = ("num_ctas", "max_nreg", "group_size_m")  # with one tile across the rank, the order of tiles is fixed
USUAL_SLICES = (1, 2, 3)
MOST_SLICES = 8  # vLLM raises on a slice count that the file lacks. Mamba's input projection has five.
SMALL_BATCH = 127  # up to here, vLLM's default shrink splits K further

merged = file.merged


def requirements(served: ServedModel) -> Iterator[TableRequirement]:
    if served.engine != vllm.NAME or not served.lora or not served.layers or not served.layers.linears:
        return
    if served.is_deterministic:
        yield nothing_to_tune("lora", "LoRA", "Triton", DETERMINISTIC)
        return
    lora, reason = served.lora, f"{served.release} runs all LoRA on Triton, and ships no table for it"
    if unknown := " and ".join(served.layers.unknown):
        reason += f". kexp cannot tell the shapes of its {unknown}, which get the nearest entries"
    for op in ("shrink", "expand"):
        jobs: dict[tuple[int, bool], list[Linear]] = {}
        for linear in (one for one in served.layers.linears if one.is_among(lora.targets)):
            rank, shape = _adapted(linear, op, lora.rank, served.tp if lora.fully_sharded else 1)
            overwrites = op == "expand" and _is_on_second_stream(shape, served)
            jobs.setdefault((rank, overwrites), []).append(replace(linear, shape=shape))
        for (rank, overwrites), linears in jobs.items():
            variant = {"add_inputs": False} if overwrites else {}
            which = " on a second stream" if overwrites else f" to rank {rank}"
            keys = [(len(one.shape.slices), *file.shape_keys(op, *one.shape, rank)) for one in linears]
            launches, name = count_launches(linears, keys), file.filename(op, served.device, **variant)
            kernel = {"name": f"vllm_lora_{op}", "rank": rank, "max_loras": lora.adapters, **variant}
            yield TableRequirement(
                "lora",
                f"LoRA {op}" if len(jobs) == 1 else f"LoRA {op}{which}",
                Usage(Used.YES, "Triton", reason),
                {name: vllm.user_file(name)},
                {"kernel": kernel, "cases": {"layer": list(launches)}},
                launches,
                variable=vllm.FOLDER_VARIABLE,
                hidden=vllm.hidden_files(served.device),
                is_merged=True,
            )


def _is_on_second_stream(shape: Projection, served: ServedModel) -> bool:
    if served.command.variable(DUAL_STREAM) in (None, "", "0") or not served.lora or served.lora.fully_sharded:
        return False
    package = find_package(INTERFACE, served.source)
    return shows(package, HAS_DUAL_STREAM) and (len(shape.slices) == 1 or shows(package, MERGED_LAYERS_USE_IT))


def _adapted(linear: Linear, op: str, rank: int, shards: int) -> tuple[int, Projection]:
    """Returns the rank and the shape of one half of a layer's adapter, of which full sharding leaves one shard."""
    K, slices = linear.checkpoint_shape
    if op == "shrink" and linear.split is Split.OUTPUTS:
        return max(1, rank // shards), Projection(K, slices)
    if op == "expand" and linear.split is Split.INPUTS:
        return rank, Projection(K, tuple(width // shards for width in slices))
    return rank, Projection(K, slices)


def validate(experiment: Experiment) -> None:
    package_of(experiment, INTERFACE).verify()
    layers_of(experiment)


def prepare(tuning: Tuning) -> Tuning:
    check_server_triton(package_of(tuning.experiment, INTERFACE), tuning.experiment)
    return with_engine_tables(tuning, file_names, vllm.user_file, _entries)


def file_names(experiment: Experiment, device: str) -> list[str]:
    return [_filename(experiment.values, device)]


def _filename(settings: Mapping[str, Any], device: str) -> str:
    return file.filename(settings["op"], device, settings.get("add_inputs", True))


def _entries(experiment: Experiment, tables: Sequence[Table | None]) -> Iterator[Entry]:
    (table,), values = tables, experiment.values
    assert table is not None
    for case in experiment.cases:
        K, slices = Projection.parse(case["layer"])
        k, n = file.shape_keys(values["op"], K, slices, values["rank"])
        with suppress(NoConfigError):  # the file lacks this slice count
            found = table.lookup(max_loras=values["max_loras"] + 1, slices=len(slices), m=case["M"], k=k, n=n).config
            yield Entry(case, Point({knob: value for knob, value in found.items() if knob not in UNTUNED_KEYS}))


def engine_files(table: Table, engine: str) -> dict[str, str]:
    device, settings = tuned_device_for(table, engine), table.provenance["settings"]
    op, loras = settings["op"], settings["max_loras"] + 1  # vLLM's launchers count "no adapter" as one more
    configs: dict[file.Key, Config] = {}
    for case, config in safe_entries(table):
        K, slices = Projection.parse(case["layer"])
        key = (loras, len(slices), case["M"], *file.shape_keys(op, K, slices, settings["rank"]))
        configs.setdefault(key, Point(config, num_ctas=1))
    for count in set(range(1, MOST_SLICES + 1)) - {key[1] for key in configs}:
        configs |= {(loras, count, m, file.UNTUNED, file.UNTUNED): one for m, one in _defaults(op, count).items()}
    return {_filename(settings, device): file.encode(file.completed(configs))}


def _defaults(op: str, slices: int) -> dict[int, Config]:
    """Returns what vLLM launches when it has no file, by batch size."""
    rest = {"num_warps": 4, "num_stages": 2, "num_ctas": 1}
    if op == "expand":
        return {1: Point(block_m=64, block_n=64 if slices > 1 else 128, block_k=32, **rest)}
    return {
        SMALL_BATCH: Point(block_m=32, block_n=16, block_k=256, split_k=64, **rest),
        SMALL_BATCH + 1: Point(block_m=32, block_n=16, block_k=32, split_k=8, **rest),
    }


def engine_notes(table: Table, engine: str, written: Collection[str]) -> Iterator[str]:
    if table.provenance["settings"]["op"] == "shrink":
        yield "With a shrink file, vLLM sums with atomics even in batch-invariant mode."
        if file.filename(file.MOE_OPS[0], table.provenance["device"]) not in written:
            yield "If the model has experts, tune kernel=vllm_moe_lora too: any folder changes their LoRA's tiles."


def advice(table: Table, engine: str) -> str:
    return f"{vllm.FOLDER_ADVICE} --enable-lora ...\nvLLM's log then says 'Using tuned LoRA kernel configs from ...'."


def check(checked: CheckedTable) -> Iterator[Finding]:
    if checked.layers:  # the embedding and the output head have one slice
        yield from check_file(checked, {1, *(len(one.checkpoint_shape.slices) for one in checked.layers.linears)})
        yield _check_shapes(checked.table, checked.layers)
    else:
        yield from check_file(checked, USUAL_SLICES)
    moe_file = checked.path.with_name(file.filename(file.MOE_OPS[0], checked.table.provenance["device"]))
    if checked.model and checked.model.moe and not moe_file.is_file():
        yield Finding(Level.WARN, "experts", "the folder has no MoE LoRA files, so it changes those kernels' tiles")


def check_file(checked: CheckedTable, slice_counts: Collection[int]) -> Iterator[Finding]:
    """Checks that vLLM asks for a LoRA file of this name, and finds each of these slice counts in it."""
    yield from check_named_file(checked, vllm.NAME, file.device_tag)
    op, device = checked.table.provenance["settings"]["op"], checked.table.provenance["device"]
    if checked.path.name.endswith("_EXPAND_FALSE.json") and op == "expand":
        yield Finding(Level.WARN, "name", f"vllm reads this name only with {DUAL_STREAM}")
    elif checked.path.name != file.filename(op, device):
        yield Finding(Level.FAIL, "name", f"vllm asks for {file.filename(op, device)}")
    keys = {key[:2] for key in file.by_key(checked.table)}
    missing = [
        f"{count} under max_loras={loras}"
        for loras in sorted({key[0] for key in keys})
        for count in sorted(slice_counts)
        if (loras, count) not in keys
    ]
    if missing:
        yield Finding(Level.FAIL, "slices", f"vllm raises at the first layer with these slices: {', '.join(missing)}")
    else:
        yield Finding(Level.OK, "slices", f"it has entries for {', '.join(map(str, sorted(slice_counts)))} slices")


def _check_shapes(table: Table, layers: Layers) -> Finding:
    op = table.provenance["settings"]["op"]
    width = 0 if op == "shrink" else 1  # which of `k` and `n` is the layer's width; the other is the rank
    held = {(key[1], key[3 + width]) for key in file.by_key(table)}
    untuned = [
        one.name
        for one in layers.linears
        if (len(one.checkpoint_shape.slices), file.shape_keys(op, *one.checkpoint_shape, 0)[width]) not in held
    ]
    if untuned:
        return Finding(Level.WARN, "model", f"{', '.join(dict.fromkeys(untuned))} get the entries of another shape")
    return Finding(Level.OK, "model", "it has entries for each of the model's linear layers")


def compile_target(checked: CheckedTable) -> CompileTarget | str:
    op = checked.table.provenance["settings"]["op"]
    return engine_target(checked, INTERFACE, "kexp.kernels.vllm_lora", op=op, rank=largest_rank(checked.table))


def largest_rank(table: Table) -> int:
    axis = "n" if table.provenance["settings"]["op"] == "shrink" else "k"
    return max(entry.case[axis] for entry in table.entries) or vllm.DEFAULT_LORA[0]


def compiled_part(config: Config, target: CompileTarget) -> Config:
    return Point({knob: config[knob] for knob in file.REQUIRED_KNOBS[target.values["op"]] if knob != "num_ctas"})
