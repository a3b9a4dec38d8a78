"""Keeping one config's traces from the next: poison for memory that nothing wrote, and copies of the inputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

UNINITIALISED = {
    torch.empty,
    torch.empty_like,
    torch.empty_strided,
    torch.empty_permuted,
    Tensor.new_empty,
    Tensor.new_empty_strided,
}
MAX_DEPTH = 8  # a module within modules takes two levels each; the limit also ends a cycle
INTEGER_POISON = 0x5A5A5A5A5A5A5A5A  # unlike zero and the extremes, it is seldom a right answer


def poison(tensor: Tensor) -> None:
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.detach().fill_(float("nan"))
    else:
        tensor.fill_(INTEGER_POISON >> 8 * (8 - tensor.itemsize))


class PoisonedAllocations(TorchFunctionMode):
    """Poisons what `torch.empty` and its kin return, which is often the very memory that held the last right answer."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in UNINITIALISED and result.layout is torch.strided:
            poison(result)
        return result


def tensors_in(value: object, depth: int = 0) -> Iterator[Tensor]:
    """In containers, dataclasses, modules and other plain objects."""
    if isinstance(value, Tensor):
        if value.layout is torch.strided:
            yield value
    elif depth < MAX_DEPTH and not isinstance(value, type | ModuleType | FunctionType):
        for item in _members(value):
            yield from tensors_in(item, depth + 1)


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


class Snapshot:
    """One input's memory, and a copy of it as it was built."""

    def __init__(self, tensor: Tensor) -> None:
        self._live = raw(tensor)
        self.copy = self._live.clone()

    def changed(self) -> bool:
        return not torch.equal(self._live, self.copy)

    def restore(self) -> None:
        self._live.copy_(self.copy)
