"""Finding an engine's source, and loading the private functions that kexp calls in it."""

import ast
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from kexp.core.errors import InputError
from kexp.core.files import read_text
from kexp.engines.extractor import Extractor

# The Triton that each release of torch requires. An engine pins torch, and gets its Triton through that.
TRITON_OF_TORCH = {
    "2.8": "3.4.0",
    "2.9.0": "3.5.0",
    "2.9": "3.5.1",
    "2.10": "3.6.0",
    "2.11": "3.6.0",
    "2.12.0": "3.7.0",
    "2.12": "3.7.1",
    "2.13": "3.7.1",
    "2.14": "3.8.0",
    "2.15": "3.9.0",
}


class Function(NamedTuple):
    """A function that kexp calls, which releases have moved, renamed and given more arguments."""

    places: tuple[str, ...]
    """Each is `module:name`, and the newest comes first."""
    given: tuple[str, ...]
    """The arguments that it must take."""
    offered: tuple[str, ...] = ()
    """Those that only some releases take."""


@dataclass(frozen=True)
class Interface:
    """What one table family needs of one engine's source."""

    engine: str
    known_version: str
    oldest_version: str
    functions: Mapping[str, Function]
    """By the name under which kexp calls each."""
    tables_beside: str
    """The function whose module has the `configs` folder beside it."""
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
            f"This is {engine} {self.version}, and kexp is known to work with {interface.known_version}, "
            f"and with the releases back to {interface.oldest_version}."
        )
        self.extractor = Extractor(self.root, engine, interface.helpers, self._advice)

    @property
    def tables(self) -> Path:
        """The folder that holds `configs`."""
        return self.extractor.path(self.locate(self._interface.tables_beside)[0]).parent

    @property
    def triton(self) -> str | None:
        """The Triton that is installed beside the engine, or else the one that it asks for."""
        if installed := _installed_version(self.root.parent, "triton"):
            return installed.partition("+")[0]
        texts = map(read_text, self.root.parent.glob(f"{self.engine}-*.dist-info/METADATA"))
        pin = re.search(r"^Requires-Dist: torch==((\d+\.\d+)[\d.]*)", "".join(texts), re.M)
        return TRITON_OF_TORCH.get(pin[1], TRITON_OF_TORCH.get(pin[2])) if pin else None

    def has(self, role: str) -> bool:
        module, name = self.locate(role)
        return self.extractor.path(module).is_file() and self.extractor.defines(module, name)

    def search(self, files: str, pattern: str) -> re.Match[str] | None:
        """The first match in the source. `files` is a glob, from the package down."""
        return next(filter(None, (re.search(pattern, read_text(path)) for path in self.root.glob(files))), None)

    def locate(self, role: str) -> tuple[str, str]:
        """The module and the name that this release has for the function."""
        places = [
            (module, name) for module, _, name in (p.partition(":") for p in self._interface.functions[role].places)
        ]
        present = [place for place in places if self.extractor.path(place[0]).is_file()]
        return next((place for place in present if self.extractor.defines(*place)), (present or places)[0])

    def verify(self) -> None:
        for role, function in self._interface.functions.items():
            takes = self.extractor.function(*(place := self.locate(role))).args
            required = _names(takes)[: len(takes.args) - len(takes.defaults)]
            required += [p.arg for p, default in zip(takes.kwonlyargs, takes.kw_defaults, strict=True) if not default]
            changes = [
                f"no longer takes {one}" for one in function.given if one not in _names(takes) and not takes.kwarg
            ]
            changes += [f"now needs {one}" for one in required if one not in function.given + function.offered]
            if changes:
                raise InputError(f"{self.engine}'s {place[1]} {' and '.join(changes)}. {self._advice}")

    def load(self, into: object, stand_ins: Mapping[str, Any]) -> dict[str, str]:
        """Set each function as an attribute of `into`. Returns what a table should record of them."""
        self.verify()
        places = {role: self.locate(role) for role in self._interface.functions}
        for module in dict.fromkeys(module for module, _ in places.values()):
            names = {role: name for role, (own, name) in places.items() if own == module}
            # A function that stands in for others' calls is still kexp's to call itself.
            others = {name: value for name, value in stand_ins.items() if name not in names.values()}
            extracted = self.extractor.extract(module, names.values(), others)
            for role, name in names.items():
                untaken = set(self._interface.functions[role].offered) - set(
                    _names(self.extractor.function(module, name).args)
                )
                setattr(into, role, _without(untaken, getattr(extracted, name)))
        return {"engine_version": self.version, "engine_hash": self.extractor.digest}


def _names(takes: ast.arguments) -> list[str]:
    return [parameter.arg for parameter in (*takes.args, *takes.kwonlyargs)]


def _without(names: Collection[str], function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda **arguments: function(**{name: value for name, value in arguments.items() if name not in names})


def _installed(engine: str) -> Path:
    if not (spec := find_spec(engine)) or not spec.origin:
        raise InputError(
            f"{engine} is not installed. Its source is enough: unzip its wheel, and name the folder as kernel.package."
        )
    return Path(spec.origin).parent


def _under(folder: Path, interface: Interface) -> Path:
    engine, first = interface.engine, interface.functions[interface.tables_beside].places[-1].partition(".")[0]
    for root in (folder / engine, folder / "python" / engine, folder):
        if (root / first).is_dir():
            return root.resolve()
    raise InputError(f"{folder} is not the source of {engine}: it has no {first}/, nor {engine}/{first}/")


def _version(root: Path, engine: str) -> str:
    files = [root / "_version.py", root / "version.py"]
    stated = (
        re.search(r"^__version__ = (?:version = )?['\"](\d[^'\"]*)", f.read_text(), re.M) for f in files if f.is_file()
    )
    return next(
        (found[1] for found in stated if found), _installed_version(root.parent, engine) or "of unknown version"
    )


def _installed_version(folder: Path, name: str) -> str | None:
    return next((path.stem.removeprefix(f"{name}-") for path in folder.glob(f"{name}-*.dist-info")), None)
