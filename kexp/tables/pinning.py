"""Pinning a Triton kernel to a table, so that it never tunes at start-up."""

from collections.abc import Callable, Mapping
from typing import Any

from kexp.core.errors import InputError, NoConfigError
from kexp.core.point import Config, typed
from kexp.tables.steering import DTYPES, Arguments, Steering, dtypes_of
from kexp.tables.table import CACHE_SIZE, Table

CaseReader = Callable[[Arguments], Mapping[str, Any]]


class Pin:
    """Chooses each launch's config from host values alone, so it is safe under CUDA graph capture."""

    def __init__(self, steering: Steering, table: Table, case: CaseReader | None) -> None:
        self._steering, self._table, self._read_case = steering, table, case
        self._axes = [axis for axis in table.axes if axis != DTYPES]
        self._own_keys = getattr(steering.autotuner, "keys", ())
        self._chosen: dict[tuple[Any, ...], Config] = {}
        missing = [axis for axis in self._axes if axis not in steering.names]
        if missing and case is None:
            raise InputError(
                f"{table.name} is looked up by {', '.join(missing)}, and the kernel has no argument of that name. "
                f"Say where to find it: case=lambda args: {{'{missing[0]}': ...}}"
            )

    def __call__(self, arguments: Arguments) -> Config:
        values = {**arguments, **self._read_case(arguments)} if self._read_case else arguments
        key = (
            *[typed(values.get(name)) for name in (*self._axes, *self._own_keys)],
            *[value.dtype for value in arguments.values() if hasattr(value, "dtype")],
        )
        if key not in self._chosen:
            if len(self._chosen) >= CACHE_SIZE:
                self._chosen.clear()
            self._chosen[key] = self._choose(values, arguments)
        return self._chosen[key]

    def _choose(self, values: Arguments, arguments: Arguments) -> Config:
        case = {axis: Steering.key_value(values[axis]) for axis in self._axes if axis in values}
        if DTYPES in self._table.axes:
            case[DTYPES] = dtypes_of(arguments)
        allowed = self._steering.unpruned(arguments)
        pruned = set(self._steering.configs) - set(allowed)
        try:
            return self._table.find(case, lambda config: config not in pruned).config
        except NoConfigError as error:
            if not allowed:
                raise
            self._table.complain("own", f"{error}; using the first of the kernel's own configs")
            return allowed[0]
