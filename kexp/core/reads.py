"""reads.jsonl: the user's files that a run's kernel or server has read. A run resumes only while they are unchanged.

They cannot be hashed into the identity beforehand, since a kernel may first open one in the middle of a search. Each
line has a `file`, absolute or relative to a root folder, and its `hash`. A null hash withdraws the file's earlier
lines: the run writes that file itself. Where a folder was listed, `file` is a glob and `matches` has what it found.
"""

import glob
import hashlib
import json
import os
import re
import shutil
import sysconfig
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path

from kexp.core import layout
from kexp.core.files import write_text

MAX_HASHED_BYTES = 256 * 2**20  # a larger file is known by its size and its time, since hashing would take seconds
CLOCK_TICK_S = 0.01  # a file's time comes from a coarser clock
FOLDER_MARKS = (layout.MANIFEST, layout.BATCH, layout.LOG)  # a folder with one of these is kexp's own
OUTPUT_NAMES = ("mlflow.", "mlartifacts", "__pycache__")
PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})
SCRIPT_WORD = re.compile(r"[\w./+-]+")

State = str | tuple[str, ...]  # a file's hash, or a glob's matches


def is_installed(path: Path) -> bool:
    return not PACKAGE_FOLDERS.isdisjoint(path.parts) or path.is_relative_to(sysconfig.get_path("stdlib"))


def fingerprint(path: Path) -> str:
    """Returns a hash of a file, or of the JSON files in a folder."""
    if path.is_dir():
        tables = [(str(file.relative_to(path)), fingerprint(file)) for file in sorted(path.rglob("*.json"))]
        return hashlib.sha256(repr(tables).encode()).hexdigest()[:16]
    if (status := path.stat()).st_size > MAX_HASHED_BYTES:
        return f"{status.st_size}@{status.st_mtime_ns}"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def matches(pattern: str, root: Path) -> tuple[str, ...]:
    """Returns the names that a glob finds, without those of kexp's and Python's own outputs."""

    @cache
    def is_output(path: Path) -> bool:
        return path.name.startswith(OUTPUT_NAMES) or any((root / path / mark).is_file() for mark in FOLDER_MARKS)

    found = map(Path, glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
    # The default folder appears with the first run, but may hold the user's own files too.
    own = (path for path in found if path.name != layout.DEFAULT_FOLDER.name)
    return tuple(sorted(str(path) for path in own if not any(map(is_output, [path, *path.parents[:-1]]))))


def named_by(command: Sequence[str]) -> list[str]:
    """Returns the files that a command names: its program, its arguments, and the words of any shell script there."""
    words = [shutil.which(word) or word for word in command[:1]] + [word.rpartition("=")[2] for word in command[1:]]
    words += [word for flag, line in pairwise(command) if flag == "-c" for word in SCRIPT_WORD.findall(line)]
    files: list[str] = []
    for word in words:
        with suppress(OSError):  # a word may be too long for a name
            if word not in files and (path := Path(word)).is_file():
                files.append(word)
                with path.open("rb") as file:
                    is_script = path.suffix == ".sh" or re.match(rb"#!.*sh\b", file.read(80))
                for inner in SCRIPT_WORD.findall(path.read_text(errors="replace")) if is_script else ():
                    words += [inner, os.path.normpath(f"{path.parent}/{inner}")]  # as in "$(dirname "$0")/server.py"
    return files


def is_written_since(path: Path, started: float) -> bool:
    """Returns whether the file is newer than the job. It is then an output, such as a compiler's or a log."""
    return started - CLOCK_TICK_S <= path.stat().st_mtime <= time.time()


def record(folder: Path, name: str, state: State | None) -> None:
    """Appends a line at once, so that it is on disk before any trial that depends on the file."""
    with (folder / layout.READS).open("a", encoding="utf-8") as file:
        file.write(_line(name, state))


def recorded(folder: Path) -> list[tuple[str, State]]:
    """Returns each file with each state that it has had."""
    return [(name, state) for name, states in _states(folder).items() for state in states]


def changed(folder: Path, root: Path) -> list[str]:
    """Returns the recorded files that have changed or are gone, and the globs that now find other files."""
    written = _written(folder)
    outdated = (name for name, state in recorded(folder) if not _is_current(root, name, state, written))
    return list(dict.fromkeys(outdated))


def keep_current(folder: Path, root: Path) -> None:
    """Drops the outdated lines as a new run begins. The others stay, since its worker has already added some."""
    if (folder / layout.READS).exists():
        written = _written(folder)
        lines = [_line(name, state) for name, state in recorded(folder) if _is_current(root, name, state, written)]
        write_text(folder / layout.READS, "".join([*lines, *(_line(name, None) for name in written)]))


def _line(name: str, state: State | None) -> str:
    return json.dumps({"file": name, "matches" if isinstance(state, tuple) else "hash": state}) + "\n"


def _states(folder: Path) -> dict[str, dict[State, None]]:
    """Returns the states of each name, in order. A file that the run writes has none."""
    path, states = folder / layout.READS, dict[str, dict[State, None]]()
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, KeyError, TypeError):  # a kill or a full disk may tear a line
            entry = json.loads(line)
            name, state = str(entry["file"]), tuple(entry["matches"]) if "matches" in entry else entry["hash"]
            states[name] = {} if state is None else states.get(name, {}) | {state: None}
    return states


def _written(folder: Path) -> list[str]:
    return [name for name, states in _states(folder).items() if not states]


def _is_current(root: Path, name: str, state: State, written: Iterable[str]) -> bool:
    if isinstance(state, tuple):
        outputs = {str(path) for one in written for path in (one, *Path(one).parents)}
        return set(state) ^ set(matches(name, root)) <= outputs
    try:
        return ((root / name).is_file() or (root / name).is_dir()) and fingerprint(root / name) == state
    except OSError:
        return False
