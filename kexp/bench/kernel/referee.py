"""The verdict on one call of a kernel: its reference, the user's own comparison, and the second look."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kexp.bench.kernel.check import Expected
from kexp.bench.kernel.draw import Draw
from kexp.bench.kernel.faults import MAX_REASON, device_works
from kexp.bench.kernel.memory import address, elements
from kexp.bench.kernel.outputs import Output, copy_of, widened
from kexp.bench.kernel.source import KernelFile
from kexp.core.errors import InputError
from kexp.core.experiment import Method


class Answer:
    """The right answer for one draw. Making it runs the reference, and leaves the draw as it was."""

    def __init__(self, referee: "Referee", draw: Draw) -> None:
        self.draw = draw
        result = referee.call("reference", draw.arguments)
        self.written = draw.changed()
        """The places that the reference wrote to."""
        # A reference that only works in place says nothing of where `run` must put its result.
        own = address(result) if isinstance(result, Tensor) and result.layout is torch.strided else None
        after = {
            place: draw.tensors[place].detach().clone() for place in self.written if address(draw.tensors[place]) != own
        }
        self.result = copy_of(result) if referee.method.compare or self.written else result
        draw.restore(self.written)
        self.names, self.scratch = referee.roles(draw)
        changed = {
            place: Output(self.names[place], value)
            for place, value in after.items()
            if not _is_same(
                value, draw.tensors[place].detach()
            )  # the write may have gone to another view of its memory
        }
        self.scratch_values = {place: value for place, value in after.items() if place in self.scratch}
        self.expected = Expected(None if referee.method.compare else self.result, draw.tensors, referee.method, changed)
        if not referee.method.compare:
            self.result = None
            if not self.expected.tensors:
                raise InputError("reference() returned no tensor and changed no argument, so there is nothing to check")


class Referee:
    """It serves one case. `setting_up` marks the user's code that no config is to blame for."""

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

    def answer(self, draw: Draw) -> Answer:
        with self.setting_up():
            return Answer(self, draw)

    def collect(self, result: object, answer: Answer, draw: Draw) -> list[Output] | str:
        """What is left to compare of a call, or else what is wrong with its form or what the user's function finds."""
        tensors = list(draw.tensors)
        if self.source.is_capture:
            # The program goes on to use these very tensors, so what the reference only reads must stay as it is.
            changed = set(draw.changed())
            if stray := changed - {*answer.written} - answer.scratch:
                return f"it changes the argument {answer.names[min(stray)]}, which the captured config does not"
            if set(answer.written) - answer.scratch:
                tensors = [t if n in changed else answer.scratch_values.get(n, t) for n, t in enumerate(tensors)]
        return self._own_verdict(result, answer, draw) or answer.expected.collect(result, tensors)

    def roles(self, draw: Draw) -> tuple[list[str], set[int]]:
        """For each place, its argument's name; and the places that a config may use as scratch, or leave alone."""
        if not self.source.is_capture:
            names = self.source.parameter_names("reference", len(draw.arguments))
            return [names[number] for number in draw.argument_numbers], set()
        roles = self.call("roles", draw.arguments)
        named = {address(tensor): name for tensor, name, _ in roles} | {id(tensor): name for tensor, name, _ in roles}
        kept = {address(tensor) for tensor, _, is_scratch in roles if not is_scratch}
        scratch = {place for place, tensor in enumerate(draw.tensors) if address(tensor) not in kept}
        return [named.get(id(tensor)) or named[address(tensor)] for tensor in draw.tensors], scratch

    def verdict(self, outputs: Sequence[Output], answer: Answer) -> str | None:
        """What is wrong with these copies of a call's outputs, after a second look. The inputs must be restored."""
        if (problem := answer.expected.compare(outputs)) and not answer.expected.has_second_look:
            self._take_second_look(answer)
            problem = answer.expected.compare(outputs)
        return problem

    def _own_verdict(self, result: object, answer: Answer, draw: Draw) -> str | None:
        """What the user's own function finds wrong with the result, if they have named one."""
        if not (name := self.method.compare):
            return None
        wanted = self.source.positional_count(name, self._offered)
        try:
            verdict = self.call(name, (result, copy_of(answer.result), *draw.arguments)[:wanted])
        except AssertionError as error:
            verdict = str(error) or False
        if isinstance(verdict, str):
            return f"{name}(): {' '.join(verdict.split())}"[:MAX_REASON]
        return None if verdict is None or verdict else f"{name}() refuses the result"

    def _take_second_look(self, answer: Answer) -> None:
        with self.setting_up():
            has_baseline = self.source.has("baseline")
            baseline = self._outputs(answer, partial(self._baseline, answer.draw)) if has_baseline else []
            answer.expected.take_second_look(
                baseline, partial(self._outputs, answer, partial(self._nudged, answer.draw))
            )

    def _outputs(self, answer: Answer, call: Callable[[], object]) -> list[Output]:
        """There are none if the call fails or gives another form, since a baseline may be anything."""
        try:
            outputs = answer.expected.collect(call(), answer.draw.tensors)
            return [] if isinstance(outputs, str) else [output.copy() for output in outputs]
        except Exception:
            if not device_works():
                raise
            return []
        finally:
            answer.draw.undo_changes()

    def _baseline(self, draw: Draw) -> object:
        result = self.call("baseline", draw.arguments)
        is_like_run = self.source.has("comparable") and not self.source.has("prepare")
        return self.call("comparable", (result, *draw.arguments)) if is_like_run else result

    def _nudged(self, draw: Draw) -> object:
        """The reference's result on inputs of which half have moved by one rounding."""
        floats = {
            address(tensor): tensor for tensor in draw.tensors if tensor.is_floating_point() and tensor.itemsize > 1
        }
        for vector in map(elements, floats.values()):
            generator = torch.Generator(vector.device).manual_seed(len(vector))
            steps = torch.randn(len(vector), generator=generator, device=vector.device).round_().clamp_(-1, 1)
            vector.mul_(1 + steps.to(vector.dtype) * torch.finfo(vector.dtype).eps)
        return self.call("reference", draw.arguments)


def _is_same(left: Tensor, right: Tensor) -> bool:
    return torch.allclose(widened(left), widened(right), rtol=0, atol=0, equal_nan=True)
