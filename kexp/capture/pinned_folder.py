"""`kexp.pin_all` and `kexp pin`: each kernel of a process gets its table from a folder, at its first launch."""

import atexit
import json
import sys
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from kexp.core.errors import InputError, NoConfigError, TableWarning
from kexp.core.point import Case, format_pairs
from kexp.engines.loader import load_for_this_machine, read_table, table_files, this_machines
from kexp.tables.compiled import follow_torch_compile, forget_compiled, install
from kexp.tables.kernel_names import name_of
from kexp.tables.pinning import Pin
from kexp.tables.steering import Steering
from kexp.tables.table import Table
from kexp.tables.watching import watch_kernels

_pinned: dict[str, tuple["PinnedFolder", list[Table]]] = {}
"""The tables of each kernel, from the last folder that had any."""


class Report:
    """The kernels that were pinned, and the keys that they missed. With a file, it is shared between processes."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._notes: dict[tuple[str, str | None], None] = {}

    @classmethod
    def printed_at_exit(cls) -> "Report":
        report = cls()
        atexit.register(lambda: sys.stderr.writelines(f"{line}\n" for line in report.missed()))
        return report

    def note(self, kernel: str, missed: Case | None = None) -> None:
        note = (kernel, None if missed is None else format_pairs(missed))
        # It is written at once, since a rank may end without running any exit handler.
        if note not in self._notes and self._path and self._path.exists():
            with self._path.open("a") as file:
                file.write(json.dumps(note) + "\n")
        self._notes[note] = None

    @property
    def has_pinned(self) -> bool:
        return any(key is None for _, key in self._all())

    def missed(self) -> Iterator[str]:
        keys = sorted({f"  {kernel}: {key}" for kernel, key in self._all() if key is not None})
        yield (
            "kexp: these keys had no entry of their own. Capture them to add them:"
            if keys
            else "kexp: no key was missed"
        )
        yield from keys

    def _all(self) -> Iterable[tuple[str, str | None]]:
        return map(json.loads, self._path.read_text().splitlines()) if self._path else self._notes


class PinnedFolder:
    def __init__(self, folder: Path, strict: bool, report: Report | None = None) -> None:
        self._folder, self._strict, self._report = folder, strict, report or Report()
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Give the out= folder of `kexp run`.")
        self.tables: dict[str, list[Table]] = {}
        for table in map(read_table, table_files(folder.absolute())):
            self.tables.setdefault(str(table.provenance.get("pins", "")), []).append(table)
        self.nameless = self.tables.pop("", [])
        if not self.tables:
            raise InputError(
                f"no table in {folder} names a Triton kernel. Give the out= folder of `kexp run` on a capture, "
                "or on an experiment that has kernel.target."
            )

    def pin(self) -> None:
        _pinned.update({name: (self, tables) for name, tables in self.tables.items()})
        for table in self.nameless:
            self._complain(f"{table.name} names no Triton kernel, so it is not pinned. Give it to kexp.pin.")
        follow_torch_compile()
        watch_kernels(self._on_first_launch)
        forget_compiled()

    def _on_first_launch(self, kernel: Any) -> None:
        steering, found = Steering(kernel), name_of(kernel)
        name = str(found or steering.layers[-1].fn.__qualname__)
        if found and name in _pinned:
            folder, tables = _pinned[name]
            folder._pin_kernel(Steering(getattr(found.module, found.attribute)), name, tables)
        elif len(steering.configs) > 1:
            self._complain(f"{self._folder} has no table for {name}, which takes its first config. Capture it.")
            install(Pin(steering, None, on_miss=partial(self._report.note, name)))

    def _pin_kernel(self, steering: Steering, name: str, tables: list[Table]) -> None:
        if len(tables := this_machines(tables)) > 1:
            raise InputError(f"{name} has several tables for this GPU: {', '.join(table.name for table in tables)}")
        self._report.note(name)
        if steering.autotuner or any(entry.config for entry in tables[0].entries):  # else it was only timed
            table = load_for_this_machine(Path(tables[0].name), {}, None, self._strict)
            install(Pin(steering, table, on_miss=partial(self._report.note, name)))

    def _complain(self, message: str) -> None:
        if self._strict:
            raise NoConfigError(message)
        warnings.warn(message, TableWarning, stacklevel=2)
