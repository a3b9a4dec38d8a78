"""Notes which of the user's files a kernel reads, through Python's audit events.

It sees a file that is opened, loaded as a library or named to a program such as nvcc, the headers that such a file
includes, a folder that is listed, and a file that is looked for in vain. There is one tracker for each process, since
an audit hook cannot be removed.
"""

import glob
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import wraps
from importlib.util import source_from_cache
from itertools import pairwise
from pathlib import Path
from types import FrameType
from typing import Any

from kexp.core import reads, secrets
from kexp.core.experiment import Experiment, Kernel
from kexp.core.plugins import PACKAGE
from kexp.core.processes import write_output_to

EXISTS = "kexp.exists"  # Python raises no event of its own when code asks whether a file exists
LISTING_EVENTS = ("os.listdir", "os.scandir", "glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob", EXISTS)
EVENTS = frozenset({"open", "import", "ctypes.dlopen", "subprocess.Popen", "os.system", "os.rename", *LISTING_EVENTS})
# These list or look for their caller. The last is the wrapper of `_audit`.
LISTING_FUNCTIONS = ("glob", "iglob", "rglob", "iterdir", "walk", "_walk", "_scandir", "audited")
WRITING = os.O_WRONLY | os.O_TRUNC | os.O_EXCL | os.O_APPEND  # a file opened "r+", as by np.memmap, is an input
SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/etc", "/usr", "/bin", "/lib", "/lib64", "/run", "/opt/rocm", sys.prefix)
CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "XDG_CACHE_HOME")
CACHE_FOLDER = re.compile(r"\.(cache|triton|nv|git|venv|.*_cache)|torchinductor_.*|.*\.(dist|egg)-info")
# A header, or the quoted name of a file whose usual reader is native code that raises no event.
INCLUDE = re.compile(
    rb"""(?:#\s*include\s*["<]|["'](?=[\w./+-]+\.(?:h5|hdf5|parquet|arrow|feather|onnx)["']))([\w./+-]+)[">']"""
)


class ReadTracker:
    def __init__(self) -> None:
        self._folder: Path | None = None
        self._hashed_already: set[Path] = set()
        self._hashes: dict[Path, str | None] = {}
        """None marks a file that does not count."""
        self._listings: dict[str, tuple[str, ...]] = {}
        self._written: set[Path] = set()
        self._seen: set[tuple[object, ...]] = set()
        self._include_folders: list[Path] = []
        self._root, self._started, self._is_loaded = Path(), 0.0, False
        self._inside = threading.local()

    def begin_job(self, folder: Path, experiment: Experiment) -> None:
        """Records in this run folder from now on. A kept worker may still hold what it read for earlier jobs."""
        assert experiment.kernel is not None
        self._folder, kernel = folder, experiment.kernel
        self._hashed_already = {Path(kernel.settings[name]) for name in kernel.file_hashes}
        if self._is_loaded:
            self._record_all()

    def start_over(self, folder: Path, experiment: Experiment) -> None:
        """Forgets the kernel that was loaded, and records the reads of another in this folder."""
        vars(self).update(vars(ReadTracker()))
        self.begin_job(folder, experiment)

    def start(self, kernel: Kernel) -> None:
        """Call this before the kernel is imported. A shipped kernel or a capture hashes all its inputs itself."""
        if self._folder and not kernel.is_capture and not kernel.source.startswith("kexp."):
            self._root, self._started = kernel.folder, time.time()
            self._include_folders = [self._root, self._root / "include"]
            _add_missing_events()
            sys.addaudithook(self._on_event)

    def finish_loading(self, modules: Iterable[Path]) -> list[str]:
        """Returns the name and the hash of each source that importing has read, other than the modules themselves."""
        self._hashes |= dict.fromkeys(modules)
        self._is_loaded = True
        self._record_all()
        # Data is left out, since a cache is written by the first run and read by the second.
        sources = (path for path in self._hashes if self._counts(path) and path.suffix in secrets.CODE_SUFFIXES)
        return [f"{path.name} {self._hashes[path]}" for path in sources]

    def hashes(self) -> dict[Path, str]:
        """Returns the user's files that this process has read, as they were then."""
        return {path: digest for path, digest in self._hashes.items() if digest}

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in EVENTS or getattr(self._inside, "hook", False):
            return
        self._inside.hook = True
        try:
            with suppress(OSError, ValueError, TypeError):  # the call itself will report what is wrong with its path
                if event not in LISTING_EVENTS or self._is_called_by_user(sys._getframe(1)):
                    self._handle(event, arguments)
        finally:
            self._inside.hook = False

    def _handle(self, event: str, arguments: tuple[Any, ...]) -> None:
        match event, arguments:
            case "open", (name, _, flags) if (name, flags) not in self._seen:
                self._seen.add((name, flags))  # `run` may open a file in every timed call
                path = _absolute(name)
                (self._note_write if flags & WRITING else self._note_read)(path)
                if not flags & os.O_CREAT:
                    self._note_absence(path)
            case _, (name,) if event == EXISTS and (name, EXISTS) not in self._seen:
                self._seen.add((name, EXISTS))
                self._note_absence(_absolute(name))
            case "os.rename", (_, name, *_):
                self._note_write(_absolute(name))
            case "os.listdir" | "os.scandir", (folder,):
                self._note_listing(folder, "*")
            case ("glob.glob/2", (pattern, _, folder, _)) | ("pathlib.Path.glob", (folder, pattern)):
                self._note_listing(folder, os.fsdecode(pattern))
            case "pathlib.Path.rglob", (folder, pattern):
                self._note_listing(folder, f"**/{pattern}")
            case ("import", (_, str(name), *_)) | ("ctypes.dlopen", (name,)):
                self._note_read(_absolute(name))
            case "subprocess.Popen", (_, argv, folder, _):
                self._note_command([argv] if isinstance(argv, str | bytes | os.PathLike) else argv, folder or ".")
            case "os.system", (command,):
                self._note_command([command], ".")

    def _note_command(self, argv: Sequence[Any], folder: str) -> None:
        words = list(map(os.fsdecode, argv))
        if len(words) == 1 or "-c" in words[:2]:  # it may be a line for a shell
            words += [word.strip("'\";") for line in words for word in line.split()]
        paths = []
        for previous, word in pairwise(["", *words]):
            path = _absolute(Path(folder, word.removeprefix("-I")))
            if "-I" in (previous, word[:2]):
                self._include_folders.append(path)
            elif previous in ("-o", ">", ">>"):
                self._note_write(path)
            else:
                paths.append(path)
        for path in paths:
            with suppress(OSError):  # a word may be too long for a name
                self._note_read(path)
        for path in (path for path in paths if self._hashes.get(path)):
            self._note_includes(path)  # if it was read before, these -I folders were not known

    def _note_read(self, path: Path) -> None:
        if path.parent.name == "__pycache__":
            path = Path(source_from_cache(path))
        if path in self._hashes or not self._is_users(path) or not path.is_file():
            return
        self._hashes[path] = None if reads.is_written_since(path, self._started) else reads.fingerprint(path)
        if self._is_loaded:
            self._record([path])
        self._note_includes(path)

    def _note_absence(self, path: Path) -> None:
        """Records a missing file as a listing that found nothing, since an optional file may appear later."""
        if path not in self._hashes and path.parent.name != "__pycache__" and not os.path.lexists(path):
            self._note_listing(path.parent, glob.escape(path.name))

    def _note_includes(self, path: Path) -> None:
        for name in INCLUDE.findall(path.read_bytes()) if path.suffix in secrets.CODE_SUFFIXES else ():
            for folder in (path.parent, *self._include_folders):
                self._note_read(_absolute(folder / os.fsdecode(name)))

    def _note_listing(self, folder: Any, pattern: str) -> None:
        path = _absolute(Path(glob.escape(str(_absolute(folder or "."))), pattern))
        if (name := self._name(path)) in self._listings or not self._is_users(path):
            return
        self._listings[name] = reads.matches(name, self._root)
        if self._is_loaded and self._folder:
            reads.record(self._folder, name, self._listings[name])
        for found in (self._root / match for match in self._listings[name]):
            if found not in self._hashes and found.is_file() and reads.is_written_since(found, self._started):
                self._note_write(found)

    def _note_write(self, path: Path) -> None:
        self._hashes[path] = None
        if path not in self._written and path.parent != self._folder and self._is_users(path):
            self._written.add(path)
            if self._is_loaded:
                self._record([path])

    def _record_all(self) -> None:
        self._record(self._hashes)
        for name, found in self._listings.items():
            assert self._folder is not None
            reads.record(self._folder, name, found)

    def _record(self, paths: Iterable[Path]) -> None:
        for path in list(paths):
            if self._folder and (path in self._written or self._counts(path)):
                reads.record(self._folder, self._name(path), self._hashes[path])

    def _is_called_by_user(self, frame: FrameType) -> bool:
        """Imports and libraries list folders all the time, and a new file there changes no result."""
        while frame.f_back and frame.f_code.co_name in LISTING_FUNCTIONS:
            frame = frame.f_back
        return not (name := frame.f_code.co_filename).startswith("<") and self._is_users(_absolute(name))

    def _counts(self, path: Path) -> bool:
        return self._hashes.get(path) is not None and path not in self._hashed_already

    def _name(self, path: Path) -> str:
        """A file beside the kernel is named relative to it, so that the two can move together."""
        return str(path.relative_to(self._root) if path.is_relative_to(self._root) else path)

    def _is_users(self, path: Path) -> bool:
        caches = filter(None, map(os.environ.get, CACHE_VARIABLES))
        if reads.is_installed(path) or any(path.is_relative_to(folder) for folder in [str(PACKAGE), *caches]):
            return False
        if path.is_relative_to(self._root) and self._root.name:
            path = path.relative_to(self._root)
        elif any(map(path.is_relative_to, SYSTEM_FOLDERS)) or str(path.parent).startswith(f"{Path.home()}/."):
            return False
        return not any(map(CACHE_FOLDER.fullmatch, path.parent.parts))


def _add_missing_events() -> None:
    """Has torch and safetensors raise the event `open`, which they do not from C++ and Rust, and adds `EXISTS`."""
    import safetensors.numpy  # only a user's kernel pays for these imports
    import safetensors.torch
    import torch

    owner: object
    for owner in (safetensors, safetensors.numpy, safetensors.torch):
        _audit(owner, "safe_open", "open", None, os.O_RDONLY)
        _audit(owner, "serialize_file", "open", None, os.O_WRONLY)
    for owner, name in ((torch, "from_file"), (torch.UntypedStorage, "from_file"), (torch.jit, "load")):
        _audit(owner, name, "open", None, os.O_RDONLY)
    _audit(torch, "save", "open", None, os.O_WRONLY)
    for owner, name in ((os.path, "exists"), (os.path, "isfile"), (Path, "exists"), (Path, "is_file")):
        _audit(owner, name, EXISTS)


def _audit(owner: object, name: str, event: str, *details: object) -> None:
    if not hasattr(owner, name):  # a release may import its functions under other names
        return
    original: Callable[..., object] = getattr(owner, name)

    @wraps(original, updated=())
    def audited(*args: object, **kwargs: object) -> object:
        if paths := [one for one in (*args, *kwargs.values()) if isinstance(one, str | os.PathLike)]:
            sys.audit(event, paths[0], *details)
        return original(*args, **kwargs)

    setattr(owner, name, audited)


def _absolute(name: Any) -> Path:
    """Keeps links, which may be pointed elsewhere later, unless a `..` follows and so leaves their target."""
    path = Path(os.fsdecode(name)).absolute()
    plain = Path(os.path.normpath(path))
    return plain if plain == path or plain.resolve() == path.resolve() else path.resolve()


TRACKER = ReadTracker()


def direct_records_to(log: Path, experiment: Experiment) -> None:
    """Sends this process's output, without secrets, and its reads to a job's folder."""
    assert experiment.kernel is not None
    TRACKER.begin_job(log.parent, experiment)
    kernel = experiment.kernel
    runs_users_code = kernel.is_capture or not kernel.source.startswith("kexp.")
    write_output_to(log, secrets.masker(kernel.settings) if runs_users_code else ())
