"""Hooks under torch.compile, which never calls a kernel's `run`: it reads the kernel, and launches it by itself.

Dynamo and `torch.library.wrap_triton` both turn a launch into a graph node in one method. There, a hooked kernel is
exchanged for one with a single config, which Inductor has no reason to autotune.
"""

import copy
import hashlib
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from kexp.backends.triton.hook import CONFIG_OPTIONS, HOOK, Choice, LaunchHook, hook_of
from kexp.backends.triton.kernels import Arguments
from kexp.backends.triton.watching import ignore, notice
from kexp.core.errors import NoConfigError, TableWarning, warn
from kexp.core.imports import after_import

DYNAMO, LAUNCHES = "torch._dynamo", "torch._higher_order_ops.triton_kernel_wrap"
UNKNOWN = "kexp does not know this torch's compiler, so only eager launches are captured or pinned"


class _Inside(threading.local):
    tracing = False
    """Whether torch is at work on a launch, for which it makes kernels of its own and calls itself with them."""


_inside = _Inside()


def run_eagerly() -> None:
    """Makes compiled functions run as plain Python. Compiled modules keep their wrappers, and so their state's keys."""
    _after_import(DYNAMO, lambda _: sys.modules["torch"].compiler.set_stance("force_eager"))


@cache
def follow_torch_compile() -> None:
    """Lets each hook's `when_traced` choose the config of the launches that torch.compile traces from now on."""
    _after_import(LAUNCHES, _hook_launches)


def hide_from_dynamo(hook: LaunchHook) -> None:
    """Lets Dynamo trace through heuristics to the kernel. After a graph break, the hook runs as plain Python."""
    run: Any = hook.run
    run._torchdynamo_inline = lambda *args, **kwargs: type(hook.layer).run(hook.layer, *args, **kwargs)
    never_compile(run)


def never_compile(function: Callable[..., Any]) -> None:
    """Keeps Dynamo from compiling the function, and what it calls, when a graph break leads to it."""

    def skip(_dynamo: object) -> None:
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        frames.set_code_exec_strategy(function.__code__, never)

    _after_import(DYNAMO, skip)


def renew_graphs(pins: str, layers: Sequence[Any] | None = None) -> None:
    """Keeps torch from using a graph that was compiled under other pins, in this process or from its disk cache.

    `pins` is text that tells these pins from any others. `layers` are the kernel's, if only one has been pinned.
    """

    def tag(config: Any) -> None:
        config.cache_key_tag += f" kexp:{hashlib.sha256(pins.encode()).hexdigest()[:16]}"

    def reset(launches: Any) -> None:
        traced = launches.kernel_side_table.id_to_kernel.values()
        if any(layers is None or any(kernel is layer for layer in layers) for kernel in traced):
            sys.modules["torch"].compiler.reset()

    _after_import("torch.compiler.config", tag)
    if LAUNCHES in sys.modules:
        _after_import(LAUNCHES, reset)


def _after_import(module: str, action: Callable[[Any], object]) -> None:
    def act(loaded: Any) -> None:
        try:
            action(loaded)
        except Exception as error:
            warn(f"{UNKNOWN} ({type(error).__name__}: {error})")

    after_import(module, act)


def _hook_launches(launches: Any) -> None:
    trace = launches.TritonHOPifier.call_triton_kernel

    def trace_hooked(tracer: Any, variable: Any, args: Sequence[Any], kwargs: dict[str, Any], tx: Any) -> Any:
        if _inside.tracing:
            return trace(tracer, variable, args, kwargs, tx)
        _inside.tracing = True
        try:
            try:
                variable, args, kwargs = _exchanged(tracer, variable, args, kwargs, tx)
            except (NoConfigError, TableWarning):  # the user has asked for these
                raise
            except Exception as error:
                warn(f"{UNKNOWN} ({type(error).__name__}: {error})")
            return trace(tracer, variable, args, kwargs, tx)
        finally:
            _inside.tracing = False

    launches.TritonHOPifier.call_triton_kernel = trace_hooked


def _exchanged(
    tracer: Any, variable: Any, args: Sequence[Any], kwargs: dict[str, Any], tx: Any
) -> tuple[Any, Sequence[Any], dict[str, Any]]:
    notice(variable.kernel)
    hook = hook_of(variable.kernel)
    if not (hook and hook.when_traced and variable.kernel is (hook.autotuner or hook.layers[-1])):
        return variable, args, kwargs
    value_of = partial(_example, is_dynamo=tx is not None)
    # Around a plain kernel, Dynamo has run the heuristics already, on the launcher's config.
    given = {name: value for name, value in kwargs.items() if name not in hook.heuristics}
    named = {name: value_of(value) for name, value in given.items()} | {"grid": _grid_stub(variable.grid)}
    choice = hook.when_traced(hook.call(list(map(value_of, args)), named))
    if choice is None:
        return variable, args, kwargs
    renewed = copy.copy(variable)
    tracer.init_variable(renewed, _with_one_config(hook, choice), None, variable.grid)
    return renewed, (), {k: v for k, v in hook.call(args, given).arguments.items() if k not in choice.values}


def _grid_stub(grid: Any) -> Callable[[Arguments], list[Any]]:
    """Returns a grid that follows the knobs that this one's code names. A traced grid cannot be called."""
    code = grid.get_code() if hasattr(grid, "get_code") else getattr(grid, "__code__", None)
    return lambda meta: [meta[name] for name in getattr(code, "co_consts", ()) if type(name) is str and name in meta]


def _with_one_config(hook: LaunchHook, choice: Choice) -> Any:
    triton = sys.modules["triton"]
    if hook.autotuner:
        config, below = copy.deepcopy(choice.config), hook.below
    else:
        knobs = {name: value for name, value in choice.values.items() if name not in CONFIG_OPTIONS}
        config = triton.Config(knobs, **{name: value for name, value in choice.values.items() if name not in knobs})
        below = _unhooked_copy(hook.layers)
    ignore(kernel := triton.autotune([config], key=[])(below))
    return kernel


def _example(variable: Any, is_dynamo: bool) -> Any:
    """Returns what one of Dynamo's variables stands for: a constant, a symbol, or a tensor with a shape and no data."""
    if not is_dynamo:
        return variable
    variable = variable.realize()
    if hasattr(variable, "get_tensor"):  # a descriptor
        variable = variable.get_tensor()
    if variable.is_python_constant():
        return variable.as_python_constant()
    return variable.as_proxy().node.meta["example_value"]


def _unhooked_copy(layers: Sequence[Any]) -> Any:
    """Copies a plain kernel with its heuristics. Its hook stays out, since an eager back end would ask it again."""
    copies = [copy.copy(layer) for layer in layers]
    for outer, inner in zip(copies, [*copies[1:], layers[-1].fn], strict=True):
        outer.fn = inner
        for name in ("run", HOOK):
            vars(outer).pop(name, None)
    if hasattr(innermost := copies[-1], "device_caches"):  # filling that cache is what prepares a kernel to compile
        innermost.device_caches = defaultdict(innermost.create_binder)
    return copies[0]
