"""`kernel.target`: a Triton kernel that `run` launches by its own means, steered from outside."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from kexp.core.errors import InputError, suggest
from kexp.core.point import Case, Config, Point, is_number, point
from kexp.core.protocols import CaseFacts
from kexp.core.space import Space
from kexp.tables.steering import DTYPES, Steering, dtypes_of

LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "launch_pdl")


class _Launched(BaseException):
    """Stops `run` at the target's launch. No `except Exception` in between can swallow it."""


class Target:
    def __init__(self, kernel: Any, name: str, interpreted: bool) -> None:
        self._name = name
        self._steering = Steering(kernel)
        self._tuner = self._steering.autotuner
        if interpreted and self._tuner:
            self._tuner.do_bench = _wall_clock  # Triton's own needs a GPU

    def check_knobs(self, knobs: Iterable[str]) -> None:
        known = {*self._steering.names, *LAUNCH_OPTIONS}
        for knob in knobs:
            if knob not in known:
                raise InputError(f"space.knobs.{knob}: {self._name} has no such argument. {suggest(knob, known)}")

    def own_space(self) -> Space | None:
        for config in self._steering.configs:
            for name, value in config.items():
                if not isinstance(value, str | bool | tuple | None) and not is_number(value):
                    raise InputError(f"{self._name}: a table cannot hold {name}={value!r}. Give the YAML a space.")
        return Space.listing(self._steering.configs) if self._tuner else None

    def run_with(self, config: Config, run: Callable[[], object]) -> object:
        self._steering.choose = lambda _: config
        return run()

    def survey(self, case: Case, run: Callable[[], object]) -> CaseFacts:
        """The key of this case and the configs that the autotuner's pruning leaves, from the launch's arguments."""
        arguments = self._arguments(run)
        names = [
            *(self._tuner.keys if self._tuner else ()),
            *(axis for axis in case if arguments.get(axis) == case[axis]),
        ]
        key = {name: arguments[name] for name in names if name in arguments}
        allowed = self._steering.unpruned(arguments) if self._tuner else None
        return CaseFacts(
            default=None if self._tuner else self._as_launched(arguments),
            key=point(
                {name: Steering.key_value(value) for name, value in key.items()} | {DTYPES: dtypes_of(arguments)}
            ),
            allowed=allowed,
        )

    def autotune(self, run: Callable[[], object]) -> Config:
        """What Triton's own autotuner chooses."""
        if not self._tuner:
            raise InputError(f"strategy=autotune needs a kernel under @triton.autotune, and {self._name} is not")
        self._steering.choose = None
        self._tuner.cache.clear()
        run()
        return point(self._tuner.best_config.all_kwargs())

    def _arguments(self, run: Callable[[], object]) -> Mapping[str, Any]:
        seen: dict[str, Any] = {}

        def stop(arguments: Mapping[str, Any]) -> Config:
            seen.update(arguments)
            raise _Launched

        self._steering.choose = stop
        with suppress(_Launched):
            run()
        if not seen:
            raise InputError(f"run() never launched kernel.target, {self._name}")
        return seen

    def _as_launched(self, arguments: Mapping[str, Any]) -> Config:
        """What a plain kernel gets today. Only the space's knobs are kept of it."""
        scalars = {name: value for name, value in arguments.items() if isinstance(value, int | float | str)}
        return Point({"num_warps": 4, "num_stages": 3, "num_ctas": 1} | scalars)


def _wall_clock(call: Callable[[], object], quantiles: tuple[float, ...]) -> list[float]:
    start = time.perf_counter()
    call()
    return [(time.perf_counter() - start) * 1e3] * len(quantiles)
