"""Taking over the choice of config at a Triton kernel's launches, without editing the kernel or importing Triton."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from kexp.core.dtypes import short_name
from kexp.core.errors import InputError
from kexp.core.point import Config, point

DTYPES = "dtypes"
"""The axis that holds the dtypes of a launch's tensors, as Triton's own key does."""

Arguments = Mapping[str, Any]


def dtypes_of(arguments: Arguments) -> str:
    return ",".join(short_name(value.dtype) for value in arguments.values() if hasattr(value, "dtype"))


class Steering:
    """Replaces `run` on a kernel, in place, so that whoever imported the kernel is steered too.

    Decorators nest through `.fn`. The autotuner's layer is the one taken over, so heuristics outside it have already
    added to the key, and those inside it see the config. With no autotuner it is the outermost.
    """

    def __init__(self, kernel: Any) -> None:
        layers = list(_layers(kernel))
        if not layers:
            raise InputError(f"expected a kernel under @triton.jit; got {kernel!r}")
        self.autotuner = next((layer for layer in layers if hasattr(layer, "configs")), None)
        self.choose: Callable[[Arguments], Mapping[str, Any]] | None = None
        """It maps a launch's arguments, by name, to its config. None leaves the kernel to itself."""
        self.names: list[str] = list(layers[-1].arg_names)
        self._own = {point(config.all_kwargs()): config for config in getattr(self.autotuner, "configs", ())}
        layer = self.autotuner or kernel
        vars(layer).pop("run", None)  # a later steering replaces an earlier one
        self._unsteered = layer.run
        layer.run = self._run

    @property
    def configs(self) -> list[Config]:
        return list(self._own)

    @staticmethod
    def key_value(value: object) -> object:
        return value if isinstance(value, int | float | str | None) else str(value)

    def unpruned(self, arguments: Arguments) -> tuple[Config, ...]:
        """The autotuner's configs that its author allows for these arguments."""
        prune = getattr(self.autotuner, "early_config_prune", None)
        if prune is None:
            return tuple(self._own)
        kept = prune(list(self._own.values()), dict(arguments), **arguments)
        return tuple(point(config.all_kwargs()) for config in kept)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if self.choose is None:
            return self._unsteered(*args, **kwargs)
        named = dict(zip(self.names, args, strict=False))
        # In the order of the signature, however the call gave them, since that is the order of the dtypes.
        named |= {name: kwargs[name] for name in self.names[len(args) :] if name in kwargs} | kwargs
        config = self.choose(named)
        if self.autotuner is None:
            return self._unsteered(**named | dict(config))
        own = self._own.get(config) if isinstance(config, Config) else None
        own = own or self.autotuner.configs[0]  # supplies the pre_hook, and what a narrower space leaves out
        named |= own.all_kwargs() | dict(config)
        self.autotuner.best_config = own
        if own.pre_hook:
            own.pre_hook(dict(named))
        return self.autotuner.fn.run(**named)


def _layers(kernel: Any) -> Iterator[Any]:
    while hasattr(kernel, "fn") and hasattr(kernel, "run"):
        yield kernel
        kernel = kernel.fn
