"""Whatever a kernel or its reference returns, as a flat list of tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Output(NamedTuple):
    key: str
    """The keys that lead to it through any dicts, or the name of the argument that it is."""
    tensor: Tensor | None

    def copy(self) -> "Output":
        return Output(self.key, None if self.tensor is None else self.tensor.clone())


def outputs_of(result: object, key: str = "") -> Iterator[Output]:
    """Raises TypeError for a value that cannot be compared."""
    if is_dataclass(result):
        result = {field.name: getattr(result, field.name) for field in fields(result)}
    if isinstance(result, Mapping):
        for name in sorted(result, key=str):
            yield from outputs_of(result[name], f"{key}[{name!r}]")
    elif isinstance(result, tuple | list):
        for item in result:
            yield from outputs_of(item, key)
    elif isinstance(result, np.ndarray | np.generic) and result.dtype.kind in "biufc":
        yield Output(key, torch.from_numpy(np.array(result, order="C")))
    elif isinstance(result, Tensor | int | float | complex):
        yield Output(key, torch.as_tensor(result).detach())
    elif result is None:
        yield Output(key, None)
    else:
        raise TypeError(f"must return tensors, arrays or numbers, alone or in tuples and dicts; got {result!r:.60}")


def copy_of(result: Any) -> Any:
    """The result in the same form, with each tensor and array copied."""
    if isinstance(result, Tensor | np.ndarray):
        return result.detach().clone() if isinstance(result, Tensor) else result.copy()
    if isinstance(result, Mapping):
        return {name: copy_of(value) for name, value in result.items()}
    if is_dataclass(result) and not isinstance(result, type):
        return replace(
            result, **{field.name: copy_of(getattr(result, field.name)) for field in fields(result) if field.init}
        )
    if isinstance(result, tuple | list):
        return getattr(result, "_make", type(result))(map(copy_of, result))
    return result


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widened(tensor: Tensor) -> Tensor:
    """The tensor in a type that every operation takes. A bool gives its byte, so that poison in it shows."""
    if not is_inexact(tensor):
        return (tensor.view(torch.uint8) if tensor.dtype is torch.bool else tensor).long()
    return tensor.float() if tensor.itemsize < 4 else tensor
