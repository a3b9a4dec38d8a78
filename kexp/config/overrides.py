"""Finds a request's experiment files, and makes its overrides safe for Hydra's parser."""

import ast
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from kexp.config.groups import EXPERIMENTS, GROUPS, SUFFIXES, ConfigGroups, overlaid
from kexp.config.request import Overrides, exists, key_of, value_of
from kexp.config.yamlfile import read_yaml
from kexp.core.errors import InputError
from kexp.core.experiment import FILE_SUFFIX

PATH_KEYS = (
    "out",
    "replay",
    "incumbent",
    "warm_start",
    "retime",
    "kernel.source",
    "kernel.package",
    "strategy.source",
    "model.config",
    "deployment.manifest",
    "workload.file",
    "engine.venv",
)
COMMON = {"kernel.draws"}  # every kernel has it, whether or not its file says so


def experiment_files(paths: Iterable[Path]) -> list[Path]:
    """Returns the files, with those of each folder."""
    return list(dict.fromkeys(file for path in paths for file in _experiment_files(_or_shipped(path))))


def _or_shipped(path: Path) -> Path:
    """Outside a checkout, the manual's `experiments/...` are those that were installed with kexp."""
    shipped = EXPERIMENTS.parent / path
    return shipped if path.parts[:1] == (EXPERIMENTS.name,) and not exists(str(path)) and exists(str(shipped)) else path


def _experiment_files(path: Path) -> list[Path]:
    if not exists(str(path)):
        raise InputError(f"'{path}' is neither a file nor a key=value")
    if not path.is_dir():
        return [path]
    if not (files := sorted(file for file in path.iterdir() if _is_yaml(file))):
        raise InputError(f"{path} holds no YAML file")
    return files


def _is_yaml(file: Path) -> bool:
    """Returns False for a hidden file too, since that is an editor's or an archiver's."""
    return file.suffix.lower() in SUFFIXES and file.is_file() and not file.name.startswith(".")


def as_values(overrides: Overrides) -> dict[str, Any]:
    """Returns the overrides' values, as Hydra reads them, in nested blocks."""
    blocks: dict[str, Any] = {}
    for override in (one for one in overrides.given if not one.text.startswith("~")):
        try:
            value = OverridesParser.create().parse_override(for_hydra(override.text, False)).value()
        except HydraException:
            raise InputError(f"the value in '{override.text}' is not a number, a word or a list") from None
        for step in reversed(override.key.split(".")):
            value = {step: value}
        blocks = overlaid(blocks, cast(dict[str, Any], value))
    return blocks


def is_path_key(key: str) -> bool:
    return key in PATH_KEYS or (key.startswith("kernel.") and key.endswith(FILE_SUFFIX))


def for_hydra(override: str, multirun: bool) -> str:
    """Quotes an override's paths and forces its key in, since Hydra would refuse one that only some kernels have."""
    key, value = key_of(override), value_of(override)
    if override.startswith("~") or key.startswith("hydra") or "/" in key or "@" in key:
        return override
    if key in (*GROUPS, "experiment") and not value.startswith("{"):
        return f"{key}={value}"
    if is_path_key(key) and value != "null" and not value.startswith(("'", '"')):
        several = multirun and key != "out" and not exists(value)  # the engines' file names have commas
        value = ",".join(map(quoted, value.split(",") if several else [value]))
    if key in ("objective.limits", "space.constraints"):
        value = _quoted_conditions(value)
    return f"++{key}={value}"


def _quoted_conditions(value: str) -> str:
    """Quotes the members of a list such as `[a < 1, max(b, c) < 2]`, since Hydra takes no bare comparison."""
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):  # Hydra then reads it, or says why not
        if isinstance(listed := ast.parse(value, mode="eval").body, ast.List):
            members = ((ast.get_source_segment(value, one) or "", isinstance(one, ast.Constant)) for one in listed.elts)
            return f"[{','.join(text if is_quoted else quoted(text) for text, is_quoted in members)}]"
    return value


def without_others_keys(combinations: list[list[str]], groups: ConfigGroups) -> list[list[str]]:
    """In a sweep over kernels, drops from each job the settings and case axes that only other kernels have."""
    kernels = [next((value_of(one) for one in job if key_of(one) == "kernel"), "none") for job in combinations]
    declared = {
        kernel: {
            f"{group}.{key}"
            for group in ("kernel", "cases")
            if (path := groups.options(group).get(kernel))
            for key in read_yaml(path)
        }
        for kernel in set(kernels)
    }
    foreign = {kernel: set[str]().union(*declared.values()) - own - COMMON for kernel, own in declared.items()}
    return [[one for one in job if key_of(one) not in foreign[k]] for job, k in zip(combinations, kernels, strict=True)]


def quoted(text: str) -> str:
    """Quotes text for Hydra. OmegaConf needs a backslash before `${`, and any that are there already doubled."""
    return QuotedString(re.sub(r"(\\*)\$\{", r"\1\1\\${", text), Quote.single).with_quotes()
