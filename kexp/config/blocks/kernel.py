"""Parses the `kernel:` block, and checks that the kernel's functions take what the YAML gives them."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from kexp.config.kernel_outline import outline_of
from kexp.core.errors import InputError, NotApplicableError, near_miss, suggest
from kexp.core.experiment import FILE_SUFFIX, Experiment, Kernel
from kexp.core.fields import Fields, short_name, unquote
from kexp.core.plugins import is_file
from kexp.core.point import Case, Point, point
from kexp.engines.moe.backends import has_table, usage
from kexp.engines.moe.file import SCHEMES
from kexp.engines.moe.release import release_for
from kexp.engines.registry import ENGINES
from kexp.engines.tuning import tuning_module
from kexp.hardware.choose import parse_hardware
from kexp.models.model import Model

OWN_KEYS = ("name", "source", "target", "needs", "draws", "choices")
ALWAYS_OFFERED = ("device", "shared", "draw", "cases", "built", "capability")
SHORT_NAME = 3  # names this short, such as M and N, are all near each other, so none counts as a typo


def parse_kernel(fields: Fields, folder: Path) -> Kernel | None:
    """Parses the block. A relative `source` is resolved against `folder`."""
    if not fields.values:
        return None
    source = parse_source(fields, folder)
    if not source:
        key = fields.name(next(iter(fields.values)))
        raise InputError(f"{key} is set, but no kernel is. Add kernel=NAME, or a kernel.source.", key=key)
    outline = outline_of(source)
    # Only for a table family's kernel are these keys kexp's own. For any other they are settings.
    follow_up = tuning_module(outline.family).FOLLOW_UP if outline.family else None
    own = (*OWN_KEYS, "engine", follow_up) if outline.family else OWN_KEYS
    settings = {name: _setting(fields, name) for name in fields.values if name not in own and name[0] != "_"}
    if outline.settings:
        settings = import_module(outline.settings).checked_settings(settings)
    files = {
        key: Path(str(value)).expanduser() for key, value in settings.items() if key.endswith(FILE_SUFFIX) and value
    }
    settings |= {key: str(path.absolute()) for key, path in files.items()}
    if outline.capture:
        fields.require("target", "launches_file")
    engine = fields.choice("engine", ENGINES) if outline.family and fields.get("engine") else None
    if settings.get("package") and engine:
        settings["package"] = str(Path(str(settings["package"])).expanduser().absolute())
    return Kernel(
        fields.text("name") or source_name(source),
        source,
        point(settings),
        fields.text("target"),
        fields.integer("draws") or 1,
        engine,
        family=outline.family if engine else None,
        wants_follow_up=bool(engine and follow_up and fields.flag(follow_up)),
        file_hashes=Point({key: _file_hash(path, fields.name(key)) for key, path in files.items()}),
        is_capture=outline.capture,
        baseline_name=outline.baseline,
    )


def parse_source(fields: Fields, folder: Path) -> str | None:
    """Returns a block's `source` as the absolute path of a Python file, or as the name of a module."""
    source = fields.text("source")
    if not source:
        return None
    if is_file(source):
        path = (folder / Path(source).expanduser()).resolve()
        if not path.is_file():
            raise InputError(f"{fields.name('source')}: there is no file {path}", key=fields.name("source"))
        return str(path)
    if not all(part.isidentifier() for part in source.split(".")):
        raise fields.refuse("source", "a .py file or a module's name")
    return source


def source_name(source: str) -> str:
    return source.removesuffix(".py").replace("/", ".").rpartition(".")[2]


def with_whole_sizes(cases: Sequence[Case], kernel: Kernel) -> tuple[Case, ...]:
    """Converts the axes that the kernel declares as sizes to whole numbers from 1, since torch refuses 16.0."""
    sizes = outline_of(kernel.source).sizes
    checked = (
        Point(case, **{axis: Fields(case, "cases").integer(axis) for axis in sizes if axis in case}) for case in cases
    )
    return tuple(dict.fromkeys(checked))


def _file_hash(path: Path, key: str) -> str:
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path}", key=key)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def check_applies(root: Fields, model: Model) -> None:
    """Raises if the model lacks the kernel's layer, or the kernel lacks the model's precision."""
    kernel = root.section("kernel")
    name, needs, is_own = kernel.text("name"), kernel.text("needs"), short_name(kernel.get("dtype")) == model.precision
    if needs not in (None, "nothing", *model.shapes()):
        cause = "is dense" if needs == "moe" else f"has no {str(needs).upper()} layers"
        raise NotApplicableError(f"kernel={name} does not apply to {model.name}, which {cause}")
    if needs == "moe" and is_own and kernel.section("choices").get("dtype") and not has_table(model):
        release, hardware = release_for(root.section("engine").text("name")), parse_hardware(root.get("hardware"))
        found = usage(model, model.shapes()["moe"], release, hardware if hardware.capability else None)
        raise NotApplicableError(
            f"kernel={name} has no {model.precision} to tune for {model.name}, since {found.reason}"
        )
    offered = kernel.section("choices").sequence("dtype")
    if not offered or short_name(kernel.get("dtype")) in offered:
        return
    if kernel.get("dtype") is None:
        raise InputError(
            f"{model.name} has no dtype or torch_dtype field. Say what it runs in, such as model.dtype=bf16."
        )
    if is_own:
        # A server asks for the table of its checkpoint's precision, and would never load another's.
        advice = (
            "kernel=vllm_moe and kernel=sglang_moe have it" if needs == "moe" and model.precision in SCHEMES else ""
        )
        raise NotApplicableError(
            f"kernel={name} has no {model.precision}, the precision of {model.name}; it has {', '.join(offered)}. "
            f"{advice or f'To tune another on purpose, set kernel.dtype={offered[0]}'}."
        )


def _setting(fields: Fields, name: str) -> Any:
    value, choices = unquote(fields.get(name)), fields.section("choices").sequence(name)
    if choices and name.endswith("dtype"):
        value = short_name(value)
    if choices and value not in choices:
        raise fields.refuse(name, f"one of {', '.join(map(str, choices))}")
    return choices[choices.index(value)] if choices else value  # 0 is among [false, true], and must become false


def check_names(experiment: Experiment, kernel: Kernel, choices: Fields, undeclared: Collection[str]) -> None:
    """Raises for a knob, an axis or a setting that no function of the kernel takes.

    `undeclared` has the keys that the command line set and that no file of the user's has.
    """
    axes = list(experiment.cases[0])
    _refuse_clashes(experiment.space.knobs, axes, kernel)
    for case in experiment.cases:
        for axis in axes:
            if choices.sequence(axis):
                Fields(case, "cases").choice(axis, tuple(map(str, choices.sequence(axis))))
    outline = outline_of(kernel.source, (experiment.method.compare, experiment.method.stress))
    signatures = outline.signatures
    if signatures is None:
        return
    takes = signatures["run"] | signatures.get("prepare", set())
    takes |= signatures.get("build", set()) if "built" in takes else set()
    for knob in () if kernel.target or "**" in takes else experiment.space.knobs:
        if knob.partition(".")[0] not in takes:
            raise InputError(
                f"space.knobs.{knob}: run() has no such parameter. {suggest(knob, takes)}", key=f"space.knobs.{knob}"
            )
    conditions = (*experiment.space.constraints, *experiment.space.hints)
    asked = set[str]().union(*signatures.values(), *(condition.names for condition in conditions))
    unmet = asked - {*axes, *experiment.values, *kernel.given, *experiment.space.knobs, *ALWAYS_OFFERED}
    given = {"cases": [] if "**" in signatures["inputs"] else axes, "kernel": list(kernel.settings)}
    for group, names in given.items():
        known = (set(names) & asked) | set(OWN_KEYS if group == "kernel" else ())
        for name in (name for name in names if name not in asked):
            # A user's file may carry a label that no function reads, unless it looks like a typo.
            is_miscased = name.swapcase() in unmet
            meant = (len(name) > SHORT_NAME or is_miscased) and near_miss(name, known | unmet)
            if meant or f"{group}.{name}" in undeclared or outline.strict:
                advice = f"Did you mean '{meant}'?" if meant else suggest(name, known)
                raise InputError(
                    f"unknown key '{group}.{name}': nothing in {kernel.name} takes it. {advice}", key=f"{group}.{name}"
                )


def _refuse_clashes(knobs: Iterable[str], axes: Collection[str], kernel: Kernel) -> None:
    for name in knobs:
        if name in axes or name in kernel.settings:
            raise InputError(
                f"'{name}' is both a knob and a {'case axis' if name in axes else 'kernel setting'}",
                key=f"space.knobs.{name}",
            )
