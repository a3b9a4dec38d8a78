"""A capture's folder, which all the program's processes write at once.

captured/
  twice.yaml              the experiment, written when the program has ended
  twice/launches.json     the arguments, configs and grids of the kernel's saved launches
  twice/0.safetensors     the memory of its first
  twice/0.count           while the program runs: a byte for each launch with that key
"""

import fcntl
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kexp.core.launches import LAUNCHES, Launches

MARKER = ".capture"


class Limits(NamedTuple):
    gib: float = 8.0
    """Of tensors in the whole folder."""
    keys: int = 16
    """For each kernel."""
    launches: int = 100_000
    """In each process. After that many, the program runs on with nothing recorded."""


@dataclass(frozen=True)
class CaptureFolder:
    folder: Path
    limits: Limits

    @contextmanager
    def editing(self, kernel: Launches) -> Iterator[tuple[Path, Launches]]:
        """The kernel's folder and its record so far, or else the one given. No other process writes meanwhile."""
        with (self.folder / MARKER).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            short = kernel.name.rpartition(":")[2]
            for name in [short] * (short.lower() != "common") + [kernel.name]:  # common.yaml is part of every file
                path = self.folder / re.sub(r"[^\w.]+", ".", name) / LAUNCHES
                record = Launches.read(path) if path.exists() else kernel
                if record.name == kernel.name:
                    break
            if record.argument_names != kernel.argument_names:  # those launches were of another function
                record = kernel
            record.configs = kernel.configs
            yield path.parent, record
            record.write(path)

    def records(self) -> dict[Path, Launches]:
        return {path.parent: Launches.read(path) for path in sorted(self.folder.glob(f"*/{LAUNCHES}"))}

    @property
    def bytes_left(self) -> float:
        return self.limits.gib * 2**30 - sum(path.stat().st_size for path in self.folder.glob("*/*.safetensors"))


def count_file(folder: Path, number: int) -> Path:
    return folder / f"{number}.count"


def count_launch(path: Path) -> None:
    """At once, since a rank may end without running any exit handler."""
    with path.open("ab", buffering=0) as file:
        file.write(b".")
