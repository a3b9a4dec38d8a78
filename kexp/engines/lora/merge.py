"""Laying new entries over a LoRA file so that every lookup still finds an entry of its own shape.

vLLM takes the nearest `m` before it looks at the shape, so under each `m` the file needs every shape.
"""

from collections.abc import Mapping
from pathlib import Path

from kexp.core.files import parse_json
from kexp.core.point import Config
from kexp.engines.lora import file
from kexp.engines.lora.file import Key

UNTUNED = 0  # the `k` and `n` of the default entries that stand in for a number of slices that no tuned layer has


def merged(path: Path, earlier: str, text: str) -> str:
    old, new = (file.by_key(file.decode(_object(one, path), path)) for one in (earlier, text))
    old_shapes, new_shapes = _by_shape(old), _by_shape(new)
    shapes = old_shapes | new_shapes
    tuned = {(loras, slices) for loras, slices, k, *_ in shapes if k != UNTUNED}
    return file.encode(
        _at_every_size({key: rows for key, rows in shapes.items() if key[2] != UNTUNED or key[:2] not in tuned})
    )


def complete(configs: Mapping[Key, Config]) -> dict[Key, Config]:
    return _at_every_size(_by_shape(configs))


def _object(text: str, path: Path) -> dict[str, object]:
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
        for m in {m for key, theirs in shapes.items() if key[:2] == (loras, slices) for m in theirs}:
            configs[(loras, slices, m, *shape)] = rows[min(sorted(rows), key=lambda own: abs(own - m))]
    return configs
