"""Whether a result is the reference's, element by element."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kexp.core.errors import InputError
from kexp.core.experiment import Method

# About ten roundings of the 16-bit types, which a chain of two GEMMs needs in its worst of millions of elements.
# The wider types get more, since a long sum in another order differs by far more than one rounding.
TOLERANCES = {torch.bfloat16: 4e-2, torch.float16: 5e-3, torch.float32: 1e-4, torch.float64: 1e-10}
FP8_TOLERANCE = 0.25
OVERALL = 0.2  # roundings scatter, and come to about a third of this; a dropped tail shifts every element
SCALE_SAMPLE = 2**14
OUTLIER = 1000  # times the lower quartile


class Expected:
    """The reference's result for one case."""

    def __init__(self, result: object, inputs: Sequence[Tensor], method: Method) -> None:
        try:
            self.tensors = [tensor.clone() for tensor in _as_tensors(result)]
        except TypeError as error:
            raise InputError(f"reference() {error}") from None
        if any(_widen(tensor).isnan().any() for tensor in self.tensors):
            raise InputError("reference() returned NaN, which no result can match. Check what inputs() builds.")
        self._method = method
        # A result is no more precise than the narrowest type that it was computed from.
        self._input_tolerance = max((TOLERANCES.get(tensor.dtype, 0.0) for tensor in inputs), default=0.0)
        self._bounds: dict[tuple[int, float], Tensor] = {}
        self._strictest: dict[int, float] = {}

    def work_out_bounds(self) -> None:
        """Ahead of the first check, while the GPU is idle."""
        for index, tensor in enumerate(self.tensors):
            if _is_inexact(tensor):
                self._bound(index, 0.0)

    def mismatch(self, result: object) -> str | None:
        """What is wrong with this result, if anything."""
        try:
            tensors = _as_tensors(result)
        except TypeError as error:
            return f"run() {error}"
        if len(tensors) != len(self.tensors):
            return f"run() returned {len(tensors)} tensors, and reference() {len(self.tensors)}"
        for index, tensor in enumerate(tensors):
            if problem := self._compare(index, tensor):
                return problem if len(tensors) == 1 else f"output {index}: {problem}"
        return None

    def _compare(self, index: int, got: Tensor) -> str | None:
        want = self.tensors[index]
        if got.shape != want.shape:
            return f"the shape is {list(got.shape)}, and the reference's is {list(want.shape)}"
        dtype, got, want = got.dtype, _widen(got.to(want.device)), _widen(want)
        if not got.numel():
            return None
        if not _is_inexact(got) and not _is_inexact(want):
            return None if torch.equal(got, want) else _first_difference(got == want, got, want)
        # Once a config has been right in a wider type, a narrower one buys no slack.
        own = min(_tolerance(dtype), self._strictest.get(index, 1.0))
        errors = (got - want).abs().div_(self._bound(index, own))  # in units of what is allowed
        worst, overall = _sizes(errors)
        if not worst <= 1:  # NaN too. Equal infinities and an exact match with no slack get a second look.
            worst, overall = _sizes(errors.masked_fill_(got == want, 0))
        if not worst <= 1:
            return _first_difference(errors <= 1, got, want)
        if overall > OVERALL and self._method.rtol is None and self._method.atol is None:
            return (
                f"the result is off throughout, by {overall:.0%} of what one element may be; {OVERALL:.0%} is allowed"
            )
        self._strictest[index] = own
        return None

    def _bound(self, index: int, own_tolerance: float) -> Tensor:
        """atol + rtol * |reference|. The default atol follows the reference's own scale, whatever its units."""
        default = max(self._input_tolerance, own_tolerance, _tolerance(self.tensors[index].dtype))
        rtol = default if self._method.rtol is None else self._method.rtol
        if (index, rtol) not in self._bounds:
            size = (_widen(self.tensors[index]).abs() * 1.0).nan_to_num(posinf=0.0)
            atol = rtol * _typical(size) if self._method.atol is None else self._method.atol
            self._bounds[index, rtol] = size * rtol + atol
        return self._bounds[index, rtol]


def _sizes(errors: Tensor) -> tuple[float, float]:
    """The largest and the root mean square, with one wait for the device."""
    worst, norm = torch.stack([errors.max(), torch.linalg.vector_norm(errors)]).tolist()
    return worst, norm / errors.numel() ** 0.5


def _first_difference(right: Tensor, got: Tensor, want: Tensor) -> str:
    first = tuple(map(int, np.unravel_index(int(right.flatten().to(torch.uint8).argmin()), right.shape)))
    count = f"{int((~right).sum()):,} of {right.numel():,} elements differ"
    return f"{count}; at {list(first)} it is {got[first].item():.6g}, not {want[first].item():.6g}"


def _as_tensors(result: object) -> list[Tensor]:
    if isinstance(result, tuple | list) and result:
        return [tensor for item in result for tensor in _as_tensors(item)]
    if isinstance(result, Tensor | int | float):
        return [torch.as_tensor(result).detach()]
    raise TypeError(f"must return a tensor or a tuple of them; it returned {result!r:.60}")


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _widen(tensor: Tensor) -> Tensor:
    if not _is_inexact(tensor):
        return tensor.long()
    return tensor.float() if tensor.itemsize < 4 else tensor


def _tolerance(dtype: torch.dtype) -> float:
    if not dtype.is_floating_point and not dtype.is_complex:
        return 0.0
    return TOLERANCES.get(dtype.to_real(), FP8_TOLERANCE)


def _typical(size: Tensor) -> float:
    """The root mean square of the elements that are not zero, from a sample.

    Outliers are clipped: a few entries masked with -1e30 must not excuse an error in all the others.
    """
    sample = size.flatten()[:: size.numel() // SCALE_SAMPLE | 1]  # an odd step does not keep to one column
    values = sample.cpu().numpy().astype(np.float64)  # each kind of operation costs a GPU's first use a load
    if not (values := values[values > 0]).size:
        return 0.0
    return float(np.sqrt(np.mean(np.minimum(values, OUTLIER * np.quantile(values, 0.25)) ** 2)))
