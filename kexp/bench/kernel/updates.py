"""An output that is an input plus a small change, such as an optimizer's step, is judged by that change.

A bound that follows the size of the weights would pass a kernel that leaves them as they were.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from kexp.bench.kernel.bounds import BIAS, STANDARD_ERRORS, TOLERANCES, most_by_chance, underflow_of
from kexp.bench.kernel.tensors import widened

SMALL = 0.5  # of the output's size: a larger change is judged well enough by the output's own bound
SHARE = 1 / 16  # of the change, which may have been computed in a narrower type than it is stored in
MAX_BIAS = BIAS * TOLERANCES[torch.bfloat16]
MAX_FAINT_BIAS = 0.6  # stochastic rounding makes as little as half of a change that the reference rounds up
ROUNDINGS = 4  # of the stored value, which both the kernel and the reference may round more than once
UNSTABLE = 0.5  # a change is rounding noise if rounding the inputs otherwise moves it by this share of itself
LARGER, MAX_GROWTH = 4.0, 2  # on an input this much larger, an update's share of it grows by less than this
SMALLER, MIN_KEPT = 0.7, 0.25  # on an input this much smaller, which rounds otherwise, this much of it remains
MIN_CHANGED = 16  # fewer elements may all have been rounded the other way
MAX_CHANCE = 1e-6  # that a right kernel's roundings look like a part that it skipped
SEVERAL_STEPS = 1.5  # roundings, which are two steps of the type or more
MAX_LOST = 0.02  # of such changes: where large terms cancel, a right kernel's noise may undo a few
SAMPLE = 2**14


def starting_point(want: Tensor, inputs: Mapping[int, Tensor]) -> int | None:
    """The place of the input that lies nearest to this output, if one lies near."""
    alike = {
        place: one.detach()
        for place, one in inputs.items()
        if one.is_floating_point() and one.itemsize > 1 and (one.numel(), one.device) == (want.numel(), want.device)
    }
    if not alike or not want.is_floating_point() or want.itemsize == 1 or not want.numel():
        return None
    step = want.numel() // SAMPLE | 1
    ours, *theirs = (_finite(one.flatten()[::step]) for one in (want, *alike.values()))
    size, *distances = torch.stack([ours.abs().sum(), *((ours - one).abs().sum() for one in theirs)]).tolist()
    return list(alike)[distances.index(min(distances))] if min(distances) < SMALL * size else None


class Trend:
    """A regression of errors on `basis`. Beyond chance, its slope must lie between `-lower_limit` and `limit`."""

    def __init__(self, basis: Tensor, unit: Tensor) -> None:
        """`unit` is the size of each element's errors."""
        self._step = basis.numel() // (8 * SAMPLE) | 1
        self._unit = self._sample(unit)
        self._weights = self._sample(basis) / self._unit
        self._norm = float(self._weights.square().sum()) or math.inf
        self.limit = self.lower_limit = 0.0

    def slope(self, values: Tensor) -> float:
        return float((self._sample(values) / self._unit * self._weights).sum()) / self._norm

    def measure(self, errors: Tensor) -> tuple[float, float]:
        """Returns the slope in units of what is allowed, and as it is."""
        products = self._sample(errors) / self._unit * self._weights
        total, squares = torch.stack([products.sum(), products.square().sum()]).tolist()
        slope, chance = total / self._norm, STANDARD_ERRORS * math.sqrt(squares) / self._norm
        return abs(slope) / ((self.limit if slope > 0 else self.lower_limit) + chance) if slope else 0.0, slope

    def _sample(self, tensor: Tensor) -> Tensor:
        return tensor.flatten()[:: self._step].double()


class UpdateErrors(NamedTuple):
    """The largest error of a change, its bias and its drift, each in units of what is allowed."""

    worst: float
    bias: float
    drift: float
    """The part that follows the old values, as a missing weight decay does."""
    bias_slope: float
    drift_slope: float


class Update:
    """The bound on the change from `before` to `want`. A change is *clear* if rounding cannot blur it, else *faint*."""

    def __init__(
        self,
        before: Tensor,
        want: Tensor,
        dtype: torch.dtype,
        input_types: Collection[torch.dtype],
        rtol: float | None,
        atol: float | None,
    ) -> None:
        """`dtype` is the result's. The old value may also pass through an input's type, if the change survives that."""
        self._before, self._want = before, want
        old, new = _finite(before), _finite(want)
        change, size = new - old, torch.maximum(old.abs(), new.abs())
        stored = max(before.dtype, want.dtype, dtype, key=_eps)
        narrower = [one for one in input_types if _eps(one) > _eps(stored)]

        def coarsest_for(share: float) -> torch.dtype:
            return max([stored, *(one for one in narrower if _eps(one) < share)], key=_eps)

        dtype = coarsest_for(float((change.abs() / size)[change != 0].median())) if narrower else stored
        rounding = size * _eps(dtype) + underflow_of(dtype) + (atol or 0.0)
        rounded_change = _finite(new.to(dtype)) - _finite(old.to(dtype))
        self._is_clear = change.abs() > ROUNDINGS * rounding
        self._is_changed = (rounded_change != 0) & (change.abs() > (atol or 0.0))
        self._is_one_step = self._is_changed & (rounded_change.abs() <= rounding)
        self._is_several_steps = rounded_change.abs() > SEVERAL_STEPS * rounding
        self._is_mostly_clear = bool(2 * self._is_clear.sum() >= self._is_several_steps.sum())
        self._changed_count = int(self._is_changed.sum())
        self._biases: list[Trend] = []
        self._drift: Trend | None = None
        self.values: Tensor | None = None
        """Each element's bound. It is None where the change is too large to need one, or too small to have one."""
        typical = float(change[self._is_clear].abs().median())  # NaN if every change is faint
        self._is_large = typical >= SMALL * float(new.abs().sum() / new.count_nonzero())
        if self._is_large:
            return
        faint = Trend(rounded_change * (self._is_changed & ~self._is_clear), rounding)
        faint.limit = faint.lower_limit = max(MAX_FAINT_BIAS, rtol or 0.0)
        self._biases.append(faint)
        if math.isnan(typical):
            return
        self.values = (change.abs() + typical) * max(SHARE, rtol or 0.0) + ROUNDINGS * rounding
        clear = Trend(change * self._is_clear, self.values)
        # Equal changes to values of one size are all rounded the same way.
        clear.limit = clear.lower_limit = max(MAX_BIAS, rtol or 0.0) + clear.slope(rounding * change.sign())
        self._biases.append(clear)
        if rtol is None and atol is None:
            self._drift = drift = Trend(old, self.values)
            decay = abs(drift.slope(change))
            drift.limit = ROUNDINGS * _eps(coarsest_for(2 * decay)) + SHARE * decay
            drift.lower_limit = math.inf if narrower else drift.limit  # matrix units truncate the sum that they add to

    def errors(self, got: Tensor) -> UpdateErrors:
        if self._is_large:
            return UpdateErrors(0.0, 0.0, 0.0, 0.0, 0.0)
        errors = _finite(got) - _finite(self._want)
        bias, bias_slope = max(trend.measure(errors) for trend in self._biases)
        drift, drift_slope = self._drift.measure(errors) if self._drift else (0.0, 0.0)
        worst = 0.0 if self.values is None else float(errors.div_(self.values).abs_().max())
        return UpdateErrors(worst, bias, drift, bias_slope, drift_slope)

    def relative_errors(self, got: Tensor) -> Tensor:
        assert self.values is not None
        return (_finite(got) - _finite(self._want)).div_(self.values)

    def change(self, after: Tensor) -> Tensor:
        return widened(after) - widened(self._before)

    def is_skipped(self, got: Tensor) -> bool:
        """Whether nothing at all has changed, which shows even where each change is as small as one rounding."""
        return self._changed_count >= MIN_CHANGED and torch.equal(got, self._before.to(got.dtype))

    def lost_count(self, got: Tensor) -> int:
        """How many changes of several steps are missing or reversed, if that is more than chance.

        No rounding loses two steps, and noise would double as many changes as it undoes. Where most are clear, each
        element's own bound finds a part that is wrong.
        """
        if self._is_mostly_clear:
            return 0
        progress = (_finite(got) - _finite(self._before)) / (_finite(self._want) - _finite(self._before))
        flags = (self._is_several_steps & one for one in (True, progress <= 0, progress >= 2))
        count, lost, doubled = torch.stack([one.sum() for one in flags]).tolist()
        return int(lost) if lost > max(MIN_CHANGED, MAX_LOST * count, most_by_chance(doubled)) else 0

    def skipped_part(self, got: Tensor) -> range | None:
        """The flat positions of a stretch that kept its old values, if rounding loses too few changes to explain it."""
        if self._is_large:
            return None
        is_old = got == self._before
        is_missed = is_old & self._is_changed
        if int(is_missed.sum()) < 2:
            return None
        missed = is_missed.flatten().nonzero()[:, 0]
        stretches = (~is_old).flatten().cumsum(0)  # each element that has changed starts a new one
        numbers, counts = stretches[missed].unique_consecutive(return_counts=True)
        # A skipped tail has one place to be, so it needs less evidence than the longest stretch of all.
        for number, places in ((stretches[-1], 1), (numbers[counts.argmax()], self._changed_count)):
            inside = missed[stretches[missed] == number]
            outside = self._is_one_step.flatten() & ~((stretches == number) & is_old.flatten())
            rate = (int((is_missed.flatten() & outside).sum()) + 1) / (int(outside.sum()) + 2)
            if places * rate ** len(inside) < MAX_CHANCE:
                return range(int(inside[0]), int(inside[-1]) + 1)
        return None

    def is_coincidence(self, perturbed: Tensor | None, scaled: Callable[[float], Tensor | None]) -> bool:
        """Whether the reference's result only happens to lie near its input, as a norm's or a soft cap's may.

        `perturbed` is its result one rounding away, and `scaled` gives its result on a multiple of that input.
        """
        want = _finite(self._want)
        change = want - _finite(self._before)
        if perturbed is not None and ((_finite(perturbed) - want) / change)[self._is_clear].abs().median() > UNSTABLE:
            return True
        larger, smaller = (self._scaled_change(scaled(factor), factor) for factor in (LARGER, SMALLER))
        if larger is not None and larger.abs().sum() > MAX_GROWTH * LARGER * change.abs().sum():
            return True
        return smaller is not None and bool((smaller / change)[self._is_changed].clamp(-1, 1).mean() < MIN_KEPT)

    def _scaled_change(self, after: Tensor | None, factor: float) -> Tensor | None:
        return None if after is None else _finite(widened(after) - widened(self._before * factor))


def _eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps


def _finite(tensor: Tensor) -> Tensor:
    """The output's own bound sees to NaN and infinity."""
    return widened(tensor).nan_to_num(0.0, 0.0, 0.0)
