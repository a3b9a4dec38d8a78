"""One config on one case, from its check until it has been timed and has left no trace."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

from kexp.bench.kernel.check import Expected
from kexp.bench.kernel.faults import Fault
from kexp.bench.kernel.memory import PoisonedAllocations
from kexp.bench.kernel.timers import TimedCall
from kexp.bench.kernel.workloads import CaseInputs
from kexp.core.point import Config
from kexp.core.trial import Status


class BoundRun(NamedTuple):
    run: Callable[[], object]
    comparable: Callable[[object], object] = lambda result: result


class Candidate:
    """`calls` has one call for each draw. A baseline is a candidate with no config."""

    def __init__(self, config: Config | None, inputs: CaseInputs, calls: list[BoundRun]) -> None:
        self.config = config
        self._inputs, self._calls = inputs, calls
        self.expected_us = 0.0
        self._changed: list[int] = []
        self._result: object = None

    def check(self, thorough: bool) -> None:
        """Raises the fault `wrong` unless the first draw gives the reference's result.

        Only a thorough check, or a wrong result, looks for changes in the large tensors that all cases share.
        """
        problem = self._try(0, self._inputs.expected, thorough)
        if problem and not self._inputs.outputs.issuperset(self._changed):
            # An earlier config may have spoilt the inputs, which are now restored.
            problem = self._try(0, self._inputs.expected, thorough=True)
        if problem:
            spoilt = not self._inputs.is_intact()
            raise Fault(Status.WRONG, problem, lethal=spoilt, doubtful=spoilt)
        self._inputs.outputs.update(self._changed)

    def check_draw(self, number: int, expected: Expected) -> None:
        if problem := self._try(number, expected, thorough=False):
            raise Fault(Status.WRONG, f"on draw {number}, {problem}")

    def warm_up(self) -> None:
        self._calls[0].run()
        self._changed = self._inputs.draws[0].undo_changes()

    @property
    def launches(self) -> list[TimedCall]:
        # What any rival changes is restored too: they share these inputs, and take turns.
        places = sorted(self._inputs.outputs.union(self._changed))
        draws = self._inputs.draws
        return [
            TimedCall(call.run, partial(draw.restore, places)) for call, draw in zip(self._calls, draws, strict=True)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._inputs.draws[0].scrub(self._result)
        for draw in self._inputs.draws:
            draw.restore(self._changed)

    def _try(self, number: int, expected: Expected, thorough: bool) -> str | None:
        draw = self._inputs.draws[number]
        problem: str | None = "no result"
        try:
            with PoisonedAllocations():
                self._result = self._calls[number].run()
            return (problem := expected.mismatch(self._calls[number].comparable(self._result)))
        finally:
            draw.scrub(self._result)
            self._changed = draw.undo_changes(() if thorough or problem else self._inputs.weights)
