"""The checks that only a winner is worth: many calls in a row, the other draws, new values, and harsher inputs."""

import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from kexp.bench.kernel.candidate import Candidate
from kexp.bench.kernel.draw import Draw
from kexp.bench.kernel.faults import Fault, device_works
from kexp.bench.kernel.memory import PoisonedAllocations
from kexp.bench.kernel.outputs import Output, widened
from kexp.bench.kernel.referee import Answer
from kexp.core.trial import Status

# A fault on every seventh call cannot escape the fewest. With the most and the other checks, one that strikes at
# random on one call in seven escapes about once in two hundred.
MIN_CALLS, MAX_CALLS = 7, 28
PATIENCE_S = 0.25
STALE_ADVICE = "If run() rightly keeps something that it made from weights, build those in shared()"


class WinnerCheck:
    """Each method raises the fault `wrong` if the candidate fails. `restart_clock` renews a call's time limit."""

    def __init__(self, candidate: Candidate, restart_clock: Callable[[], None], warn: Callable[[str], None]) -> None:
        self._candidate, self._inputs, self._restart_clock, self._warn = (
            candidate,
            candidate.inputs,
            restart_clock,
            warn,
        )
        self._referee, self._draw = candidate.inputs.referee, candidate.inputs.draws[0]

    def run(self) -> None:
        self._check_repeatedly()
        # A bug may depend on the data. The second draw's answer serves again, at the first draw's addresses.
        for number, draw in enumerate(self._inputs.draws[1:], 1):
            answer = self._check_draw(draw, f"on draw {number}")
            if number == 1:
                self._check_new_values(answer)
        if len(self._inputs.draws) == 1:
            self._check_new_values(None)
        if name := self._referee.method.stress:
            self._check_draw(self._built(name), f"on the inputs of {name}()")

    def _check_repeatedly(self) -> None:
        call, answer, draw = self._candidate.calls[0], self._inputs.answer, self._draw
        verified: list[Output] = []
        until = time.monotonic() + PATIENCE_S
        for number in range(1, MAX_CALLS + 1):
            if number > MIN_CALLS and time.monotonic() > until:
                break
            self._restart_clock()
            with PoisonedAllocations(number % 2):
                result = call.run()
            outputs = self._referee.collect(call.comparable(result), answer, draw)
            # A call that gives the very bits of a verified one needs no comparison, which keeps this cheap.
            is_new = not isinstance(outputs, str) and not _are_equal(outputs, verified)
            if is_new and not isinstance(outputs, str):
                verified = [output.copy() for output in outputs]
            draw.restore(sorted(self._inputs.outputs))
            problem = outputs if isinstance(outputs, str) else is_new and self._referee.verdict(verified, answer)
            if problem:
                draw.undo_changes()
                raise Fault(Status.WRONG, f"it is right only sometimes: on call {number} in a row, {problem}")

    def _check_draw(self, draw: Draw, where: str) -> Answer:
        answer = self._referee.answer(draw)
        if problem := self._judge(draw, answer):
            raise Fault(Status.WRONG, f"{where}, {problem}")
        return answer

    def _check_new_values(self, other: Answer | None) -> None:
        """A server reuses its buffers, so a result that was kept by address is stale there."""
        if not (values := self._draw.values_from(other.draw if other else self._built("inputs"))):
            return self._check_scaled_values()
        if not (problem := self._judge_with(values, other)):
            return None
        # Weights may rightly be packed once. The first argument of the case's own stands for the activations.
        activations = {place: values[place] for place in self._draw.own_floats[:1] if place in values}
        if not activations or len(activations) == len(values) or self._judge_with(activations, None):
            raise Fault(Status.WRONG, f"with new values at the same addresses, {problem}. {STALE_ADVICE}")
        return self._warn("run() keeps what it made from an argument after the first, which is right only for weights")

    def _check_scaled_values(self) -> None:
        """`inputs` gives no other values that fit. Halved ones may break its rules, so only a stale result counts."""
        with self._draw.holding(self._draw.scaled(self._draw.own_floats[:1], 0.5)) as halved:
            try:
                problem = self._judge(halved, self._referee.answer(halved))
            except Exception:
                if not device_works():
                    raise
                self._restart_clock()
                halved.undo_changes()
                return
            is_stale = problem and self._gives_old_answer(halved)
        if is_stale:
            raise Fault(Status.WRONG, f"with new values at the same addresses, it gives the old result. {STALE_ADVICE}")

    def _gives_old_answer(self, draw: Draw) -> bool:
        call = self._candidate.bind(draw)
        is_old = self._inputs.answer.expected.mismatch(call.comparable(call.run()), draw.tensors) is None
        draw.undo_changes()
        return is_old and bool(self._inputs.answer.expected.tensors)

    def _judge_with(self, values: Mapping[int, Tensor], answer: Answer | None) -> str | None:
        with self._draw.holding(values) as draw:
            return self._judge(draw, answer or self._referee.answer(draw))

    def _judge(self, draw: Draw, answer: Answer) -> str | None:
        self._restart_clock()
        changed = self._candidate.changed  # the places of another draw mean nothing to the first
        problem = self._candidate.judge(self._candidate.bind(draw), draw, answer)
        self._candidate.changed = changed
        return problem

    def _built(self, function: str) -> Draw:
        with self._referee.setting_up():
            return self._inputs.build(function)


def _are_equal(outputs: list[Output], verified: list[Output]) -> bool:
    pairs = [(got, want) for (_, got), (_, want) in zip(outputs, verified, strict=False)]
    return len(outputs) == len(verified) and all(
        got is want
        or (
            got is not None
            and want is not None
            and got.device == want.device
            and torch.equal(_plain(got), _plain(want))
        )
        for got, want in pairs
    )


def _plain(tensor: Tensor) -> Tensor:
    return widened(tensor) if tensor.itemsize == 1 else tensor
