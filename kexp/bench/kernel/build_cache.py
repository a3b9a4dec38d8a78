"""Keeps what a kernel file's `build` returns on disk, for as long as nothing that it depended on has changed.

A stale build would be timed under the name of the new code. So an entry lists more inputs than it may need, and a
build whose inputs cannot all be listed, such as one that runs make, is not kept.
"""

import hashlib
import io
import logging
import os
import pickle
import re
import stat
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import source_from_cache
from itertools import pairwise
from pathlib import Path
from threading import get_ident
from typing import Any, NamedTuple

from kexp.bench.kernel.read_tracker import CACHE_FOLDER, TRACKER, WRITING
from kexp.core import reads, secrets
from kexp.core.errors import InputError
from kexp.core.experiment import Kernel
from kexp.core.files import write_bytes
from kexp.core.version import __version__

# With this variable set, GCC appends every header that it reads to a file. It is also nvcc's preprocessor.
HEADER_LIST = "SUNPRO_DEPENDENCIES"
LISTS_HEADERS = re.compile(r"(.*-)?(cc|c\+\+|gcc|g\+\+|nvcc)(-[\d.]+)?")
READS_ONLY_ITS_ARGUMENTS = ("ptxas", "ldconfig", "uname")
FINDS_CUDA = "-m cuda.pathfinder."  # NVIDIA's packages run this to find a toolkit, whose files are then seen
HIDES_INPUTS = ("@", "-L", "-M", "-Wl,", "-Xlinker", "--library-path", "--options-file", "-optf")
# These differ from one shell or cluster job to the next, and mean nothing to a compiler.
SESSION_VARIABLE = re.compile(r"_|OLDPWD|SHLVL|(SSH|SLURM|TMUX|XDG_SESSION)\w*|(CUDA|HIP)_VISIBLE_DEVICES")
NO_FILES = ("/proc/", "/sys/", "/dev/")
MAX_FOLDER_ENTRIES = 20_000  # looking through more would take longer than a small build
MAX_PATH = 1024

Inputs = dict[tuple[Callable[[str], object], str], object]
"""For a probe and a path, what the probe found there."""

log = logging.getLogger(__name__)


class FileStamp(NamedTuple):
    size: int
    modified_ns: int
    changed_ns: int


class BuildCache:
    """Watches what its process reads, so make it before the kernel file is loaded.

    An entry depends on all that the process has read so far, since `build` may remember a file from an earlier call.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._inputs: Inputs = {}
        self._written: set[str] = set()
        self._compiled_in: set[Path] = set()
        self._has_unknown_inputs = self._is_closed = False
        self._unwatched_threads: set[int] = set()
        self._stat = os.stat
        os.stat = self._noted_stat  # asking whether a file exists raises no audit event
        for functions in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):  # shutil asks these
            functions.add(os.stat)
        sys.addaudithook(self._on_event)

    def close(self) -> None:
        os.stat, self._is_closed = self._stat, True

    def get(self, key: str, build: Callable[[], object]) -> bytes:
        """Returns the pickled product: from the disk if that is still valid, and otherwise from `build`."""
        path = self._path(key)
        with self._unwatched(), suppress(OSError, EOFError, pickle.UnpicklingError):
            inputs, product = pickle.loads(path.read_bytes())
            if _are_current(inputs):
                return bytes(product)
        self._note(_sources, self._kernel.folder)  # native code may read any of them unseen
        with self._noting_native_inputs():
            product, named = _pickled(build())
        with self._unwatched():
            inputs = self._inputs | {(_stamp, name): _stamp(name) for name in named if _stamp(name)}
            inputs |= {(_content, str(file)): digest for file, digest in TRACKER.hashes().items()}
            names_a_folder = any(name.startswith("/") and _stamp(name) == "folder" for name in named)
            if not self._has_unknown_inputs and not names_a_folder and _are_current(inputs):
                try:
                    write_bytes(path, pickle.dumps((inputs, product)))
                except OSError:
                    log.debug("a build is not kept", exc_info=True)
        return bytes(product)

    def _path(self, key: str) -> Path:
        variables = sorted(item for item in os.environ.items() if not SESSION_VARIABLE.fullmatch(item[0]))
        context = __version__, sys.executable, self._kernel.source, Path.cwd(), variables
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111  (never raises)
        return Path(caches, "kexp", "builds", hashlib.sha256(repr((key, context)).encode()).hexdigest())

    @contextmanager
    def _noting_native_inputs(self) -> Iterator[None]:
        """Adds the inputs that raise no audit event: a C compiler's headers, and shared libraries."""
        started_ns = time.time_ns() - reads.CLOCK_TICK_S * 1e9
        with os.fdopen(os.memfd_create("headers"), "rb") as rules:
            os.environ[HEADER_LIST] = f"/proc/{os.getpid()}/fd/{rules.fileno()}"
            try:
                yield
            finally:  # a header that breaks the build is part of the run's identity too
                os.environ.pop(HEADER_LIST, None)
                names = _make_words(os.fsdecode(rules.read()))
                with self._unwatched():
                    headers = set(filter(_stamp, (str(place / name) for place in self._compiled_in for name in names)))
                for header in headers:
                    sys.audit("open", header, None, os.O_RDONLY)
                self._has_unknown_inputs |= bool(self._compiled_in) and not names
                self._compiled_in.clear()
        for library in set(re.findall(r" r-xp [^/\n]*(/.*)", os.fsdecode(Path("/proc/self/maps").read_bytes()))):
            self._note(_stamp, library)
        for (probe, name), found in list(self._inputs.items()):
            if isinstance(found, FileStamp) and found.changed_ns >= started_ns:
                # A header is stamped only after the compiler has read it, so a new one may have changed in between.
                self._has_unknown_inputs |= name in headers
                if not _stamp(name):  # it was a temporary file
                    del self._inputs[probe, name]

    @property
    def _is_watching(self) -> bool:
        return not self._is_closed and get_ident() not in self._unwatched_threads

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        self._unwatched_threads.add(get_ident())
        try:
            yield
        finally:
            self._unwatched_threads.discard(get_ident())

    def _noted_stat(self, path: Any, **options: Any) -> os.stat_result:
        self._note(_stamp, path)
        return self._stat(path, **options)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_watching:
            return
        match event, arguments:
            case "open", (name, _, flags) if not flags & WRITING:
                self._note(_stamp, name)
            case ("open" | "os.mkdir", (name, *_)) | ("os.rename", (_, name, *_)):
                self._note_output(name)
            case "os.listdir" | "os.scandir", (folder,):
                # Imports also list the working directory, where each run leaves something new.
                is_import = "importlib" in sys._getframe(1).f_code.co_filename
                if not is_import or reads.is_installed(Path(str(folder), "any")):
                    self._note(_listing, folder or ".")
            case "subprocess.Popen", (program, list(argv), folder, variables):
                folder = Path(os.fsdecode(folder or ".")).absolute()
                self._note_program(os.fsdecode(program), list(map(os.fsdecode, argv[1:])), folder, variables)
            case "subprocess.Popen" | "os.system" | "os.fork" | "os.exec", _:
                self._has_unknown_inputs = True

    def _note_program(self, program: str, words: list[str], folder: Path, variables: Mapping[str, str] | None) -> None:
        if LISTS_HEADERS.fullmatch(Path(program).name) and HEADER_LIST in (variables or os.environ):
            self._compiled_in.add(folder)
        elif Path(program).name not in READS_ONLY_ITS_ARGUMENTS and FINDS_CUDA not in " ".join(words):
            self._has_unknown_inputs = True
        self._has_unknown_inputs |= any(word.startswith(HIDES_INPUTS) for word in words)
        for place in [folder] if "/" in program else os.get_exec_path(variables):
            self._note(_stamp, Path(place, program))
        for previous, word in pairwise(["", *words]):
            if previous == "-o":
                self._note_output(folder / word)
            elif previous in ("-I", "-isystem", "-iquote") or (word.startswith("-I") and word != "-I"):
                self._note(_sources, folder / word.removeprefix("-I"))  # a new header there may hide another
            elif not word.startswith("-"):
                self._note(_stamp, folder / word)

    def _note(self, probe: Callable[[str], object], path: Any) -> None:
        if self._is_watching and not isinstance(path, int):
            name = _absolute(path)
            if (probe, name) not in self._inputs and name not in self._written and not name.startswith(NO_FILES):
                with self._unwatched():
                    self._inputs[probe, name] = probe(name)

    def _note_output(self, path: Any) -> None:
        if not isinstance(path, int) and not str(path).endswith(".pyc"):
            self._written.add(name := _absolute(path))
            self._inputs.pop((_stamp, name), None)


def _absolute(path: Any) -> str:
    """Returns the absolute path of a file, or of its source if it is bytecode."""
    name = str(Path(os.fsdecode(path)).absolute())
    with suppress(ValueError):
        return source_from_cache(name) if name.endswith(".pyc") else name
    return name


def _are_current(inputs: Inputs) -> bool:
    return all(probe(name) == found for (probe, name), found in inputs.items())


def _stamp(name: str) -> FileStamp | str | None:
    try:
        status = Path(name).stat()
    except (OSError, ValueError):  # any text may be taken for a name
        return None
    is_folder = stat.S_ISDIR(status.st_mode)
    return "folder" if is_folder else FileStamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _content(name: str) -> str | None:
    """Hashes a file of the user's, whose clock may be coarse. Reading it also makes it part of this run's identity."""
    return reads.fingerprint(Path(name)) if _stamp(name) else None


def _listing(name: str) -> str | None:
    with suppress(OSError):
        names = sorted(path.name for path in Path(name).iterdir() if path.name != "__pycache__")
        return hashlib.sha256(repr(names).encode()).hexdigest()
    return None


def _sources(root: str) -> object:
    """Hashes the stamps of the C and CUDA files under a folder. One that is too large never looks the same twice."""
    digest, count = hashlib.sha256(), 0
    for folder, folders, names in os.walk(root, followlinks=True):
        if (count := count + len(folders) + len(names)) > MAX_FOLDER_ENTRIES:
            return object()
        if folder != root and not {*reads.FOLDER_MARKS, "pyvenv.cfg"}.isdisjoint(names):
            folders[:] = names[:] = []
        folders[:] = sorted(name for name in folders if not CACHE_FOLDER.fullmatch(name))
        for name in sorted(name for name in names if name.endswith(secrets.CODE_SUFFIXES) and not name.endswith(".py")):
            digest.update(repr((folder, name, _stamp(f"{folder}/{name}"))).encode())
    return digest.hexdigest()


def _make_words(rules: str) -> set[str]:
    """Returns the words of these make rules, among which are the files that they name."""
    return {re.sub(r"\\([ #])|\$(\$)", r"\1\2", word) for word in re.findall(r"(?:\\ |\S)+", rules)}


def _pickled(product: object) -> tuple[bytes, set[str]]:
    """Returns the pickle, and each text in it that could be a path. A product is stale if a file that it names is."""
    named: set[str] = set()

    class PathNoter(pickle.Pickler):
        def persistent_id(self, value: object) -> None:
            if isinstance(value, str | Path) and len(str(value)) < MAX_PATH:
                named.add(str(value))

    try:
        PathNoter(data := io.BytesIO()).dump(product)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"what build() returns cannot be pickled ({error}). Return the binary, and load it in prepare()."
        ) from None
    return data.getvalue(), named
