"""How far one floating-point output may lie from the reference's, and how far it does."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kexp.bench.kernel import scale as scales
from kexp.bench.kernel.outputs import widened

# About ten roundings of the 16-bit types, which a chain of two GEMMs needs in its worst of millions of elements.
# The wider types get more, since a long sum in another order differs by far more than one rounding.
TOLERANCES = {torch.bfloat16: 4e-2, torch.float16: 5e-3, torch.float32: 1e-4, torch.float64: 1e-10}
FP8_TOLERANCE = 0.25
ROUNDINGS = 0.25  # of the tolerance: what is left where large terms cancel
OVERALL = 0.2  # of an element's bound. Roundings scatter, and come to about a third of this.
BIAS = 0.2  # of the tolerance: two roundings of a constant, or a few conversions that truncate
FP16_BIAS = 1.5e-3  # a kernel on fp16 may chain products in TF32, which has as many bits and truncates
STANDARD_ERRORS = 5  # a bias must also stand this far out of the scatter
BIAS_SAMPLE = 2**17
SPARSE_ROW = 8  # a row with fewer nonzero elements says too little of its own scale


def tolerance_of(dtype: torch.dtype) -> float:
    return TOLERANCES.get(dtype.to_real(), FP8_TOLERANCE) if dtype.is_floating_point or dtype.is_complex else 0.0


class Precision(NamedTuple):
    rtol: float
    atol: float | None
    """None follows the local scale."""
    underflow: float
    """What a value may lose by being too small for its type."""
    max_bias: float | None
    """None where the user has set the bound, which is then the only rule."""

    @classmethod
    def of(cls, dtype: torch.dtype, rtol: float | None, atol: float | None, has_fp8_input: bool) -> "Precision":
        own, info = tolerance_of(dtype), torch.finfo(dtype)
        # GPUs flush the subnormal numbers of the types with a wide exponent.
        underflow = info.tiny if info.tiny < 1e-30 else info.tiny * info.eps
        # FP8 matrix units add with few bits, and truncate.
        bias = max(BIAS * own, FP16_BIAS * (dtype is torch.float16), BIAS * TOLERANCES[torch.bfloat16] * has_fp8_input)
        return cls(own if rtol is None else rtol, atol, underflow, bias if rtol is None and atol is None else None)


class Errors(NamedTuple):
    """The first three are in units of what is allowed."""

    worst: float
    overall: float = 0.0
    bias: float = 0.0
    slope: float = 0.0
    """By what share the result is too large throughout."""


class Bound:
    """`rtol * |reference| + atol` for each element, where by default `atol` is `rtol` times the local scale.

    Given `input_size`, it also allows for what is rare and costs more to work out: outlier channels, and elements that
    are zero up to a rounding of the inputs. `least` is an absolute error that always passes.
    """

    def __init__(self, want: Tensor, precision: Precision, input_size: float | None = None, least: float = 0.0) -> None:
        # Where the whole result is rounding noise, its scatter and its bias mean nothing.
        self._want, self._precision = want, precision._replace(max_bias=None) if least else precision
        own = widened(want).abs().nan_to_num_(posinf=0.0)
        if precision.atol is not None:
            self.values = own * precision.rtol + precision.atol
            return
        sizes = scales.in_rows(own)
        scale, is_unusual = scales.row_scale(sizes)
        factors = scales.narrow_columns(sizes, scale)
        if input_size is None:
            scale = scale * factors
        else:
            floor, scale = _least_scale(sizes, input_size), scale * factors * scales.wide_columns(sizes, scale)
            is_unusual |= scale < floor / scales.APART  # the error of such small elements need not be relative
            scale = torch.maximum(scale, floor)
        slack = max(least, precision.underflow if precision.rtol else 0.0)
        self.values = (own * precision.rtol).add_(scale.reshape(want.shape), alpha=precision.rtol).add_(slack)
        self._step = want.numel() // BIAS_SAMPLE | 1  # an odd step does not keep to one column
        weights = (self._sample(widened(want)) / self._sample(self.values)).nan_to_num(0.0, 0.0, 0.0).conj()
        # The errors are regressed on all the elements, on those that are neither huge nor tiny, and on a constant.
        self._weights = torch.stack(
            [weights, weights.masked_fill(self._sample(is_unusual), 0), torch.ones_like(weights)]
        )
        self._norms: list[float] = (self._weights.abs() ** 2).sum(1).tolist()

    def errors(self, got: Tensor) -> Errors:
        measured = self._measured(relative := self.relative_errors(got, careful=False))
        if not math.isfinite(measured.worst):  # equal infinities, and an exact match with no slack, give NaN
            measured = self._measured(relative.masked_fill_(got == widened(self._want), 0))
        return measured

    def relative_errors(self, got: Tensor, careful: bool = True) -> Tensor:
        """Each element's signed error, in units of its bound."""
        want = self._want if self._want.itemsize > 1 else widened(self._want)
        errors = (got - want).div_(self.values)
        return errors.masked_fill_(got == want, 0) if careful else errors

    def _measured(self, errors: Tensor) -> Errors:
        """All the figures come with one wait for the device."""
        norms = [torch.linalg.vector_norm(errors, order) for order in (math.inf, 2)]
        if (max_bias := self._precision.max_bias) is None:
            return Errors(float(norms[0]))
        products = (self._weights * self._sample(errors)).sum(1).real
        worst, norm, *sums = torch.cat([torch.stack(norms), products]).tolist()
        scatter, biases = norm / math.sqrt(errors.numel()), [(0.0, 0.0)]
        limits = (max_bias, max_bias, max_bias / self._precision.rtol / 2)  # a bound is about 2 * rtol * scale
        for number, (total, squares, limit) in enumerate(zip(sums, self._norms, limits, strict=True)):
            if squares:
                allowed = limit + STANDARD_ERRORS * scatter / math.sqrt(squares)
                biases.append((abs(total / squares) / allowed, total / squares if number < 2 else 0.0))
        # A few elements may all be unlucky, so their root mean square gets more room.
        overall = scatter / (OVERALL * (1 + 2 / math.sqrt(errors.numel())))
        return Errors(worst, overall, *max(biases))

    def _sample(self, tensor: Tensor) -> Tensor:
        return tensor.flatten()[:: self._step]


def _least_scale(sizes: Tensor, input_size: float) -> Tensor:
    """No element is held closer than a few roundings of an ordinary value, which the inputs tell from a mask."""
    means = scales.nonzero_mean(sizes)
    present = means[means > 0]
    small_row = float(present.kthvalue(len(present) // 4 + 1).values) if len(present) else 0.0
    is_sparse = (sizes != 0).sum(1, keepdim=True) < SPARSE_ROW
    return means.clamp(min=small_row).clamp(max=input_size) * torch.where(is_sparse, 1.0, ROUNDINGS)
