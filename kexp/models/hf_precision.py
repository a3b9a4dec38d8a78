"""The precision of a checkpoint's weights, from its `quantization_config`."""

from typing import Any

from kexp.core.errors import InputError
from kexp.core.fields import Fields
from kexp.models.model import parse_block_shape

Scheme = tuple[str, tuple[int, int] | None]

# Each of these runs through other code than `fp8`, which has 8-bit activations and a scale a tensor or a block.
PER_CHANNEL, WEIGHTS_ONLY = "fp8_per_channel", "fp8_w8a16"


def precision_keys(content: object) -> dict[str, Any]:
    """`precision` and `block_shape`, or nothing for weights in the model's dtype."""
    if not content:
        return {}
    fields = Fields(content, "quantization_config")
    groups = fields.section("config_groups")
    by_group = groups.values and not fields.text("quant_algo")
    schemes = {_group(groups.section(name), fields) for name in groups.values} if by_group else {_method(fields)}
    if len(shapes := {shape for _, shape in schemes if shape}) > 1:
        raise InputError(f"the block shape is ambiguous: {groups.path} has {' and '.join(map(str, sorted(shapes)))}")
    precision = "+".join(sorted({name for name, _ in schemes}))
    return {"precision": precision, **({"block_shape": list(shapes.pop())} if shapes else {})}


def _method(fields: Fields) -> Scheme:
    if not (method := (fields.text("quant_algo") or fields.text("quant_method") or "").lower()):
        raise InputError(f"{fields.name('quant_method')} is missing, so the weights' precision is unknown")
    if bits := fields.integer("bits") or fields.integer("w_bit"):
        return f"int{bits}", None
    if method == "bitsandbytes":
        return "int8" if fields.flag("load_in_8bit") else "nf4", None
    return PER_CHANNEL if method == "fbgemm_fp8" else method, parse_block_shape(fields, "weight_block_size")


def _group(group: Fields, whole: Fields) -> Scheme:
    """One group of the compressed-tensors format."""
    weights = group.section("weights")
    weights.require("num_bits")
    name = f"{'fp' if weights.text('type') == 'float' else 'int'}{weights.integer('num_bits')}"
    packing = (group.text("format") or whole.text("format") or "").partition("-")[0]
    if packing.endswith(name):  # mxfp4, nvfp4
        return packing, None
    if name == "fp8" and "input_activations" in group.values and not group.get("input_activations"):
        return WEIGHTS_ONLY, None
    if name == "fp8" and weights.text("strategy") == "channel":
        return PER_CHANNEL, None
    return name, parse_block_shape(weights, "block_structure") or parse_block_shape(whole, "weight_block_size")
