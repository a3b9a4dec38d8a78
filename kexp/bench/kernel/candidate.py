"""One config on one case, from its check until it has been timed and has left no trace."""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple, Self

from torch.multiprocessing.reductions import StorageWeakRef

from kexp.bench.kernel.draw import Draw
from kexp.bench.kernel.faults import Fault, device_works
from kexp.bench.kernel.memory import PoisonedAllocations, address, poison, tensors_in
from kexp.bench.kernel.outputs import Output
from kexp.bench.kernel.referee import Answer
from kexp.bench.kernel.timers import TimedCall
from kexp.bench.kernel.workloads import CaseInputs
from kexp.core.point import Config
from kexp.core.trial import Resources, Status

DECOY_FACTOR = -0.5  # it changes every value and every sign, and is exact in every type


class BoundRun(NamedTuple):
    run: Callable[[], object]
    comparable: Callable[[object], object] = lambda result: result


class Candidate:
    """`bind` gives the call for a draw. A baseline is a candidate with no config."""

    def __init__(self, config: Config | None, inputs: CaseInputs, bind: Callable[[Draw], BoundRun]) -> None:
        self.config, self.inputs, self.bind = config, inputs, bind
        self.calls = list(map(bind, inputs.draws))
        self.expected_us = 0.0
        self.resources: Resources | None = None
        self.changed: list[int] = []
        """The places of the inputs that its last checked call changed."""
        self._keeps_its_result = False

    def check(self, thorough: bool) -> None:
        """Raise the fault `wrong` unless the first draw gives the reference's result.

        Only a thorough check, or a wrong result, looks for changes in the large tensors that all cases share.
        """
        inputs = self.inputs
        judge = partial(self.judge, self.calls[0], inputs.draws[0], inputs.answer)
        problem = judge(() if thorough else inputs.weights)
        if problem and not inputs.outputs.issuperset(self.changed):
            problem = judge(())  # an earlier config may have spoilt the inputs, which are now restored
        self._spoil_kept_result()
        if problem:
            spoilt = not inputs.is_intact()
            raise Fault(Status.WRONG, problem, lethal=spoilt, doubtful=spoilt)
        inputs.outputs.update(self.changed)

    def judge(self, call: BoundRun, draw: Draw, answer: Answer, trusted: Collection[int] = ()) -> str | None:
        """What is wrong with a call on this draw, if anything. The draw is left as it was."""
        problem = self._judge_once(call, draw, answer, trusted, 0)
        if problem is None and answer.expected.has_integers:  # the first poison may happen to be the right answer
            for place in set(draw.blanks) - set(answer.written):
                poison(draw.tensors[place], 1)
            problem = self._judge_once(call, draw, answer, trusted, 1)
        return problem

    def warm_up(self) -> None:
        self.calls[0].run()
        self.changed = self.inputs.draws[0].undo_changes()

    @property
    def launches(self) -> list[TimedCall]:
        # What any rival changes is restored too: they share these inputs, and take turns.
        places = sorted(self.inputs.outputs.union(self.changed))
        pairs = zip(self.calls, self.inputs.draws, strict=True)
        return [TimedCall(call.run, partial(draw.restore, places)) for call, draw in pairs]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for draw in self.inputs.draws:
            draw.restore(self.changed)
        if kind is None:
            self._spoil_kept_result()

    def _judge_once(
        self, call: BoundRun, draw: Draw, answer: Answer, trusted: Collection[int], variant: int
    ) -> str | None:
        problem: str | None = "no result"
        try:
            problem, outputs, memory = self._first_look(call, draw, answer, variant)
        finally:
            self.changed = draw.undo_changes(() if problem else trusted)
        self._keeps_its_result |= not all(block.expired() for block in memory)
        return self.inputs.referee.verdict(outputs, answer) if outputs else problem

    def _first_look(
        self, call: BoundRun, draw: Draw, answer: Answer, variant: int
    ) -> tuple[str | None, list[Output], list[StorageWeakRef]]:
        """The problem, a copy of any outputs that were refused, and weak references to the result's own memory."""
        with PoisonedAllocations(variant):
            result = call.run()
        given = set(map(address, draw.tensors))
        memory = [StorageWeakRef(one.untyped_storage()) for one in tensors_in(result) if address(one) not in given]
        outputs = self.inputs.referee.collect(call.comparable(result), answer, draw)
        if isinstance(outputs, str):
            return outputs, [], memory
        problem = answer.expected.compare(outputs)
        return problem, [output.copy() for output in outputs] if problem else [], memory

    def _spoil_kept_result(self) -> None:
        """Where `run` keeps its result's buffer, the next config could pass on the answer that this one left there.

        That memory is not kexp's, and may as well be a constant. So it is `run` that overwrites it, on other inputs.
        """
        draw = self.inputs.draws[0]
        if self._keeps_its_result:
            with draw.holding(draw.scaled(draw.own_floats, DECOY_FACTOR)) as decoy:
                try:
                    self.bind(decoy).run()
                except Exception:  # it may refuse such inputs
                    if not device_works():
                        raise
                decoy.undo_changes()
