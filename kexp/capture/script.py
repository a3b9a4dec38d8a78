"""Defines a program's kernels again, without what else the program does.

Of a script, only the statements that a kernel needs are run. Neither they nor the program's other code, such as its
modules and pruners, may write a file, start a process or a thread, or open a connection.
"""

import ast
import dis
import os
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial, wraps
from itertools import takewhile
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

import safetensors.torch
import torch

from kexp.core import secrets
from kexp.core.errors import InputError
from kexp.core.reads import is_installed

DEFINITIONS = ast.Assign | ast.AnnAssign | ast.FunctionDef | ast.ClassDef | ast.ImportFrom
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
EFFECTS = {
    **dict.fromkeys(("open", "os.truncate", "os.mkdir", "os.link", "os.symlink", "sqlite3.connect"), "write"),
    **dict.fromkeys(("os.remove", "os.rmdir", "os.rename", "os.chmod", "os.chown", "os.utime"), "change"),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork"), "start a process"),
    **dict.fromkeys(("os.kill", "os.killpg"), "signal a process"),
    **dict.fromkeys(("socket.connect", "socket.bind", "socket.sendto"), "use the network"),
    **dict.fromkeys(("_thread.start_new_thread", "_thread.start_joinable_thread"), "start a thread"),
}
"""What each of Python's audit events would do."""
# An import, a compiler's cache and a question about the machine leave nothing that the user could miss.
HARMLESS = ("importlib", "triton", "torch._inductor", "torch._dynamo", "torch.cuda", "platform", "ctypes")
READING_ARGV = {"argv", "parse_args", "parse_known_args", "parse_intermixed_args"}
WORKERS_OWN = ("VISIBLE_DEVICES", "TRITON_INTERPRET")  # the endings of the variables that say where a worker runs


class SideEffectError(InputError):
    pass


def forbid_side_effects() -> None:
    """From now on, code that is neither installed nor loaded already raises instead of acting."""
    loaded = {name.partition(".")[0] for name in sys.modules if not isinstance(sys.modules[name], Script)}
    sys.addaudithook(partial(_refuse, loaded, Path(tempfile.gettempdir())))
    torch.save, safetensors.torch.save_file = _audited(torch.save), _audited(safetensors.torch.save_file)


def _audited(save: Callable[..., None]) -> Callable[..., None]:
    """These write from C++ or Rust, so Python raises no event for them."""

    @wraps(save)
    def audited(*args: Any, **kwargs: Any) -> None:
        if isinstance(file := args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename")), str | os.PathLike):
            sys.audit("open", file, "w", os.O_WRONLY)
        save(*args, **kwargs)

    return audited


def _refuse(trusted: Collection[str], temporary: Path, event: str, details: tuple[Any, ...]) -> None:
    if event not in EFFECTS:
        return
    if event == "open" and (not details[2] & WRITING or isinstance(details[0], int) or details[0] == os.devnull):
        return
    if event == "os.mkdir" and Path(os.fsdecode(details[0])).is_dir():
        return
    # What `tempfile` makes is harmless unless it is told to put that in a folder of the user's.
    is_temporary = EFFECTS[event] != "write" or temporary in (path := Path(str(details[0])), path.parent)
    harmless = tuple(f"{name}." for name in (*HARMLESS, *["tempfile"] * is_temporary))
    frame: FrameType | None = sys._getframe(1)
    while frame and not f"{frame.f_globals.get('__name__')}.".startswith(harmless):
        if _is_programs(frame, trusted):
            effect = f"{EFFECTS[event]} {details[0]}" if EFFECTS[event] in ("write", "change") else EFFECTS[event]
            raise SideEffectError(
                f"to tune the kernel, kexp must run line {frame.f_lineno} of {frame.f_code.co_filename}, and that "
                f"would {effect}. Move the kernel and its configs to a module that does nothing else, and capture "
                "again. If the effect does no harm, add kernel.side_effects=true."
            )
        frame = frame.f_back


def _is_programs(frame: FrameType, trusted: Collection[str]) -> bool:
    name, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
    if isinstance(sys.modules.get(name), Script):
        return True
    return name.partition(".")[0] not in trusted and file.endswith(".py") and not is_installed(Path(file))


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
            try:
                exec(statements[number].code, vars(self))
            except SideEffectError:
                if statements[number].binds:  # else it was only a call such as `settings.save()`, which can be left out
                    raise
        if name not in vars(self):
            raise AttributeError(f"{self.__file__} does not define {name}")
        return vars(self)[name]


@cache
def inputs_of(path: Path, kernel: str) -> tuple[list[str], list[str]]:
    """Returns this process's arguments and its variables as `NAME=value`, if the script needs them for this kernel."""
    statements = list(_statements(path))
    words = {word for number in _needed(statements, kernel) for word in _words_in(statements[number].code)}
    names = sorted(name for name in words & os.environ.keys() if not name.endswith(WORKERS_OWN))
    variables = [f"{name}={os.environ[name]}" for name in names if not secrets.is_secret(name, os.environ[name])]
    return secrets.mask_words(sys.argv[1:] if words & READING_ARGV else ()), secrets.mask_words(variables)


def _words_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_in(constant)
        elif isinstance(constant, str):
            yield constant


def _statements(path: Path) -> Iterator[_Statement]:
    if not path.is_file():
        raise InputError(f"there is no {path}, which defines this kernel. Correct kernel.scripts, or capture again.")
    body = ast.parse(path.read_bytes(), str(path)).body
    futures = [node for node in body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    imported = {(a.asname or a.name).partition(".")[0] for n in body if isinstance(n, ast.Import) for a in n.names}
    by_function = {node.name: _globals_changed(node) for node in body if isinstance(node, ast.FunctionDef)}
    for outer in body:
        is_main = isinstance(outer, ast.If) and ast.unparse(outer.test) == "__name__ == '__main__'"
        for node in outer.body if isinstance(outer, ast.If) and is_main else [outer]:
            # Under the real file's name and line numbers, where Triton reads a kernel's text.
            code = compile(ast.Module([*futures, node], []), str(path), "exec", dont_inherit=True)
            binds = {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_NAME"}
            replaces = isinstance(node, DEFINITIONS)
            reads = _globals_read(code) - (set() if replaces else binds)
            changes = set(_changed(node)).union(*(by_function.get(name, ()) for name in _called(node)))
            is_definition = isinstance(node, ast.FunctionDef | ast.ClassDef)
            yield _Statement(code, binds, reads, set() if is_definition else changes - imported, replaces)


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


def _called(statement: ast.AST) -> set[str]:
    return {one.func.id for one in ast.walk(statement) if isinstance(one, ast.Call) and isinstance(one.func, ast.Name)}


def _globals_changed(function: ast.FunctionDef) -> set[str]:
    nodes = list(ast.walk(function))
    own = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return set(_changed(function)) - own - {node.arg for node in nodes if isinstance(node, ast.arg)}


def _changed(statement: ast.AST) -> Iterator[str]:
    for node in ast.walk(statement):
        match node:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name)))) | ast.Subscript(ast.Name(name), ctx=ast.Store()):
                yield name
            case ast.alias("*"):
                yield "*"
