"""Taking over the choice of config at a Triton kernel's launches, without editing the kernel or importing Triton."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from kexp.core.dtypes import short_name
from kexp.core.errors import InputError
from kexp.core.point import Config, is_number, point

DTYPES = "dtypes"
"""The axis that holds the dtypes of a launch's tensors, as Triton's own key does."""
CONFIG_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")
"""What a `triton.Config` holds beside the kernel's own arguments."""
UNFIT = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")
STEERING = "_kexp_steering"

Arguments = Mapping[str, Any]
Run = Callable[..., Any]


def dtype_of(value: object) -> object:
    """The dtype of a tensor, or of the tensor behind a descriptor. Anything else has None."""
    return getattr(getattr(value, "base", None) if hasattr(value, "block_shape") else value, "dtype", None)


def dtypes_of(arguments: Arguments) -> str:
    return ",".join(short_name(dtype) for dtype in map(dtype_of, arguments.values()) if dtype is not None)


def key_value(value: object) -> object:
    """An argument as a table holds it, the same in every process."""
    if isinstance(value, int | float | str | None):
        return value
    if hasattr(value, "data_ptr"):
        return None
    return getattr(value, "__name__", None) if " at 0x" in str(value) else str(value)


def fits_a_table(value: object) -> bool:
    """Whether a table can hold this value of a config."""
    return isinstance(value, str | bool | tuple | None) or is_number(value)


def is_unfit(error: BaseException) -> bool:
    """Whether the error is one of those for which Triton's autotuner passes over a config. Nothing has run yet."""
    return any(kind.__name__ in UNFIT for kind in type(error).__mro__)


def layers_of(kernel: Any) -> list[Any]:
    """Decorators nest through `.fn`. The outermost comes first, and `@triton.jit` last."""
    return [kernel, *layers_of(kernel.fn)] if hasattr(kernel, "fn") and hasattr(kernel, "run") else []


def steering_of(layer: Any) -> "Steering | None":
    found: Steering | None = vars(layer).get(STEERING)
    return found


class Steering:
    """Replaces `run` on a kernel, in place, so that whoever imported the kernel is steered too.

    The autotuner's layer is the one taken over, so heuristics outside it have already added to the key, and those
    inside it see the config. With no autotuner it is the outermost.
    """

    def __init__(self, kernel: Any) -> None:
        self.layers = layers_of(kernel)
        if not self.layers:
            raise InputError(f"expected a kernel under @triton.jit; got {kernel!r}")
        self.autotuner = next((layer for layer in self.layers if hasattr(layer, "configs")), None)
        self.names: list[str] = list(self.layers[-1].arg_names)
        self.layer = self.autotuner or kernel
        self.below = self.autotuner.fn if self.autotuner else kernel
        """The layer that takes a launch once it has its config."""
        self.run: Run | None = None
        """What has taken the layer's launches over."""
        self._own = _by_point(getattr(self.autotuner, "configs", ()))
        self._known = dict(self._own)

    @property
    def configs(self) -> list[Config]:
        return list(self._own)

    @property
    def constants(self) -> list[str]:
        """The names of the `tl.constexpr` arguments."""
        annotations = self.layers[-1].fn.__annotations__
        return [name for name in self.names if "constexpr" in str(annotations.get(name))]

    @property
    def heuristics(self) -> dict[str, Callable[[Arguments], Any]]:
        """Those that see the config, in the order in which they run."""
        inner = self.layers[self.layers.index(self.below) :]
        return {name: heuristic for layer in inner for name, heuristic in getattr(layer, "values", {}).items()}

    def take_over(self, run: Run) -> None:
        """`run` gets each launch as the layer's own would. A later steering replaces an earlier one."""
        if earlier := steering_of(self.layer):
            earlier.release()
        self.run, self._class = run, type(self.layer)
        for layer in self.layers:
            setattr(layer, STEERING, self)
        if self.autotuner and "super" in inspect.unwrap(self._class.run).__code__.co_names:
            # A subclass may add arguments before it calls super().run, so that call is the one to take.
            between = type("Steered", (_triton_class(self._class),), {"run": lambda _, *a, **k: run(*a, **k)})
            self.layer.__class__ = type(self._class.__name__, (self._class, between), {})
        else:
            self.layer.run = run

    def release(self) -> None:
        if self.run:
            self.run, self.layer.__class__ = None, self._class
            vars(self.layer).pop("run", None)
            for layer in self.layers:
                vars(layer).pop(STEERING, None)

    def unsteered(self, *args: Any, **kwargs: Any) -> Any:
        """The launch that `run` was given, as it would have gone on."""
        kind = self._class if "run" in vars(self.layer) else _triton_class(self._class)
        return kind.run(self.layer, *args, **kwargs)

    def by_name(self, args: Sequence[Any], kwargs: Arguments) -> dict[str, Any]:
        """In the order of the signature, however the call gave them, since that is the order of the dtypes."""
        named = dict(zip(self.names, args, strict=False))
        return named | {name: kwargs[name] for name in self.names[len(args) :] if name in kwargs} | dict(kwargs)

    def allowed(self, arguments: Arguments, besides: Iterable[Config] = ()) -> tuple[Config, ...]:
        """What the autotuner's pruning makes of its configs, and of any besides. It may return new ones."""
        if self.autotuner is None:
            return ()
        pruner = copy.copy(self.autotuner)
        # They are copies, since some pruners edit them in place. A model of speed says nothing of what is valid.
        pruner.configs = [self._built(self._known.get(one), one) for one in (*self._own, *besides)]
        pruner.nargs, pruner.perf_model = dict(arguments), None
        kept = _by_point(pruner.prune_configs(dict(arguments)))
        self._known = kept | self._known
        return tuple(kept)

    def triton_config(self, config: Config, arguments: Arguments) -> Any:
        """An autotuner's config as Triton's object, with its `pre_hook`."""
        if config not in self._known:
            self.allowed(arguments)  # the pruner may be what makes it
            self._known.setdefault(config, self._built(None, config))
        return self._known[config]

    def launch(self, config: Config, arguments: Arguments) -> Any:
        if self.autotuner is None:
            return type(self.below).run(self.below, **{**arguments, **config})
        self.autotuner.best_config = own = self.triton_config(config, arguments)
        arguments = {**arguments, **own.all_kwargs()}
        if own.pre_hook:
            own.pre_hook(dict(arguments))
        return type(self.below).run(self.below, **arguments)

    def _built(self, model: Any, config: Config) -> Any:
        """With no model, the first config supplies the `pre_hook`, and what a narrower space leaves out."""
        built = copy.copy(model or self.layer.configs[0])
        built.kwargs = built.kwargs | {k: v for k, v in config.items() if k not in CONFIG_OPTIONS or k in built.kwargs}
        vars(built).update({name: config[name] for name in CONFIG_OPTIONS if name in config})
        return built


def _by_point(configs: Iterable[Any]) -> dict[Config, Any]:
    return {point(config.all_kwargs()): config for config in configs}


def _triton_class(kind: type) -> Any:
    """`Autotuner`, given one of its subclasses."""
    return [base for base in kind.__mro__ if "prune_configs" in vars(base)][-1]
