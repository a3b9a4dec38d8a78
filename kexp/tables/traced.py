"""Looks a case up while torch.compile traces, where a size may be a symbol.

A config is fixed in the compiled graph. So a symbol is compared with the bounds between the table's keys, which makes
torch guard the graph on a range of sizes, and the lookup is made at a key of that range.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from torch import SymBool, SymFloat, SymInt
from torch.compiler import assume_constant_result
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from kexp.core.point import flatten, own_spelling
from kexp.tables import ALIVE

if TYPE_CHECKING:  # a table imports this module when it is traced
    from kexp.tables.table import Entry, Table

Items = tuple[tuple[str, Any], ...]
"""A mapping, in the form that Dynamo takes for a constant."""
SYMBOLS = (SymInt, SymFloat, SymBool)


def is_dynamic_size(value: Any) -> bool:
    return isinstance(value, SymInt)


def guarded(value: Any) -> Any:
    """Returns a symbol's present value, and makes torch guard the graph on it. Anything else stays as it is."""
    return guard_scalar(value) if isinstance(value, SYMBOLS) else value


class TracedMatch:
    """A `Match` that works out only what is read. `case` and `match` hold for fewer sizes than `config` does."""

    def __init__(self, table: Table, asked: Mapping[str, Any]) -> None:
        self._table, self._asked = table, asked
        self.config = _nested(self._find(by_config=True)[1])

    @property
    def case(self) -> dict[str, Any]:
        case, _, match = self._find(by_config=False)
        return dict(self._asked if match == "default" else case)

    @property
    def match(self) -> str:
        case, _, match = self._find(by_config=False)
        for axis, key in case:
            if match == "exact" and isinstance(key, int) and self._asked[axis] != key:
                return "nearest"
        return match

    def __iter__(self) -> Iterator[Any]:
        return iter((self.case, self.config, self.match))

    def _find(self, by_config: bool) -> tuple[Items, Items, str]:
        case = tuple(at_keys(self._table, self._asked, by_config).items())
        return _found(self._table.handle, case)  # type: ignore[no-any-return]


def at_keys(
    table: Table, case: Mapping[str, Any], by_config: bool = True, symbols: Any = (int, float)
) -> dict[str, Any]:
    """Returns the case with a number for each symbol, which to Dynamo looks like an int or a float.

    With `by_config`, neighbouring keys that have one config share a range.
    """
    known = {axis: value for axis, value in case.items() if not isinstance(value, symbols)}
    known |= {
        axis: guard_scalar(value) for axis, value in case.items() if axis not in known and has_static_value(value)
    }
    for axis in (*_axes(table.handle), *case):
        if axis in case and axis not in known:
            known[axis] = _key_for(case[axis], _ranges(table.handle, axis, tuple(known.items()), by_config))
    return known


def _key_for(value: Any, ranges: Sequence[tuple[int, int]]) -> Any:
    if not ranges or isinstance(value, float):
        return guard_scalar(value)
    for largest, key in ranges[:-1]:
        if value <= largest:
            return key
    return ranges[-1][1]


@assume_constant_result
def _axes(handle: str) -> tuple[str, ...]:
    return tuple(ALIVE[handle].axes)


@assume_constant_result
def _ranges(handle: str, axis: str, known: Items, by_config: bool) -> tuple[tuple[int, int], ...]:
    """Returns each range's largest size and its key, or no ranges if each size must be looked up for itself."""
    table = ALIVE[handle]
    rule = table.axes.get(axis, "exact")
    if rule == "exact" or any(axis in constraint.names for constraint in table.constraints):
        return ()
    entries = _reached(table, axis, dict(known))
    if not (entries or table.failures):  # no size has an entry, so one stands for all
        return ((1, 1),)
    if not entries or any(type(entry.case[axis]) is not int for entry in entries):
        return ()
    keys = sorted({entry.case[axis] for entry in entries})
    rows = {
        key: {(e.config, *(v for a, v in e.case.items() if a != axis)) for e in entries if e.case[axis] == key}
        for key in keys
    }
    ranges = []
    for low, high in pairwise(keys):
        largest = low if rule == "round_up" else (low + high) // 2
        if not by_config or table.failures or rows[low] != rows[high]:
            ranges.append((largest - (table.key_for(axis, largest, entries) != [low]), low))
    beyond = [(keys[-1] + 1, keys[-1] + 1)] if rule == "round_up" else []
    return (*ranges, (keys[-1], keys[-1]), *beyond)


def _reached(table: Table, axis: str, known: Mapping[str, Any]) -> list[Entry]:
    """Returns the entries among which this axis decides: of those that may match, the nearest on earlier axes.

    A size beyond the nearest row of a `round_up` axis goes on to another row, so there all of them count.
    """
    entries, axes = table.entries, list(table.axes)
    asked = {name: own_spelling(known[name], [one.case[name] for one in entries]) for name in axes if name in known}
    entries = [one for one in entries if all(table.key_for(name, value, [one]) for name, value in asked.items())]
    earlier = [] if table.axes[axis] == "round_up" else axes[: axes.index(axis)]
    for name in (name for name in earlier if name in asked):
        keys = table.key_for(name, asked[name], entries)
        entries = [entry for entry in entries if entry.case[name] in keys]
    return entries


@assume_constant_result
def _found(handle: str, case: Items) -> tuple[Items, Items, str]:
    match = ALIVE[handle].find(dict(case))
    return tuple(match.case.items()), tuple(flatten(match.config).items()), match.match


def _nested(items: Items) -> dict[str, Any]:
    """Nests as `nest` does, but into plain dicts, which Dynamo can follow."""
    own = {name: value for name, value in items if "." not in name}
    for group in [name.split(".")[0] for name, _ in items if "." in name]:
        own[group] = _nested(tuple((n[len(group) + 1 :], v) for n, v in items if n.startswith(group + ".")))
    return own
