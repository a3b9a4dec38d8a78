"""Whether vLLM asks for a LoRA file, finds in it every number of slices, and can launch its entries."""

from collections.abc import Iterator

from kexp.core.errors import InputError
from kexp.core.point import Config, Point
from kexp.engines import vllm
from kexp.engines.common_checks import check_named_file, target_in
from kexp.engines.findings import CheckedTable, CompileTarget, Finding, Level
from kexp.engines.loader import read_table
from kexp.engines.lora import file
from kexp.engines.lora.interface import INTERFACE
from kexp.engines.moe_lora import knobs
from kexp.engines.moe_lora.interface import INTERFACE as MOE_INTERFACE

USUAL_SLICES = (1, 2, 3)


def check(checked: CheckedTable) -> Iterator[Finding]:
    yield from check_named_file(checked, vllm.NAME, file.device_word)
    op, device = checked.table.provenance["settings"]["op"], checked.table.provenance["device"]
    if checked.path.name.endswith("_EXPAND_FALSE.json") and op == "expand":
        yield Finding(Level.WARN, "name", "vllm reads this name only with VLLM_LORA_ENABLE_DUAL_STREAM")
    elif checked.path.name != file.filename(op, device):
        yield Finding(Level.FAIL, "name", f"vllm asks for {file.filename(op, device)}")
    yield from _check_slices(checked, op)
    if op in file.MOE_OPS:
        yield _check_row_tiles(checked, device)
    elif checked.layers:
        yield _check_shapes(checked, op)
    has_experts = checked.model and checked.model.moe
    if has_experts and op not in file.MOE_OPS and not _beside(checked, file.MOE_OPS[0], device):
        yield Finding(Level.WARN, "experts", "the folder has no MoE LoRA files, so it changes those kernels' tiles")


def _beside(checked: CheckedTable, op: str, device: str) -> bool:
    return checked.path.with_name(file.filename(op, device)).is_file()


def _check_slices(checked: CheckedTable, op: str) -> Iterator[Finding]:
    if op in file.MOE_OPS:
        is_gated = not checked.model or not checked.model.moe or checked.model.moe.gated
        wanted = {2 if "w13" in op and is_gated else 1}
    else:  # the embedding and the head have one slice
        wanted = {1, *(len(one.shape.slices) for one in checked.layers.linears)} if checked.layers else {*USUAL_SLICES}
    keys = {key[:2] for key in file.by_key(checked.table)}
    missing = [
        f"{count} under max_loras={loras}"
        for loras in sorted({key[0] for key in keys})
        for count in sorted(wanted)
        if (loras, count) not in keys
    ]
    if missing:
        yield Finding(Level.FAIL, "slices", f"vllm raises at the first layer with these slices: {', '.join(missing)}")
    else:
        yield Finding(Level.OK, "slices", f"it has entries for {', '.join(map(str, sorted(wanted)))} slices")


def _check_shapes(checked: CheckedTable, op: str) -> Finding:
    assert checked.layers is not None
    place = 0 if op == "shrink" else 1  # the other key is the rank
    held = {(key[1], key[3 + place]) for key in file.by_key(checked.table)}
    untuned = [
        one.name
        for one in checked.layers.linears
        if (len(one.shape.slices), file.shape_keys(op, *one.shape, 0)[place]) not in held
    ]
    if untuned:
        return Finding(Level.WARN, "model", f"{', '.join(dict.fromkeys(untuned))} get the entries of another shape")
    return Finding(Level.OK, "model", "it has entries for each of the model's linear layers")


def _check_row_tiles(checked: CheckedTable, device: str) -> Finding:
    """The tokens are grouped once, by the first file's `block_m`, and all four kernels walk those groups."""
    for op in file.MOE_OPS:
        path = checked.path.with_name(file.filename(op, device))
        try:
            other = read_table(path)
        except InputError as error:
            return Finding(Level.FAIL, "block_m", f"the four MoE LoRA files must agree on it, and {error}")
        for case, config in checked.table.entries:
            theirs = other.lookup(**case | {"slices": other.entries[-1].case["slices"]}).config
            if knobs.row_tile(theirs) != knobs.row_tile(config):
                return Finding(
                    Level.FAIL, "block_m", f"at m={case['m']}, {path.name} has another, which vllm needs equal"
                )
    return Finding(Level.OK, "block_m", "the four MoE LoRA files agree on it")


def compile_target(checked: CheckedTable) -> CompileTarget | str:
    op, keys = checked.table.provenance["settings"]["op"], file.by_key(checked.table)
    rank = max(key[4 if op == "shrink" else 3] for key in keys) or vllm.DEFAULT_LORA[0]
    if op in file.MOE_OPS:
        return target_in(checked, MOE_INTERFACE, "kexp.kernels.vllm_moe_lora", op=op.rpartition("_")[2], rank=rank)
    return target_in(checked, INTERFACE, "kexp.kernels.vllm_lora", op=op, rank=rank)


def compiled_part(config: Config, target: CompileTarget) -> Config:
    if target.kernel.endswith("moe_lora"):
        return knobs.from_entries({target.values["op"]: config})
    return Point({knob: config[knob] for knob in file.REQUIRED_KNOBS[target.values["op"]] if knob != "num_ctas"})
