"""Noticing every Triton kernel of a process at its first launch, whenever and wherever it was defined."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from kexp.core.imports import after_import
from kexp.tables.steering import STEERING, layers_of

NOTICED = "_kexp_noticed"

OWN_RUNS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""Each class's own `run`, by the wrapper that watches it. A pinned kernel needs no watching."""

_noticed: list[Any] = []
_watchers: list[Callable[[Any], object]] = []


def watch_kernels(watcher: Callable[[Any], object]) -> None:
    """Tell the watcher of each kernel that nothing steers, just before its first launch, so that it may take it over.

    It replaces any earlier watcher, and is told at once of the kernels that that one was.
    """
    if not _watchers:
        after_import("triton", lambda triton: _watch_classes(triton.runtime.KernelInterface))
    _watchers[:] = [watcher]
    for kernel in list(_noticed):
        watcher(kernel)


def notice(kernel: Any) -> None:
    """The layers inside this one are launched by it, and are no kernels of their own."""
    if NOTICED not in vars(kernel) and STEERING not in vars(kernel) and _watchers:
        _watchers[0](kernel)  # if it raises, so will the next launch
        _noticed.append(kernel)
    ignore(kernel)


def ignore(kernel: Any) -> None:
    for layer in layers_of(kernel):
        setattr(layer, NOTICED, True)


def _watch_classes(root: Any) -> None:
    """Each class's own `run` is wrapped, since a subclass of the autotuner need not call its parent's."""
    classes = root.__subclasses__()
    for kind in classes:
        classes += [subclass for subclass in kind.__subclasses__() if subclass not in classes]
        _watch_class(kind)

    def on_subclass(kind: type, /, **options: Any) -> None:
        super(root, kind).__init_subclass__(**options)
        _watch_class(kind)

    root.__init_subclass__ = classmethod(on_subclass)


def _watch_class(kind: Any) -> None:
    # Inductor has a class for the kernels that it generates. They are not the program's, so nothing steers them.
    if not (own_run := vars(kind).get("run")) or kind.__module__.startswith("torch."):
        return

    @wraps(own_run)
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if NOTICED in kernel.__dict__ or kwargs.get("warmup"):
            return own_run(kernel, *args, **kwargs)
        was_steered = STEERING in vars(kernel)
        notice(kernel)
        return own_run(kernel, *args, **kwargs) if was_steered else kernel.run(*args, **kwargs)

    run._torchdynamo_inline = own_run  # type: ignore[attr-defined]  # torch.compile traces through heuristics
    kind.run, OWN_RUNS[run] = run, own_run
