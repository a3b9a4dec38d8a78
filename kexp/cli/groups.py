"""Where config groups and ready-made experiments are found."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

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

    def options(self, group: str) -> dict[str, Path]:
        """A built-in option hides a user's of the same name, as it does in Hydra."""
        return _yaml_files([folder / group for folder in (self.own, CONF) if folder])

    def experiment(self, name: str) -> Path:
        folders = [EXPERIMENTS, Path("experiments"), *([self.own / "experiment"] if self.own else [])]
        known = _yaml_files(folders)
        if (stem := name.removesuffix(".yaml").removesuffix(".yml")) not in known:
            raise InputError(f"there is no experiment '{name}'. {suggest(name, known)}")
        return known[stem]

    def named_hardware(self, name: str) -> Hardware:
        known = {hardware.name: hardware for hardware in self.hardware()}
        if name.lower() not in known:
            raise InputError(f"there is no hardware '{name}'. {suggest(name, known)}")
        return known[name.lower()]

    def hardware(self) -> list[Hardware]:
        contents = [read_yaml(path) for path in self.options("hardware").values()]
        return [parse_hardware(content) for content in contents if "defaults" not in content]


def _yaml_files(folders: Sequence[Path]) -> dict[str, Path]:
    """By name. A later folder wins."""
    return {
        str(path.relative_to(folder).with_suffix("")): path
        for folder in folders
        for path in sorted(folder.rglob("*"))
        if path.suffix in SUFFIXES
    }
