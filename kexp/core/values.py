"""The values of one knob or case axis, as YAML gives them: a list, a lone value or a range."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from kexp.core.errors import InputError
from kexp.core.fields import Fields, unquote
from kexp.core.point import freeze, is_number

MAX_VALUES = 10**6


def parse_values(spec: object, path: str) -> Sequence[Any]:
    """`[16, 32]`, `16`, `{pow2: [16, 256]}` or `{range: [2, 8], step: 2}`. Ranges include both ends."""
    values = _range(Fields(spec, path, ("pow2", "range", "step"))) if isinstance(spec, Mapping) else _list(spec, path)
    if not values:
        raise InputError(f"{path} has no values; got {spec!r}")
    return values


def _list(spec: object, path: str) -> tuple[Any, ...]:
    items = [] if spec is None else spec if isinstance(spec, list | tuple) else [spec]
    for item in items:
        if isinstance(item, Mapping) or (isinstance(item, float) and not math.isfinite(item)):
            raise InputError(f"{path} may hold numbers, text, true, false and lists; got {item!r}")
    return tuple(dict.fromkeys(freeze(unquote(item)) for item in items))


def _range(fields: Fields) -> Sequence[int]:
    if set(fields.values) not in ({"pow2"}, {"range"}, {"range", "step"}):
        raise InputError(f"{fields.path} must be {{pow2: [low, high]}} or {{range: [low, high], step: n}}")
    kind = "pow2" if "pow2" in fields.values else "range"
    ends = [unquote(end) for end in fields.sequence(kind)]
    if len(ends) != 2 or not all(is_number(end) and isinstance(end, int) for end in ends):
        raise fields.refuse(kind, "two whole numbers, [low, high]")
    low, high = ends
    if kind == "pow2":
        return tuple(2**power for power in range(high.bit_length()) if low <= 2**power <= high)
    step = fields.integer("step") or 1
    if (high - low) // step >= MAX_VALUES:
        raise InputError(f"{fields.path} has more than the limit of {MAX_VALUES:,} values. Give it a step.")
    return range(low, high + 1, step)
