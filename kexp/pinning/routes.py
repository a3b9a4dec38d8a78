"""Keeps a pin's choices, so that a launch costs little: a few microseconds would be a fifth of Triton's own.

A route is a function that sends on every launch with one key. Loops over the arguments and keywords cost the most, so
code is generated for each way of calling a kernel, as Triton does for itself, and arguments go on by position.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from kexp.backends.triton.hook import CONFIG_OPTIONS, Choice, KernelCall, LaunchHook
from kexp.backends.triton.kernels import Arguments
from kexp.backends.triton.watching import OWN_RUNS

Route = Callable[[Sequence[Any], Arguments], Any]
"""It takes a launch's positional arguments and its keywords."""
KeyReader = Callable[[Sequence[Any], Arguments], object]
Ranges = Mapping[str, Callable[[Any], object]]
"""For each axis on which a range of sizes gets one route: the function that names a size's range."""


def key_reader(hook: LaunchHook, call: KernelCall, deciding: Collection[str], ranges: Ranges) -> KeyReader:
    """Returns a function for launches of this form. It reads the deciding values, and the others' dtypes or types."""

    def part(name: str, source: str) -> str:
        if name not in deciding:
            return f"getattr(value := {source}, 'dtype', None) or value.__class__"
        return f"ranges[{name!r}]({source})" if name in ranges else source

    parts = "".join(f"{part(name, source)}, " for name, source in _sources(hook, call).items() if name != "grid")
    reader: KeyReader = eval(f"lambda args, kwargs: ({parts})", {"ranges": ranges})
    return reader


def pinned_route(hook: LaunchHook, call: KernelCall, choice: Choice, choose_again: Route) -> Route:
    """Returns a route that launches with this choice, for as long as the autotuner stays as it is now."""
    kind, tuner, config, entries = type(hook.below), hook.autotuner, choice.config, hook.own_entries
    values = config.all_kwargs() if config else dict(choice.values)
    key, configs, knobs = hook.cache_key(call), tuner and list(tuner.configs), config and dict(config.kwargs)
    send = _sender(hook, call, values)

    def route(args: Sequence[Any], kwargs: Arguments) -> Any:
        if tuner:
            if tuner.configs != configs or config.kwargs != knobs or tuner.cache.get(key) is not entries.get(key):
                return choose_again(args, kwargs)
            tuner.best_config = config
            if config.pre_hook:
                config.pre_hook({**hook.call(args, kwargs).arguments, **values})
        try:
            return send(OWN_RUNS.get(kind.run, kind.run), args, kwargs)
        except Exception as error:
            # Triton builds another binary for other alignments, which may not fit. Nor may the grid of a larger size.
            if not hook.was_refused(hook.call(args, kwargs), choice, error):
                raise
        return choose_again(args, kwargs)

    return route


def unpinned_route(hook: LaunchHook, choose_again: Route) -> Route:
    """Returns a route that leaves each launch as it is, for as long as the autotuner has its present configs."""
    tuner = hook.autotuner
    configs = tuner and list(tuner.configs)

    def route(args: Sequence[Any], kwargs: Arguments) -> Any:
        if tuner and tuner.configs != configs:
            return choose_again(args, kwargs)
        return hook.unhooked(*args, **kwargs)

    return route


def _sender(hook: LaunchHook, call: KernelCall, values: Arguments) -> Callable[..., Any]:
    """Returns a function that calls `run` on the layer below the hook, with these values among the arguments."""
    scope = {f"value_{number}": value for number, value in enumerate(values.values())}
    sources = _sources(hook, call) | dict(zip(values, scope, strict=True))
    by_position = [sources.pop(name) for name in hook.names[: _positional_count(hook, call, sources)]]
    by_name = [f"{name}={one}" if name.isidentifier() else f"**{{{name!r}: {one}}}" for name, one in sources.items()]
    code = f"lambda run, args, kwargs: run(below, {', '.join([*by_position, *by_name])})"
    send: Callable[..., Any] = eval(code, {**scope, "below": hook.below})
    return send


def _sources(hook: LaunchHook, call: KernelCall) -> dict[str, str]:
    """Returns, for each argument of a launch of this form, the expression that reads it."""
    by_position = {name: f"args[{place}]" for place, name in enumerate(hook.names[: len(call.args)])}
    return by_position | {name: f"kwargs[{name!r}]" for name in call.kwargs}


def _positional_count(hook: LaunchHook, call: KernelCall, known: Collection[str]) -> int:
    """Counts the arguments that may go by position. Options and what heuristics set must stay keywords."""
    if hook.layers[-1].pre_run_hooks:  # they can tell how an argument was passed
        return len(call.args)
    names = hook.names[: hook.function.__code__.co_argcount]
    stays = (name not in known or name in hook.heuristics or name in CONFIG_OPTIONS for name in names)
    keywords = (place for place, does in enumerate(stays) if does and place >= len(call.args))
    return next(keywords, len(names))
