"""Loads a kernel file, calls its functions with the values that they ask for by name, and hashes its source."""

import hashlib
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from kexp.backends.triton.kernels import layers_of
from kexp.bench.kernel.read_tracker import TRACKER
from kexp.core import secrets
from kexp.core.errors import InputError, suggest
from kexp.core.experiment import Kernel
from kexp.core.plugins import is_file, load_source
from kexp.core.reads import is_installed

KERNEL_MODULE = "kexp_kernel"  # the name under which a user's file runs
REQUIRED = ("inputs", "reference", "run")
INNER_IMPORT = re.compile(r"^[ \t]+(?:from|import)[ \t]+([A-Za-z_][\w.]*)", re.MULTILINE)


class KernelFile:
    def __init__(self, kernel: Kernel) -> None:
        before = set(sys.modules)
        sys.dont_write_bytecode |= is_file(kernel.source)  # a neighbour's cached bytecode could hide an edit too
        TRACKER.start(kernel)
        self.module = load_source(kernel.source, KERNEL_MODULE)
        self._name, self.is_capture = kernel.source, kernel.is_capture
        for name in REQUIRED:
            if not self.has(name):
                raise InputError(f"{kernel.source} must define inputs, reference and run; it lacks {name}")
        if not kernel.is_capture:  # there it is `load` that makes the target importable
            self.find(kernel.target)
        self._import_inner_modules()
        self.loaded_with = self._settings_for_load(kernel)
        self.facts: Mapping[str, str] = (self.has("load") and self.module.load(**self.loaded_with)) or {}
        # These are listed now, because Triton's interpreter later gives extracted modules a `__file__` of its own.
        imported = {name: module for name, module in list(sys.modules.items()) if name not in before}
        self._modules = _python_files({self.module.__name__: self.module, **imported})
        self._reads = TRACKER.finish_loading(self._modules.values())

    def is_loaded_for(self, kernel: Kernel) -> bool:
        """Whether `load` got the settings that this kernel would give it. It runs only once in a process."""
        return repr(self._settings_for_load(kernel)) == repr(self.loaded_with)  # repr tells 1 from true

    def has(self, function: str) -> bool:
        return inspect.isfunction(inspect.unwrap(getattr(self.module, function, None)))  # type: ignore[arg-type]

    @cached_property
    def has_build(self) -> bool:
        """Whether kexp is to call `build`. If nothing asks for `built`, that is only a helper of the same name."""
        takers = (getattr(self.module, name) for name in ("run", "prepare") if self.has(name))
        return self.has("build") and any("built" in inspect.signature(taker).parameters for taker in takers)

    def bind(
        self, function: str, arguments: Sequence[Any], offered: Mapping[str, Any], given: Mapping[str, Any]
    ) -> partial[Any]:
        """Binds the arguments, then each value that the function names. A `**` parameter gets the rest of `given`."""
        target = getattr(self.module, function)
        names, required, takes_any = _parameters(target, len(arguments))
        known = {**offered, **given}
        for name in required:
            if name not in known:
                where = f"{function}() in {self._name}"
                raise InputError(f"{where} asks for '{name}', which nothing supplies. {suggest(name, known)}")
        values = {name: _revealed(known[name]) for name in names if name in known}
        return partial(target, *arguments, **({**given, **values} if takes_any else values))

    def parameter_names(self, function: str, count: int) -> list[str]:
        """Returns a name for each of the first `count` positional arguments."""
        names = [p.name for p in _positional(getattr(self.module, function))][:count]
        return names + [f"number {number + 1}" for number in range(len(names), count)]

    def positional_count(self, function: str, offered: Collection[str]) -> int | None:
        """Counts the positional arguments before the values that a function asks for by name. None means any number."""
        target = getattr(self.module, function)
        if any(p.kind is p.VAR_POSITIONAL for p in inspect.signature(target).parameters.values()):
            return None
        return len(list(takewhile(lambda p: p.name not in offered and p.default is p.empty, _positional(target))))

    def digest(self) -> str:
        """Returns a hash of the kernel file, the user's modules and data that it loads, and any Triton code in them."""
        texts = sorted({*self._sources.values(), *(read.encode() for read in self._reads)})
        return hashlib.sha256(b"\0".join(texts)).hexdigest()[:16]

    def user_files(self) -> dict[str, bytes]:
        """Returns the kernel file and the modules that it imports and that are not installed, by import path."""
        if not is_file(self._name):
            return {}
        files = {Path(self._name).name: self._sources[self.module.__name__]}
        for name, path in self._modules.items():
            is_own = name != self.module.__name__ and name.partition(".")[0] != "kexp" and not is_installed(path)
            if is_own and name in self._sources:
                ending = "/__init__.py" if path.name == "__init__.py" else ".py"
                files.setdefault(name.replace(".", "/") + ending, self._sources[name])
        return files

    @cached_property
    def _sources(self) -> dict[str, bytes]:
        """The text of each module that can affect a result. It is read once, since a worker may outlast an edit."""
        sources = {}
        for name, path in self._modules.items():
            package = name.partition(".")[0]
            if package in ("torch", "triton") or (package == "kexp" and not name.startswith("kexp.kernels")):
                continue  # the versions of the first two are recorded
            text = path.read_bytes()
            if name == self.module.__name__ or not is_installed(path) or b"triton" in text:
                sources[name] = text
        return sources

    def _settings_for_load(self, kernel: Kernel) -> dict[str, Any]:
        return self.bind("load", (), kernel.settings, {}).keywords if self.has("load") else {}

    def find(self, target: str | None) -> Any:
        if target is None:
            return None
        module_name, _, name = target.rpartition(":")
        try:
            module = importlib.import_module(module_name) if module_name else self.module
        except ModuleNotFoundError as error:
            raise InputError(f"kernel.target is {target}, but {error}") from None
        if "." in name:
            raise InputError(f"kernel.target must be module:name, with a colon before the name; got {target}")
        if not layers_of(getattr(module, name, None)):
            kernels = [name for name, value in vars(module).items() if layers_of(value)]
            raise InputError(
                f"kernel.target: {module.__name__} has no Triton kernel '{name}'. {suggest(name, kernels)}"
            )
        return getattr(module, name)

    def _import_inner_modules(self) -> None:
        """Makes the imports that lie inside functions now, so that the digest has them and no timed call pays."""
        for name in INNER_IMPORT.findall(inspect.getsource(self.module)):
            with suppress(Exception):
                importlib.import_module(name)


def _revealed(value: Any) -> Any:
    return secrets.reveal(value) if isinstance(value, str) else value


@cache
def _parameters(function: Callable[..., Any], positional: int) -> tuple[list[str], list[str], bool]:
    """Returns the names after the positional arguments, those of them with no default, and whether there is a `**`."""
    parameters = list(inspect.signature(function).parameters.values())
    filled = _positional(function)[:positional]
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p not in filled]
    required = [p.name for p in named if p.default is p.empty]
    return [p.name for p in named], required, any(p.kind is p.VAR_KEYWORD for p in parameters)


def _positional(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return [
        p
        for p in inspect.signature(function).parameters.values()
        if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]


def _python_files(modules: Mapping[str, ModuleType]) -> dict[str, Path]:
    """Returns the source file of each module that has one."""
    filenames = {name: vars(one).get("__file__") for name, one in modules.items() if isinstance(one, ModuleType)}
    paths = {name: Path(file) for name, file in filenames.items() if isinstance(file, str) and file.endswith(".py")}
    return {name: path for name, path in paths.items() if path.is_file()}
