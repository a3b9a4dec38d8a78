"""A launch's arguments as JSON and blocks of memory, and back. Nothing is pickled, so reading a capture runs no code.

A tensor is a view of a numbered block, which is all the memory behind it. That keeps strides, alignment and aliasing.
"""

import dataclasses
import importlib
import math
import sys
from collections import namedtuple
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from operator import attrgetter
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.runtime.jit import TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from kexp.backends.triton.kernels import KernelName, layers_of, name_of
from kexp.capture.store import NotReplayableError
from kexp.core.errors import InputError


class Encoder:
    def __init__(self) -> None:
        self.blocks: dict[str, Tensor] = {}
        """Each block's bytes, still where the program has them."""
        self.names: list[KernelName] = []
        """The Triton functions and the classes that a replay must import."""
        self._numbers: dict[tuple[torch.device, int], str] = {}

    def encode(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if isinstance(value, Enum):
            return self._member(value)
        if isinstance(value, float):
            return {"float": repr(float(value))}
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, tuple | list):
            return {"tuple": list(map(self.encode, value)), "fields": getattr(value, "_fields", None)}
        if type(value) is TensorDescriptor:
            return {"descriptor": {f.name: self.encode(getattr(value, f.name)) for f in dataclasses.fields(value)}}
        if isinstance(value, TensorWrapper):
            return {"reinterpreted": self.encode(value.base), "as": self.encode(value.dtype)}
        if isinstance(value, tl.constexpr):
            return {"constexpr": self.encode(value.value)}
        if type(value) is tl.dtype:
            return {"triton_dtype": value.name}
        if isinstance(value, torch.dtype):
            return {"torch_dtype": _dtype_name(value)}
        if layers_of(value) and (name := name_of(value)):
            self.names.append(name)
            return {"function": target_of(name)}
        raise NotReplayableError(f"kexp cannot save a {type(value).__module__}.{type(value).__qualname__}")

    def block_of(self, tensor: Tensor) -> str:
        return self._numbers.setdefault((tensor.device, tensor.untyped_storage().data_ptr()), str(len(self._numbers)))

    def _member(self, member: Enum) -> dict[str, Any]:
        name = KernelName(sys.modules[type(member).__module__], type(member).__qualname__)
        with suppress(AttributeError):
            if attrgetter(name.attribute)(name.module) is type(member):
                self.names.append(name)
                return {"enum": target_of(name), "value": self.encode(member.value)}
        raise NotReplayableError(f"no module has {name.attribute} by name, so another process cannot find it")

    def _tensor(self, tensor: Tensor) -> dict[str, Any]:
        storage, number = tensor.untyped_storage(), self.block_of(tensor)
        if number not in self.blocks or storage.nbytes() > self.blocks[number].nbytes:
            self.blocks[number] = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        return {
            "block": number,
            "dtype": _dtype_name(tensor.dtype),
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
            "offset": tensor.storage_offset(),
        }


def decode(value: Any, blocks: Mapping[str, Tensor]) -> Any:
    match value:
        case {"float": text}:
            return float(text)
        case {"block": number, "dtype": dtype, "shape": shape, "strides": strides, "offset": offset}:
            block = blocks[number]
            view = torch.empty(0, dtype=getattr(torch, dtype), device=block.device)
            return view.set_(block.untyped_storage(), offset, shape, strides)
        case {"tuple": items, "fields": fields}:
            items = [decode(item, blocks) for item in items]
            return namedtuple("Captured", fields)(*items) if fields else tuple(items)
        case {"descriptor": fields}:
            given = {name: decode(item, blocks) for name, item in fields.items()}
            return TensorDescriptor(**{k: list(v) if isinstance(v, tuple) else v for k, v in given.items()})
        case {"reinterpreted": base, "as": dtype}:
            return TensorWrapper(decode(base, blocks), decode(dtype, blocks))
        case {"constexpr": inner}:
            return tl.constexpr(decode(inner, blocks))
        case {"triton_dtype": name}:
            return tl.dtype(name)
        case {"torch_dtype": name}:
            return getattr(torch, name)
        case {"function": target}:
            return _imported(target)
        case {"enum": target, "value": inner}:
            if not (isinstance(kind := _imported(target), type) and issubclass(kind, Enum)):
                raise InputError(f"{target} is no longer an enum. Capture again.")
            return kind(decode(inner, blocks))
    return value


def _imported(target: str) -> Any:
    module, _, name = target.rpartition(":")
    return attrgetter(name)(importlib.import_module(module))


def tensors_of(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, TensorDescriptor | TensorWrapper):
        yield from tensors_of(value.base)
    elif isinstance(value, dict | tuple | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_of(item)


def elements_of(view: Tensor) -> Tensor:
    """Returns all the memory behind a tensor, as a vector of its dtype."""
    return torch.empty(0, dtype=view.dtype, device=view.device).set_(view.untyped_storage())


def target_of(name: KernelName) -> str:
    """Returns the name as `kernel.target` has it. A script is not imported, and goes by its file's name."""
    return f"{name.script.name}:{name.attribute}" if name.script else str(name)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
