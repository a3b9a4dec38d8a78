"""The arguments of each case, built once and kept as they were built."""

import json
import zlib
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from kexp.bench.kernel.check import Expected
from kexp.bench.kernel.faults import is_out_of_memory
from kexp.bench.kernel.memory import PoisonedAllocations, Snapshot, address, poison, raw, tensors_in
from kexp.bench.kernel.source import KernelFile
from kexp.core.errors import InputError
from kexp.core.experiment import Experiment
from kexp.core.point import Case

LARGE_BYTES = 2**25  # comparing more than this with its copy takes longer than a small kernel


def as_arguments(made: object) -> tuple[Any, ...]:
    return tuple(made) if isinstance(made, tuple | list) else (made,)


class Draw:
    """One set of arguments. A case has several where the time depends on the data, as it does on MoE routing."""

    def __init__(self, arguments: tuple[Any, ...], snapshot: Callable[[Tensor], Snapshot]) -> None:
        self.arguments = arguments
        self.tensors = list(tensors_in(arguments))
        self.snapshots = [snapshot(tensor) for tensor in self.tensors]

    def undo_changes(self, trusted: Collection[int] = ()) -> list[int]:
        """Restore the tensors that changed, and return their places. Those at trusted places are not looked at."""
        places = [place for place, kept in enumerate(self.snapshots) if place not in trusted and kept.changed()]
        self.restore(places)
        return places

    def restore(self, places: Sequence[int]) -> None:
        for place in places:
            self.snapshots[place].restore()

    def scrub(self, result: object) -> None:
        """Poison a result, in case `run` keeps its buffer for the next config."""
        inputs = set(map(address, self.tensors))
        for tensor in tensors_in(result):
            if address(tensor) not in inputs:
                poison(tensor)


class CaseInputs:
    def __init__(self, draws: list[Draw], reference: Callable[[Draw], Expected], shared: object) -> None:
        self.draws = draws
        self._reference = reference
        self.outputs: set[int] = set()
        """The places of the inputs that right answers are known to change."""
        large = {address(tensor) for tensor in tensors_in(shared) if tensor.nbytes > LARGE_BYTES}
        self._large_shared = {place for place, tensor in enumerate(draws[0].tensors) if address(tensor) in large}

    @property
    def weights(self) -> set[int]:
        """The places of the inputs that are large, shared by all cases, and so far only read."""
        return self._large_shared - self.outputs

    @property
    def is_ready(self) -> bool:
        return "expected" in vars(self)

    @cached_property
    def expected(self) -> Expected:
        """The right answer for the first draw."""
        expected = self.expected_for(self.draws[0])
        self._checksums = self._checksum(expected)
        return expected

    def expected_for(self, draw: Draw) -> Expected:
        expected = self._reference(draw)
        self.outputs.update(draw.undo_changes())
        return expected

    def is_intact(self) -> bool:
        """False if a stray write has reached the right answer or the copies of the inputs."""
        return self._checksum(self.expected) == self._checksums

    def _checksum(self, expected: Expected) -> list[int]:
        copies = [snapshot.copy for snapshot in self.draws[0].snapshots]
        return [int(raw(tensor).sum()) for tensor in (*expected.tensors, *copies)]


class InputCache:
    def __init__(self, experiment: Experiment, source: KernelFile, device: str) -> None:
        assert experiment.kernel is not None
        self._experiment, self._source, self._draws = experiment, source, experiment.kernel.draws
        self.offered = {**experiment.values, **experiment.kernel.given, "device": device}
        self._built: dict[Case, CaseInputs] = {}
        self._snapshots: WeakValueDictionary[int, Snapshot] = WeakValueDictionary()

    def get(self, case: Case) -> CaseInputs:
        if case not in self._built:
            self._built[case] = self._with_room(lambda: self._build(case))
        return self._built[case]

    def undo_changes(self) -> None:
        """A write may have strayed into any case, and the next config must not meet it."""
        for snapshot in {snapshot for workload in self._built.values() for snapshot in workload.draws[0].snapshots}:
            if snapshot.changed():
                snapshot.restore()

    def _with_room(self, build: Callable[[], CaseInputs]) -> CaseInputs:
        try:
            return build()
        except Exception as error:
            if not self._built or not is_out_of_memory(error):
                raise
        self._built.clear()
        return build()

    @cached_property
    def _shared(self) -> dict[str, Any]:
        return (
            {"shared": self._make("shared", {"cases": self._experiment.cases}, {}, "shared")}
            if self._source.has("shared")
            else {}
        )

    def _build(self, case: Case) -> CaseInputs:
        draws = [self._draw(case, number) for number in range(self._draws)]

        def reference(draw: Draw) -> Expected:
            result = self._source.bind("reference", draw.arguments, {**self.offered, **case}, {})()
            return Expected(result, draw.tensors, self._experiment.method)

        return CaseInputs(draws, reference, self._shared)

    def _draw(self, case: Case, number: int) -> Draw:
        made = self._make("inputs", {**self._shared, "draw": number}, case, [case, number])
        draw = Draw(as_arguments(made), self._snapshot)
        if self._experiment.hardware.is_interpreter and any(t.dtype is torch.bfloat16 for t in draw.tensors):
            raise InputError(
                "hardware=cpu refuses bf16, which Triton's interpreter computes wrongly. Use fp16 or fp32."
            )
        return draw

    def _make(self, function: str, extra: dict[str, Any], case: dict[str, Any], label: object) -> Any:
        # Seeded by what is built and not by when, so that a replaced worker builds the same.
        torch.manual_seed(zlib.crc32(json.dumps([self._experiment.seed, label]).encode()))
        with PoisonedAllocations():
            return self._source.bind(function, (), self.offered | extra, case)()

    def _snapshot(self, tensor: Tensor) -> Snapshot:
        """Weights that all cases share are copied once."""
        snapshot = self._snapshots.get(address(tensor)) or Snapshot(tensor)
        self._snapshots[address(tensor)] = snapshot
        return snapshot
