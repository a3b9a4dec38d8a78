"""Where config groups and ready-made experiments are found."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from kexp.config.yamlfile import locating_errors, read_yaml
from kexp.core import events, secrets
from kexp.core.errors import InputError, suggest
from kexp.core.experiment import Hardware
from kexp.core.fields import Fields
from kexp.hardware.choose import describe, parse_hardware
from kexp.hardware.detect import visible_gpus
from kexp.models.hf import read_model
from kexp.models.hf_layers import read_layers
from kexp.models.hub import fetch
from kexp.models.layers import Layers
from kexp.models.model import Model

GROUPS = ("hardware", "strategy", "engine", "model", "kernel", "space", "cases")
SUFFIXES = (".yaml", ".yml")
SELF = "_self_"

# A wheel has these folders inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).parents[1]
_ROOT = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
CONF, EXPERIMENTS = _ROOT / "conf", _ROOT / "experiments"


@dataclass(frozen=True)
class ConfigGroups:
    own: Path | None = None
    """The folder of --config-dir."""

    @classmethod
    def with_config_dir(cls, folder: Path | None) -> "ConfigGroups":
        """Adds the user's options. They win over built-in ones, so that no new built-in changes what a command does."""
        if folder is None:
            return cls()
        if not (own := folder.expanduser().absolute()).is_dir():
            raise InputError(f"--config-dir {own} is not a folder")
        for group in GROUPS:
            built_in = cls().options(group)
            for name, path in yaml_files(own / group).items():
                _report_clash(group, path, built_in.get(name))
        return cls(own)

    def options(self, group: str) -> dict[str, Path]:
        return _yaml_files([folder / group for folder in (CONF, self.own) if folder])

    def chosen_own(self, choices: Mapping[str, str | None]) -> dict[Path, str]:
        """Returns the user's files among the options chosen, each with its group."""
        chosen = {self.options(group).get(str(choices.get(group))): group for group in GROUPS} if self.own else {}
        return {path: group for path, group in chosen.items() if path and not path.is_relative_to(CONF)}

    def experiments(self) -> dict[str, Path]:
        return _yaml_files([EXPERIMENTS, Path("experiments"), *([self.own / "experiment"] if self.own else [])])

    def experiment(self, name: str) -> Path:
        known = self.experiments()
        if (stem := name.removesuffix(".yaml").removesuffix(".yml")) not in known:
            raise InputError(f"there is no experiment '{name}'. {suggest(name, known)}")
        _report_clash("experiment", known[stem], yaml_files(EXPERIMENTS).get(stem))
        return known[stem]

    def content(self, group: str, name: str, inside: tuple[str, ...] = ()) -> dict[str, Any]:
        """Returns an option laid over those of its defaults list, for the commands that do without Hydra."""
        if name in inside or name not in (known := self.options(group)):
            cause = "leads back to itself" if name in inside else f"does not exist. {suggest(name, known)}"
            raise InputError(f"the {group} '{name}' {cause}")
        own = read_group_file(known[name], group)
        secrets.conceal_file({group: own})
        order = Fields({"defaults": own.pop("defaults", None)}, "").sequence("defaults")
        layers = [own if one == SELF else self.content(group, str(one), (*inside, name)) for one in order]
        return reduce(overlaid, layers if SELF in order else [*layers, own])

    def model(self, source: str, **changes: Any) -> Model:
        """Returns the model that a command names, with these keys of its block changed."""
        model = Model.parse(overlaid(self.model_block(source), changes))
        assert model is not None
        return model

    def model_block(self, source: str) -> dict[str, Any]:
        """Returns the `model:` block of an option, a config.json, its folder or a Hugging Face id."""
        if not is_name(source):
            return read_model(source)
        named = set(self.options("model")) - {"none"}
        if source not in named:
            raise InputError(f"there is no file, folder or model '{source}'. {suggest(source, named)}")
        return self.content("model", source)

    def layers(self, source: str, model: Model) -> Layers | None:
        """Returns the model's layers, or None if `source` is an option of the group, which lists none."""
        return None if is_name(source) else read_layers(fetch(source)[1], model)

    def named_hardware(self, name: str) -> Hardware:
        known = {hardware.name.lower(): hardware for hardware in self.hardware()}
        if name.lower() not in known:
            raise InputError(f"there is no hardware '{name}'. {suggest(name, known)}")
        return known[name.lower()]

    def gpu(self, name: str) -> Hardware | None:
        """Returns the GPU that --hardware names, or None for the interpreter and for `auto` with no GPU here."""
        if (hardware := self.named_hardware(name)).name == "auto":
            return next((describe(gpu, self.hardware()) for gpu in visible_gpus()), None)
        return None if hardware.is_interpreter else hardware

    def hardware(self) -> list[Hardware]:
        """Returns every known GPU. The built-in ones come first, so that a user's variant is not detected as one."""
        return list(self._gpus)

    @cached_property
    def _gpus(self) -> list[Hardware]:
        """Every known GPU. They are read once, since every job of a sweep asks twice."""
        gpus = []
        for name, path in self.options("hardware").items():
            with locating_errors(groups={path: "hardware"}):
                gpus.append(parse_hardware(self.content("hardware", name)))
        return gpus


def read_group_file(path: Path, group: str) -> dict[str, Any]:
    """Reads an option, which is named after its file by default. A kernel or an engine inherits its base's name."""
    content = read_yaml(path)
    bases = Fields(content, "").sequence("defaults")
    is_named = group in ("hardware", "model") or (group in ("kernel", "engine") and not bases)
    if is_named and content and not any(base in ("auto", "cpu") for base in bases):
        content.setdefault("name", path.stem)
    return content


def is_name(source: str) -> bool:
    return bool(re.fullmatch(r"[\w-]+", source)) and not Path(source).exists()


def overlaid(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    both = [key for key in above if isinstance(above[key], dict) and isinstance(below.get(key), dict)]
    return below | above | {key: overlaid(below[key], above[key]) for key in both}


def _report_clash(group: str, own: Path, built_in: Path | None) -> None:
    if built_in and own.read_bytes() != built_in.read_bytes():
        events.warning(f"{own} has the name of the built-in {group} '{own.stem}', and is used in its place")


def yaml_files(folder: Path, deep: bool = True) -> dict[str, Path]:
    """Returns a folder's YAML files by name, without hidden ones, which are an editor's or an archiver's."""
    found: dict[str, Path] = {}
    for path in sorted(folder.glob("**/[!.]*" if deep else "[!.]*")):
        name = str(path.relative_to(folder).with_suffix(""))
        if path.suffix.lower() in SUFFIXES and found.setdefault(name, path) != path:
            raise InputError(f"{found[name]} and {path} have one name. Remove one of them.")
    return found


def _yaml_files(folders: Sequence[Path]) -> dict[str, Path]:
    """Returns the YAML files of these folders by name. A later folder wins."""
    return {name: path for folder in folders for name, path in yaml_files(folder).items()}
