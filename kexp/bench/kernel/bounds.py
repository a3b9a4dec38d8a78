"""Bounds the error of one floating-point output, and measures it.

An element's bound follows its local scale, which is the size of the elements around it. One that is near zero by
cancellation still has the rounding error of its neighbours, so it cannot be held to its own size. Nor can it be held to
the whole tensor's: in causal attention, rows differ a hundredfold.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kexp.bench.kernel.tensors import widened

# About ten roundings of the 16-bit types, which a chain of two GEMMs needs in its worst of millions of elements.
# The wider types get more, since a long sum in another order differs by far more than one rounding.
TOLERANCES = {torch.bfloat16: 4e-2, torch.float16: 5e-3, torch.float32: 1e-4, torch.float64: 1e-10}
FP8_ROUNDINGS = 2  # the tolerance of an FP8 result, where the user has set the other half of the bound
ROUNDINGS = 0.25  # of the tolerance: what is left where large terms cancel
OVERALL = 0.2  # of an element's bound. Roundings scatter, and come to about a third of this.
BIAS = 0.2  # of the tolerance: two roundings of a constant, or a few conversions that truncate
FP16_BIAS = 1.5e-3  # a kernel on fp16 may chain products in TF32, which has as many bits and truncates
STANDARD_ERRORS = 5  # a bias must also stand this far out of the scatter
BIAS_SAMPLE = 2**17
FLIPS = 0.1  # of an element's bound: the mean error of an FP8 result, which is that of the value before it was rounded
NEGLIGIBLE = 0.05  # of an element's bound: an FP8 value under this may become zero
MAX_INWARD = 0.3  # of FP8 values: truncation moves half of them towards zero, and a scale rounded to bf16 an eighth
STRIP = 16  # columns that are judged together
SPARSE_ROW = 8  # a row with fewer nonzero elements says too little of its own scale

MIN_ROW = 16  # fewer elements say too little of their scale
TO_RMS = 1.25  # the ratio of a normal distribution's root mean square to its mean size, which outliers move less
LARGEST = 1e30  # sizes are cut to this, so that their sums stay finite
STEP, DEPTHS = 32, 4  # a row's elements are counted under its scale divided by each power of STEP
EVIDENCE_BITS = 40  # a job has a million rows, and none of them should show a gap by chance
APART = 8  # a deeper cut that lowers the scale by less than this has only split the small elements in two
NARROW_COLUMN = 4  # a column this many times smaller than its rows is held to its own scale
SIZE_SAMPLE = 2**14


def tolerance_of(dtype: torch.dtype) -> float:
    if not dtype.is_floating_point and not dtype.is_complex:
        return 0.0
    return TOLERANCES.get(dtype.to_real()) or FP8_ROUNDINGS * torch.finfo(dtype).eps


def underflow_of(dtype: torch.dtype) -> float:
    """What a value may lose by being too small for its type. GPUs flush the subnormals of a wide exponent."""
    info = torch.finfo(dtype)
    return info.tiny if info.tiny < 1e-30 else info.tiny * info.eps


class Precision(NamedTuple):
    rtol: float
    atol: float | None
    """None follows the local scale."""
    underflow: float
    max_bias: float | None
    """None where the user has set the bound, which is then the only rule."""
    grid: torch.dtype | None = None
    """The FP8 type that the result is rounded to. The other fields then describe the value before that rounding."""

    @classmethod
    def of(cls, dtype: torch.dtype, rtol: float | None, atol: float | None, has_fp8_input: bool) -> "Precision":
        if dtype.itemsize == 1 and rtol is None and atol is None:
            return cls.of(torch.bfloat16, None, None, has_fp8_input)._replace(grid=dtype)
        own, underflow = tolerance_of(dtype), underflow_of(dtype)
        # FP8 matrix units add with few bits, and truncate.
        bias = BIAS * max(own, TOLERANCES[torch.bfloat16] if has_fp8_input else 0.0)
        if dtype is torch.float16:
            bias = max(bias, FP16_BIAS)
        return cls(own if rtol is None else rtol, atol, underflow, bias if rtol is None and atol is None else None)


class Errors(NamedTuple):
    """An output's largest error, its scatter and its bias, each in units of what is allowed."""

    worst: float
    overall: float = 0.0
    bias: float = 0.0
    slope: float = 0.0
    """By what share the result is too large throughout."""


class Bound:
    """`rtol * |reference| + atol` for each element, where by default `atol` is `rtol` times the local scale.

    Given `input_size`, it also allows for what is rare and costs more to work out: outlier channels, and elements that
    are zero up to a rounding of the inputs. `least` is an absolute error that always passes.

    An FP8 result is rounded far more coarsely than it is computed. So it may lie one step of its type further off, as a
    value near a boundary will, but on average it may be no further off than a bf16 result.
    """

    def __init__(self, want: Tensor, precision: Precision, input_size: float | None = None, least: float = 0.0) -> None:
        # Where the whole result is rounding noise, its scatter and its bias mean nothing.
        self.precision = precision._replace(max_bias=None) if least else precision
        self.want = want = self._on_grid(want)
        self._one_step: Tensor | None = None
        own = widened(want).abs().nan_to_num_(posinf=0.0)
        if precision.atol is not None:
            self.values = own * precision.rtol + precision.atol
            return
        sizes = in_rows(own)
        scale, is_unusual = row_scale(sizes)
        factors = narrow_columns(sizes, scale)
        if input_size is None:
            scale = scale * factors
        else:
            lowest, scale = _least_scale(sizes, input_size), scale * factors * wide_columns(sizes, scale)
            is_unusual |= scale < lowest / APART  # the error of such small elements need not be relative
            scale = torch.maximum(scale, lowest)
        slack = max(least, precision.underflow if precision.rtol else 0.0)
        self.values = (own * precision.rtol).add_(scale.reshape(want.shape), alpha=precision.rtol).add_(slack)
        if precision.grid:
            self._one_step = _spacing(own, precision.grid) / self.values
        self._step = want.numel() // BIAS_SAMPLE | 1  # an odd step does not keep to one column
        weights = (self._sample(widened(want)) / self._sample(self.values)).nan_to_num(0.0, 0.0, 0.0).conj()
        # The errors are regressed on all the elements, on those that are neither huge nor tiny, and on a constant.
        self._weights = torch.stack(
            [weights, weights.masked_fill(self._sample(is_unusual), 0), torch.ones_like(weights)]
        )
        self._norms: list[float] = (self._weights.abs() ** 2).sum(1).tolist()

    def errors(self, got: Tensor) -> Errors:
        measured = self._measured(self.relative_errors(got, careful=False))
        if not math.isfinite(measured.worst):  # equal infinities, and an exact match with no slack, give NaN
            measured = self._measured(self.relative_errors(got))
        return measured

    def relative_errors(self, got: Tensor, careful: bool = True) -> Tensor:
        """Each element's signed error, in units of its bound."""
        got, want = self._on_grid(got), self.want
        errors = (got - want).div_(self.values)
        return errors.masked_fill_(got == want, 0) if careful else errors

    def excess(self, relative_errors: Tensor) -> Tensor:
        """The size of each error, less the one step that an FP8 result may be off."""
        sizes = relative_errors.abs()
        return sizes if self._one_step is None else sizes.sub_(self._one_step).clamp_(min=0)

    def dropped_count(self, got: Tensor) -> int:
        """How many FP8 values have become zero, if that is more than chance: noise makes as many zeros nonzero."""
        if self.precision.grid is None or self.precision.max_bias is None:
            return 0
        least = self.values * NEGLIGIBLE + underflow_of(self.precision.grid)
        dropped, gained = (int(((a == 0) & (b.abs() > least)).sum()) for a, b in ((got, self.want), (self.want, got)))
        return dropped if dropped > most_by_chance(gained) else 0

    def truncated_part(self, got: Tensor) -> str | None:
        """Names a part of an FP8 result that errs towards zero, which the mean over the whole would hide."""
        if (grid := self.precision.grid) is None or self.precision.max_bias is None:
            return None
        sizes = in_rows(self.want.abs().nan_to_num(posinf=0.0))
        inward = (sizes - in_rows(self._on_grid(got).abs())).sign().nan_to_num()
        inward, is_counted = inward * (sizes > 0), sizes > 0
        is_top = sizes == torch.finfo(grid).max
        if _is_truncated((inward * is_top).sum(), is_top.sum()):
            return "its largest values"
        is_varied = (sizes != sizes.amax(1, keepdim=True)).sum(1) > SPARSE_ROW  # equal values all break a tie alike
        if len(rows := (_is_truncated(inward.sum(1), is_counted.sum(1)) & is_varied).nonzero()):
            return f"{len(rows):,} rows, from row {int(rows[0])}"
        strips = (torch.nn.functional.pad(one.sum(0), (0, -sizes.shape[1] % STRIP)) for one in (inward, is_counted))
        if len(columns := _is_truncated(*(one.view(-1, STRIP).sum(1) for one in strips)).nonzero() * STRIP):
            return f"some columns, from about column {int(columns[0])}"
        return None

    def _on_grid(self, tensor: Tensor) -> Tensor:
        """The tensor in a type that has arithmetic, rounded as an FP8 result is, with saturation."""
        tensor, grid = widened(tensor) if tensor.itemsize == 1 else tensor, self.precision.grid
        if grid is None:
            return tensor
        largest = torch.finfo(grid).max
        return tensor.clamp(-largest, largest).to(grid).float().where(tensor.isfinite(), tensor.float())

    def _measured(self, errors: Tensor) -> Errors:
        """Summarises the errors, with one wait for the device."""
        norms = [torch.linalg.vector_norm(errors, order) for order in (math.inf, 2)]
        if self._one_step is not None:
            norms = [self.excess(errors).max(), norms[1], torch.linalg.vector_norm(errors, 1)]
        if (max_bias := self.precision.max_bias) is None:
            return Errors(float(norms[0]))
        products = (self._weights * self._sample(errors)).sum(1).real
        figures = torch.cat([torch.stack(norms), products]).tolist()
        (worst, norm, *mean_norm), sums = figures[: len(norms)], figures[len(norms) :]
        scatter, biases = norm / math.sqrt(errors.numel()), [(0.0, 0.0)]
        limits = (max_bias, max_bias, max_bias / self.precision.rtol / 2)  # a bound is about 2 * rtol * scale
        for number, (total, squares, limit) in enumerate(zip(sums, self._norms, limits, strict=True)):
            if squares:
                allowed = limit + STANDARD_ERRORS * scatter / math.sqrt(squares)
                biases.append((abs(total / squares) / allowed, total / squares if number < 2 else 0.0))
        # A few elements may all be unlucky, so their root mean square gets more room.
        overall = scatter / (OVERALL * (1 + 2 / math.sqrt(errors.numel())))
        if mean_norm:
            overall = mean_norm[0] / (FLIPS * errors.numel() + STANDARD_ERRORS * norm)
        return Errors(worst, overall, *max(biases))

    def _sample(self, tensor: Tensor) -> Tensor:
        return tensor.flatten()[:: self._step]


def most_by_chance(opposite: int) -> float:
    """How many elements noise may move one way, if it has moved so many the other way."""
    return 2 * opposite + STANDARD_ERRORS * math.sqrt(opposite + 1)


def _is_truncated(net_inward: Tensor, count: Tensor) -> Tensor:
    return net_inward > MAX_INWARD * count + STANDARD_ERRORS * count.sqrt() / 2


def _spacing(sizes: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance from each of these values to the next larger one that the type has."""
    info = torch.finfo(dtype)
    return sizes.clamp(min=info.tiny).log2().floor().exp2() * info.eps


def _least_scale(sizes: Tensor, input_size: float) -> Tensor:
    """Returns each row's least scale, which is that of an ordinary value. The inputs' size keeps masks out of it."""
    means = nonzero_mean(sizes)
    present = means[means > 0]
    small_row = float(present.kthvalue(len(present) // 4 + 1).values) if len(present) else 0.0
    is_sparse = (sizes != 0).sum(1, keepdim=True) < SPARSE_ROW
    return means.clamp(min=small_row).clamp(max=input_size) * torch.where(is_sparse, 1.0, ROUNDINGS)


class Scale(NamedTuple):
    values: Tensor
    is_huge: Tensor
    """The entries, such as masks, that were kept out of the others' scale."""


def in_rows(sizes: Tensor) -> Tensor:
    """The magnitudes as a matrix, whose rows are the last dimension, or the last few if that is short."""
    length = 1
    for extent in reversed(sizes.shape):
        length *= extent if length < MIN_ROW else 1
    return sizes.clamp(max=LARGEST).reshape(-1, length)


def row_scale(sizes: Tensor) -> Scale:
    """Each element's scale, from the nonzero elements of its row that are of its own kind.

    A row's largest value never counts, which takes care of any constant mask. Other huge entries show as a gap: by
    cancellation, only one in STEP of the elements under some size lies STEP times lower still.
    """
    is_top = sizes == sizes.amax(1, keepdim=True)
    rest = sizes.masked_fill(is_top, 0)
    scale = level = TO_RMS * nonzero_mean(rest)
    zeros = (rest == 0).sum(1, keepdim=True)
    counts = torch.stack(
        [((rest < level / STEP**depth).sum(1, keepdim=True) - zeros) for depth in range(1, DEPTHS + 1)]
    )
    counts = counts.clamp(min=0)
    bits = math.log2(STEP) * counts[1:] - counts[:-1]  # against so many lying so low by chance
    is_huge = is_top & (is_top.sum(1, keepdim=True) > 1)
    by_row, overall = bits >= EVIDENCE_BITS, (bits.sum((1, 2)) >= EVIDENCE_BITS).tolist()
    finest = level
    for depth, (any_row, whole) in enumerate(zip(by_row.flatten(1).any(1).tolist(), overall, strict=True)):
        if any_row or whole:
            is_small = rest < level / STEP ** (depth + 2)
            small = rest * is_small
            own = TO_RMS * torch.where(by_row[depth], nonzero_mean(small), nonzero_mean(small.reshape(1, -1)))
            splits = (by_row[depth] | whole) & (own < finest / APART)
            scale = torch.where(is_small & splits, own, scale)
            is_huge |= splits & (is_top | ~is_small)
            finest = torch.where(splits, own, finest)
    return Scale(torch.where(is_huge & is_top, sizes, scale), is_huge)


def narrow_columns(sizes: Tensor, scale: Tensor) -> Tensor:
    """A factor of at most 1 for each column, which holds one that is far smaller than its rows to its own scale."""
    ratios = _ratios(sizes, scale).T
    factors = (NARROW_COLUMN * nonzero_mean(ratios)).clamp(max=1)
    return factors.masked_fill((ratios != 0).sum(1, keepdim=True) < MIN_ROW, 1).T


def wide_columns(sizes: Tensor, scale: Tensor) -> Tensor:
    """A factor of at least 1 for each element, which gives an outlier channel the slack of its own scale."""
    return row_scale(_ratios(sizes, scale).T).values.T.clamp(min=1) if len(sizes) > 1 else torch.ones_like(sizes)


def typical_size(tensor: Tensor) -> float:
    """The scale of an input's ordinary elements, from a sample. A constant may be a mask, so it counts as 1 at most."""
    steps = [max(1, round(extent / SIZE_SAMPLE ** (1 / tensor.ndim))) for extent in tensor.shape]
    sample = tensor.detach()[tuple(slice(None, None, step) for step in steps)].cpu()
    sizes = in_rows(widened(sample).abs().nan_to_num(posinf=0.0).flatten())
    ordinary = sizes.masked_fill(row_scale(sizes).is_huge, 0)
    return TO_RMS * float(nonzero_mean(ordinary)) or min(float(sizes.max()), 1.0)


def nonzero_mean(sizes: Tensor) -> Tensor:
    return sizes.sum(1, keepdim=True) / (sizes != 0).sum(1, keepdim=True).clamp(min=1)


def _ratios(sizes: Tensor, scale: Tensor) -> Tensor:
    return (sizes / scale).nan_to_num_(nan=0.0, posinf=0.0)
