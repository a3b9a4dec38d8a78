"""vLLM's LoRA files. One file serves every model on a GPU, since the shapes are nested keys of its body."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kexp.core.errors import InputError
from kexp.core.files import parse_json
from kexp.core.point import Config, Point
from kexp.engines.keyed import checked_entry, whole_key
from kexp.tables.table import Entry, Rule, Table

Key = tuple[int, ...]
AXES = ("max_loras", "slices", "m", "k", "n")
MOE_AXES = (*AXES, "i")
MOE_OPS = tuple(f"fused_moe_lora_{gemm}_{op}" for gemm in ("w13", "w2") for op in ("shrink", "expand"))
NAME = re.compile(
    r"(?P<device>.+?)_(?P<op>(?:FUSED_MOE_LORA_W(?:13|2)_)?(?:SHRINK|EXPAND))(?P<adds>_TRUE|_FALSE)?\.json"
)
UNTUNED = 0  # the `k` and `n` of the default entries for a slice count that no tuned layer has
TILE = ("block_m", "block_n", "block_k")
# The MoE launcher has a default for every knob, so it requires none.
REQUIRED_KNOBS = {
    "shrink": (*TILE, "split_k", "num_warps", "num_stages", "num_ctas"),
    "expand": (*TILE, "num_warps", "num_stages", "num_ctas"),
}


def device_tag(device_name: str) -> str:
    return device_name.replace(" ", "_").replace("-", "_")


def filename(op: str, device_name: str, add_inputs: bool = True) -> str:
    """Names the file. An expand adds to the layer's output, except on a second stream, where it has its own."""
    variant = f"{op}_{add_inputs}" if op == "expand" else op
    return f"{device_tag(device_name)}_{variant.upper()}.json"


def is_named(filename: str) -> bool:
    return NAME.fullmatch(filename) is not None


def encode(configs: Mapping[Key, Config]) -> str:
    body: dict[str, Any] = {}
    for *levels, last in sorted(configs):
        inner = body
        for key in levels:
            inner = inner.setdefault(str(key), {})
        inner[str(last)] = configs[(*levels, last)]
    return json.dumps(body, indent=1) + "\n"


def decode(content: Mapping[str, Any], path: Path) -> Table:
    name = NAME.fullmatch(path.name)
    assert name is not None
    op = name["op"].lower()
    axes = MOE_AXES if op in MOE_OPS else AXES

    def entries(level: object, keys: Key) -> Iterator[Entry]:
        where = "/".join(map(str, keys))
        if len(keys) == len(axes):
            config = checked_entry(level, path, where, REQUIRED_KNOBS.get(op, ()))
            yield Entry(Point(zip(axes, keys, strict=True)), config)
        elif not isinstance(level, dict) or not level:
            raise InputError(f"{path} must nest {', '.join(axes)}, and {where or 'its top'} has no {axes[len(keys)]}")
        else:
            for key, inner in level.items():
                yield from entries(inner, (*keys, whole_key(key, path, axes[len(keys)])))

    rules = {axis: Rule.EXACT if axis == "slices" else Rule.FIRST_NEAREST for axis in axes}
    provenance = {"device": name["device"], "settings": {"op": op}}
    family = "moe_lora" if op in MOE_OPS else "lora"
    return Table(str(path), rules, list(entries(content, ())), provenance=provenance, family=family)


def by_key(table: Table) -> dict[Key, Config]:
    return {tuple(case.values()): config for case, config in table.entries}


def shape_keys(op: str, K: int, slices: tuple[int, ...], rank: int) -> tuple[int, int]:
    """Returns the `k` and `n` under which vLLM looks for a linear layer."""
    return (K, rank) if op == "shrink" else (rank, max(slices))


def merged(path: Path, earlier: str, text: str) -> str:
    """Merges new entries into a file's earlier text. They replace the entries of their own shapes, and no others."""
    old, new = (_by_shape(by_key(decode(_json_object(one, path), path))) for one in (earlier, text))
    shapes = old | new
    tuned = {(loras, slices) for loras, slices, k, *_ in shapes if k != UNTUNED}
    kept = {key: rows for key, rows in shapes.items() if key[2] != UNTUNED or key[:2] not in tuned}
    return encode(_at_every_size(kept))


def completed(configs: Mapping[Key, Config]) -> dict[Key, Config]:
    """Gives every shape an entry under every `m`, since vLLM takes the nearest `m` before it looks at the shape."""
    return _at_every_size(_by_shape(configs))


def _json_object(text: str, path: Path) -> dict[str, object]:
    content = parse_json(text, path)
    return content if isinstance(content, dict) else {}


def _by_shape(configs: Mapping[Key, Config]) -> dict[Key, dict[int, Config]]:
    shapes: dict[Key, dict[int, Config]] = {}
    for (loras, slices, m, *shape), config in configs.items():
        shapes.setdefault((loras, slices, *shape), {})[m] = config
    return shapes


def _at_every_size(shapes: Mapping[Key, Mapping[int, Config]]) -> dict[Key, Config]:
    configs = {}
    for (loras, slices, *shape), rows in shapes.items():
        for m in {m for key, others in shapes.items() if key[:2] == (loras, slices) for m in others}:
            configs[(loras, slices, m, *shape)] = rows[min(sorted(rows), key=lambda own: abs(own - m))]
    return configs
