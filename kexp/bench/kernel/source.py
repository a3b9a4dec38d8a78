"""A kernel file, loaded: its plain functions, called with whatever they ask for by name."""

import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from kexp.core.errors import InputError, suggest
from kexp.core.experiment import Kernel

REQUIRED = ("inputs", "reference", "run")
INNER_IMPORT = re.compile(r"^[ \t]+(?:from|import)[ \t]+([A-Za-z_][\w.]*)", re.MULTILINE)


class Source:
    def __init__(self, kernel: Kernel) -> None:
        before = set(sys.modules)
        self.module = _load(kernel.source)
        self._name = kernel.source
        for name in REQUIRED:
            if not self.has(name):
                raise InputError(f"{kernel.source} must define inputs, reference and run; it lacks {name}")
        self.target = None if kernel.target is None else self._find(kernel.target)
        self._import_inner_modules()
        self.facts: Mapping[str, str] = (self.has("load") and self.bind("load", (), kernel.settings, {})()) or {}
        self._brought_in = [self.module, *(module for name, module in list(sys.modules.items()) if name not in before)]

    def has(self, function: str) -> bool:
        return inspect.isfunction(inspect.unwrap(getattr(self.module, function, None)))  # type: ignore[arg-type]

    def bind(
        self, function: str, arguments: Sequence[Any], offered: Mapping[str, Any], given: Mapping[str, Any]
    ) -> Callable[[], Any]:
        """The call with its arguments, then each value that it names. A `**` parameter collects the rest of `given`."""
        target = getattr(self.module, function)
        names, required, takes_any = _parameters(target, len(arguments))
        known = {**offered, **given}
        for name in required:
            if name not in known:
                where = f"{function}() in {self._name}"
                raise InputError(f"{where} asks for '{name}', which nothing supplies. {suggest(name, known)}")
        values = {name: known[name] for name in names if name in known}
        return partial(target, *arguments, **({**given, **values} if takes_any else values))

    def digest(self) -> str:
        """A hash of the kernel file, the user's modules that it imports, and any imported Triton code."""
        texts = sorted(set(_relevant_texts(self._brought_in)))
        return hashlib.sha256(b"\0".join(texts)).hexdigest()[:16]

    def _find(self, target: str) -> Any:
        module_name, _, name = target.rpartition(":")
        try:
            module = importlib.import_module(module_name) if module_name else self.module
        except ModuleNotFoundError as error:
            raise InputError(f"kernel.target is {target}, but {error}") from None
        kernels = [name for name, value in vars(module).items() if hasattr(value, "fn") and hasattr(value, "run")]
        if "." in name:
            raise InputError(f"kernel.target must be module:name, with a colon before the name; got {target}")
        if name not in kernels:
            raise InputError(
                f"kernel.target: {module.__name__} has no Triton kernel '{name}'. {suggest(name, kernels)}"
            )
        return getattr(module, name)

    def _import_inner_modules(self) -> None:
        """Imports inside functions count towards the digest too, and should not be paid for in a timed call."""
        for name in INNER_IMPORT.findall(inspect.getsource(self.module)):
            with suppress(Exception):
                importlib.import_module(name)


def _load(source: str) -> ModuleType:
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = Path(source)
    sys.path.append(str(path.parent))  # so that it can import its neighbours
    sys.dont_write_bytecode = True  # a cached copy would hide an edit made within the same second
    spec = importlib.util.spec_from_file_location("kexp_kernel", path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def _parameters(function: Callable[..., Any], positional: int) -> tuple[list[str], list[str], bool]:
    """The names left after the positional arguments, those of them without a default, and whether there is a `**`."""
    parameters = list(inspect.signature(function).parameters.values())
    filled = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:positional]
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p not in filled]
    required = [p.name for p in named if p.default is p.empty]
    return [p.name for p in named], required, any(p.kind is p.VAR_KEYWORD for p in parameters)


def _relevant_texts(modules: Sequence[ModuleType]) -> Iterable[bytes]:
    for module in modules:
        filename = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if not isinstance(filename, str) or not filename.endswith(".py") or not Path(filename).is_file():
            continue
        package = module.__name__.partition(".")[0]
        if package in ("torch", "triton") or (package == "kexp" and not module.__name__.startswith("kexp.kernels")):
            continue  # the versions of the first two are recorded
        text = Path(filename).read_bytes()
        installed = "-packages/" in filename or filename.startswith(sysconfig.get_path("stdlib"))
        if module is modules[0] or not installed or b"triton" in text:
            yield text
