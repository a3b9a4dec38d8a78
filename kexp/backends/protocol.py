"""What the kernel bench asks of a compiler. Any compiler works through `build`, and a back end adds to that."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from kexp.core.trial import Status


class Build(NamedTuple):
    """One kernel to compile. Builds with the same key are compiled once."""

    backend: str | None
    """None stands for the kernel file's own `build`."""
    key: str
    recipe: bytes


class Diagnosis(NamedTuple):
    """What one of a compiler's own errors means."""

    status: Status
    cause: BaseException
    """The error that says what went wrong, which the compiler may have wrapped in others."""
    message: str
    places: Sequence[tuple[str, int]] = ()
    """The file and the line of each call that led to it, the innermost last."""


class KernelUsage(NamedTuple):
    """What a launched kernel takes of a multiprocessor. The heavier of two compares as the greater."""

    spills: int
    shared_bytes: int
    registers: int
    warps: int


class Backend(Protocol):
    def classify(self, error: BaseException) -> Diagnosis | None:
        """Returns None for an error that is not this compiler's."""

    def resources(self, usages: list[KernelUsage]) -> AbstractContextManager[None]:
        """When this closes, the list has gained the usage of each kernel that was launched while it was open."""


class JitBackend(Backend, Protocol):
    """A compiler that a launch starts. kexp finds its builds by itself, so its kernels need no `build`."""

    def prepare_interpreter(self) -> None:
        """Turns off any work of its interpreter's that changes no result, or that needs a GPU."""

    def warm_up(self) -> None:
        """Does once, before workers and compilers are forked, what each would do at its first compile."""

    def discover(self, found: Callable[[Build], None], warn: Callable[[str], None]) -> AbstractContextManager[None]:
        """While this is open, a launch runs nothing, and tells `found` of whatever it would have had to compile."""

    def build(self, recipe: bytes, on_start: Callable[[], None]) -> None:
        """Compiles into a cache that the worker reads, with no CUDA context. It calls `on_start` as it begins."""

    def wrap_compiles(self, around: Callable[[], AbstractContextManager[None]]) -> None:
        """From now on, each compile that a launch starts in this process runs inside `around()`."""
