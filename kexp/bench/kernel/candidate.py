"""Checks and times one config on one case, and leaves no trace of it for the next."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple, Self

from torch.multiprocessing.reductions import StorageWeakRef

from kexp.bench.kernel.cases import CaseData
from kexp.bench.kernel.faults import Fault, device_works
from kexp.bench.kernel.guards import StrayWrite, poison
from kexp.bench.kernel.inputs import InputSample
from kexp.bench.kernel.referee import Answer
from kexp.bench.kernel.tensors import Output, address, tensors_in
from kexp.bench.kernel.timers import TimedCall, Timer
from kexp.core.point import Config
from kexp.core.trial import Resources, Status

DECOY_FACTOR = -0.5  # it changes every value and every sign, and is exact in every type
UNJOINED_STREAM = (
    "run() leaves work on another stream or thread that its caller's stream never waits for, so the caller could read "
    "the result too soon. Join it before returning, as with torch.cuda.current_stream().wait_stream(other)"
)


class BoundRun(NamedTuple):
    run: Callable[[], object]
    comparable: Callable[[object], object] = lambda result: result


class Findings(NamedTuple):
    """What a check that was passed has shown about a config."""

    resources: Resources | None
    keeps_its_result: bool


class Candidate:
    """One config on one case, or a baseline if `config` is None. `bind` returns its call for an input sample."""

    def __init__(
        self, config: Config | None, data: CaseData, bind: Callable[[InputSample], BoundRun], timer: Timer
    ) -> None:
        self.config, self.data, self.bind, self.timer = config, data, bind, timer
        self.calls = list(map(bind, data.input_samples))
        self.expected_us = 0.0
        self.resources: Resources | None = None
        self.changed: list[int] = []
        """The places of the inputs that its last checked call changed."""
        self._keeps_its_result = False
        self._stray_writes: list[StrayWrite] = []

    def check(self, thorough: bool) -> None:
        """Raises the fault `wrong` unless the first input sample gives the reference's result.

        Only a thorough check, or a wrong result, looks for changes in the large tensors that all cases share.
        """
        data = self.data
        judge = partial(self.judge, self.calls[0], data.input_samples[0], data.answer)
        problem = judge(() if thorough else data.weights)
        if problem and not data.outputs.issuperset(self.changed):
            problem = judge(())  # an earlier config may have spoilt the inputs, which are now restored
        self._spoil_kept_result()
        if problem:
            raise self.refusal(problem)
        data.outputs.update(self.changed)

    @property
    def findings(self) -> Findings:
        return Findings(self.resources, self._keeps_its_result)

    def resume(self, findings: Findings) -> None:
        """Takes the place of `check` for a config that has passed it in this process."""
        self.resources, self._keeps_its_result = findings
        self.warm_up()
        self.timer.end_call()
        self.data.outputs.update(self.changed)

    def refusal(self, problem: str) -> Fault:
        """Returns the fault `wrong`, which also ends the process if a stray write may have passed the guard zones."""
        spoilt = not self.data.is_intact()
        went_far = any(write.may_reach_further for write in self._stray_writes)
        return Fault(Status.WRONG, problem, lethal=spoilt or went_far, doubtful=spoilt and not self._stray_writes)

    def judge(self, call: BoundRun, inputs: InputSample, answer: Answer, trusted: Collection[int] = ()) -> str | None:
        """Makes a call on these inputs, restores them, and returns what was wrong with it, if anything."""
        older = {*inputs.guards, *self.data.run_memory.guards}
        problem = self._judge_once(call, inputs, answer, trusted, 0)
        if self._stray_writes and all(write.guard in older for write in self._stray_writes):
            problem = self._judge_once(call, inputs, answer, trusted, 0)  # the reference or a rival may have made them
        if problem is None and answer.expected.has_integers:  # the first poison may happen to be the right answer
            for place in set(inputs.blanks) - set(answer.written):
                poison(inputs.tensors[place], 1)
            problem = self._judge_once(call, inputs, answer, trusted, 1)
        return problem

    def call_guarded(self, call: BoundRun, variant: int, with_zones: bool = True) -> object:
        """Makes a call whose new tensors are poisoned and get guard zones. Follow it with `find_stray_write`."""
        with self.data.run_memory.allocating(variant, self.timer.order_streams, with_zones):
            result = call.run()
        self.timer.end_call()
        return result

    def find_stray_write(
        self, result: object, inputs: InputSample, answer: Answer, trusted: Collection[int]
    ) -> str | None:
        self._stray_writes = self.data.run_memory.repair(inputs.guards)
        if not self._stray_writes:
            return answer.find_write_in_margins(inputs, trusted)
        returned = list(tensors_in(result))
        names = {address(one): f"output {n}" if len(returned) > 1 else "the result" for n, one in enumerate(returned)}
        for tensor, name in reversed(list(zip(inputs.tensors, answer.names, strict=False))):
            names[address(tensor)] = f"the argument {name}"
        return self._stray_writes[0].describe(names)

    def sample(self, input_samples: slice = slice(None)) -> list[float]:
        """Times one call on each of these input samples."""
        times = self.time(self.launches[input_samples])
        self.expected_us = min(times, default=self.expected_us)
        return times

    def time(self, launches: Sequence[TimedCall]) -> list[float]:
        """Times each launch. A config that leaves work on another stream is `wrong`; a baseline is timed with it."""
        times = self.timer.sample(launches, self.expected_us)
        if self.timer.saw_late_work and self.config is not None:
            raise Fault(Status.WRONG, UNJOINED_STREAM)
        return times

    def warm_up(self) -> None:
        self.calls[0].run()
        self.changed = self.data.input_samples[0].undo_changes()

    @property
    def launches(self) -> list[TimedCall]:
        # What any rival changes is restored too: they share these inputs, and take turns.
        places = sorted(self.data.outputs.union(self.changed))
        pairs = zip(self.calls, self.data.input_samples, strict=True)
        return [TimedCall(call.run, partial(inputs.restore, places)) for call, inputs in pairs]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for inputs in self.data.input_samples:
            inputs.restore(self.changed)
        if kind is None:
            self._spoil_kept_result()

    def _judge_once(
        self, call: BoundRun, inputs: InputSample, answer: Answer, trusted: Collection[int], variant: int
    ) -> str | None:
        problem: str | None = "no result"
        try:
            problem, outputs, memory = self._first_look(call, inputs, answer, trusted, variant)
        finally:
            self.changed = inputs.undo_changes(() if problem else trusted)
        self._keeps_its_result |= not all(block.expired() for block in memory)
        self.data.run_memory.drop_freed()
        return self.data.referee.verdict(outputs, answer) if outputs else problem

    def _first_look(
        self, call: BoundRun, inputs: InputSample, answer: Answer, trusted: Collection[int], variant: int
    ) -> tuple[str | None, list[Output], list[StorageWeakRef]]:
        """Returns the problem, a copy of any refused outputs, and weak references to the result's own memory."""
        result = self.call_guarded(call, variant)
        given = set(map(address, inputs.tensors))
        memory = [StorageWeakRef(one.untyped_storage()) for one in tensors_in(result) if address(one) not in given]
        outputs = self.data.referee.collect(result, call.comparable, answer, inputs)
        problem = outputs if isinstance(outputs, str) else answer.expected.compare(outputs)
        refused = [output.copy() for output in outputs] if problem and not isinstance(outputs, str) else []
        if self.timer.threads.join_new() and problem:
            problem, refused = "run() returned before a thread that it started had finished. Join it first", []
        if stray := self.find_stray_write(result, inputs, answer, trusted):
            return stray, [], memory
        return problem, refused, memory

    def _spoil_kept_result(self) -> None:
        """Calls `run` on other inputs if it keeps its result's buffer, so that the next config finds no answer there.

        kexp cannot overwrite that memory itself, since it may be a constant of the kernel's.
        """
        inputs = self.data.input_samples[0]
        if self._keeps_its_result:
            with inputs.holding(inputs.scaled(inputs.own_floats, DECOY_FACTOR)) as decoy:
                try:
                    self.call_guarded(self.bind(decoy), 0)
                except Exception:  # it may refuse such inputs
                    if not device_works():
                        raise
                decoy.undo_changes()
                self.data.run_memory.repair(inputs.guards)
