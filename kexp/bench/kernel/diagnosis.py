"""Says what is wrong with a refused result, and what would explain that.

A looser tolerance would hide a bug, and a dropped term can look just like rounding. So one is advised only where the
reference itself makes the same errors in TF32.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kexp.bench.kernel.bounds import STANDARD_ERRORS, Bound, Errors
from kexp.bench.kernel.tensors import is_inexact, widened
from kexp.bench.kernel.updates import Update

MIN_ELEMENTS = 64  # fewer errors may agree by chance
# A kernel also rounds values between its products, which the inputs' rounding does not show.
MIN_CORRELATION, MAX_ERROR_RATIO = 0.5, 3


def first_difference(is_right: Tensor, got: Tensor, want: Tensor, verb: str = "is") -> str:
    first = tuple(map(int, np.unravel_index(int(is_right.flatten().to(torch.uint8).argmin()), is_right.shape)))
    count = f"{int((~is_right).sum()):,} of {is_right.numel():,} elements differ"
    digits = ".6g" if is_inexact(got) and is_inexact(want) else ""
    return f"{count}; at {list(first)} it {verb} {got[first].item():{digits}}, not {want[first].item():{digits}}"


def describe(errors: Errors, allowed: Errors, bound: Bound, got: Tensor) -> str | None:
    """What is wrong with an output that has these errors, if anything."""
    if not errors.worst <= allowed.worst:  # NaN too
        problem = first_difference(bound.excess(bound.relative_errors(got)) <= allowed.worst, got, widened(bound.want))
        is_scaled = errors.bias > allowed.bias and errors.slope
        return f"{problem}, and on average it is {_too_large_or_small(errors.slope)}" if is_scaled else problem
    if errors.bias > allowed.bias:
        how = _too_large_or_small(errors.slope) if errors.slope else "shifted"
        return f"the result is off throughout: it is {how} on average, and rounding has no such bias"
    if errors.overall > allowed.overall:
        return f"the result is off throughout: its errors are {errors.overall:.1f} times what rounding explains"
    if dropped := bound.dropped_count(got):
        return f"{dropped:,} of {got.numel():,} elements are zero, though {bound.precision.grid} can hold their values"
    if part := bound.truncated_part(got):
        return f"it is rounded towards zero in {part}, where ties would go both ways"
    return None


def describe_update(update: Update, limits: Sequence[float], got: Tensor, want: Tensor) -> str | None:
    """What is wrong with this update, if anything. `limits` are for its worst error, its bias and its drift."""
    if update.is_skipped(got):
        return "the update is missing: every element still has its old value"
    errors, (worst, bias, drift) = update.errors(got), limits
    if errors.worst > worst:
        is_right = update.relative_errors(got).abs() <= worst
        return "the update is wrong: " + first_difference(
            is_right, update.change(got), update.change(want), "changes by"
        )
    if part := update.skipped_part(got):
        first, last = (list(map(int, np.unravel_index(place, got.shape))) for place in (part[0], part[-1]))
        return f"the update is missing in part: the elements from {first} to {last} still have their old values"
    if errors.bias > bias:
        how = "reversed" if errors.bias_slope < -1 else _too_large_or_small(errors.bias_slope)
        return f"the update is {how} on average"
    if lost := update.lost_count(got):
        return f"the update is missing or reversed in {lost:,} of {got.numel():,} elements"
    if errors.drift > drift:
        return f"the update is off by {errors.drift_slope:.2g} times the old value, as with a wrong weight decay"
    return None


def explain(errors: Errors, allowed: Errors, bound: Bound, got: Tensor, in_tf32: Sequence[Tensor]) -> str:
    """What would explain the errors, or nothing if that is unclear. `in_tf32` has the reference's results in TF32."""
    if math.isnan(errors.worst):
        return "NaN is what an element holds if nothing wrote it, or after an overflow"
    if bound.precision.grid:
        return "Truncation, a coarser format or dropped values would explain that"
    if any(_have_like_errors(bound, got, other) for other in in_tf32):
        return "TF32 would explain that: give tl.dot input_precision='ieee', or set check.rtol=0.005"
    if errors.bias > allowed.bias:
        return "A wrong scale, a dropped tail or padding that is not masked would explain that"
    return ""


def _have_like_errors(bound: Bound, got: Tensor, other: Tensor) -> bool:
    """Whether the errors of `got` are about as large as the other's, and follow them element by element."""
    want = widened(bound.want).real
    counts = (want != 0) & want.isfinite()
    sizes, ours, theirs = (
        one.real[counts].double() for one in (want / bound.values, *map(bound.relative_errors, (got, other)))
    )
    if len(sizes) < MIN_ELEMENTS or not all(
        ours.norm(order) <= MAX_ERROR_RATIO * theirs.norm(order) for order in (2, math.inf)
    ):
        return False
    # Truncation makes a result too small throughout, but so may a wrong scale. Only the rest is evidence.
    our_slope, their_slope = ((one @ sizes) / (sizes @ sizes) for one in (ours, theirs))
    ours, theirs = ours - sizes * our_slope, theirs - sizes * their_slope
    by_chance = STANDARD_ERRORS * (ours * sizes).norm() / (sizes @ sizes)
    if (our_slope - their_slope).abs() > (MAX_ERROR_RATIO - 1) * their_slope.abs() + by_chance:
        return False
    return bool(ours @ theirs > MIN_CORRELATION * ours.norm() * theirs.norm())


def _too_large_or_small(slope: float) -> str:
    return f"{abs(slope):.2%} too {'large' if slope > 0 else 'small'}"
