"""Finding an engine's source, and loading the private functions that kexp calls in it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kexp.core.errors import InputError
from kexp.engines.extractor import Extractor


@dataclass(frozen=True)
class Interface:
    """What one table family needs of one engine's source."""

    engine: str
    known_version: str
    tables: str
    """The folder that holds `configs`."""
    calls: Mapping[str, Mapping[str, tuple[str, ...]]]
    """By module, each function with the arguments that kexp gives it."""
    helpers: tuple[str, ...] = ()
    """Modules whose functions those may import."""


class Package:
    """An engine's source. `folder` is the package, its parent or its checkout, or None for the installed one."""

    def __init__(self, interface: Interface, folder: str | Path | None) -> None:
        self.engine = engine = interface.engine
        self._interface = interface
        self.root = _installed(engine) if folder is None else _under(Path(folder).expanduser(), interface)
        self.version = _version(self.root, engine)
        self._advice = (
            f"This is {engine} {self.version}, and kexp is known to work with {self._interface.known_version}."
        )
        self.extractor = Extractor(self.root, engine, self._interface.helpers, self._advice)

    @property
    def tables(self) -> Path:
        return self.root / self._interface.tables

    def verify(self) -> None:
        for module, functions in self._interface.calls.items():
            for name, given in functions.items():
                takes = self.extractor.function(module, name).args
                names = [parameter.arg for parameter in (*takes.args, *takes.kwonlyargs)]
                required = names[: len(takes.args) - len(takes.defaults)]
                required += [
                    p.arg for p, default in zip(takes.kwonlyargs, takes.kw_defaults, strict=True) if not default
                ]
                changes = [f"no longer takes {one}" for one in given if one not in names and not takes.kwarg]
                if changes := changes + [f"now needs {one}" for one in required if one not in given]:
                    raise InputError(f"{self.engine}'s {name} {' and '.join(changes)}. {self._advice}")

    def load(self, into: object, stand_ins: Mapping[str, Any]) -> dict[str, str]:
        """Set each function as an attribute of `into`. Returns what a table should record of them."""
        self.verify()
        for module, functions in self._interface.calls.items():
            extracted = self.extractor.extract(module, functions, stand_ins)
            vars(into).update({name: getattr(extracted, name) for name in functions})
        return {"engine_version": self.version, "engine_hash": self.extractor.digest}


def _installed(engine: str) -> Path:
    if not (spec := find_spec(engine)) or not spec.origin:
        raise InputError(
            f"{engine} is not installed. Its source is enough: unzip its wheel, and name the folder as kernel.package."
        )
    return Path(spec.origin).parent


def _under(folder: Path, interface: Interface) -> Path:
    engine, first = interface.engine, interface.tables.partition("/")[0]
    for root in (folder, folder / engine, folder / "python" / engine):
        if (root / first).is_dir():
            return root.resolve()
    raise InputError(f"{folder} is not the source of {engine}: it has no {first}/, nor {engine}/{first}/")


def _version(root: Path, engine: str) -> str:
    files = [root / "_version.py", root / "version.py"]
    stated = (
        re.search(r"^__version__ = (?:version = )?['\"](\d[^'\"]*)", f.read_text(), re.M) for f in files if f.is_file()
    )
    beside = (re.search(r"-(.*)\.dist-info", path.name) for path in root.parent.glob(f"{engine}-*.dist-info"))
    return next((found[1] for found in (*stated, *beside) if found), "of unknown version")
