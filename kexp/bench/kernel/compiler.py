"""Compiling ahead: learn what a launch would compile, and compile just that in a process with no CUDA context."""

import importlib
import io
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from kexp.bench.kernel.faults import Stage
from kexp.bench.kernel.reporter import Reporter
from kexp.bench.kernel.source import KernelFile
from kexp.core.experiment import Kernel

NICENESS = 10  # the worker and the scheduler must never wait for a core


class Build(NamedTuple):
    """One kernel to compile."""

    key: str
    recipe: bytes


class Discovery:
    """While open, no Triton kernel is launched or compiled; `needs` says what a call would have compiled."""

    def __init__(self) -> None:
        self._needed: dict[str, Build] = {}
        self._stand_ins: list[tuple[dict[str, Any], str]] = []

    def needs(self, call: Callable[[], object]) -> list[Build]:
        self._needed = {}
        with suppress(Exception):  # the call works on garbage; the worker will compile whatever is missed
            call()
        return list(self._needed.values())

    @contextmanager
    def open(self) -> Iterator["Discovery"]:
        launch = JITFunction.run

        def suppressed(function: JITFunction, *args: Any, **kwargs: Any) -> None:
            if isinstance(build := launch(function, *args, **kwargs | {"warmup": True}), Build):
                self._needed[build.key] = build

        try:
            with (
                patch.object(JITFunction, "run", suppressed),
                # Triton would spell the request in JSON for the hook, and fail on a function passed as a constant.
                patch("triton.runtime.jit.serialize_specialization_data", _only_options),
                patch.object(triton.knobs.runtime, "jit_cache_hook", self._on_miss),
                # Another kernel's autotuner must not choose, and remember, by timing nothing.
                patch.object(Autotuner, "_bench", _interrupt),
            ):
                yield self
        finally:
            for cache, key in self._stand_ins:
                del cache[key]

    def _on_miss(self, key: str, fn: Any, compile: dict[str, Any], **_: Any) -> bool:
        function = fn.jit_function
        cache, _keys, target, *_rest = function.device_caches[compile["device"]]
        options = compile["specialization_data"]
        recipe = (function, compile["signature"], compile["constants"], compile["configs"][0], options, target)
        build = self._needed[function.cache_key + key] = Build(function.cache_key + key, _pickle(recipe))
        # Describing a miss takes a millisecond, so the config's other cases find this in the kernel's place.
        cache[key] = build
        self._stand_ins.append((cache, key))
        return True


def _only_options(name: str, signature: Any, constants: Any, attributes: Any, options: Any, *_: Any) -> dict[str, Any]:
    return dict(vars(options))


def _interrupt(*args: Any, **kwargs: Any) -> NoReturn:
    raise InterruptedError


class Compiler:
    """Serves builds. The worker's launch then finds each in Triton's disk cache."""

    def __init__(self, kernel: Kernel, reporter: Reporter) -> None:
        os.nice(NICENESS)
        self._reporter = reporter
        KernelFile(kernel).find(kernel.target)

    def wake(self) -> None:
        """Calling anything starts the process."""

    def build(self, recipe: bytes) -> None:
        try:
            function, signature, constants, attributes, options, target = _Unpickler(io.BytesIO(recipe)).load()
        except (LookupError, AttributeError, ImportError):
            return  # a kernel made at run time, which only the worker has
        self._reporter.enter(Stage.COMPILE)
        kind = triton.experimental.gluon._runtime.GluonASTSource if function.is_gluon() else triton.compiler.ASTSource
        kernel = triton.compile(kind(function, signature, constants, attributes), target, options)
        _build_launcher(kernel)


def _build_launcher(kernel: Any) -> None:
    """Triton 3.6 runs the C compiler once for each signature, at the first launch. Get that done here too."""
    with suppress(Exception):
        driver = importlib.import_module("triton.backends.nvidia.driver")
        if hasattr(driver, "make_launcher") and kernel.metadata.target.backend == "cuda":
            driver.CudaLauncher(kernel.src, kernel.metadata)


def _pickle(recipe: object) -> bytes:
    _Pickler(buffer := io.BytesIO()).dump(recipe)
    return buffer.getvalue()


class _Pickler(pickle.Pickler):
    """Triton functions travel by name, with the hash of their source."""

    def persistent_id(self, value: object) -> tuple[str, str, str] | None:
        if isinstance(value, JITFunction):
            return value.fn.__module__, value.fn.__name__, value.cache_key
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, reference: tuple[str, str, str]) -> JITFunction:
        module, name, source_hash = reference
        with suppress(ImportError, AttributeError):
            function = getattr(importlib.import_module(module), name)
            while not isinstance(function, JITFunction):  # under autotune and heuristics
                function = function.fn
            if function.cache_key == source_hash:
                return function
        raise LookupError(name)
