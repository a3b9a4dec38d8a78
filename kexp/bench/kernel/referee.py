"""Runs a case's reference, and gives the verdict on each call, by kexp's comparison or the user's own."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from kexp.bench.kernel.check import Expected
from kexp.bench.kernel.faults import MAX_REASON, device_works
from kexp.bench.kernel.guards import Margins
from kexp.bench.kernel.inputs import InputSample, have_changed
from kexp.bench.kernel.source import KernelFile
from kexp.bench.kernel.tensors import Output, address, copy_of, fills_storage, lazy_subclass, tensors_in, widened
from kexp.bench.kernel.ties import Sorted, TiesInOrder
from kexp.core.errors import InputError
from kexp.core.experiment import Method

# By how many roundings the inputs move, in turn, in the search for ties. The first is the most: a right fp32 kernel
# that adds in another order is about that far off, and a 16-bit kernel about two.
PERTURBATIONS, MAX_16_BIT_ROUNDINGS = (100, 1, 10, 2), 2
TF32_DROPPED_BITS = 13


class Answer:
    """The right answer for one input sample. Making it runs the reference, and then restores the inputs."""

    def __init__(self, referee: "Referee", inputs: InputSample) -> None:
        self.inputs = inputs
        result = referee.call("reference", inputs.arguments)
        self.types = {type(tensor) for tensor in tensors_in([result, inputs.tensors])}
        self.written = inputs.changed()
        """The places that the reference wrote to."""
        # A reference that only works in place says nothing of where `run` must put its result.
        own = address(result) if isinstance(result, Tensor) and result.layout is torch.strided else None
        after = {
            place: inputs.tensors[place].detach().clone()
            for place in self.written
            if address(inputs.tensors[place]) != own
        }
        self.result = copy_of(result) if referee.method.compare or self.written else result
        self.names, self.scratch = referee.roles(inputs)
        self.margins = self._margins()
        inputs.restore(self.written)
        changed = {  # a write may have gone to another view of a tensor's memory
            place: Output(self.names[place], value)
            for place, value in after.items()
            if not _is_same(value, inputs.tensors[place].detach())
        }
        self.scratch_values = {place: value for place, value in after.items() if place in self.scratch}
        self.expected = Expected(
            None if referee.method.compare else self.result,
            inputs.tensors,
            referee.method,
            changed,
            referee.source.is_capture,
        )
        if not referee.method.compare:
            self.result = None
            if not self.expected.tensors:
                raise InputError("reference() returned no tensor and changed no argument, so there is nothing to check")

    def _margins(self) -> Margins:
        """Finds the margins while the inputs hold what the reference wrote. A view still poisoned is a workspace."""
        inputs = self.inputs
        in_part = {address(inputs.tensors[n]) for n in self.written if not fills_storage(inputs.tensors[n])}
        places = [place for place in self.written if address(inputs.tensors[place]) in in_part]
        flags = {snapshot: snapshot.changed_bytes() for snapshot in {inputs.snapshots[place] for place in places}}
        blanks = [place for place in places if widened(inputs.tensors[place]).isnan().all()]
        written = {place: flags[inputs.snapshots[place]] for place in places}
        return Margins(inputs.tensors, written, {*self.scratch, *inputs.blanks, *blanks})

    def find_write_in_margins(self, inputs: InputSample, trusted: Collection[int]) -> str | None:
        """Describes a write beside an argument's view, but within its storage. Trusted places are not looked at."""
        places = [place for place in self.margins.places if place not in trusted]
        for place in compress(places, have_changed([inputs.snapshots[place] for place in places])):
            if problem := self.margins.describe_write(
                place, inputs.snapshots[place].changed_bytes(), inputs.tensors, self.names
            ):
                return problem
        return None


class Referee:
    """Judges the calls of one case. `setting_up` marks the user's code that no config is to blame for."""

    def __init__(
        self,
        source: KernelFile,
        method: Method,
        offered: dict[str, Any],
        setting_up: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.source, self.method, self._offered, self.setting_up = source, method, offered, setting_up

    def call(self, function: str, arguments: Sequence[Any]) -> Any:
        return self.source.bind(function, arguments, self._offered, {})()

    def answer(self, inputs: InputSample) -> Answer:
        with self.setting_up():
            return Answer(self, inputs)

    def collect(
        self, result: object, comparable: Callable[[object], object], answer: Answer, inputs: InputSample
    ) -> list[Output] | str:
        """Returns a call's outputs to compare, or else a fault in their form or one that the user's function finds."""
        if lazy := lazy_subclass(result, answer.types):
            return f"run() returned a {lazy.__name__}, a tensor subclass that could put off its work until it is read"
        result, tensors = comparable(result), list(inputs.tensors)
        if self.source.is_capture:
            # The program goes on to use these very tensors, so what the reference only reads must stay as it is.
            changed = set(inputs.changed())
            if stray := changed - {*answer.written} - answer.scratch:
                return f"it changes the argument {answer.names[min(stray)]}, which the captured config does not"
            if set(answer.written) - answer.scratch:
                tensors = [t if n in changed else answer.scratch_values.get(n, t) for n, t in enumerate(tensors)]
        return self._own_verdict(result, answer, inputs) or answer.expected.collect(result, tensors)

    def roles(self, inputs: InputSample) -> tuple[list[str], set[int]]:
        """Returns the name of the argument at each place, and the places that a config may use as scratch."""
        if not self.source.is_capture:
            names = self.source.parameter_names("reference", len(inputs.arguments))
            return [names[number] for number in inputs.argument_numbers], set()
        roles = self.call("roles", inputs.arguments)
        named = {address(tensor): name for tensor, name, _ in roles} | {id(tensor): name for tensor, name, _ in roles}
        kept = {address(tensor) for tensor, _, is_scratch in roles if not is_scratch}
        views = {id(tensor) for tensor, _, is_scratch in roles if is_scratch}
        scratch = {n for n, tensor in enumerate(inputs.tensors) if id(tensor) in views or address(tensor) not in kept}
        return [named.get(id(tensor)) or named[address(tensor)] for tensor in inputs.tensors], scratch

    def verdict(self, outputs: Sequence[Output], answer: Answer) -> str | None:
        """What is wrong with these copies of a call's outputs, after a second look. The inputs must be restored."""
        reruns = Reruns(self, answer)
        if (problem := answer.expected.compare(outputs)) and not answer.expected.has_second_look:
            with self.setting_up():
                answer.expected.take_second_look(reruns.baseline(), reruns)
            problem = answer.expected.compare(outputs)
        if problem:
            with self.setting_up():
                answer.expected.look_for_ties(outputs, reruns)
            problem = answer.expected.compare(outputs)
        return problem

    def _own_verdict(self, result: object, answer: Answer, inputs: InputSample) -> str | None:
        """What the user's own function finds wrong with the result, if they have named one."""
        if not (name := self.method.compare):
            return None
        wanted = self.source.positional_count(name, self._offered)
        try:
            verdict = self.call(name, (result, copy_of(answer.result), *inputs.arguments)[:wanted])
        except AssertionError as error:
            verdict = str(error) or False
        if isinstance(verdict, str):
            return f"{name}(): {' '.join(verdict.split())}"[:MAX_REASON]
        return None if verdict is None or verdict else f"{name}() refuses the result"


class Reruns:
    """Further calls on an answer's inputs, which look into a refusal. Each restores the inputs afterwards."""

    def __init__(self, referee: Referee, answer: Answer) -> None:
        self._referee, self._expected, self._inputs = referee, answer.expected, answer.inputs

    def baseline(self) -> list[Output]:
        source, arguments = self._referee.source, self._inputs.arguments

        def call() -> object:
            result = self._referee.call("baseline", arguments)
            is_like_run = source.has("comparable") and not source.has("prepare")
            return self._referee.call("comparable", (result, *arguments)) if is_like_run else result

        return self._outputs(call) if source.has("baseline") else []

    def perturbed(self, roundings: int, seed: int) -> list[Output]:
        """The reference's outputs on inputs of which most have moved at random, by up to so many roundings."""
        arguments = self._inputs.arguments
        scalars = {n: torch.tensor(one).float() for n, one in enumerate(arguments) if type(one) is float}
        for number, view in enumerate([*_perturbable(self._inputs.tensors), *scalars.values()]):
            generator = torch.Generator(view.device).manual_seed(seed << 16 | number)
            most = min(roundings, MAX_16_BIT_ROUNDINGS) if view.itemsize == 2 else roundings
            steps = torch.randn(view.shape, generator=generator, device=view.device).mul_(most).round_()
            moved = view * (1 + steps.clamp_(-most, most).to(view.dtype) * torch.finfo(view.dtype).eps)
            view.copy_(moved.where(moved.isfinite(), view))  # a mask may be the largest value already
        return self._reference([float(scalars[n]) if n in scalars else one for n, one in enumerate(arguments)])

    def perturbed_in_turn(self, number: int) -> list[Output]:
        if not _perturbable(self._inputs.tensors) and not any(type(one) is float for one in self._inputs.arguments):
            return []
        return self.perturbed(PERTURBATIONS[number % len(PERTURBATIONS)], number)

    def scaled(self, place: int, factor: float) -> list[Output]:
        for view in _perturbable([self._inputs.tensors[place]]):
            view.copy_(view * factor)
        return self._reference(self._inputs.arguments)

    def in_tf32(self, truncates: bool) -> list[Output]:
        """The reference's outputs on fp32 inputs that are truncated, or else rounded, to the bits of TF32."""
        half_step = 0 if truncates else 1 << TF32_DROPPED_BITS - 1
        for view in _perturbable([one for one in self._inputs.tensors if one.dtype is torch.float32]):
            cut = (view.view(torch.int32) + half_step >> TF32_DROPPED_BITS << TF32_DROPPED_BITS).view(torch.float32)
            view.copy_(cut.where(cut.isfinite() & view.isfinite(), view))
        return self._reference(self._inputs.arguments)

    def sorted_keys(self) -> Sorted:
        self._reference(self._inputs.arguments, seen := Sorted())
        return seen

    def with_ties_in_order(self, last_first: bool) -> list[Output]:
        return self._reference(self._inputs.arguments, TiesInOrder(last_first))

    def _reference(self, arguments: Sequence[Any], mode: AbstractContextManager[object] | None = None) -> list[Output]:
        def call() -> object:
            with mode or nullcontext():
                return self._referee.call("reference", arguments)

        return self._outputs(call)

    def _outputs(self, call: Callable[[], object]) -> list[Output]:
        """Returns copies of the call's outputs, or none if it fails or has another form, as a baseline may."""
        try:
            outputs = self._expected.collect(call(), self._inputs.tensors)
            return [] if isinstance(outputs, str) else [output.copy() for output in outputs]
        except Exception:
            if not device_works():
                raise
            return []
        finally:
            self._inputs.undo_changes()


def _perturbable(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each floating-point view once, without the repeats that a stride of zero makes. FP8 has too few bits to move."""
    views = {}
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel():
            sizes = [size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
            # Through `data`, a write leaves the version alone, as putting the values back does.
            views[tensor.data_ptr(), *sizes, *tensor.stride()] = tensor.data.as_strided(sizes, tensor.stride())
    return list(views.values())


def _is_same(left: Tensor, right: Tensor) -> bool:
    return torch.allclose(widened(left), widened(right), rtol=0, atol=0, equal_nan=True)
