"""Where config groups and ready-made experiments are found."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kexp.cli.blame import blaming
from kexp.cli.main import warn
from kexp.cli.yamlfile import read_yaml
from kexp.core.errors import InputError, suggest
from kexp.core.experiment import Hardware
from kexp.hardware.choose import parse_hardware

GROUPS = ("hardware", "strategy", "engine", "model", "kernel", "space", "cases")
SUFFIXES = (".yaml", ".yml")

# A wheel has these folders inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).parents[1]
_ROOT = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
CONF, EXPERIMENTS = _ROOT / "conf", _ROOT / "experiments"


@dataclass(frozen=True)
class Groups:
    own: Path | None = None
    """The folder of --config-dir."""

    @classmethod
    def given(cls, options: argparse.Namespace) -> "Groups":
        """A user's option wins over a built-in one, so that no new built-in changes what their command does."""
        if options.config_dir is None:
            return cls()
        if not (own := options.config_dir.expanduser().absolute()).is_dir():
            raise InputError(f"--config-dir {own} is not a folder")
        for group in GROUPS:
            built_in = cls().options(group)
            for name, path in _yaml_files([own / group]).items():
                _report_clash(group, path, built_in.get(name))
        return cls(own)

    def options(self, group: str) -> dict[str, Path]:
        return _yaml_files([folder / group for folder in (CONF, self.own) if folder])

    def chosen_own(self, choices: Mapping[str, str | None]) -> dict[Path, str]:
        """The user's files among the options chosen, each with its group."""
        chosen = {self.options(group).get(str(choices.get(group))): group for group in GROUPS} if self.own else {}
        return {path: group for path, group in chosen.items() if path and not path.is_relative_to(CONF)}

    def experiment(self, name: str) -> Path:
        folders = [EXPERIMENTS, Path("experiments"), *([self.own / "experiment"] if self.own else [])]
        known = _yaml_files(folders)
        if (stem := name.removesuffix(".yaml").removesuffix(".yml")) not in known:
            raise InputError(f"there is no experiment '{name}'. {suggest(name, known)}")
        _report_clash("experiment", known[stem], _yaml_files([EXPERIMENTS]).get(stem))
        return known[stem]

    def named_hardware(self, name: str) -> Hardware:
        known = {hardware.name: hardware for hardware in reversed(self.hardware())}
        if name.lower() not in known:
            raise InputError(f"there is no hardware '{name}'. {suggest(name, known)}")
        return known[name.lower()]

    def hardware(self) -> list[Hardware]:
        """The user's cards come first."""
        folders = [folder / "hardware" for folder in (self.own, CONF) if folder]
        return [card for folder in folders for path in _yaml_files([folder]).values() if (card := _card(path))]


def add_config_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-cd", "--config-dir", type=Path, metavar="DIR", help="a folder of your own config groups")


def _card(path: Path) -> Hardware | None:
    """None for a file that builds on another, which only Hydra can compose."""
    content = read_yaml(path)
    with blaming(groups={path: "hardware"}):
        return None if "defaults" in content else parse_hardware({"name": path.stem} | content)


def _report_clash(group: str, own: Path, built_in: Path | None) -> None:
    if built_in and own.read_bytes() != built_in.read_bytes():
        warn(f"{own} has the name of the built-in {group} '{own.stem}', and is used in its place")


def _yaml_files(folders: Sequence[Path]) -> dict[str, Path]:
    """By name. A later folder wins."""
    return {
        str(path.relative_to(folder).with_suffix("")): path
        for folder in folders
        for path in sorted(folder.rglob("*"))
        if path.suffix in SUFFIXES
    }
