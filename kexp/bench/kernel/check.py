"""Compares a call's result, and the arguments that it changed, with the reference's."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import count
from typing import Protocol

import torch
from torch import Tensor

from kexp.bench.kernel import diagnosis
from kexp.bench.kernel.bounds import TOLERANCES, Bound, Errors, Precision, tolerance_of, typical_size
from kexp.bench.kernel.tensors import Output, is_inexact, outputs_of, widened
from kexp.bench.kernel.ties import Sorted, Ties
from kexp.bench.kernel.updates import Update, starting_point
from kexp.core.errors import InputError
from kexp.core.experiment import Method

BASELINE_SLACK = 2  # times the baseline's own error
MAX_CALIBRATION, MAX_CALIBRATED_RTOL = 32, 0.16  # a baseline that is further off computes something else
UNSTABLE = 0.7  # a result is rounding noise if rounding the inputs otherwise changes it by this share of itself
MAX_TERMS = 4096
MAX_KEPT_BYTES = 2**26
NAN_ADVICE = "which no result can match. Check what inputs() builds."


class ReferenceCalls(Protocol):
    """Further calls of the reference, which look into a refusal. A call that fails gives no outputs."""

    def perturbed(self, roundings: int, seed: int) -> Sequence[Output]: ...
    def perturbed_in_turn(self, number: int) -> Sequence[Output]: ...
    def scaled(self, place: int, factor: float) -> Sequence[Output]: ...
    def in_tf32(self, truncates: bool) -> Sequence[Output]: ...
    def sorted_keys(self) -> Sorted: ...
    def with_ties_in_order(self, last_first: bool) -> Sequence[Output]: ...


class Expected:
    """What the reference returned for one input sample, and the arguments that it changed.

    `changed` has, by its place among `inputs`, each such argument's name and new value. `inputs` must hold the values
    that they were built with, now and whenever a refusal is looked into. A captured kernel is its own reference, and
    its NaN may be padding that nothing reads, so with `is_capture` any value is right there.
    """

    def __init__(
        self,
        result: object,
        inputs: Sequence[Tensor],
        method: Method,
        changed: Mapping[int, Output] | None = None,
        is_capture: bool = False,
    ) -> None:
        try:
            returned = [] if result is None else [output.copy() for output in outputs_of(result)]
        except TypeError as error:
            raise InputError(f"reference() {error}") from None
        if any(tensor is not None and widened(tensor).isnan().any() for _, tensor in returned):
            raise InputError(f"reference() returned NaN, {NAN_ADVICE}")
        self._inputs, self._method, self._returned = inputs, method, len(returned)
        self.changed_places = list(changed or {})
        self._is_capture = is_capture
        self._unwritten: dict[int, Tensor] = {}  # the part of a buffer that is still poison
        for index, (place, (name, tensor)) in enumerate((changed or {}).items(), len(returned)):
            if tensor is not None and (mask := widened(tensor).isnan()).any():
                is_new = mask & ~widened(inputs[place]).isnan()
                if is_new.any() and (not is_capture or mask.all()):
                    raise InputError(f"reference() wrote NaN to the argument {name}, {NAN_ADVICE}")
                self._unwritten[index] = mask
        self._outputs = self._without_unwritten([*returned, *(changed or {}).values()])
        self.tensors = [tensor for _, tensor in self._outputs if tensor is not None]
        self._bounds: dict[tuple[int, Precision], Bound] = {}
        self._widest_passed: dict[int, torch.dtype] = {}
        self._last_passed: dict[int, Tensor] = {}
        self.has_second_look = False
        self._input_size: float | None = None
        self._noise: dict[int, float] = {}  # for an output that is zero up to rounding, the size of what was rounded
        self._baseline: dict[int, Tensor] = {}
        self._ties: dict[int, Ties] = {}
        self._updates: dict[tuple[int, torch.dtype], Update] = {}
        self._in_tf32: dict[int, list[Tensor]] = {}
        self._before: dict[int, tuple[int, Tensor]] = {}  # for a small change to an input, its place and a copy of it
        sources = [dict(enumerate(inputs))] * len(returned) + [{n: inputs[n]} for n in self.changed_places]
        for index, ((_, want), alike) in enumerate(zip(self._outputs, sources, strict=True)):
            if want is not None and (start := starting_point(want, alike)) is not None:
                self._before[index] = start, inputs[start].detach().reshape(want.shape).clone()

    @property
    def has_integers(self) -> bool:
        return not all(map(is_inexact, self.tensors))

    def work_out_bounds(self) -> None:
        """Computes the bounds ahead of the first check, while the GPU is idle."""
        for index, (_, want) in enumerate(self._outputs):
            if want is not None and want.numel() and is_inexact(want):
                self._bound(index, self._precision(want.dtype))

    def collect(self, result: object, inputs: Sequence[Tensor] = ()) -> list[Output] | str:
        """Returns the outputs to compare, or else how the result differs in form. `inputs` are the call's own."""
        try:
            got = list(outputs_of(result)) if self._returned else []
        except TypeError as error:
            return f"run() {error}"
        want = self._outputs[: self._returned]
        if result is None and any(tensor is not None for _, tensor in want):
            return "run() returned None, and reference() did not"
        if len(got) != len(want):
            return f"run() returned {len(got)} tensors, and reference() {len(want)}"
        if (keys := [output.key for output in got]) != (wanted := [output.key for output in want]):
            return f"run() returned {''.join(keys) or 'no dict'}, and reference() {''.join(wanted) or 'no dict'}"
        names = (name for name, _ in self._outputs[self._returned :])
        arguments = [
            Output(name, inputs[place].detach()) for name, place in zip(names, self.changed_places, strict=True)
        ]
        for index, mask in () if self._is_capture else self._unwritten.items():
            name, tensor = arguments[index - self._returned]
            assert tensor is not None
            if len(written := (mask & ~widened(tensor).isnan()).nonzero()):
                where = f"{len(written):,} elements, from {written[0].tolist()}"
                return f"it writes to a part of the argument {name} that reference() leaves unwritten: {where}"
        return self._without_unwritten(got + arguments)

    def mismatch(self, result: object, inputs: Sequence[Tensor] = ()) -> str | None:
        """What is wrong with this result, if anything."""
        outputs = self.collect(result, inputs)
        return outputs if isinstance(outputs, str) else self.compare(outputs)

    def compare(self, outputs: Sequence[Output]) -> str | None:
        for index, (key, tensor) in enumerate(outputs):
            if problem := self._compare(index, tensor):
                if index >= self._returned:
                    return f"the argument {key}, which reference() changes: {problem}"
                return problem if self._returned == 1 and not key else f"output {key or index}: {problem}"
        return None

    def take_second_look(self, baseline: Sequence[Output], reruns: ReferenceCalls) -> None:
        """Adds the allowances that cost too much to compute unless a result has been refused.

        The inputs must be as they were built.
        """
        self.has_second_look = True
        self._bounds.clear()
        floats = [tensor for tensor in self._inputs if is_inexact(tensor) and tensor.numel()]
        self._input_size = input_size = max(map(typical_size, floats), default=0.0) or 1.0
        perturbed, scaled, in_tf32 = cache(partial(reruns.perturbed, 1, 0)), cache(reruns.scaled), cache(reruns.in_tf32)
        for index, (_, want) in enumerate(self._outputs):
            if want is None or not want.numel() or not is_inexact(want):
                continue
            if baseline and (theirs := baseline[index].tensor) is not None and theirs.shape == want.shape:
                self._baseline[index] = theirs.to(want.device)
            largest = float(widened(want).abs().max())
            # Nothing says that an exact zero came from a long sum, so the weights' size does not count for one.
            summed = max((tensor.numel() for tensor in (floats if largest else floats[:1])), default=1)
            rounded = input_size * math.sqrt(max(1, min(summed / want.numel(), MAX_TERMS)))
            is_tiny = largest <= self._precision(want.dtype).rtol * rounded
            other = self._output(index, perturbed) if is_tiny or index in self._before else None
            if is_tiny and other is not None and _is_unstable(widened(want), widened(other)):
                self._noise[index] = rounded
            if index in self._before:
                on_multiple = partial(self._output, index, scaled, self._before[index][0])
                if self._update(index, want.dtype).is_coincidence(other, on_multiple):
                    del self._before[index]
            if self._precision(want.dtype).rtol == TOLERANCES[torch.float32]:
                found = (self._output(index, in_tf32, truncates) for truncates in (True, False))
                self._in_tf32[index] = [one for one in found if one is not None]

    def look_for_ties(self, outputs: Sequence[Output], reruns: ReferenceCalls) -> None:
        """Finds out which differences in these outputs are ties."""
        for index, ((_, got), (_, want)) in enumerate(zip(outputs, self._outputs, strict=True)):
            if got is None or want is None or got.shape != want.shape or not self._compare(index, got):
                continue
            slack = None
            if not _is_exact(got, want):
                if (precision := self._precision(want.dtype, got.dtype)).grid:
                    return  # its bound allows for ties
                slack = self._bound(index, precision).values
            others = (self._output(index, reruns.perturbed_in_turn, number) for number in count())
            reordered = (self._output(index, reruns.with_ties_in_order, last_first) for last_first in (False, True))
            ties = self._ties.setdefault(index, Ties(want, slack, self._inputs))
            ties.learn(widened(got.to(want.device)), reruns.sorted_keys, reordered, others)
            if self._compare(index, got):
                return

    def _output(self, index: int, rerun: Callable[..., Sequence[Output]], *arguments: object) -> Tensor | None:
        """One output of a further call of the reference, if it has the usual shape."""
        outputs, want = rerun(*arguments), self._outputs[index].tensor
        found = outputs[index].tensor if outputs else None
        return found if found is not None and want is not None and found.shape == want.shape else None

    def _compare(self, index: int, got: Tensor | None) -> str | None:
        want = self._outputs[index].tensor
        if got is None or want is None:
            return None if got is want else f"it is None in {'run()' if got is None else 'reference()'} alone"
        if got.shape != want.shape:
            return f"the shape is {list(got.shape)}, and the reference's is {list(want.shape)}"
        if not got.numel():
            return None
        given, last = got.to(want.device), self._last_passed.get(index)
        if last is not None and last.dtype == given.dtype and torch.equal(given, last):
            return None  # many configs add in the same order, and this test is ten times cheaper
        dtype, got = got.dtype, widened(given)
        if index in self._ties:
            got = self._ties[index].resolved(got)
        if _is_exact(got, want):
            return _compare_exactly(got, widened(want))
        # Once a config has been right in a wider type, a narrower one buys no slack.
        dtype = min(dtype, self._widest_passed.get(index, dtype), key=tolerance_of)
        precision = self._precision(want.dtype, dtype)
        bound = self._bound(index, precision)
        limits, baseline_fails = self._limits(index, bound, precision)
        errors, allowed = bound.errors(got), Errors(*limits)
        # The update comes first, since a small one that is missing looks like rounding beside what it changes.
        is_plainly_wrong = not math.isfinite(errors.worst) or errors.bias > allowed.bias
        if index in self._before and dtype.is_floating_point and not is_plainly_wrong:
            update = self._update(index, dtype)
            limits, _ = self._limits(index, update, precision)
            if problem := diagnosis.describe_update(update, limits, got, want):
                return problem
        if problem := diagnosis.describe(errors, allowed, bound, got):
            blame = "baseline() fails this check too, so reference() may be at fault" if baseline_fails else ""
            cause = diagnosis.explain(errors, allowed, bound, got, self._in_tf32.get(index, ()))
            return ". ".join(filter(None, [problem, cause, blame]))
        self._widest_passed[index] = dtype
        if given.itemsize > 1 and given.nbytes <= MAX_KEPT_BYTES:
            self._last_passed[index] = given.detach().clone()
        else:
            self._last_passed.pop(index, None)
        return None

    def _precision(self, *dtypes: torch.dtype) -> Precision:
        """Returns the precision of the narrowest of these types and the inputs'. FP8 inputs count as widened."""
        given = {tensor.dtype for tensor in self._inputs if is_inexact(tensor)}
        narrowest = max([*dtypes, *(dtype for dtype in given if dtype.itemsize > 1)], key=tolerance_of)
        if dtypes[0].itemsize == 1:  # the reference has chosen the FP8 format, and a coarser one is wrong
            narrowest = dtypes[0]
        return Precision.of(narrowest, self._method.rtol, self._method.atol, any(one.itemsize == 1 for one in given))

    def _bound(self, index: int, precision: Precision) -> Bound:
        if (index, precision) not in self._bounds:
            want = self._outputs[index].tensor
            assert want is not None
            least = precision.rtol * self._noise.get(index, 0.0)
            self._bounds[index, precision] = Bound(want, precision, self._input_size, least)
        return self._bounds[index, precision]

    def _update(self, index: int, dtype: torch.dtype) -> Update:
        if (index, dtype) not in self._updates:
            want, method = self._outputs[index].tensor, self._method
            assert want is not None
            types = {one.dtype if one.itemsize > 1 else torch.bfloat16 for one in self._inputs if is_inexact(one)}
            self._updates[index, dtype] = Update(self._before[index][1], want, dtype, types, method.rtol, method.atol)
        return self._updates[index, dtype]

    def _limits(self, index: int, bound: Bound | Update, precision: Precision) -> tuple[list[float], bool]:
        """Returns the errors that pass, as the baseline calibrates them, and whether the baseline fails even so."""
        usual = [1.0, 1.0, 1.0]
        if index not in self._baseline:
            return usual, False
        theirs = bound.errors(widened(self._baseline[index]))[:3]
        is_set = precision.max_bias is None  # the user's own bound is never widened
        most = 1.0 if is_set else max(1.0, min(MAX_CALIBRATION, MAX_CALIBRATED_RTOL / precision.rtol))
        if not all(error <= most for error in theirs):
            return usual, True
        return [min(most, max(1.0, BASELINE_SLACK * error)) for error in theirs], False

    def _without_unwritten(self, outputs: list[Output]) -> list[Output]:
        for index, mask in self._unwritten.items():
            key, tensor = outputs[index]
            assert tensor is not None
            outputs[index] = Output(key, widened(tensor).masked_fill(mask, 0).to(tensor.dtype))
        return outputs


def _is_unstable(want: Tensor, perturbed: Tensor) -> bool:
    return bool((perturbed - want).abs().mean() >= UNSTABLE * want.abs().mean())


def _is_exact(got: Tensor, want: Tensor) -> bool:
    """Whether the two hold integers, which must be equal."""
    return not is_inexact(want) or (not is_inexact(got) and torch.equal(widened(want), widened(want).round()))


def _compare_exactly(got: Tensor, want: Tensor) -> str | None:
    if is_inexact(got) == is_inexact(want):
        is_right = got == want
    else:  # as floats, neighbouring large integers would be equal
        is_right = (got.real.double() == want.real.double()) & (got.real.long() == want.real.long())
    return None if bool(is_right.all()) else diagnosis.first_difference(is_right, got, want)
