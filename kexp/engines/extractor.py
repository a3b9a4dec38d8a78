"""Extracting functions from a package that cannot be imported. They run unedited, with the statements they refer to."""

import ast
import builtins
import hashlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from kexp.core.errors import InputError
from kexp.core.files import read_text

PREFIX = "kexp_extracted."  # compiler processes find a Triton function by its module's name


class Extractor:
    """Imports from the package are followed into the `trusted` modules, and to Triton functions anywhere.

    Any other must be among the `stand_ins`, or it raises when it is used. Modules are named from the package down.
    """

    def __init__(self, root: Path, package: str, trusted: Collection[str], advice: str) -> None:
        self._root, self._package, self._trusted, self._advice = root, package, trusted, advice
        self._trees: dict[str, ast.Module] = {}
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        """A hash of all the code that has been extracted."""
        return self._hash.hexdigest()[:16]

    def function(self, module: str, name: str) -> ast.FunctionDef:
        if not self.path(module).is_file():
            raise InputError(f"there is no {self.path(module)}. {self._advice}")
        if found := self._definition(module, name):
            return found
        raise InputError(f"{self.path(module)} has no function {name}. {self._advice}")

    def defines(self, module: str, name: str) -> bool:
        return self._definition(module, name) is not None

    def extract(self, module: str, names: Collection[str], stand_ins: Mapping[str, Any]) -> ModuleType:
        extracted = sys.modules[PREFIX + module] = ModuleType(PREFIX + module)
        body, wanted = self._tree(module).body, _closure(self._tree(module), names, stand_ins)
        vars(extracted).update(stand_ins, __builtins__=vars(builtins) | {"__import__": self._importer(stand_ins)})
        kept = []
        for statement in body:
            own = _bound(statement) & wanted
            if source := self._own_import(statement, module):
                vars(extracted).update(self._imported(statement, source, own, stand_ins))
            elif own or getattr(statement, "module", None) == "__future__":
                kept.append(statement)
                self._hash.update(ast.unparse(statement).encode())
        # Under the real file's name and line numbers, where Triton reads a kernel's text.
        exec(compile(ast.Module(kept, []), self.path(module), "exec", dont_inherit=True), vars(extracted))
        return extracted

    def _importer(self, stand_ins: Mapping[str, Any]) -> Callable[..., Any]:
        """An import inside a function gets the stand-ins too."""

        def import_(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
            if name.partition(".")[0] == self._package and fromlist and stand_ins.keys() >= set(fromlist):
                return SimpleNamespace(**stand_ins)
            return __import__(name, globals, locals, fromlist, level)

        return import_

    def _imported(self, statement: Any, source: str, own: set[str], stand_ins: Mapping[str, Any]) -> dict[str, Any]:
        names = {alias.asname or alias.name: alias.name for alias in statement.names}
        names = {local: name for local, name in names.items() if local in own}
        followed = [name for name in names.values() if source in self._trusted or self._is_triton(source, name)]
        found = vars(self.extract(source, followed, stand_ins)) if followed else {}
        return {
            local: found[name] if name in found else _Absent(f"{self._package}.{source}.{name}", self._advice)
            for local, name in names.items()
        }

    def _own_import(self, statement: ast.stmt, importer: str) -> str | None:
        """The module that it imports from, if that is in the package."""
        if isinstance(statement, ast.ImportFrom):
            above = [self._package, *importer.split(".")[: -statement.level]] if statement.level else []
            dotted = ".".join(filter(None, [*above, statement.module]))
        elif isinstance(statement, ast.Import):
            dotted = statement.names[0].name
        else:
            return None
        top, _, rest = dotted.partition(".")
        return rest or "__init__" if top == self._package else None

    def _is_triton(self, module: str, name: str) -> bool:
        function = self.path(module).is_file() and self._definition(module, name)
        return bool(function and any("triton.jit" in ast.unparse(mark) for mark in function.decorator_list))

    def _definition(self, module: str, name: str) -> ast.FunctionDef | None:
        return next((s for s in self._tree(module).body if isinstance(s, ast.FunctionDef) and s.name == name), None)

    def path(self, module: str) -> Path:
        return self._root / f"{module.replace('.', '/')}.py"

    def _tree(self, module: str) -> ast.Module:
        if module not in self._trees:
            try:
                self._trees[module] = _parsed(read_text(self.path(module)))
            except SyntaxError as error:
                raise InputError(f"{self.path(module)}, line {error.lineno}: {error.msg}") from None
        return self._trees[module]


@lru_cache(16)
def _parsed(text: str) -> ast.Module:
    """A job looks at the same few modules at each step of its validation."""
    return ast.parse(text)


def _closure(tree: ast.Module, names: Collection[str], supplied: Collection[str]) -> set[str]:
    """The names, and all at the top level that their definitions mention."""
    wanted, fresh = set[str](), set(names)
    while fresh := fresh - wanted - set(supplied):
        wanted |= fresh
        needed = [statement for statement in tree.body if _bound(statement) & fresh]
        fresh = {node.id for statement in needed for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return wanted


def _bound(statement: ast.AST) -> set[str]:
    return set(_names_bound(statement))


def _names_bound(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    else:
        for child in ast.iter_child_nodes(node):
            yield from _names_bound(child)


class _Absent:
    def __init__(self, name: str, advice: str) -> None:
        self._message = f"the engine's code uses {name}, which kexp cannot supply. {advice}"

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(self._message)

    def __getattr__(self, attribute: str) -> NoReturn:
        raise AttributeError(attribute) if attribute.startswith("_") else InputError(self._message)

    def __repr__(self) -> str:
        # Triton refuses a kernel that mentions one before any call, and its error quotes this.
        return self._message
