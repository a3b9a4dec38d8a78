"""A lookup table: from a case to the best config that is valid for it."""

import math
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from enum import StrEnum
from functools import cached_property, lru_cache
from itertools import count
from typing import Any, NamedTuple, Self

from kexp.core.constraints import Constraint
from kexp.core.errors import InputError, NoConfigError, suggest, warn
from kexp.core.point import Case, Config, Point, distinct, flatten, format_pairs, is_number, own_spelling, point, typed
from kexp.tables import ALIVE

CACHE_SIZE = 4096  # a server sees few distinct shapes; past this many, the oldest are looked up again
_handles = count()


class Rule(StrEnum):
    """How an axis matches a number. Anything that is not a number matches exactly."""

    NEAREST = "nearest"  # a tie goes to the smaller
    ROUND_UP = "round_up"
    EXACT = "exact"
    FIRST_NEAREST = "first_nearest"  # vLLM's and SGLang's: a tie goes to the first in the file


class Entry(NamedTuple):
    case: Case
    config: Config


class Match(NamedTuple):
    case: Case
    """The entry's own case; for the default, the case asked."""
    config: Config
    match: str
    """`exact`, `nearest` or `default`."""


class Table:
    """A table from `kexp.load_table` or a run. `lookup`, `exact`, `entries`, `figures` and `provenance` are public."""

    handle: str

    def __new__(cls, *_: Any, **__: Any) -> Self:
        table = super().__new__(cls)
        table.handle = f"table {next(_handles)}"
        ALIVE[table.handle] = table
        return table

    def __init__(
        self,
        name: str,
        axes: Mapping[str, Rule],
        entries: Sequence[Entry],
        *,
        constraints: Sequence[Constraint] = (),
        context: Mapping[str, Any] | None = None,
        default: Config | None = None,
        failures: Mapping[Case, Sequence[Config]] | None = None,
        provenance: Mapping[str, Any] | None = None,
        figures: Mapping[Case, Mapping[str, Any]] | None = None,
        family: str | None = None,
    ) -> None:
        self.name, self.axes, self.entries, self.default = name, dict(axes), list(entries), default
        self.constraints, self.context = tuple(constraints), dict(context or {})
        self.failures = dict(failures or {})
        self.provenance = dict(provenance or {})
        self.figures = dict(figures or {})
        """What was measured of each entry, by its case: `time_us`, `gain` and the like."""
        self.family = family
        """The family of an engine's file, or None for kexp's own format."""
        self.strict = False
        self._warned: set[str] = set()

    @cached_property
    def _cached(self) -> Callable[..., Match]:
        return lru_cache(CACHE_SIZE, typed=True)(lambda **case: self.find(case))

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the cache when the table is sent to another process, such as a launcher's job."""
        return {name: value for name, value in vars(self).items() if name not in ("_cached", "handle")}

    def lookup(self, /, **case: Any) -> Match:
        """Returns the nearest entry, axis by axis, that breaks no constraint for this case; or else the default."""
        if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():
            from kexp.tables.traced import TracedMatch

            return TracedMatch(self, case)  # type: ignore[return-value]
        try:
            return self._cached(**case)
        except TypeError:  # a list, which cannot be a key of the cache
            return self.find(case)

    def exact(self, /, **case: Any) -> Match:
        """Returns the entry for this very case. Raises a LookupError if there is none."""
        asked = self._checked(case)
        for entry in self.entries:
            if entry.case == asked and not self.is_untimed(entry):
                return Match(entry.case, entry.config, "exact")
        raise NoConfigError(f"{self.name} has no entry for {format_pairs(asked)}")

    def find(self, case: Mapping[str, Any], accept: Callable[[Config], bool] = lambda _: True) -> Match:
        """Returns the nearest config that suits the case: an entry's, or its fallback, the kernel's own best there."""
        asked = self._checked(case)
        failed = self._failed_near(asked)

        def suits(config: Config) -> bool:
            values = {**self.context, **asked, **flatten(config)}
            return config not in failed and all(rule.holds(values) for rule in self.constraints) and accept(config)

        for entry in _nearest_first(self.entries, list(self.axes.items()), asked):
            if suits(entry.config) and self.is_untimed(entry):
                self.warn_or_raise(
                    "untimed", f"{self.name} has no time for {format_pairs(entry.case)}, which keeps its default"
                )
                return Match(entry.case, entry.config, "default")
            if suits(entry.config):
                return Match(entry.case, entry.config, "exact" if entry.case == asked else "nearest")
            if (own := self.figures.get(entry.case, {}).get("fallback")) and suits(point(own)):
                return Match(entry.case, point(own), "nearest")
        if self.default is None or not suits(self.default):
            rules = "".join(f"; it must meet '{constraint.text}'" for constraint in self.constraints)
            rules += f"; {len(failed)} of its configs failed at the nearest case tuned" if failed else ""
            raise NoConfigError(f"{self.name} has no config that is valid for {format_pairs(asked)}{rules}")
        self.warn_or_raise(
            "default", f"{self.name} has no entry that suits {format_pairs(asked)}, which leaves only the default"
        )
        return Match(asked, self.default, "default")

    def for_a_pin(self) -> "Table":
        """Returns the table without its guesses, if tuning has shown that a config's results depend on the size.

        A pin can do without them, since a launch that it misses still has its launcher's values.
        """
        if not (exact := self.provenance.get("exact_axes")):
            return self
        table = copy(self)
        table.axes = {axis: Rule.EXACT if axis in exact else rule for axis, rule in self.axes.items()}
        table.default = None
        return table

    def key_for(self, axis: str, value: Any, among: Sequence[Entry]) -> list[Any]:
        """Returns the key among these entries that the axis's rule picks for the value, as a list of one or none."""
        return _keys_in_order(list(distinct(entry.case[axis] for entry in among)), self.axes[axis], value)[:1]

    def ranges_of(self, axis: str) -> Callable[[Any], object]:
        """Returns a function with the same result for any two values that no lookup can tell apart on this axis.

        The keys' order by nearness changes only at a key, or half way between two. A constraint may tell any values.
        """
        if any(axis in constraint.names for constraint in self.constraints):
            return lambda value: value
        cases = (*(entry.case for entry in self.entries), *self.failures)
        keys = {case[axis] for case in cases if isinstance(case[axis], int | float)}
        edges = sorted({one + other for one in keys for other in keys})  # doubled, so that integers stay exact

        @lru_cache(CACHE_SIZE, typed=True)
        def range_of(value: Any) -> object:
            return (bisect_left(edges, 2 * value), bisect_right(edges, 2 * value)) if type(value) is int else value

        return range_of

    def warn_or_raise(self, topic: str, message: str) -> None:
        """Warns once for each topic, or raises in strict mode."""
        if self.strict:
            raise NoConfigError(message)
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message, stacklevel=4)

    def is_untimed(self, entry: Entry) -> bool:
        """Returns whether the entry is an incumbent that the run did not reach."""
        return self.figures.get(entry.case) == {"confirmed": False}

    def _failed_near(self, asked: Case) -> Sequence[Config]:
        """Returns the configs that failed on the nearest case that was tuned, whether or not that case has an entry."""
        if not self.failures:
            return ()
        tuned = [*self.entries, *(Entry(case, Point()) for case in self.failures)]
        nearest = next(_nearest_first(tuned, list(self.axes.items()), asked), None)
        return self.failures.get(nearest.case, ()) if nearest else ()

    def _checked(self, case: Mapping[str, Any]) -> Case:
        for name in case:
            if name not in self.axes:
                raise InputError(f"{self.name} has no axis '{name}'. {suggest(name, self.axes)}")
        values = {}
        for axis in self.axes:
            known = [entry.case[axis] for entry in self.entries]
            if axis in case:
                values[axis] = own_spelling(_plain(case[axis]), known)
            elif len(set(known)) == 1 and isinstance(label := known[0], str):
                values[axis] = label  # a label that every entry has may be left out
            else:
                raise InputError(f"a lookup in {self.name} needs {', '.join(self.axes)}; {axis} is missing")
            is_finite = isinstance(values[axis], int | float) and math.isfinite(values[axis])
            if known and all(map(is_number, known)) and not is_finite:
                raise InputError(f"{axis} must be a number in {self.name}; got {values[axis]!r}")
        return point(values)


class GivenTables(NamedTuple):
    """The tables that a job starts from."""

    incumbent: Table | None = None
    """The table in use today, to race against."""
    warm_start: Table | None = None
    """A table whose winners are tried early."""
    retimed: Table | None = None
    """With this there is no search: each case races this table's entry against its incumbent."""


def _plain(value: Any) -> Any:
    """Converts NumPy's scalars to Python's."""
    if getattr(value, "ndim", None) == 0:
        return value.item()
    return value if isinstance(value, int) or not hasattr(value, "__index__") else value.__index__()


def _nearest_first(entries: Sequence[Entry], axes: list[tuple[str, Rule]], asked: Point) -> Iterator[Entry]:
    if not axes:
        yield from entries
        return
    (axis, rule), rest = axes[0], axes[1:]
    rows: dict[Any, list[Entry]] = {}
    for entry in entries:
        rows.setdefault(typed(entry.case[axis]), []).append(entry)
    for key in _keys_in_order([key for _, key in rows], rule, asked[axis]):
        yield from _nearest_first(rows[typed(key)], rest, asked)


def _keys_in_order(keys: list[Any], rule: Rule, value: Any) -> list[Any]:
    if rule is Rule.EXACT or not is_number(value):
        return [key for key in keys if typed(key) == typed(value)]
    numbers = [key for key in keys if is_number(key) and (rule is not Rule.ROUND_UP or key >= value)]
    return sorted(numbers if rule is Rule.FIRST_NEAREST else sorted(numbers), key=lambda key: abs(key - value))
