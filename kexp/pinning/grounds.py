"""The rule for which config may serve which launch. docs/reference/tables.md names its four grounds.

Tuning records the launch on which each entry was checked, and a pin holds the program's launch against that record.
"""

import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from kexp.backends.triton.hook import DEFAULT_OPTIONS, INTERPRETER, MAX_OUTER_GRID, Choice, KernelCall, LaunchHook
from kexp.backends.triton.kernels import DTYPES, Arguments, key_value, layers_of, source_hash
from kexp.core.point import Config, Point, freeze, point
from kexp.core.space import Grid
from kexp.tables.table import Entry, Table

if TYPE_CHECKING:
    from kexp.backends.triton.tiling import TileUse

OPTIONS = {
    *DEFAULT_OPTIONS,
    "maxnreg",
    "enable_fp_fusion",
    "launch_pdl",
    "waves_per_eu",
    "matrix_instr_nonkdim",
    "kpack",
}
"""These tell the compiler how to do the same work, so they are free at any size."""
Record = Mapping[str, Any]
"""What `LaunchRequest.record` returns, and an entry holds as `launch`."""


class _FreeValues(NamedTuple):
    """The values of one knob that may serve the very launch that was checked, and those that may serve any size."""

    same_launch: list[int]
    any_size: list[int]
    over_grid: bool


class LaunchRequest:
    """A launch that waits for its config."""

    def __init__(self, hook: LaunchHook, call: KernelCall) -> None:
        self.hook, self.call, self.allowed = hook, call, hook.allowed(call)
        self.given = {**hook.default_options, **hook.defaults, **call.arguments}
        self.bases = [self.given | own for own in self.allowed] or [self.given]
        """The arguments that it could get unpinned: the launcher's, with each config that the autotuner allows."""
        self._follows: dict[str, bool] = {}
        self.has_read_sizes = False
        """Whether a decision has followed from the sizes, and so holds only for these."""
        self.has_compared_sizes = False
        """Whether it has asked if they are those of a check. It then holds for all sizes that get the same answer."""

    @property
    def has_read_grid(self) -> bool:
        """Whether a decision has looked at the grid, and so holds only for launches from the same place."""
        return bool(self._follows)

    @cached_property
    def sizes(self) -> Point:
        return sizes_of(self.hook, self.call.arguments)

    def is_as_checked(self, record: Record) -> bool:
        self.has_compared_sizes = True
        return bool(self.sizes == record["sizes"])

    def derives_the_same(self, choice: Choice, record: Record) -> bool:
        """Whether heuristics give this launch the constants that they gave the one that was checked."""
        hook, present = self.hook, {**self.call.arguments, **choice.values}
        if not hook.heuristics_read_values or self.is_as_checked(record):
            return True
        self.has_read_sizes = True
        with suppress(Exception):  # a heuristic that reads a tensor's values cannot be asked about the checked launch
            checked = {name: _resized(value, record["sizes"].get(name)) for name, value in present.items()}
            first, second = hook.with_heuristics(present), hook.with_heuristics(checked | choice.values)
            return all(first[name] == second[name] for name in hook.heuristics)
        return False

    def changes(self, choice: Choice) -> Iterator[tuple[Arguments, set[str]]]:
        """Yields each base that the choice may stand for, with the knobs in which it differs, other than mere options.

        A base with another `pre_hook` is none, since that may be what zeroes the output for its split.
        """
        hooks = [own.pre_hook for own in self.allowed.values()] or [None]
        for base, pre_hook in zip(self.bases, hooks, strict=True):
            if pre_hook is (choice.config and choice.config.pre_hook):
                changed = {knob for knob, value in choice.values.items() if freeze(base.get(knob)) != value}
                yield base, {knob for knob in changed if not self._is_mere_option(knob, choice.values[knob], base)}

    def is_unchanged(self, choice: Choice) -> bool:
        if self.allowed:
            return choice.values in self.allowed
        return all(freeze(self.bases[0].get(knob)) == value for knob, value in choice.values.items())

    def unproven(self, choice: Choice, record: Record, vouched: Collection[str]) -> set[str]:
        """Returns the knobs that the choice changes, and that neither the record nor the user shows to be free."""

        def is_free(knob: str, base: Arguments) -> bool:
            value, is_varied = choice.values[knob], len({own.get(knob) for own in self.allowed}) > 1
            if knob in vouched:
                return True
            over_grid = knob in record.get("over_grid", ())
            if not _divides(value, base.get(knob)):
                return False
            if over_grid != self._grid_follows(knob):
                self.has_read_sizes |= callable(base["grid"])  # at a size of 1, any tile gives the same grid
                return False
            is_any_size = is_varied and value in record.get("any_size", {}).get(knob, ())
            if is_any_size and (not over_grid or self._grid_fits(knob, value)):
                return True
            return value in record.get("same_launch", {}).get(knob, ()) and self.is_as_checked(record)

        # All its tiles are held against one config of the author's, whose knobs may have to stay in proportion.
        pairs = self.changes(choice)
        return min(({knob for knob in changed if not is_free(knob, base)} for base, changed in pairs), key=len)

    def constants(self, values: Mapping[str, Any]) -> dict[str, str]:
        """Returns, as text, the arguments that Triton compiles in. One that is None counts among them."""
        hook, given = self.hook, {**self.bases[0], **values}
        names = (name for name in hook.names if name in given and name not in hook.heuristics)
        return {name: _spelt(given[name]) for name in names if name in hook.constants or given[name] is None}

    def record(self, knobs: Grid) -> Point:
        """Records this launch for the table, with the values of these knobs that a check of it shows to be free."""
        free = {knob: found for knob in knobs if (found := self._free_values(knob, knobs))}
        return point(
            {
                "constants": self.constants({}),
                "sizes": self.sizes,
                "same_launch": {knob: found.same_launch for knob, found in free.items()},
                "any_size": {knob: found.any_size for knob, found in free.items()},
                "over_grid": [knob for knob, found in free.items() if found.over_grid],
            }
        )

    def tiling(self, knob: str, others: Collection[str] = ()) -> "TileUse | None":
        """Returns how the knob tiles this launch's work, if that is all that it does. `others` may vary beside it."""
        from kexp.backends.triton.tiling import tiling_of  # a pin does not read the source

        hook = self.hook
        if knob not in hook.names or type(self.bases[0].get(knob)) is not int:
            return None
        varied = {*others, *hook.heuristics, *(name for config in self.allowed for name in config)}
        fixed = {name: self.given.get(name) for name in hook.constants if name not in varied}
        tiling = tiling_of(hook.function, knob, {name: value for name, value in fixed.items() if type(value) is bool})
        if not tiling or tiling.over_grid != self._grid_follows(knob):
            return None
        return None if tiling.gathers and self._works_in_place else tiling

    @property
    def _works_in_place(self) -> bool:
        """Whether it loads from a tensor that it stores to. What it gathers there may have to lie in its own tile."""
        from kexp.backends.triton.accesses import accesses_of

        def memory(names: Collection[str]) -> set[int]:
            given = (self.given[name] for name in self.given.keys() & names)
            return {one.untyped_storage().data_ptr() for one in given if hasattr(one, "untyped_storage")}

        stored, loaded = accesses_of(self.hook.function)
        return not memory(stored).isdisjoint(memory(loaded))

    def _is_mere_option(self, knob: str, value: Any, base: Arguments) -> bool:
        """One that the kernel takes as an argument is not, nor one from which a heuristic works out a constant."""
        if knob not in OPTIONS or knob in self.hook.names:
            return False
        return self._derived({**base, knob: value}) == self._derived(base)

    def _free_values(self, knob: str, knobs: Grid) -> _FreeValues | None:
        if not (tiling := self.tiling(knob, knobs)):
            return None
        sizes = {one[knob] for one in self.bases if type(one.get(knob)) is int}
        divisors = (value for value in knobs[knob] if any(_divides(value, size) for size in sizes))
        values = [value for value in divisors if self._derived({knob: value}) == self._derived({})]
        counts = {value: self._tile_counts(tiling, knob, value) for value in (*sizes, *values)}
        any_size = [value for value in values if any(counts[value] != counts[size] for size in sizes)]
        return _FreeValues(values, any_size, tiling.over_grid)

    def _tile_counts(self, tiling: "TileUse", knob: str, value: int) -> list[int]:
        """Returns the grid's sizes and the loops' lengths with this tile, as far as the arguments tell."""
        grid = self._grid({knob: value}) if tiling.over_grid else None
        integers = {name: given for name, given in self.bases[0].items() if type(given) is int}
        return [*(grid or ()), *tiling.loop_lengths(integers | {knob: 1}, value)]

    def _grid_fits(self, knob: str, value: int) -> bool:
        """A smaller tile reaches the limit on a grid's later axes before the author's does."""
        grid, finest = self._grid({knob: value}), self._grid({knob: 1})
        if value >= min(base[knob] for base in self.bases) or not (grid and finest) or grid[1:] == finest[1:]:
            return True
        self.has_read_sizes = True
        return max(grid[1:]) <= MAX_OUTER_GRID

    def _grid_follows(self, knob: str) -> bool:
        """It does not where the launcher has worked out the grid from its own value of the knob."""
        if knob not in self._follows:
            grids = {self._grid({knob: probe}) for probe in (1, self.bases[0].get(knob), 512)}
            self._follows[knob] = len(grids - {None}) > 1
        return self._follows[knob]

    def _grid(self, values: Mapping[str, Any]) -> tuple[int, ...] | None:
        with suppress(Exception):  # a capture has the grid for only some values
            return self.hook.grid_of({**self.bases[0], **values})[0]
        return None

    def _derived(self, values: Mapping[str, Any]) -> list[Any] | None:
        """Returns what heuristics make of the knobs, other than flags. The reading of the source does not follow it."""
        if not self.hook.heuristics_read_values:
            return []
        self.has_read_sizes = True
        with suppress(Exception):
            derived = self.hook.with_heuristics({**self.bases[0], **values})
            return [derived[name] for name in self.hook.heuristics if type(derived[name]) is not bool]
        return None


class Grounds:
    """Decides which of one table's configs may serve a launch of one kernel."""

    def __init__(self, hook: LaunchHook, table: Table) -> None:
        self._hook, self._table, self._facts = hook, table, table.provenance
        self._vouched = {name for constraint in table.constraints for name in constraint.names}

    def objection(self, request: LaunchRequest, config: Config) -> str | None:
        """Returns why the config may not serve this launch, or None if it may."""
        hook = self._hook
        choice = hook.choice(config, request.allowed)
        if request.is_unchanged(choice):
            return None
        if self._facts.get("list_hash", hook.list_hash) != hook.list_hash:
            return "it is not among the kernel's own configs, which have changed since it was tuned"
        request.has_read_sizes |= bool(hook.autotuner and hook.autotuner.early_config_prune)
        if choice.values not in hook.accepted(request.call, [choice]):
            return "the kernel's pruning rules it out"
        if self._is_users_word:
            return None
        if self._other_build:
            return f"it is not the kernel's own, and nothing shows that it was checked with this {self._other_build}"
        if any(changed and changed <= self._vouched for _, changed in request.changes(choice)):
            return None
        reason = "it was checked only with other constants"
        for entry, record in (check for check in self._checks if check[0].config == config):
            if self._is_same_binary(request, choice, entry, record):
                if not (knobs := request.unproven(choice, record, self._vouched)):
                    return None
                reason = f"nothing shows that {min(knobs)}={choice.values[min(knobs)]} is right for this launch"
        return reason

    @cached_property
    def _is_users_word(self) -> bool:
        """Whether the user wrote the launcher and the space, which is so unless kexp hooked the kernel to tune it."""
        facts = self._facts
        if "pins" not in facts:
            return not (DTYPES in self._table.axes and "kernel_hash" in facts)
        is_in_kernel_file = "launches" not in facts and facts["pins"].startswith(f"{facts.get('kernel')}:")
        return bool(facts.get("users_space", is_in_kernel_file and not self._hook.autotuner))

    @cached_property
    def _other_build(self) -> str | None:
        """What may differ between the kernel that was checked and the one that would be built here, if anything."""
        hook, facts = self._hook, self._facts
        if facts.get("target_hash") != hook.source_hash:
            return "source"
        if hook.autotuner and "list_hash" not in facts:
            return "list of configs"
        if facts.get("triton") != sys.modules["triton"].__version__:
            return "Triton"
        here = hook.architecture
        if "architecture" not in facts and here != INTERPRETER:
            here = sys.modules["torch"].cuda.get_device_name()
        return None if facts.get("architecture", facts.get("device")) == here else "architecture"

    @cached_property
    def checked_sizes(self) -> set[Point]:
        return {record["sizes"] for _, record in self._checks if "sizes" in record}

    @cached_property
    def _checks(self) -> list[tuple[Entry, Record]]:
        """Each entry, once with each launch on which it was checked."""
        figures = ((entry, self._table.figures.get(entry.case, {})) for entry in self._table.entries)
        return [
            (entry, freeze(record))
            for entry, own in figures
            for record in (own.get("launch", {}), *own.get("other_launches", ()))
        ]

    def _is_same_binary(self, request: LaunchRequest, choice: Choice, entry: Entry, record: Record) -> bool:
        hook = self._hook
        now = {name: text for name, text in request.constants(choice.values).items() if name not in entry.config}
        if self._table.is_untimed(entry) or DTYPES not in entry.case:
            return False
        if not record:  # such a table knows only the constants that are among its axes
            known = {name: repr(value) for name, value in entry.case.items()}
            return not hook.heuristics and all(known.get(name) == now[name] for name in now if name in hook.constants)
        then = {name: text for name, text in record["constants"].items() if name not in entry.config}
        return now == then and request.derives_the_same(choice, record)


def _divides(tile: Any, own: Any) -> bool:
    """A launcher may promise sizes that are multiples of its own tile, and only a divisor keeps to those."""
    return type(tile) is type(own) is int and tile > 0 and own % tile == 0


def sizes_of(hook: LaunchHook, arguments: Arguments) -> Point:
    """Returns a launch's integers, and the shape and strides of each of its tensors."""
    sizes = {name: _size(arguments[name]) for name in hook.names if name in arguments}
    return Point({name: size for name, size in sizes.items() if size is not None})


def _size(value: Any) -> Any:
    if hasattr(value, "stride"):
        return tuple(value.shape), value.stride()
    if hasattr(value, "block_shape"):
        return tuple(value.shape), tuple(value.strides)
    if isinstance(value, tuple):
        return tuple(map(_size, value))
    if isinstance(value, int):
        return key_value(value)
    return value if type(value).__name__ == "SymInt" else None


def _resized(value: Any, size: Any) -> Any:
    if hasattr(value, "shape"):  # a descriptor raises, and so counts as another binary
        return value.new_empty_strided(*size, device="meta")
    return value if size is None else size


def _spelt(constant: Any) -> str:
    return source_hash(constant) if layers_of(constant) else repr(key_value(constant))
