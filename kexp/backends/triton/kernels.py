"""Identifies a Triton kernel and its arguments in ways that hold in another process: by name, source and dtypes."""

import ast
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterator, Mapping
from enum import Enum
from operator import itemgetter
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from kexp.core.fields import short_name
from kexp.core.point import is_number

MAIN = ("__main__", "__mp_main__")
DTYPES = "dtypes"
"""The table axis that holds the dtypes of a launch's tensors, as Triton's own key does."""

Arguments = Mapping[str, Any]


def layers_of(kernel: Any) -> list[Any]:
    """Lists a kernel's decorators, which nest through `.fn`. The outermost comes first, and `@triton.jit` last."""
    return [kernel, *layers_of(kernel.fn)] if hasattr(kernel, "fn") and hasattr(kernel, "run") else []


def dtype_of(value: object) -> object:
    """Returns the dtype of a tensor, or of the tensor behind a descriptor. Anything else has None."""
    return getattr(getattr(value, "base", None) if hasattr(value, "block_shape") else value, "dtype", None)


def dtypes_of(arguments: Arguments) -> str:
    return ",".join(short_name(dtype) for dtype in map(dtype_of, arguments.values()) if dtype is not None)


def key_value(value: object) -> object:
    """Returns an argument as a table holds it, which is the same in every process."""
    if isinstance(value, int | float | str | None):
        return value.value if isinstance(value, Enum) else value
    if hasattr(value, "data_ptr"):
        return None
    return getattr(value, "__name__", None) if " at 0x" in str(value) else str(value)


def fits_a_table(value: object) -> bool:
    return isinstance(value, str | bool | tuple | None) or is_number(value)


class KernelName(NamedTuple):
    module: ModuleType
    attribute: str

    @property
    def script(self) -> Path | None:
        """The module's file, if it was run as the program. Python deletes `__file__` after a script's last line."""
        file = vars(self.module).get("__file__") or getattr(self.module.__loader__, "path", None)
        return Path(str(file)).absolute() if self.module.__name__ in MAIN else None

    def __str__(self) -> str:
        """`package.module:kernel`. A script has the name that an import would give it."""
        if not self.script:
            return f"{self.module.__name__}:{self.attribute}"
        return f"{self.module.__spec__.name if self.module.__spec__ else self.script.stem}:{self.attribute}"


def name_of(kernel: Any) -> KernelName | None:
    """Finds the module attribute by which this kernel is launched. One that a function makes and keeps has none."""
    return next(iter(names_of(kernel)), None)


def names_of(kernel: Any) -> list[KernelName]:
    """Lists the kernel's names. Its function's own comes first, and then the one that was bound first."""
    layers = layers_of(kernel)
    function = layers[-1].fn
    modules = [module for module in list(sys.modules.values()) if type(module) is ModuleType]
    home = [module for module in modules if module.__name__ == function.__module__]
    for group in (home, sorted(modules, key=lambda module: (module.__name__ in MAIN, module.__name__))):
        found = [
            ((value is not kernel, attribute != function.__name__), KernelName(module, attribute))
            for module in group
            for attribute, value in list(vars(module).items())
            if hasattr(type(value), "run") and hasattr(type(value), "__getitem__") and _launches(value, layers)
        ]
        if found:
            return [name for _, name in sorted(found, key=itemgetter(0))]
    return []


def _launches(value: Any, layers: list[Any]) -> bool:
    """Whether the value is the kernel, or the kernel under decorators that choose no config."""
    own = layers_of(value)
    above = own[: len(own) - len(layers)]
    return len(own) >= len(layers) and own[len(above)] is layers[0] and not any(hasattr(a, "configs") for a in above)


def source_hash(kernel: Any) -> str:
    """Hashes the kernel's code, with the Triton functions and constants that it names. Comments play no part."""
    texts = []
    for function, tree in functions_of(kernel).items():
        constants = [repr(value.value) for value in _named_in(tree, function) if type(value).__name__ == "constexpr"]
        texts.append("\n".join([ast.unparse(tree), *constants]))
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


def functions_of(kernel: Any) -> dict[Any, ast.FunctionDef]:
    """Parses the kernel's function, and each Triton function of the author's that it reaches."""
    trees = {}
    waiting = [layers_of(kernel)[-1].fn]
    for function in waiting:
        if function not in trees:
            trees[function] = syntax_of(function)
            called = [layers[-1].fn for value in _named_in(trees[function], function) if (layers := layers_of(value))]
            waiting += [one for one in called if not one.__module__.startswith("triton.")]
    return trees


def syntax_of(function: Any) -> ast.FunctionDef:
    """Parses a Python function, without its decorators."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(tree, ast.FunctionDef)
    tree.decorator_list = []
    return tree


def _named_in(tree: ast.AST, function: Any) -> Iterator[Any]:
    scope = {name: value for name, value in function.__globals__.items() if name not in function.__code__.co_varnames}
    scope |= inspect.getclosurevars(function).nonlocals
    for node in ast.walk(tree):
        if not isinstance(value := resolve(node, scope), ModuleType):
            yield value


def resolve(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    """Returns what a name, or a dotted name through modules, stands for. Anything else stands for None."""
    match node:
        case ast.Name(name):
            return scope.get(name)
        case ast.Attribute(owner, attribute) if isinstance(module := resolve(owner, scope), ModuleType):
            return vars(module).get(attribute)
    return None
