"""The `kernel:` block, and whether the kernel's functions take what the YAML gives them.

The file is parsed and not imported, so a misspelt name is refused at once, and in a dry run too.
"""

import ast
import hashlib
from collections.abc import Collection, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kexp.cli.run.overrides import FILE
from kexp.core.dtypes import short_name
from kexp.core.errors import InputError, NotApplicableError, near_miss, suggest
from kexp.core.experiment import Experiment, Kernel
from kexp.core.fields import Fields, unquote
from kexp.core.point import Point, point
from kexp.kernels.engines.package import INTERFACES
from kexp.kernels.graph_settings import checked_settings
from kexp.models.model import Model

OWN_KEYS = ("name", "source", "target", "needs", "draws", "choices")
ENGINE_KEYS = ("engine", "down")  # for the shipped kernels alone: in a user's file they are settings like any other
FUNCTIONS = ("shared", "inputs", "reference", "run", "baseline", "default", "cost", "load", "prepare", "comparable")
SHORT_NAME = 3  # such as M and N, which are near each other and no slips
SHIPPED = "kexp.kernels."
GRAPH_OPS = f"{SHIPPED}graph_ops"


def parse_kernel(fields: Fields, folder: Path) -> Kernel | None:
    """`folder` is what a relative source is relative to."""
    if not fields.values:
        return None
    if not (source := fields.text("source")):
        stated = fields.name(next(iter(fields.values)))
        raise InputError(f"{stated} is set, but no kernel is. Add kernel=NAME, or a kernel.source.")
    if source.endswith(".py"):
        source = str((folder / Path(source).expanduser()).resolve())
        if not Path(source).is_file():
            raise InputError(f"kernel.source: there is no file {source}")
    elif not all(part.isidentifier() for part in source.split(".")):
        raise fields.refuse("source", "a .py file or a module's name")
    own = (*OWN_KEYS, *ENGINE_KEYS) if source.startswith(SHIPPED) else OWN_KEYS
    settings = {name: _setting(fields, name) for name in fields.values if name not in own and name[0] != "_"}
    name = fields.text("name") or source.removesuffix(".py").replace("/", ".").rpartition(".")[2]
    if source == GRAPH_OPS:
        settings = checked_settings(settings)
    files = {key: Path(str(value)).expanduser() for key, value in settings.items() if key.endswith(FILE) and value}
    settings |= {key: str(path.absolute()) for key, path in files.items()}
    hashes = Point({key: _file_hash(path, fields.name(key)) for key, path in files.items()})
    engine = fields.choice("engine", tuple(INTERFACES)) if fields.get("engine") and "engine" in own else None
    if settings.get("package") and engine:
        settings["package"] = str(Path(str(settings["package"])).expanduser().absolute())
    return Kernel(
        name, source, point(settings), fields.text("target"), fields.integer("draws") or 1, engine, Point(), hashes
    )


def _file_hash(path: Path, key: str) -> str:
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path}")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def check_applies(kernel: Fields, model: Model) -> None:
    """A kernel never tunes another layer, or another precision, in the place of the model's."""
    name, needs = kernel.text("name"), kernel.text("needs")
    if needs not in (None, "nothing", *model.shapes()):
        cause = "is dense" if needs == "moe" else f"has no {str(needs).upper()} layers"
        raise NotApplicableError(f"kernel={name} does not apply to {model.name}, which {cause}")
    if not (offered := kernel.section("choices").sequence("dtype")) or short_name(kernel.get("dtype")) in offered:
        return
    if kernel.get("dtype") is None:
        raise InputError(
            f"{model.name} has no dtype or torch_dtype field. Say what it runs in, such as model.dtype=bf16."
        )
    if short_name(kernel.get("dtype")) == model.precision:
        raise NotApplicableError(
            f"kernel={name} has no {model.precision}, the precision of {model.name}; it has {', '.join(offered)}. "
            f"To tune another on purpose, set kernel.dtype={offered[0]}."
        )


def _setting(fields: Fields, name: str) -> Any:
    value, choices = unquote(fields.get(name)), fields.section("choices").sequence(name)
    if choices and name.endswith("dtype"):
        value = short_name(value)
    if choices and value not in choices:
        raise fields.refuse(name, f"one of {', '.join(map(str, choices))}")
    return value


def check_names(experiment: Experiment, kernel: Kernel, choices: Fields, undeclared: Collection[str]) -> None:
    """`undeclared` has the keys that the command line set and no file of the user's has."""
    axes = list(experiment.cases[0])
    _refuse_clashes(experiment.space.knobs, axes, kernel)
    for case in experiment.cases:
        for axis in axes:
            if choices.sequence(axis):
                Fields(case, "cases").choice(axis, tuple(map(str, choices.sequence(axis))))
            elif kernel.source.startswith(SHIPPED):  # their other axes are sizes
                Fields(case, "cases").integer(axis)
    if (signatures := _signatures(kernel.source)) is None:
        return
    takes = signatures["run"] | signatures.get("prepare", set())
    for knob in () if kernel.target or "**" in takes else experiment.space.knobs:
        if knob.partition(".")[0] not in takes:
            raise InputError(f"space.knobs.{knob}: run() has no such parameter. {suggest(knob, takes)}")
    conditions = (*experiment.space.constraints, *experiment.space.hints)
    asked = set[str]().union(*signatures.values(), *(condition.names for condition in conditions))
    unmet = asked - {
        *axes,
        *experiment.values,
        *kernel.given,
        *experiment.space.knobs,
        "device",
        "shared",
        "draw",
        "cases",
    }
    given = {"cases": [] if "**" in signatures["inputs"] else axes, "kernel": list(kernel.settings)}
    for group, names in given.items():
        known = (set(names) & asked) | set(OWN_KEYS if group == "kernel" else ())
        for name in (name for name in names if name not in asked):
            # A user's file may carry a label that no function reads, unless it looks like a slip.
            is_miscased = name.swapcase() in unmet
            slip = (len(name) > SHORT_NAME or is_miscased) and near_miss(name, known | unmet)
            if slip or f"{group}.{name}" in undeclared or kernel.source.startswith(SHIPPED):
                advice = f"Did you mean '{slip}'?" if slip else suggest(name, known)
                raise InputError(f"unknown key '{group}.{name}': nothing in {kernel.name} takes it. {advice}")


def _refuse_clashes(knobs: Iterable[str], axes: Collection[str], kernel: Kernel) -> None:
    for name in knobs:
        if name in axes or name in kernel.settings:
            raise InputError(f"'{name}' is both a knob and a {'case axis' if name in axes else 'kernel setting'}")


def _signatures(source: str) -> dict[str, set[str]] | None:
    """Each function's parameters, or None where reading the file cannot tell."""
    signatures = _functions_in(source)
    return signatures if {"inputs", "reference", "run"} <= signatures.keys() else None


def _functions_in(source: str) -> dict[str, set[str]]:
    spec = find_spec(source) if source.startswith(SHIPPED) else None
    path = Path(spec.origin if spec and spec.origin else source)
    if path.suffix != ".py":
        return {}
    try:
        tree = ast.parse(path.read_bytes(), str(path))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path}, line {getattr(error, 'lineno', 1)}: {getattr(error, 'msg', error)}") from None
    found = {}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef) and node.name in FUNCTIONS:
            parameters = {parameter.arg for parameter in (*node.args.args, *node.args.kwonlyargs)}
            found[node.name] = parameters | ({"**"} if node.args.kwarg else set())
        elif isinstance(node, ast.ImportFrom) and str(node.module).startswith(SHIPPED):
            names = {alias.name for alias in node.names}.intersection(FUNCTIONS)
            theirs = _functions_in(str(node.module)) if names else {}
            found |= {name: theirs[name] for name in names & theirs.keys()}
    return found
