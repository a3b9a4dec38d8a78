"""Takes over the choice of config at a Triton kernel's launches, without editing the kernel or importing Triton."""

import copy
import hashlib
import inspect
import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from kexp.backends.triton.kernels import Arguments, key_value, layers_of, source_hash
from kexp.core.errors import InputError
from kexp.core.point import Config, point

CONFIG_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")
"""What a `triton.Config` holds beside the kernel's own arguments."""
DEFAULT_OPTIONS = {"num_warps": 4, "num_stages": 3, "num_ctas": 1}
HIP_STAGES = 2
UNFIT = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")
MAX_OUTER_GRID = 65_535  # CUDA's limit on the second and third sizes of a grid
HOOK, OWN_CLASS = "_kexp_hook", "_kexp_class"
INTERPRETER = "Triton interpreter"
NONE_TESTS = {rule.__code__.co_code for rule in (lambda args: args["x"] is None, lambda args: args["x"] is not None)}

Run = Callable[..., Any]
Allowed = Mapping[Config, Any]
"""The configs among which an autotuner would choose, each with its `triton.Config`."""


class KernelCall(NamedTuple):
    """One launch. A pruner can tell how the arguments were passed, so that is kept."""

    args: Sequence[Any]
    kwargs: Arguments
    """`grid` and `warmup` are among them."""
    arguments: Arguments
    """All of them by name, in the order of the signature."""


class Choice(NamedTuple):
    """The config for a launch."""

    values: Config
    config: Any = None
    """For an autotuner, the same as a `triton.Config`."""
    nearest_own: Any = None
    """The config of the author's that is most like it. It is `config` itself if that is the author's."""


def is_unfit(error: BaseException) -> bool:
    """Whether this is an error for which Triton's autotuner passes over a config. Nothing has run yet."""
    return any(kind.__name__ in UNFIT for kind in type(error).__mro__)


def hook_of(layer: Any) -> "LaunchHook | None":
    found: LaunchHook | None = vars(layer).get(HOOK)
    return found


class LaunchHook:
    """Replaces `run` on a kernel, in place, so that it holds for whoever has imported the kernel.

    The hook goes on the autotuner, so heuristics outside it have already added to the key, and those inside it see the
    config. With no autotuner it goes on the outermost layer.
    """

    def __init__(self, kernel: Any) -> None:
        self.layers = layers_of(kernel)
        if not self.layers:
            raise InputError(f"expected a kernel under @triton.jit; got {kernel!r}")
        self.autotuner: Any = next((layer for layer in self.layers if _triton_base(layer, "Autotuner")), None)
        self.function = self.layers[-1].fn
        self.names: list[str] = list(self.layers[-1].arg_names)
        self.layer = self.autotuner or kernel
        self.below = self.autotuner.fn if self.autotuner else kernel
        """The layer that takes a launch once it has its config."""
        self.run: Run | None = None
        self.when_traced: Callable[[KernelCall], Choice | None] | None = None
        """Chooses the config of a launch that torch.compile traces."""
        self.knows_positions = True
        """False where launches are replayed with no record of which arguments went by position."""
        self._class = vars(self.layer).get(OWN_CLASS, type(self.layer))
        self._provisional: set[object] = set()
        self.own_entries: dict[object, Any] = dict(self.layer.cache) if hasattr(self.autotuner, "best_config") else {}
        """The entries of the autotuner's `cache` that tuning or this hook has made. The program has made any others."""

    @cached_property
    def obstacle(self) -> str | None:
        """Why kexp cannot tell what this kernel does with a launch, if it cannot."""
        if self.autotuner and not self._reaches_autotuner:
            return f"its tuner, {self._class.__name__}, has a run() of its own"
        for layer in layers_of(self.below):
            if not next(k for k in type(layer).__mro__ if "run" in vars(k)).__module__.startswith("triton."):
                return f"it is launched through {type(layer).__name__}, which kexp does not know"
            if _triton_base(layer, "Autotuner"):
                return "it has two autotuners"
        if self.function.__code__.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
            return "it takes any number of arguments"
        return None

    @property
    def configs(self) -> list[Config]:
        """The autotuner's configs, as they are now."""
        return list(_by_values(self.autotuner.configs)) if self.autotuner else []

    @cached_property
    def constants(self) -> list[str]:
        """The names of the `tl.constexpr` arguments."""
        return [name for name in self.names if "constexpr" in str(self.function.__annotations__.get(name))]

    @cached_property
    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters.values()
        return {one.name: one.default for one in parameters if one.default is not one.empty}

    @cached_property
    def heuristics(self) -> dict[str, Callable[[Arguments], Any]]:
        """The heuristics that see the config, in the order in which they run."""
        return {name: rule for layer in layers_of(self.below) for name, rule in getattr(layer, "values", {}).items()}

    @cached_property
    def heuristics_read_values(self) -> bool:
        """Whether a heuristic does more than ask if an argument is None, and so may follow a size or a knob."""
        return not all(_name_tested_for_none(rule) in self.names for rule in self.heuristics.values())

    @cached_property
    def source_hash(self) -> str:
        return source_hash(self.layers[-1])

    @property
    def list_hash(self) -> str:
        """A hash of the autotuner's present configs, in any order."""
        texts = (repr(sorted((name, key_value(value)) for name, value in one.items())) for one in self.configs)
        return hashlib.sha256("\n".join(sorted(texts)).encode()).hexdigest()[:16]

    @property
    def architecture(self) -> str:
        if _triton_base(self.layers[-1], "InterpretedFunction"):
            return INTERPRETER
        target = sys.modules["triton"].runtime.driver.active.get_current_target()
        return f"{target.backend} {target.arch}"

    @property
    def default_options(self) -> dict[str, int]:
        """The options that Triton gives a launch that sets none, on this GPU."""
        with suppress(RuntimeError):  # Triton has no driver where torch.compile traces with no GPU
            if self.architecture.startswith("hip"):
                return DEFAULT_OPTIONS | {"num_stages": HIP_STAGES}
        return DEFAULT_OPTIONS

    def install(self, run: Run) -> None:
        """Gives `run` each launch that the layer's own `run` would get. It replaces any earlier hook."""
        self.run = run
        setattr(self.layer, OWN_CLASS, self._class)
        for layer in self.layers:
            setattr(layer, HOOK, self)
        if self._calls_super:
            # A subclass may add arguments before it calls super().run, so that call is the one to take.
            base = _triton_base(self.layer, "Autotuner")
            between = type("Hooked", (base,), {"run": lambda _, *args, **kwargs: run(*args, **kwargs)})
            self.layer.__class__ = type(self._class.__name__, (self._class, between), {})
        else:
            self.layer.run = run

    def unhooked(self, *args: Any, **kwargs: Any) -> Any:
        """Goes on with a launch as if there were no hook."""
        kind = _triton_base(self.layer, "Autotuner") if self._calls_super else self._class
        return kind.run(self.layer, *args, **kwargs)

    def call(self, args: Sequence[Any], kwargs: Arguments) -> KernelCall:
        named = dict(zip(self.names, args, strict=False))
        named |= {name: kwargs[name] for name in self.names[len(args) :] if name in kwargs}
        return KernelCall(args, kwargs, named | dict(kwargs))

    def with_heuristics(self, arguments: Arguments) -> dict[str, Any]:
        values = {**self.defaults, **arguments}
        for name, rule in self.heuristics.items():
            values[name] = rule(values)
        return values

    def grid_of(self, arguments: Arguments) -> tuple[tuple[int, ...], dict[str, Any]]:
        """Returns a launch's grid, and the arguments that it read. Heuristics may draw seeds, so none runs unasked."""
        if not callable(grid := arguments["grid"]):
            return tuple(grid), {}
        meta = _Watched({**self.defaults, **arguments})
        with suppress(Exception):
            sizes = tuple(grid(meta))
            if meta.read.isdisjoint(self.heuristics):
                return sizes, meta.values_read()
        meta = _Watched(self.with_heuristics(arguments))
        return tuple(grid(meta)), meta.values_read()

    def allowed(self, call: KernelCall) -> Allowed:
        """Returns the configs that the autotuner could choose for this launch. Its pruner may make new ones."""
        if self.autotuner is None:
            return {}
        own = _by_values(self.autotuner.configs)
        if len(self.autotuner.configs) == 1:  # Triton never prunes a lone config
            return own
        kept = self._pruned(call, self.autotuner.configs, self.autotuner.perf_model if self.knows_positions else None)
        return {values: own.get(values, config) for values, config in kept.items()}

    def accepted(self, call: KernelCall, choices: Iterable[Choice]) -> set[Config]:
        """Returns what the author's pruner would keep of these. Its model of speed says nothing of what is valid."""
        choices = list(choices)
        if self.autotuner is None:
            return {choice.values for choice in choices}
        with suppress(Exception):  # Triton raises where nothing is left
            return set(self._pruned(call, [*self.autotuner.configs, *(choice.config for choice in choices)], None))
        return set()

    def choice(self, config: Config, allowed: Allowed) -> Choice:
        """Completes a config with the `pre_hook` and the other knobs of the allowed one that is most like it."""
        if not allowed:
            return Choice(config)
        nearest = min(allowed, key=lambda own: (len(config.items() - own.items()), len(own.keys() - config.keys())))
        if config.items() <= nearest.items():
            return Choice(nearest, allowed[nearest], allowed[nearest])
        built = _copied(allowed[nearest])
        built.kwargs |= {k: v for k, v in config.items() if k not in CONFIG_OPTIONS or k in built.kwargs}
        vars(built).update({name: config[name] for name in CONFIG_OPTIONS if name in config})
        return Choice(point(built.all_kwargs()), built, allowed[nearest])

    def launch(self, call: KernelCall, choice: Choice) -> Any:
        values = choice.config.all_kwargs() if choice.config else dict(choice.values)
        if choice.config:
            self.autotuner.best_config = choice.config
            if choice.config.pre_hook:
                choice.config.pre_hook({**call.arguments, **values})
        args = [values.pop(name, given) for name, given in zip(self.names, call.args, strict=False)]
        return type(self.below).run(self.below, *args, *call.args[len(args) :], **{**call.kwargs, **values})

    def was_refused(self, call: KernelCall, choice: Choice, error: Exception) -> bool:
        """Whether the launch raised this before it ran, for a reason that another config may not have."""
        with suppress(Exception):
            return is_unfit(error) or max(self.grid_of({**call.arguments, **choice.values})[0][1:]) > MAX_OUTER_GRID
        return False

    def hold(self, call: KernelCall, before_launch: Callable[[], object] = lambda: None) -> Any:
        """Launches as with no hook, but where the autotuner would tune, it takes its first config that builds."""
        untried: list[Choice] = []
        with suppress(Exception):  # if the pruner raises, Triton will raise that itself
            if (key := self.cache_key(call)) is not None and key not in self.autotuner.cache:
                untried = [Choice(values, config, config) for values, config in self.allowed(call).items()]
        if untried:
            self.remember(call, untried.pop(0))
        before_launch()
        while True:
            try:
                return self.unhooked(*call.args, **call.kwargs)
            except Exception as error:
                if not (untried and is_unfit(error)):
                    raise
                self.remember(call, untried.pop(0))

    def cache_key(self, call: KernelCall) -> tuple[Any, ...] | None:
        """Returns the launch's key in the autotuner's `cache`, or None where Triton would keep no entry."""
        if self.autotuner is None or len(self.autotuner.configs) == 1:
            return None
        given = {**dict(zip(self.names, call.args, strict=False)), **call.kwargs}
        given = {name: value for name, value in given.items() if name in self.names}
        dtypes = (str(value.dtype) for value in given.values() if hasattr(value, "dtype"))
        return (*(given[name] for name in self.autotuner.keys if name in given), *dtypes)

    def has_programs_choice(self, call: KernelCall) -> bool:
        """Whether the program has put a config for this key into the autotuner's `cache`, and so may rely on it."""
        key = self.cache_key(call)
        entry = None if key is None else self.autotuner.cache.get(key)
        return entry is not None and entry is not self.own_entries.get(key)

    def remember(self, call: KernelCall, choice: Choice) -> None:
        """Leaves the autotuner and the arguments as tuning this key would: with a `cache` entry, and reset to zero.

        Triton would give that entry to any launch with the key, so it is always one of the author's own configs.
        """
        if (key := self.cache_key(call)) is None:
            return
        tuner, is_new = self.autotuner, key not in self.autotuner.cache
        if choice.config is choice.nearest_own:
            tuner.cache[key] = choice.config
            self._provisional.discard(key)
        elif is_new:
            tuner.cache[key] = choice.nearest_own
            self._provisional.add(key)
        self.own_entries[key] = tuner.cache[key]
        if is_new:
            tuner.bench_time, tuner.configs_timings = 0.0, {choice.config: [math.nan] * 3}
            tuner.pre_hook({**call.arguments, **choice.config.all_kwargs()}, reset_only=True)

    def release(self, call: KernelCall) -> Any:
        """Launches as with no pin. The autotuner tunes a key whose entry only stands in for a pinned config.

        Unpinned, it would have tuned at the key's first launch. So it may not now where the program could tell.
        """
        key, tuner = self.cache_key(call), self.autotuner
        if key is None or self.has_programs_choice(call):
            return self.unhooked(*call.args, **call.kwargs)
        if key in self._provisional and not (tuner.reset_to_zero or tuner.user_defined_pre_hook or is_in_cuda_graph()):
            self._provisional.discard(key)
            tuner.cache.pop(key, None)
        result = self.unhooked(*call.args, **call.kwargs)
        self.own_entries[key] = tuner.cache.get(key)
        return result

    @cached_property
    def _own_runs(self) -> list[Any]:
        """The code of each `run` that subclasses put in front of the autotuner's."""
        kinds = self._class.__mro__[: self._class.__mro__.index(_triton_base(self.layer, "Autotuner"))]
        return [inspect.unwrap(vars(kind)["run"]).__code__ for kind in kinds if "run" in vars(kind)]

    @cached_property
    def _reaches_autotuner(self) -> bool:
        return all({"super", "run"} <= set(code.co_names) for code in self._own_runs)

    @cached_property
    def _calls_super(self) -> bool:
        return bool(self.autotuner and self._own_runs and self._reaches_autotuner)

    def _pruned(self, call: KernelCall, configs: Iterable[Any], perf_model: Any) -> dict[Config, Any]:
        pruner = copy.copy(self.autotuner)
        pruner.configs, pruner.perf_model = list(map(_copied, configs)), perf_model  # some pruners edit in place
        pruner.nargs = dict(zip(self.names, call.args, strict=False)) if self.knows_positions else dict(call.arguments)
        return _by_values(pruner.prune_configs(dict(call.kwargs if self.knows_positions else call.arguments)))


class _Watched(dict[str, Any]):
    """The arguments of a launch, which note what a grid asks of them."""

    def __init__(self, values: Arguments) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)

    def values_read(self) -> dict[str, Any]:
        return {name: value for name, value in self.items() if name in self.read}


def is_in_cuda_graph() -> bool:
    """Whether a CUDA graph is being captured, during which nothing can be timed and no memory can be read."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def time_on_host(call: Callable[[], object], quantiles: Sequence[float]) -> list[float]:
    """Serves as an autotuner's `do_bench` in the interpreter, since Triton's own needs a GPU."""
    start = time.perf_counter()
    call()
    return [(time.perf_counter() - start) * 1e3] * len(quantiles)


def _name_tested_for_none(rule: Callable[[Arguments], Any]) -> str | None:
    """Returns the name in `lambda args: args[name] is None`, with or without `not`, and None for any other rule."""
    code = getattr(rule, "__code__", None)
    if code and code.co_code in NONE_TESTS and len(code.co_consts) == 2 and None in code.co_consts:
        return next(filter(None, code.co_consts), None)
    return None


def _by_values(configs: Iterable[Any]) -> dict[Config, Any]:
    return {point(config.all_kwargs()): config for config in configs}


def _copied(config: Any) -> Any:
    twin = copy.copy(config)
    twin.kwargs = dict(config.kwargs)
    return twin


def _triton_base(layer: Any, name: str) -> Any:
    """Returns Triton's own class of this name, if the layer is an instance of it."""
    kinds = type(layer).__mro__
    return next((kind for kind in kinds if kind.__name__ == name and kind.__module__.startswith("triton.")), None)
