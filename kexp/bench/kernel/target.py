"""`kernel.target`: a Triton kernel that `run` launches by its own means, steered from outside."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kexp.core.errors import InputError, suggest
from kexp.core.experiment import Kernel
from kexp.core.plugins import is_file
from kexp.core.point import Case, Config, Point, point
from kexp.core.protocols import CaseFacts
from kexp.core.space import Space
from kexp.tables.kernel_names import source_hash
from kexp.tables.pinning import Pin
from kexp.tables.steering import DTYPES, Arguments, Steering, dtypes_of, fits_a_table, key_value
from kexp.tables.watching import watch_kernels

LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "launch_pdl")


class _Launched(BaseException):
    """Stops `run` at the target's launch. No `except Exception` in between can swallow it."""


class Siblings:
    """Holds every other autotuner at its first config while `run` runs. One could tune for minutes, inside a trial.

    A reference or a baseline still tunes its own.
    """

    are_held = False

    @classmethod
    def notice(cls, kernel: Any) -> None:
        if len((steering := Steering(kernel)).configs) > 1:
            held = Pin(steering, None)
            steering.take_over(lambda *a, **k: (held.run if cls.are_held else steering.unsteered)(*a, **k))


class Target:
    def __init__(self, kernel: Any, name: str, interpreted: bool) -> None:
        self._name = name
        self.steering = Steering(kernel)
        self._tuner = self.steering.autotuner
        self._choose: Callable[[Arguments], Config] | None = None
        self.steering.take_over(self._launch)
        watch_kernels(Siblings.notice)
        if interpreted and self._tuner:
            self._tuner.do_bench = _wall_clock  # Triton's own needs a GPU

    def labels(self, kernel: Kernel) -> dict[str, Any]:
        """By these, `kexp pin` finds the kernel in a program, and sees whether it has changed."""
        module, _, name = self._name.rpartition(":")
        module = module or (Path(kernel.source).stem if is_file(kernel.source) else kernel.source)
        return {"pins": f"{module}:{name}", "target_hash": source_hash(self.steering.layers[-1])}

    def check_knobs(self, knobs: Iterable[str]) -> None:
        known = {*self.steering.names, *LAUNCH_OPTIONS}
        for knob in knobs:
            if knob not in known:
                raise InputError(f"space.knobs.{knob}: {self._name} has no such argument. {suggest(knob, known)}")

    def own_space(self) -> Space | None:
        for config in self.steering.configs:
            for name, value in config.items():
                if not fits_a_table(value):
                    raise InputError(f"{self._name}: a table cannot hold {name}={value!r}. Give the YAML a space.")
        return Space.listing(self.steering.configs) if self._tuner else None

    def run_with(self, config: Config, run: Callable[[], object]) -> object:
        return self._run(run, lambda _: config)

    def survey(self, case: Case, run: Callable[[], object]) -> CaseFacts:
        """The key of this case and the configs that the autotuner's pruning leaves, from the launch's arguments."""
        arguments = self._arguments(run)
        names = [
            *(self._tuner.keys if self._tuner else ()),
            *(axis for axis in case if arguments.get(axis) == case[axis]),
        ]
        key = {name: arguments[name] for name in names if name in arguments}
        allowed = self.steering.allowed(arguments) if self._tuner else None
        return CaseFacts(
            default=None if self._tuner else self._as_launched(arguments),
            key=point({name: key_value(value) for name, value in key.items()} | {DTYPES: dtypes_of(arguments)}),
            allowed=allowed,
        )

    def autotune(self, run: Callable[[], object]) -> Config:
        """What Triton's own autotuner chooses."""
        if not self._tuner:
            raise InputError(f"strategy=autotune needs a kernel under @triton.autotune, and {self._name} is not")
        self._tuner.cache.clear()
        self._run(run, None)
        return point(self._tuner.best_config.all_kwargs())

    def _run(self, run: Callable[[], object], choose: Callable[[Arguments], Config] | None) -> object:
        """With nothing to choose, the kernel is left to itself."""
        self._choose, Siblings.are_held = choose, True
        try:
            return run()
        finally:
            Siblings.are_held = False

    def _launch(self, *args: Any, **kwargs: Any) -> Any:
        if self._choose is None:
            return self.steering.unsteered(*args, **kwargs)
        arguments = self.steering.by_name(args, kwargs)
        return self.steering.launch(self._choose(arguments), arguments)

    def _arguments(self, run: Callable[[], object]) -> Mapping[str, Any]:
        seen: dict[str, Any] = {}

        def stop(arguments: Mapping[str, Any]) -> Config:
            seen.update(arguments)
            raise _Launched

        with suppress(_Launched):
            self._run(run, stop)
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
