"""Pinning a Triton kernel to a table, so that it never tunes at start-up."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from kexp.core.errors import InputError, NoConfigError
from kexp.core.point import Case, Config, Point, format_pairs, point
from kexp.tables.fast_launch import ABSENT, CallLayout, binder
from kexp.tables.kernel_names import source_hash
from kexp.tables.steering import CONFIG_OPTIONS, DTYPES, Arguments, Steering, dtype_of, dtypes_of, is_unfit, key_value
from kexp.tables.table import CACHE_SIZE, Table
from kexp.tables.watching import OWN_RUNS

CaseReader = Callable[[Arguments], Mapping[str, Any]]
AS_LAUNCHED = Point()


class Pin:
    """Chooses each launch's config from host values alone, so ranks agree and it is safe under CUDA graph capture.

    With no table, it holds an autotuner at the first of its own configs that Triton can build.
    `on_miss` is told of each key that has no entry of its own. Given that, a plain kernel never lacks an answer.
    """

    def __init__(
        self,
        steering: Steering,
        table: Table | None,
        case: CaseReader | None = None,
        on_miss: Callable[[Case], None] | None = None,
    ) -> None:
        self.steering, self.table, self._read_case, self._on_miss = steering, table, case, on_miss
        self._own_keys = list(getattr(steering.autotuner, "keys", ()))
        self.axes = [axis for axis in table.axes if axis != DTYPES] if table else self._own_keys
        if table:
            self._check(table)
        self._chosen: dict[object, Config] = {}
        self._layouts: dict[object, tuple[CallLayout, Any]] = {}
        self.run = binder(steering.names, {*self.axes, *self._own_keys}, steering.constants, self._launch)
        """It takes the place of the kernel's own `run`."""

    def choose(self, arguments: Arguments, values: Arguments, unfit: Collection[Config] = ()) -> Config:
        """`values` are those of the table's axes, which under torch.compile may stand for a range of sizes."""
        case = {axis: key_value(values.get(axis)) for axis in self.axes}
        allowed = self.steering.allowed(arguments)
        own = next((config for config in allowed if config not in unfit), allowed[0] if allowed else AS_LAUNCHED)
        if (table := self.table) is None:
            self._note_miss(case | {DTYPES: dtypes_of(arguments)})
            return own
        if DTYPES in table.axes:
            case[DTYPES] = self._dtypes(table, arguments)
        try:
            match = table.find(case, lambda config: config not in unfit and self._suits(config, allowed, arguments))
        except (NoConfigError, InputError) as error:
            self._note_miss(case)
            if not (self._on_miss or self._is_captured or (allowed and isinstance(error, NoConfigError))):
                raise
            instead = "the first of the kernel's own configs" if allowed else "what its launcher passes"
            table.complain("own", f"{error}; using {instead}")
            return own
        if match.match != "exact":
            self._note_miss(case)
        return match.config

    def values_of(self, arguments: Arguments) -> Arguments:
        return {**arguments, **self._read_case(arguments)} if self._read_case else arguments

    def _check(self, table: Table) -> None:
        missing = [axis for axis in self.axes if axis not in self.steering.names]
        if missing and self._read_case is None:
            raise InputError(
                f"{table.name} is looked up by {', '.join(missing)}, and the kernel has no argument of that name. "
                f"Say where to find it: case=lambda args: {{'{missing[0]}': ...}}"
            )
        if (tuned := table.provenance.get("target_hash")) and tuned != source_hash(self.steering.layers[-1]):
            name = table.provenance.get("pins")
            table.complain("source", f"the source of {name} has changed since {table.name} was tuned. Tune it again.")

    @property
    def _is_captured(self) -> bool:
        return self.table is not None and "launches" in self.table.provenance

    def _launch(self, key: object, values: list[Any], options: dict[str, Any]) -> Any:
        if known := self._layouts.get(key):
            (count, placed, by_name, keywords), own = known
            args, kwargs, steering = values[:count], options | keywords, self.steering
            for place, value in placed:
                args[place] = value
            for name, place in by_name:
                kwargs[name] = values[place]
            if own:
                steering.layer.best_config = own
            run = type(steering.below).run
            try:
                return OWN_RUNS.get(run, run)(steering.below, *args, **kwargs)
            except Exception as error:
                if not is_unfit(error):
                    raise
        given = {name: value for name, value in zip(self.steering.names, values, strict=True) if value is not ABSENT}
        return self._launch_by_name(key, given | options)

    def _launch_by_name(self, key: object, arguments: Arguments) -> Any:
        """A key's first launch, and every launch of which the key does not say enough."""
        further = [dtype_of(value) for value in arguments.values() if hasattr(value, "block_shape")]
        further += self._read_case(arguments).values() if self._read_case else ()
        whole_key, unfit = (key, *further), set[Config]()
        if whole_key not in self._chosen:
            if len(self._chosen) >= CACHE_SIZE:
                self._chosen.clear()
                self._layouts.clear()
            self._chosen[whole_key] = self.choose(arguments, self.values_of(arguments))
        while True:
            try:
                result = self.steering.launch(config := self._chosen[whole_key], arguments)
                break
            except Exception as error:
                # A neighbour's entry may need more shared memory at this key than the card has.
                unfit.add(config)
                if not is_unfit(error) or (other := self.choose(arguments, self.values_of(arguments), unfit)) in unfit:
                    raise
                self._chosen[whole_key] = other
        own = self.steering.autotuner and self.steering.triton_config(config, arguments)
        if not (further or self._read_case or (own and own.pre_hook)):
            layout = CallLayout.of(
                self.steering.names, arguments, own.all_kwargs() if own else config, self._keywords()
            )
            self._layouts[key] = layout, own
        return result

    def _keywords(self) -> set[str]:
        """Heuristics set keywords. So are Triton's options, such as `num_warps`, which a kernel may take as well."""
        options = (name for name in self.steering.names if name in CONFIG_OPTIONS)
        return {*self.steering.heuristics, *options, *filter(str.islower, self.steering.constants)}

    def _suits(self, config: Config, allowed: Collection[Config], arguments: Arguments) -> bool:
        assert self.table is not None
        if self.steering.autotuner:
            if config in allowed or config in self.steering.configs:
                return config in allowed
            whole = point(self.steering.triton_config(config, arguments).all_kwargs())
            is_valid = whole in self.steering.allowed(arguments, besides=[whole])
        else:
            # A launcher may pass a block that must cover a row. Only one that the grid follows is free to change.
            changed = {name for name in config if name in arguments and name in self.steering.names}
            changed -= set(self.table.provenance.get("grid_follows", ()))
            is_valid = not self._is_captured or all(config[name] == arguments[name] for name in changed)
        return is_valid or self._was_checked_on(config, self.values_of(arguments))

    def _was_checked_on(self, config: Config, values: Arguments) -> bool:
        assert self.table is not None
        cases = (entry.case for entry in self.table.entries if entry.config == config)
        return any(
            all(values.get(axis) == case[axis] or key_value(values.get(axis)) == case[axis] for axis in self.axes)
            for case in cases
        )

    def _dtypes(self, table: Table, arguments: Arguments) -> str:
        """A table that names no target was written before descriptors had a place in this axis."""
        dtypes = dtypes_of(arguments)
        tensors = dtypes_of({name: value for name, value in arguments.items() if hasattr(value, "dtype")})
        if tensors == dtypes or "pins" in table.provenance or all(e.case[DTYPES] != tensors for e in table.entries):
            return dtypes
        if not table.strict:
            launch = format_pairs({DTYPES: dtypes})
            table.complain("descriptors", f"{table.name} does not say its descriptors' dtypes, and serves {launch}")
        return tensors

    def _note_miss(self, case: Mapping[str, Any]) -> None:
        if self._on_miss:
            self._on_miss(point(case))
