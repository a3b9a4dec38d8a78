"""Builds each case's input samples once, and keeps them with the right answer."""

import json
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from itertools import compress
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from kexp.bench.kernel.faults import is_out_of_memory
from kexp.bench.kernel.guards import INPUT_PATTERNS, Allocations, Guard, RunMemory, in_use, is_poison
from kexp.bench.kernel.inputs import InputSample, Snapshot, as_arguments, have_changed, restore_all
from kexp.bench.kernel.referee import Answer, Referee
from kexp.bench.kernel.source import KernelFile
from kexp.bench.kernel.tensors import address, is_inexact, raw, tensors_in
from kexp.core.errors import InputError
from kexp.core.experiment import Experiment
from kexp.core.point import Case

LARGE_BYTES = 2**25  # comparing more than this with its copy takes longer than a small kernel


class CaseData:
    """One case's input samples and right answer. `build` makes the n-th further sample with a named function."""

    def __init__(
        self,
        input_samples: list[InputSample],
        referee: Referee,
        build: Callable[[str, int], InputSample],
        shared: object,
        run_memory: RunMemory,
    ) -> None:
        self.input_samples, self.referee, self.build, self.run_memory = input_samples, referee, build, run_memory
        self.outputs: set[int] = set()
        """The places of the inputs that right answers are known to change."""
        large = {address(tensor) for tensor in tensors_in(shared) if tensor.nbytes > LARGE_BYTES}
        self._large_shared = {
            place for place, tensor in enumerate(input_samples[0].tensors) if address(tensor) in large
        }

    @property
    def weights(self) -> set[int]:
        """The places of the inputs that are large, shared by all cases, and so far only read."""
        return self._large_shared - self.outputs

    @property
    def nbytes(self) -> int:
        """The size of the inputs and of the right answer."""
        views = {
            (tensor.data_ptr(), tensor.nbytes)
            for tensor in (*self.input_samples[0].tensors, *self.answer.expected.tensors)
        }
        return sum(size for _, size in views)

    @property
    def is_ready(self) -> bool:
        return "answer" in vars(self)

    @cached_property
    def answer(self) -> Answer:
        """The right answer for the first input sample."""
        answer = self.referee.answer(self.input_samples[0])
        self.outputs.update(answer.written)
        self._checksums = self._checksum(answer)
        return answer

    def is_intact(self) -> bool:
        """Whether no stray write has reached the right answer or the copies of the inputs."""
        return self._checksum(self.answer) == self._checksums

    def _checksum(self, answer: Answer) -> list[int]:
        copies = [snapshot.copy for snapshot in self.input_samples[0].snapshots]
        return [int(raw(tensor).sum()) for tensor in (*answer.expected.tensors, *copies)]


class CaseCache:
    def __init__(
        self,
        experiment: Experiment,
        source: KernelFile,
        device: str,
        setting_up: Callable[[], AbstractContextManager[None]],
        run_memory: RunMemory,
        **offered: object,
    ) -> None:
        assert experiment.kernel is not None
        self._experiment, self._source, self._sample_count = experiment, source, experiment.kernel.draws
        self._setting_up = setting_up
        self.offered = {**experiment.values, **experiment.kernel.given, "device": device, **offered}
        self._built: dict[Case, CaseData] = {}
        self.may_have_changed = False
        """Set this to have all inputs restored before their next use. It is too slow to do after every call."""
        self._device, self.run_memory = device, run_memory
        self._allocating = partial(Allocations, device, patterns=INPUT_PATTERNS)
        self._shared_guards: list[Guard] = []
        self._snapshots: WeakValueDictionary[int, Snapshot] = WeakValueDictionary()

    def get(self, case: Case, as_built: bool = True) -> CaseData:
        """Returns a case's data. Without `as_built`, its inputs may hold what an earlier call has left there."""
        if self.may_have_changed and (as_built or case not in self._built):
            self._undo_changes()
        if case not in self._built:
            self._built[case] = self._with_room(lambda: self._build(case))
        return self._built[case]

    def plain_arguments(self, case: Case) -> tuple[Any, ...]:
        """Builds the first input sample with no guard zones, poison or copies, all of which would blind a sanitizer."""
        self._allocating = partial(Allocations, self._device, variant=None, patterns=())
        return as_arguments(self._make("inputs", {**self._shared, "draw": 0}, case, [case, 0])[0])

    def _undo_changes(self) -> None:
        """Restores the first input sample of every case, since a write may have strayed into any of them."""
        self.may_have_changed = False
        snapshots = {snapshot for data in self._built.values() for snapshot in data.input_samples[0].snapshots}
        large = [snapshot for snapshot in snapshots if snapshot.live.nbytes > LARGE_BYTES]
        # Copying a small input costs less than asking whether it has changed.
        restore_all([*snapshots.difference(large), *compress(large, have_changed(large))])

    def _with_room(self, build: Callable[[], CaseData]) -> CaseData:
        try:
            return build()
        except Exception as error:
            if not self._built or not is_out_of_memory(error):
                raise
        self._built.clear()
        return build()

    @cached_property
    def _shared(self) -> dict[str, Any]:
        if not self._source.has("shared"):
            return {}
        shared, allocations = self._make("shared", {"cases": self._experiment.cases}, {}, "shared")
        self._shared_guards = in_use(allocations.guards)
        return {"shared": shared}

    def _build(self, case: Case) -> CaseData:
        input_samples = [self._build_inputs(case, number, number, "inputs") for number in range(self._sample_count)]
        referee = Referee(self._source, self._experiment.method, {**self.offered, **case}, self._setting_up)
        return CaseData(
            input_samples,
            referee,
            lambda function, number: self._build_inputs(case, 0, self._sample_count + number, function),
            self._shared,
            self.run_memory,
        )

    def _build_inputs(self, case: Case, number: int, seed: int, function: str) -> InputSample:
        made, new = self._make(function, {**self._shared, "draw": number}, case, [case, seed])
        inputs = InputSample(as_arguments(made), self._snapshot, set(map(address, tensors_in(self._shared))))
        if self._experiment.hardware.is_interpreter and any(t.dtype is torch.bfloat16 for t in inputs.tensors):
            raise InputError(
                "hardware=cpu refuses bf16, which Triton's interpreter computes wrongly. Use fp16 or fp32."
            )
        integers = ((place, tensor) for place, tensor in enumerate(inputs.tensors) if not is_inexact(tensor))
        inputs.blanks = [place for place, tensor in integers if address(tensor) in new.poisoned and is_poison(tensor)]
        used = set(map(address, inputs.tensors))
        inputs.guards = in_use(new.guards) + [guard for guard in self._shared_guards if guard.address in used]
        return inputs

    def _make(
        self, function: str, extra: dict[str, Any], case: dict[str, Any], label: object
    ) -> tuple[Any, Allocations]:
        # Seeded by what is built and not by when, so that a replaced worker builds the same.
        seed = zlib.crc32(json.dumps([self._experiment.seed, label]).encode())
        # torch.manual_seed would also record a traceback for each kind of device that is absent, in 3 ms.
        torch.default_generator.manual_seed(seed)
        if self._device == "cuda":
            torch.cuda.manual_seed(seed)
        with self._allocating() as allocations:
            return self._source.bind(function, (), self.offered | extra, case)(), allocations

    def _snapshot(self, tensor: Tensor) -> Snapshot:
        """Returns the snapshot of this tensor's storage, so that weights that all cases share are copied once."""
        snapshot = self._snapshots.get(address(tensor)) or Snapshot(tensor)
        self._snapshots[address(tensor)] = snapshot
        return snapshot
