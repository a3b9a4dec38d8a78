"""Triton as a back end: learns what a launch would compile, and compiles that in a process with no CUDA context."""

import gc
import io
import logging
import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from traceback import walk_tb
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.errors import CompilationError
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import InterpreterError, OutOfResources
from triton.runtime.jit import JITFunction

from kexp.backends.protocol import Build, Diagnosis, KernelUsage
from kexp.backends.triton.hook import time_on_host
from kexp.core.experiment import Hardware
from kexp.core.trial import Status

NAME = "triton"
UNKNOWN = f"kexp does not know the compile hook of Triton {triton.__version__}, so configs compile one at a time"

log = logging.getLogger(__name__)


class TritonBackend:
    def prepare_interpreter(self) -> None:
        # It checks each integer operation for overflow, and outside its debug mode discards the answer.
        builder = import_module("triton.runtime.interpreter").interpreter_builder
        builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
        triton.runtime.Autotuner.do_bench = staticmethod(time_on_host)

    def warm_up(self) -> None:
        import_module("triton.runtime.cache").triton_key()
        import_module("triton.backends.nvidia.driver").CudaUtils()
        import_module("triton.experimental.gluon.nvidia.hopper")  # the first launch imports it

    @contextmanager
    def discover(self, found: Callable[[Build], None], warn: Callable[[str], None]) -> Iterator[None]:
        launch = JITFunction.run

        def suppressed(function: JITFunction, *args: Any, **kwargs: Any) -> None:
            if isinstance(build := launch(function, *args, **kwargs | {"warmup": True}), Build):
                found(build)

        def on_miss(**request: Any) -> bool:
            """Returning True keeps Triton from compiling."""
            try:
                build, cache = _requested_build(request)
            except (KeyError, AttributeError, ValueError, TypeError) as error:
                warn(f"{UNKNOWN} ({type(error).__name__}: {error})")
                return True
            found(build)
            # Describing a miss takes a millisecond, so the config's other cases find this in the kernel's place.
            cache[request["key"]] = build
            undo.callback(cache.pop, request["key"])
            return True

        with ExitStack() as undo:
            undo.enter_context(patch.object(JITFunction, "run", suppressed))
            try:
                undo.enter_context(patch.object(triton.knobs.runtime, "jit_cache_hook", on_miss))
                # Triton would spell the request in JSON for the hook, and fail on a function passed as a constant.
                undo.enter_context(patch("triton.runtime.jit.serialize_specialization_data", _only_options))
                # Another kernel's autotuner must not choose, and remember, by timing nothing.
                undo.enter_context(patch.object(Autotuner, "_bench", _interrupt))
            except AttributeError as error:
                warn(f"{UNKNOWN} ({error})")
                undo.enter_context(patch.object(Autotuner, "run", _interrupt))
                undo.enter_context(patch.object(JITFunction, "run", _interrupt))
            yield

    def build(self, recipe: bytes, on_start: Callable[[], None]) -> None:
        try:
            function, signature, constants, attributes, options, target = _Unpickler(io.BytesIO(recipe)).load()
        except (LookupError, AttributeError, ImportError):
            return  # a kernel made at run time, which only the worker has
        on_start()
        kind = triton.experimental.gluon._runtime.GluonASTSource if function.is_gluon() else triton.compiler.ASTSource
        kernel = triton.compile(kind(function, signature, constants, attributes), target, options)
        # Triton 3.6 runs the C compiler once for each signature, at the first launch. Get that done here too.
        try:
            driver = import_module("triton.backends.nvidia.driver")
            if hasattr(driver, "make_launcher") and kernel.metadata.target.backend == "cuda":
                driver.CudaLauncher(kernel.src, kernel.metadata)
        except Exception:
            log.debug("the launcher is left for the worker to build", exc_info=True)

    def wrap_compiles(self, around: Callable[[], AbstractContextManager[None]]) -> None:
        compile_kernel = triton.compiler.compile

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            with around():
                return compile_kernel(*args, **kwargs)

        triton.compiler.compile = wrapped

    def classify(self, error: BaseException) -> Diagnosis | None:
        if isinstance(error, OutOfResources):
            return Diagnosis(Status.OUT_OF_RESOURCES, error, str(error))
        if not isinstance(error, CompilationError | InterpreterError):
            return None
        places = _places(error)
        while isinstance(error, CompilationError | InterpreterError) and error.__cause__:
            error = error.__cause__
            places += _places(error)
        message = getattr(error, "error_message", None) or str(error)
        if "only 0-dimensional arrays" in message:
            message += " (Triton 3.6's interpreter needs NumPy below 2.4)"
        return Diagnosis(Status.COMPILE_ERROR, error, message, places)

    @contextmanager
    def resources(self, usages: list[KernelUsage]) -> Iterator[None]:
        with _noting_kernels() as kernels:
            yield
        loaded = (kernel for kernel in kernels if getattr(kernel, "n_regs", None) is not None)
        usages += (KernelUsage(k.n_spills, k.metadata.shared, k.n_regs, k.metadata.num_warps) for k in loaded)


def around_autotuning(around: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[object]:
    """While this is open, Triton's autotuner times each of its configs inside `around()`."""
    bench = Autotuner._bench

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with around():
            return bench(*args, **kwargs)

    return patch.object(Autotuner, "_bench", wrapped)


def compile_for(hardware: Hardware, call: Callable[[], object]) -> list[Any]:
    """Returns the compiled kernels that the call would launch on a GPU that need not be here."""
    pretend_to_have(hardware.vendor, hardware.capability or 0)
    with _noting_kernels(warmup=True) as kernels:
        call()
    return kernels


def pretend_to_have(vendor: str, capability: int) -> None:
    """Makes Triton compile for this GPU. Nothing can be launched afterwards."""
    arch = {94: "gfx942", 90: "gfx90a"}.get(capability, f"gfx{capability}0")
    target = GPUTarget("hip", arch, 64) if vendor == "amd" else GPUTarget("cuda", capability, 32)
    driver = {"get_current_target": lambda: target, "get_current_device": lambda: target, "get_current_stream": id}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))  # Triton caches by device, so each target is one


@contextmanager
def _noting_kernels(**options: Any) -> Iterator[list[Any]]:
    launch, kernels = JITFunction.run, []

    def noted(*args: Any, **kwargs: Any) -> Any:
        kernels.append(kernel := launch(*args, **kwargs | options))
        return kernel

    JITFunction.run = noted
    try:
        yield kernels
    finally:
        JITFunction.run = launch


def _places(error: Any) -> list[tuple[str, int]]:
    """Returns an error's files and lines. A CompilationError has only its function's text, and a line within that."""
    places = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    if isinstance(error, CompilationError) and hasattr(error.node, "lineno"):
        for function in (one for one in gc.get_objects() if issubclass(type(one), JITFunction)):
            if function.src is error.src:
                decorators = len(function.raw_src) - len(function.src.splitlines())
                line = function.starting_line_number + decorators + error.node.lineno - 1
                places.append((function.fn.__code__.co_filename, line))
    return places


def _requested_build(request: dict[str, Any]) -> tuple[Build, dict[str, Any]]:
    """Reads what Triton tells its compile hook. Returns the build, and the cache in which Triton looked for it."""
    function, details = request["fn"].jit_function, request["compile"]
    cache, _keys, target, *_rest = function.device_caches[details["device"]]
    source = function, details["signature"], details["constants"], details["configs"][0]
    _Pickler(recipe := io.BytesIO()).dump((*source, details["specialization_data"], target))
    return Build(NAME, function.cache_key + request["key"], recipe.getvalue()), cache


def _only_options(name: str, signature: Any, constants: Any, attributes: Any, options: Any, *_: Any) -> dict[str, Any]:
    return dict(vars(options))


def _interrupt(*args: Any, **kwargs: Any) -> NoReturn:
    raise InterruptedError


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
            function = getattr(import_module(module), name)
            while not isinstance(function, JITFunction):  # under autotune and heuristics
                function = function.fn
            if function.cache_key == source_hash:
                return function
        raise LookupError(name)
