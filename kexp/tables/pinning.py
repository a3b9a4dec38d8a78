"""Pinning a Triton kernel to a table, so that it never tunes at start-up."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple

from kexp.core.errors import InputError, NoConfigError
from kexp.core.point import Case, Config, Point, format_pairs, point
from kexp.tables.kernel_names import source_hash
from kexp.tables.steering import DTYPES, Arguments, Steering, dtype_of, dtypes_of, is_unfit, key_value
from kexp.tables.table import CACHE_SIZE, Table

CaseReader = Callable[[Arguments], Mapping[str, Any]]
AS_LAUNCHED = Point()


class _Choice(NamedTuple):
    config: Config
    unfit: frozenset[Config]
    """The configs before it, which Triton could not build for this key."""
    positional: list[tuple[int, Any]]
    keywords: dict[str, Any] | None
    """None where the config has a `pre_hook`, which needs the arguments by name."""
    own: Any


class _CallShape:
    """Where one way of calling the kernel puts what decides a config. Knowing that keeps a launch cheap."""

    def __init__(self, names: Sequence[str], values: Sequence[Any], keyed: Collection[str], fixed: Collection[str]):
        places = [n for n, name in enumerate(names) if name in keyed]
        self.key_values = itemgetter(*places) if places else lambda _: None
        self.has_descriptors = any(hasattr(value, "block_shape") for value in values)
        places = [n for n, name in enumerate(names) if name not in fixed and not isinstance(values[n], int)]
        self.maybe_tensors = itemgetter(*places, *places[:1]) if places else lambda _: ()  # one alone gives no tuple
        self.chosen: dict[object, _Choice] = {}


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
        self._shapes: dict[tuple[Any, ...], _CallShape] = {}
        if table:
            self._check(table)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of the kernel's own `run`. All but a key's first launch stays within this function."""
        values, steering = (*args, *kwargs.values()), self.steering
        shape = self._shapes.get((len(args), *kwargs)) or self._new_shape(args, kwargs)
        tensors = shape.maybe_tensors(values)
        key: object = (
            shape.key_values(values),
            *(
                map(dtype_of, tensors)
                if shape.has_descriptors
                else map(getattr, tensors, repeat("dtype"), repeat(None))
            ),
        )
        if self._read_case:
            key = (key, *self._read_case(steering.by_name(args, kwargs)).values())
        choice = shape.chosen.get(key) or self._decide(shape, key, args, kwargs, frozenset())
        while True:
            config, unfit, positional, keywords, own = choice
            try:
                if keywords is None:
                    return steering.launch(config, steering.by_name(args, kwargs))
                given = list(args) if positional else args
                for place, value in positional:
                    given[place] = value  # type: ignore[index]
                if own:
                    steering.layer.best_config = own
                return type(steering.below).run(steering.below, *given, **kwargs | keywords)
            except Exception as error:
                # A neighbour's entry may need more shared memory at this key than the card has.
                if not is_unfit(error):
                    raise
                choice = self._decide(shape, key, args, kwargs, unfit | {config})
                if choice.config in choice.unfit:
                    raise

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

    def _new_shape(self, args: Sequence[Any], kwargs: Arguments) -> _CallShape:
        names, fixed = [*self.steering.names[: len(args)], *kwargs], {"grid", "warmup", *self.steering.constants}
        shape = _CallShape(names, (*args, *kwargs.values()), {*self.axes, *self._own_keys}, fixed)
        return self._shapes.setdefault((len(args), *kwargs), shape)

    def _decide(
        self, shape: _CallShape, key: object, args: Sequence[Any], kwargs: Arguments, unfit: frozenset[Config]
    ) -> _Choice:
        steering, arguments = self.steering, self.steering.by_name(args, kwargs)
        config = self.choose(arguments, self.values_of(arguments), unfit)
        own = steering.autotuner and steering.triton_config(config, arguments)
        keywords = dict(own.all_kwargs() if own else config)
        positional = [(n, keywords.pop(name)) for n, name in enumerate(steering.names[: len(args)]) if name in keywords]
        if len(shape.chosen) >= CACHE_SIZE:
            shape.chosen.clear()
        shape.chosen[key] = _Choice(config, unfit, positional, None if own and own.pre_hook else keywords, own)
        return shape.chosen[key]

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
