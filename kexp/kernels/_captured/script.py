"""The kernels of a script, without running the script. Only the statements that a kernel needs are run."""

import ast
import dis
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from kexp.core.errors import InputError

DEFINITIONS = ast.Assign | ast.AnnAssign | ast.FunctionDef | ast.ClassDef | ast.ImportFrom


class _Statement(NamedTuple):
    code: CodeType
    binds: set[str]
    reads: set[str]
    changes: set[str]
    """The names whose objects it may change, as `configs.append(...)` does."""
    replaces: bool
    """Whether what earlier statements did to the names that it binds is of no account."""


class Script(ModuleType):
    """A module, named after the file, whose attributes are defined when they are first asked for."""

    def __init__(self, path: Path) -> None:
        super().__init__(path.name)
        packages = [folder.name for folder in takewhile(lambda one: (one / "__init__.py").exists(), path.parents)]
        self.__file__, self.__package__ = str(path), ".".join(reversed(packages))

    def __getattr__(self, name: str) -> Any:
        statements = [] if name.startswith("__") else list(_statements(Path(str(self.__file__))))
        for number in sorted(_needed(statements, name)):
            exec(statements[number].code, vars(self))
        if name not in vars(self):
            raise AttributeError(f"{self.__file__} does not define {name}")
        return vars(self)[name]


def _statements(path: Path) -> Iterator[_Statement]:
    if not path.is_file():
        raise InputError(f"there is no {path}, which defines this kernel. Correct kernel.scripts, or capture again.")
    body = ast.parse(path.read_bytes(), str(path)).body
    futures = [node for node in body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    imported = {(a.asname or a.name).partition(".")[0] for n in body if isinstance(n, ast.Import) for a in n.names}
    for outer in body:
        is_main = isinstance(outer, ast.If) and ast.unparse(outer.test) == "__name__ == '__main__'"
        for node in outer.body if isinstance(outer, ast.If) and is_main else [outer]:
            # Under the real file's name and line numbers, where Triton reads a kernel's text.
            code = compile(ast.Module([*futures, node], []), str(path), "exec", dont_inherit=True)
            binds = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_NAME"}
            replaces = isinstance(node, DEFINITIONS)
            reads = _globals_read(code) - (set() if replaces else binds)
            changes = set() if isinstance(node, ast.FunctionDef | ast.ClassDef) else set(_changed(node)) - imported
            yield _Statement(code, binds, reads, changes, replaces)


def _needed(statements: list[_Statement], wanted: str) -> set[int]:
    needed: set[int] = set()
    waiting = [(wanted, len(statements))]
    for name, before in waiting:
        givers = []
        for number in reversed(range(before)):
            one = statements[number]
            is_launch = name == wanted and name not in one.binds
            givers += [number] * bool(({name, "*"} & (one.binds | one.changes)) and not is_launch)
            if name in one.binds and one.replaces:
                break
        if not any(name in statements[number].binds for number in givers):  # a function may name a later one
            givers += [
                n for n in range(before, len(statements)) if name in statements[n].binds and statements[n].replaces
            ][:1]
        for number in set(givers) - needed:
            needed.add(number)
            waiting += [(read, number) for read in statements[number].reads]
    return needed


def _globals_read(code: CodeType) -> set[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_NAME", "LOAD_GLOBAL")}
    return own.union(*(_globals_read(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _changed(statement: ast.AST) -> Iterator[str]:
    for node in ast.walk(statement):
        match node:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name)))) | ast.Subscript(ast.Name(name), ctx=ast.Store()):
                yield name
            case ast.alias("*"):
                yield "*"
