"""The values of one knob or case axis, as YAML gives them: a list, a lone value or a range.

A range is text and not a mapping, so that Hydra lets a list replace it and a command line can spell it.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from kexp.core.errors import InputError
from kexp.core.fields import unquote
from kexp.core.point import distinct, freeze

MAX_VALUES = 10**6
FORMS = "a list, such as [4, 8], or a range: 2..5, 0..256 step 64, or pow2 16..256"
BARE_LIST = re.compile(r"\s*(?:-?[\d.]+|true|false)\s*(?:,\s*(?:-?[\d.]+|true|false)\s*)+,?", re.IGNORECASE)
RANGE = re.compile(r"(?P<pow2>pow2 +)?(?P<low>-?\d{1,18}) *\.\. *(?P<high>-?\d{1,18})(?: +step +(?P<step>[1-9]\d*))?")


def parse_values(spec: object, path: str) -> Sequence[Any]:
    """Ranges include both ends."""
    values = _range(spec, path) if _looks_like_range(spec) else _list(spec, path)
    if not values:
        raise InputError(f"{path} has no values; got {spec!r}", key=path)
    return values


def _looks_like_range(spec: object) -> bool:
    return isinstance(spec, str) and bool(re.search(r"\d *\.\.|^(pow2|range)[ (]", spec))


def _list(spec: object, path: str) -> tuple[Any, ...]:
    if isinstance(spec, str) and BARE_LIST.fullmatch(spec):
        raise InputError(f"{path} needs brackets around its values: write [{spec}]", key=path)
    items = [] if spec is None else spec if isinstance(spec, list | tuple) else [spec]
    for item in items:
        if (
            isinstance(item, Mapping)
            or _looks_like_range(item)
            or (isinstance(item, float) and not math.isfinite(item))
        ):
            raise InputError(f"{path} must be {FORMS}; got {spec!r}", key=path)
    return distinct(freeze(unquote(item)) for item in items)


def _range(spec: object, path: str) -> Sequence[int]:
    parts = RANGE.fullmatch(str(spec).strip())
    if not parts or (parts["pow2"] and parts["step"]):
        raise InputError(f"{path} must be {FORMS}; got {spec!r}", key=path)
    low, high, step = int(parts["low"]), int(parts["high"]), int(parts["step"] or 1)
    if parts["pow2"]:
        return tuple(2**power for power in range(high.bit_length()) if low <= 2**power <= high)
    if (high - low) // step >= MAX_VALUES:
        raise InputError(f"{path} has more than the limit of {MAX_VALUES:,} values. Give it a step.", key=path)
    return range(low, high + 1, step)
