"""In a process under `kexp capture`: no kernel autotunes, and the first launch with each key is saved.

Nothing that goes wrong here may reach the program. It becomes the reason why a launch was left out.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kexp.capture.store import CaptureFolder, count_file, count_launch
from kexp.core.errors import KexpError
from kexp.core.launches import Launches, NotReplayableError
from kexp.core.point import Point, format_pairs, point
from kexp.tables.kernel_names import name_of
from kexp.tables.pinning import Pin
from kexp.tables.steering import DTYPES, Arguments, Steering, dtypes_of, key_value
from kexp.tables.watching import watch_kernels

if TYPE_CHECKING:
    from kexp.capture.saving import Copy

MAX_LISTED = 64  # keys that were left out of one kernel: a seed among its arguments makes a new one at every launch


def start_recording(store: CaptureFolder) -> None:
    launches = count(1)
    watch_kernels(lambda kernel: KernelRecorder(kernel, store, launches))


class KernelRecorder:
    def __init__(self, kernel: Any, store: CaptureFolder, launches: Iterator[int]) -> None:
        self._store, self._launches, self._name = store, launches, name_of(kernel)
        self._steering = steering = Steering(kernel)
        self._held, self._constants = Pin(steering, None), steering.constants
        self._count_files: dict[Point, Path | None] = {}
        steering.take_over(self._run)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("warmup") or next(self._launches) > self._store.limits.launches:
            return self._held.run(*args, **kwargs)
        arguments = self._steering.by_name(args, kwargs)
        key = self._key(arguments)
        copy = None if key in self._count_files else self._copy(key, arguments)
        result = self._held.run(*args, **kwargs)
        if copy:  # only now is it known which config Triton can build
            self._save(key, copy)
        if path := self._count_files.get(key):
            with suppress(OSError):  # the disk is full, or the folder gone
                count_launch(path)
        return result

    def _key(self, arguments: Arguments) -> Point:
        """An autotuner has its own. A plain kernel's is all that could decide whether a config is valid."""
        if tuner := self._steering.autotuner:
            names = [name for name in tuner.keys if name in arguments]
        else:
            given = [name for name in self._steering.names if name in arguments]
            names = [name for name in given if name in self._constants or isinstance(arguments[name], int)]
        return point({name: key_value(arguments[name]) for name in names} | {DTYPES: dtypes_of(arguments)})

    def _copy(self, key: Point, arguments: Arguments) -> "Copy | None":
        """None if the key needs no saving, or this launch will not do for it."""
        with self._listing_any_failure(key):
            from kexp.capture.saving import Copy, is_in_graph

            with self._store.editing(self._record()) as (folder, record):
                if not self._has_room(key, folder, record):
                    return None
            if is_in_graph():
                self._leave_out(key, "it was launched only into a CUDA graph")
            elif (copy := Copy(self._steering, self._name, arguments, self._store)).is_empty:
                self._leave_out(key, "it was launched only with an empty grid")
            else:
                return copy
        return None

    def _save(self, key: Point, copy: "Copy") -> None:
        tuner = self._steering.autotuner
        with self._listing_any_failure(key), self._store.editing(self._record()) as (folder, record):
            if self._has_room(key, folder, record):
                copy.save(key, point(tuner.best_config.all_kwargs() if tuner else {}), folder, record)
                record.left_out.pop(format_pairs(key), None)
                self._is_known(key, folder, record)

    def _has_room(self, key: Point, folder: Path, record: Launches) -> bool:
        if self._is_known(key, folder, record):
            return False
        if len(record.launches) >= self._store.limits.keys:
            raise NotReplayableError(f"the kernel has more keys than --max-keys {self._store.limits.keys}")
        return True

    @contextmanager
    def _listing_any_failure(self, key: Point) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._count_files[key], text = None, str(error).partition("\n")[0]
            is_expected = isinstance(error, NotReplayableError)
            self._leave_out(key, text if is_expected else f"saving it raised {type(error).__name__}: {text}")

    def _is_known(self, key: Point, folder: Path, record: Launches) -> bool:
        """Whether any process has saved the key. From then on, its launches are only counted."""
        for number, launch in enumerate(record.launches):
            if point(launch.key) == key:
                self._count_files[key] = count_file(folder, number)
        return self._count_files.get(key) is not None

    def _leave_out(self, key: Point, reason: str) -> None:
        try:
            with self._store.editing(self._record()) as (folder, record):
                if not self._is_known(key, folder, record) and len(record.left_out) < MAX_LISTED:
                    record.left_out[format_pairs(key)] = reason
        except (OSError, KexpError) as error:
            sys.stderr.write(f"kexp: warning: a launch of {self._record().name} is not captured: {error}\n")

    def _record(self) -> Launches:
        function = self._steering.layers[-1].fn
        name = str(self._name or f"{function.__module__}:{function.__qualname__}")
        return Launches(name, None, self._steering.names, len(self._steering.configs))
