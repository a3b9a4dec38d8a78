"""An input sample is one set of a kernel's arguments. It can be restored, or hold other values for a while."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from kexp.bench.kernel.guards import Guard
from kexp.bench.kernel.tensors import address, elements, raw, scalars_in, tensors_in


class Snapshot:
    """One input's memory, and a copy of it as it was built."""

    def __init__(self, tensor: Tensor) -> None:
        self.live = raw(tensor)
        self.copy = self.live.clone()

    def restore(self) -> None:
        self.live.copy_(self.copy)

    def changed_bytes(self) -> Tensor:
        return self.live.view(torch.uint8) != self.copy.view(torch.uint8)


def have_changed(snapshots: Sequence[Snapshot]) -> list[bool]:
    """Whether each input differs from its copy, with one wait for the GPU in all."""
    flags = [(snapshot.live != snapshot.copy).any() for snapshot in snapshots]
    on_gpu = [flag for flag in flags if flag.is_cuda]
    answers = iter(torch.stack(on_gpu).tolist() if on_gpu else ())
    return [next(answers) if flag.is_cuda else bool(flag) for flag in flags]


def restore_all(snapshots: Sequence[Snapshot]) -> None:
    """Restores the inputs with one launch for each type and device."""
    for kind in {(snapshot.live.dtype, snapshot.live.device) for snapshot in snapshots}:
        alike = [snapshot for snapshot in snapshots if (snapshot.live.dtype, snapshot.live.device) == kind]
        torch._foreach_copy_([snapshot.live for snapshot in alike], [snapshot.copy for snapshot in alike])


def as_arguments(made: object) -> tuple[Any, ...]:
    return tuple(made) if isinstance(made, tuple | list) else (made,)


class InputSample:
    """A case has several of these where the time depends on the data, as it does on MoE routing.

    A *place* is a tensor's position among all those that the arguments hold.
    """

    def __init__(
        self, arguments: tuple[Any, ...], snapshot: Callable[[Tensor], Snapshot], shared: Collection[int]
    ) -> None:
        """`shared` has the addresses of the tensors that all cases share."""
        self.arguments, self._shared = arguments, shared
        held = [(number, tensor) for number, argument in enumerate(arguments) for tensor in tensors_in(argument)]
        self.tensors = [tensor for _, tensor in held]
        self.argument_numbers = [number for number, _ in held]
        self.snapshots = [snapshot(tensor) for tensor in self.tensors]
        self.blanks: list[int] = []
        """The places of the integer buffers that nothing has written yet."""
        self.guards: list[Guard] = []

    @property
    def own(self) -> list[int]:
        """The places of the tensors that this case does not share, one for each block of memory and kind of number."""
        places: dict[tuple[int, bool], int] = {}
        for place, tensor in enumerate(self.tensors):
            if tensor.numel() and address(tensor) not in self._shared:
                places.setdefault((address(tensor), tensor.is_floating_point()), place)
        return list(places.values())

    @property
    def own_floats(self) -> list[int]:
        return [place for place in self.own if self.tensors[place].is_floating_point()]

    def changed(self, trusted: Collection[int] = ()) -> list[int]:
        """The places of the tensors that have changed. Those at trusted places are not looked at."""
        places = [place for place in range(len(self.snapshots)) if place not in trusted]
        return list(compress(places, have_changed([self.snapshots[place] for place in places])))

    def undo_changes(self, trusted: Collection[int] = ()) -> list[int]:
        self.restore(places := self.changed(trusted))
        return places

    def restore(self, places: Sequence[int]) -> None:
        for place in places:
            self.snapshots[place].restore()

    def values_from(self, other: "InputSample") -> dict[int, Tensor]:
        """Returns the other sample's tensors by place, where they differ from these, or none if they would not fit."""
        if list(map(_layout, self.tensors)) != list(map(_layout, other.tensors)):
            return {}
        if scalars_in(self.arguments) != scalars_in(other.arguments):  # such as a longest length, which the values set
            return {}
        pairs = enumerate(zip(self.tensors, other.tensors, strict=True))
        return {
            n: new for n, (old, new) in pairs if address(old) != address(new) and not torch.equal(raw(old), raw(new))
        }

    def scaled(self, places: Sequence[int], factor: float) -> dict[int, Tensor]:
        vectors = {place: elements(self.tensors[place]) for place in places}
        return {n: ((one.float() if one.itemsize == 1 else one) * factor).to(one.dtype) for n, one in vectors.items()}

    @contextmanager
    def holding(self, values: Mapping[int, Tensor]) -> Iterator["InputSample"]:
        """Writes these values into the arguments, and restores them afterwards. The addresses stay the same."""
        snapshots = {address(tensor): kept for tensor, kept in zip(self.tensors, self.snapshots, strict=True)}
        self.write(values)
        snapshots |= {address(self.tensors[place]): Snapshot(self.tensors[place]) for place in values}
        changed = InputSample(self.arguments, lambda tensor: snapshots[address(tensor)], self._shared)
        changed.guards = self.guards
        try:
            yield changed
        finally:
            self.restore(list(values))
            self._count_write(values)

    def write(self, values: Mapping[int, Tensor]) -> None:
        for place, value in values.items():
            raw(self.tensors[place]).copy_(raw(value))
        self._count_write(values)

    def _count_write(self, places: Collection[int]) -> None:
        """Raises the tensors' versions, as a write to raw memory does not. A kernel may rightly key a cache by them."""
        written = {address(self.tensors[place]) for place in places}
        torch.autograd.graph.increment_version([tensor for tensor in self.tensors if address(tensor) in written])


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.storage_offset(), len(raw(tensor))
