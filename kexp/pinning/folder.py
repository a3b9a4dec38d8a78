"""`kexp.pin_all` and `kexp pin`: each kernel of a process gets its table from a folder, at its first launch."""

import atexit
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from kexp.backends.triton import dynamo
from kexp.backends.triton.hook import LaunchHook
from kexp.backends.triton.kernels import names_of
from kexp.backends.triton.watching import watch_kernels
from kexp.core import layout
from kexp.core.errors import InputError, NoConfigError, TableWarning, warn
from kexp.core.point import Case, format_pairs
from kexp.engines.loader import best_for_this_machine, load_for_this_machine, read_table, table_files
from kexp.pinning.kernel import Pin, fingerprint
from kexp.tables.table import Entry, Table

MAX_LISTED = 64  # keys of one kernel: a seed among its arguments makes a new key at every launch

_pinned: dict[str, tuple["PinnedFolder", list[Table]]] = {}
"""The tables of each kernel, from the last folder that had any."""


class Misses:
    """The kernels that were pinned, and the keys that they missed. With a file, it is shared between processes."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._notes: dict[str, set[str]] = {}

    @classmethod
    def printed_at_exit(cls) -> "Misses":
        misses = cls()
        atexit.register(lambda: sys.stderr.writelines(f"{line}\n" for line in misses.lines()))
        return misses

    def note(self, kernel: str, text: str = "") -> None:
        """Notes a miss of this kernel, or with no text, that it has a table."""
        known = self._notes.setdefault(kernel, set())
        if text not in known and len(known) <= MAX_LISTED:
            known.add(text)
            # It is written at once, since a rank may end without running any exit handler.
            with suppress(OSError):
                if self._path and self._path.exists():
                    with self._path.open("a") as file:
                        file.write(json.dumps([kernel, text]) + "\n")

    def note_key(self, kernel: str, key: Case, reason: str | None) -> None:
        self.note(kernel, f"{format_pairs(key)} (not pinned: {reason})".lstrip() if reason else format_pairs(key))

    @property
    def has_pinned(self) -> bool:
        return any(not text for _, text in self._all())

    def lines(self) -> Iterator[str]:
        keys = sorted({f"  {kernel}: {text}" for kernel, text in self._all() if text})
        yield (
            "kexp: these keys had no entry of their own, and one may stand for many sizes. Capture them to add them:"
            if keys
            else "kexp: no key was missed"
        )
        yield from keys

    def _all(self) -> list[list[str]]:
        if self._path:
            return list(map(json.loads, self._path.read_text().splitlines()))
        return [[kernel, text] for kernel, texts in self._notes.items() for text in texts]


class PinnedFolder:
    def __init__(self, folder: Path, strict: bool, misses: Misses | None = None) -> None:
        self._folder, self._strict, self._misses = folder, strict, misses or Misses()
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Give the --to of `kexp tune`, or the out= of `kexp run`.")
        if (folder / layout.BATCH).exists() and (folder / layout.RACED).is_dir():
            raise InputError(f"{folder} is the out= of `kexp tune`, which keeps tables that lost too. Give its --to.")
        self._tables: dict[str, list[Table]] = {}
        for table in map(read_table, table_files(folder.absolute())):
            table.strict = strict
            self._tables.setdefault(str(table.provenance.get("pins", "")), []).append(table)
        self._nameless = self._tables.pop("", [])
        if not self._tables:
            raise InputError(
                f"no table in {folder} names a Triton kernel. Give the --to of `kexp tune`, or the out= of `kexp run` "
                "on a capture or on an experiment that has kernel.target."
            )

    def pin(self) -> None:
        _pinned.update({name: (self, tables) for name, tables in self._tables.items()})
        for table in self._nameless:
            self._complain(f"{table.name} names no Triton kernel, so it is not pinned. Give it to kexp.pin.")
        dynamo.follow_torch_compile()
        dynamo.renew_graphs("".join(fingerprint(table) for tables in self._tables.values() for table in tables))
        watch_kernels(self._on_first_launch)

    def _on_first_launch(self, kernel: Any) -> None:
        name = type(kernel).__name__
        try:
            hook = LaunchHook(kernel)
            found = min(names_of(kernel), key=lambda one: str(one) not in _pinned, default=None)
            name = str(found or hook.function.__qualname__)
            if found and name in _pinned:
                folder, tables = _pinned[name]
                folder._pin_kernel(LaunchHook(getattr(found.module, found.attribute)), name, tables)
            elif hook.obstacle:
                self._misses.note(name, f"(not pinned: {hook.obstacle})")
            elif len(hook.configs) > 1:
                self._misses.note(name, "(not pinned: it has no table)")
                self._complain(f"{self._folder} has no table for {name}, so it autotunes. Capture it.")
        except (NoConfigError, TableWarning):  # the user has asked for these
            raise
        except Exception as error:
            self._misses.note(name, f"(not pinned: {error})")
            self._complain(f"{name} is not pinned: {error}")

    def _pin_kernel(self, hook: LaunchHook, name: str, tables: list[Table]) -> None:
        self._misses.note(name)
        table, *others = best_for_this_machine(tables)
        if others:
            raise InputError(f"it has several tables for this GPU: {', '.join(one.name for one in (table, *others))}")
        if hook.obstacle:
            raise InputError(hook.obstacle)
        if hook.autotuner or not all(_is_launchers(entry, table) for entry in table.entries):
            table = load_for_this_machine(Path(table.name), {}, None, self._strict)
            Pin(hook, table, on_miss=partial(self._misses.note_key, name)).install()

    def _complain(self, message: str) -> None:
        if self._strict:
            raise NoConfigError(message)
        warn(message)


def _is_launchers(entry: Entry, table: Table) -> bool:
    """Whether a plain kernel's entry is what its launcher passes anyway, so that a pin would only cost time."""
    return not entry.config or table.figures.get(entry.case, {}).get("fallback") == entry.config
