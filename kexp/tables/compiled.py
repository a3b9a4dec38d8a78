"""Pins under torch.compile, which never calls a kernel's `run`: it reads the kernel, and launches it by itself.

Dynamo and `torch.library.wrap_triton` both turn a launch into a graph node in one method. There, a pinned kernel is
exchanged for one with a single config, which Inductor has no reason to autotune.
"""

import copy
import sys
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from kexp.core.imports import after_import
from kexp.core.point import Config
from kexp.tables.pinning import Pin
from kexp.tables.steering import CONFIG_OPTIONS, DTYPES, STEERING, Arguments, dtypes_of, steering_of
from kexp.tables.watching import ignore, notice

LAUNCHES = "torch._higher_order_ops.triton_kernel_wrap"


def install(pin: Pin) -> None:
    """Give the pin every later launch of its kernel, eager or compiled."""
    pin.steering.take_over(pin.run)
    pin.run.pin = pin  # type: ignore[attr-defined]
    follow_torch_compile()
    after_import("torch._dynamo", lambda _: _keep_dynamo_out(pin))
    forget_compiled(pin.steering.layers)


@cache
def follow_torch_compile() -> None:
    after_import(LAUNCHES, _hook_launches)


def forget_compiled(layers: Sequence[Any] | None = None) -> None:
    """A graph that was compiled with this kernel, or with any, before it was pinned must be compiled again."""
    if (launches := sys.modules.get(LAUNCHES)) and not _inside.tracing:
        traced = launches.kernel_side_table.id_to_kernel.values()
        if any(layers is None or kernel is layer for kernel in traced for layer in layers or [None]):
            sys.modules["torch"].compiler.reset()


class _Inside(threading.local):
    tracing = False
    """Whether torch is at work on a launch, for which it makes kernels of its own and calls itself with them."""


_inside = _Inside()


def _keep_dynamo_out(pin: Pin) -> None:
    """Where it traces through heuristics, it goes on to the kernel. After a graph break, a pin runs as plain Python."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(pin.run.__code__, never)
    layer = pin.steering.layer
    pin.run._torchdynamo_inline = lambda *args, **kwargs: type(layer).run(layer, *args, **kwargs)  # type: ignore[attr-defined]


def _hook_launches(launches: Any) -> None:
    trace = launches.TritonHOPifier.call_triton_kernel

    def trace_pinned(tracer: Any, variable: Any, args: Sequence[Any], kwargs: dict[str, Any], tx: Any) -> Any:
        if _inside.tracing:
            return trace(tracer, variable, args, kwargs, tx)
        _inside.tracing = True
        try:
            notice(variable.kernel)
            if pin := _pin_of(variable.kernel):
                variable, args, kwargs = _with_one_config(pin, tracer, variable, args, kwargs, tx)
            return trace(tracer, variable, args, kwargs, tx)
        finally:
            _inside.tracing = False

    launches.TritonHOPifier.call_triton_kernel = trace_pinned


def _pin_of(kernel: Any) -> Pin | None:
    steering = steering_of(kernel)
    pin = getattr(steering and steering.run, "pin", None)
    return pin if isinstance(pin, Pin) and kernel is (pin.steering.autotuner or pin.steering.layers[-1]) else None


def _with_one_config(
    pin: Pin, tracer: Any, variable: Any, args: Sequence[Any], kwargs: dict[str, Any], tx: Any
) -> tuple[Any, Sequence[Any], dict[str, Any]]:
    steering, traced = pin.steering, pin.steering.by_name(args, kwargs)
    try:
        arguments = {name: _example(value) if tx else value for name, value in traced.items()}
        config = _choose(pin, arguments)
    except (TypeError, RuntimeError, NotImplementedError) as error:
        if pin.table:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            pin.table.complain("compile", f"torch.compile cannot use {pin.table.name}, and picks a config: {cause}")
        return variable, args, kwargs
    triton = sys.modules["triton"]
    if steering.autotuner:
        own, below = copy.deepcopy(steering.triton_config(config, arguments)), steering.below
    else:
        # What the table leaves out stays as the launcher, or else Triton, has it.
        options = {name: value for name, value in config.items() if name in CONFIG_OPTIONS}
        own = triton.Config({name: value for name, value in config.items() if name not in options}, **options)
        below = _plain_copy(steering.layers)
        traced = {name: value for name, value in traced.items() if name not in steering.heuristics}
    kernel = triton.autotune([own], key=[])(below)
    ignore(kernel)
    rest = {name: value for name, value in traced.items() if name not in config and name not in own.kwargs}
    renewed = copy.copy(variable)
    tracer.init_variable(renewed, kernel, None, variable.grid)
    return renewed, (), rest


def _choose(pin: Pin, arguments: Arguments) -> Config:
    from torch import SymBool, SymFloat, SymInt
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    from kexp.tables.traced import at_keys

    symbols = (SymInt, SymFloat, SymBool)

    def choose(arguments: Mapping[str, Any]) -> Config:
        values = pin.values_of(arguments)
        case = {axis: values.get(axis) for axis in pin.axes}
        case = {axis: guard_scalar(v) if isinstance(v, symbols[1:]) else v for axis, v in case.items()}
        if pin.table is None:
            return pin.choose(arguments, {axis: None if isinstance(v, SymInt) else v for axis, v in case.items()})
        if DTYPES in pin.table.axes:
            case[DTYPES] = dtypes_of(arguments)
        return pin.choose(arguments, at_keys(pin.table, case, symbols=symbols))

    try:
        return choose(arguments)
    except TypeError:  # a pruner has put a symbol into a config, so each size gets a graph of its own
        return choose({name: guard_scalar(v) if isinstance(v, symbols) else v for name, v in arguments.items()})


def _example(variable: Any) -> Any:
    """What one of Dynamo's variables stands for: a constant, a symbol, or a tensor that has a shape and no data."""
    variable = variable.realize()
    if hasattr(variable, "get_tensor"):  # a descriptor
        variable = variable.get_tensor()
    if variable.is_python_constant():
        return variable.as_python_constant()
    return variable.as_proxy().node.meta["example_value"]


def _plain_copy(layers: Sequence[Any]) -> Any:
    """A plain kernel with its heuristics, and without its pin, which would choose again in an eager backend."""
    copies = [copy.copy(layer) for layer in layers]
    for outer, inner in zip(copies, [*copies[1:], layers[-1].fn], strict=True):
        outer.fn = inner
        for name in ("run", STEERING):
            vars(outer).pop(name, None)
    return copies[0]
