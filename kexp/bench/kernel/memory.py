"""Keeping one config's traces from the next: poison for memory that nothing wrote, and copies of the inputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kexp.bench.kernel.outputs import is_inexact

UNINITIALISED = {
    torch.empty,
    torch.empty_like,
    torch.empty_strided,
    torch.empty_permuted,
    Tensor.new_empty,
    Tensor.new_empty_strided,
}
MAX_DEPTH = 8  # a module within modules takes two levels each; the limit also ends a cycle
# Unlike zero and the extremes, these are seldom a right answer. Where one is, the other is not.
POISON_BYTES = (0x5A, 0x25)


def poison(tensor: Tensor, variant: int = 0) -> None:
    """Fill a new tensor with NaN, or else with a pattern. A bool holds the pattern's byte in the first variant."""
    if is_inexact(tensor):
        tensor.detach().fill_(float("nan"))
    else:
        raw(tensor).view(torch.uint8).fill_(0 if variant and tensor.dtype is torch.bool else POISON_BYTES[variant])


class PoisonedAllocations(TorchFunctionMode):
    """Poisons what `torch.empty` and its kin return, which is often the very memory that held the last right answer."""

    def __init__(self, variant: int = 0) -> None:
        super().__init__()
        self._variant = variant
        self.addresses: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in UNINITIALISED and result.layout is torch.strided and not result.is_meta:
            poison(result, self._variant)
            self.addresses.add(address(result))
        return result


def is_poison(tensor: Tensor) -> bool:
    return bool((raw(tensor).view(torch.uint8) == POISON_BYTES[0]).all())


def tensors_in(value: object) -> Iterator[Tensor]:
    """Every tensor in containers, dataclasses, modules and other plain objects. An array comes as a view."""
    for leaf in _leaves(value, 0):
        if isinstance(leaf, Tensor) and leaf.layout is torch.strided:
            yield leaf
        elif isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc" and leaf.flags.writeable and leaf.flags.forc:
            yield torch.from_numpy(leaf)


def scalars_in(value: object) -> list[object]:
    return [leaf for leaf in _leaves(value, 0) if isinstance(leaf, int | float | str | np.generic | None)]


def _leaves(value: object, depth: int) -> Iterator[object]:
    yield value
    if depth < MAX_DEPTH and not isinstance(value, Tensor | type | ModuleType | FunctionType):
        for item in _members(value):
            yield from _leaves(item, depth + 1)


def _members(value: object) -> Iterable[object]:
    if isinstance(value, Mapping | list | tuple):
        return value.values() if isinstance(value, Mapping) else value
    if is_dataclass(value):
        return [getattr(value, field.name, None) for field in fields(value)]
    members: dict[str, object] = getattr(value, "__dict__", {})
    return members.values()


def address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def raw(tensor: Tensor) -> Tensor:
    """All the memory behind a tensor as integers, so that NaN equals NaN and views and strides do not matter."""
    storage = tensor.untyped_storage()
    dtype = torch.uint8 if storage.nbytes() % 8 else torch.int64
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(storage)


def elements(tensor: Tensor) -> Tensor:
    """All the memory behind a tensor as a vector of its own type, which can be written whatever its strides."""
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


class Snapshot:
    """One input's memory, and a copy of it as it was built."""

    def __init__(self, tensor: Tensor) -> None:
        self.live = raw(tensor)
        self.copy = self.live.clone()

    def restore(self) -> None:
        self.live.copy_(self.copy)


def have_changed(snapshots: Sequence[Snapshot]) -> list[bool]:
    """Whether each input differs from its copy, with one wait for the GPU in all."""
    flags = [(snapshot.live != snapshot.copy).any() for snapshot in snapshots]
    on_gpu = [flag for flag in flags if flag.is_cuda]
    answers = iter(torch.stack(on_gpu).tolist() if on_gpu else ())
    return [next(answers) if flag.is_cuda else bool(flag) for flag in flags]
