"""Ties in a discrete result: a value on a rounding boundary, or equal keys in a top-k, may go either way.

A difference from the reference passes only with evidence for that very element: it picks an equal key, or the reference
itself gives it once its inputs are moved by a few roundings.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kexp.bench.kernel.bounds import STANDARD_ERRORS
from kexp.bench.kernel.tensors import is_inexact, widened

FEW = 8  # so many elements may be tied, even though the first perturbation moves none
MORE_THAN_MOVED = 3  # a perturbation moves about one tied element in three
MAX_FLOAT_SHARE = 0.05  # of a floating-point output; more than this that jump is bad conditioning, and no tie
PATIENCE = 32  # perturbations within which half of the open differences must be explained
MAX_PERTURBATIONS = 4 * PATIENCE
SORTS = ("sort", "argsort", "topk", "argmax", "argmin", "max", "min")
SORT_PARAMETERS = {
    "sort": ("keys", "dim", "descending"),
    "argsort": ("keys", "dim", "descending"),
    "topk": ("keys", "k", "dim", "largest"),
}
# A few roundings of bf16 move an 8-bit integer by up to MAX_STEPS, so every large one has evidence of a tie.
MIN_LARGEST, MAX_STEPS = 64, 4
MAX_SLOPE = 0.8 * torch.finfo(torch.bfloat16).eps  # a scale and its reciprocal, both rounded, are off by less
MAX_SHIFT = 0.4  # of a step: truncation loses half of one


class Sorted(TorchFunctionMode):
    """While it is active, it copies the keys of each sort or top-k that leaves the order of equal ones open."""

    def __init__(self) -> None:
        super().__init__()
        self.keys: list[Tensor] = []
        self.has_stable_sort = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in SORTS and args and isinstance(args[0], Tensor):
            if kwargs.get("stable"):
                self.has_stable_sort = True
            else:
                self.keys.append(args[0].detach().clone())
        return func(*args, **kwargs)


class TiesInOrder(TorchFunctionMode):
    """While it is active, each sort or top-k that is not stable puts the first of equal keys ahead, or the last."""

    def __init__(self, last_first: bool) -> None:
        super().__init__()
        self._last_first = last_first

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        if name not in SORT_PARAMETERS or kwargs.get("stable") or not args:
            return result
        given = dict(zip(SORT_PARAMETERS[name], args, strict=False)) | dict(kwargs)
        keys, dim = given["keys"], given.get("dim", -1)
        descending = given.get("descending", name == "topk" and given.get("largest", True))
        if self._last_first:
            order = keys.shape[dim] - 1 - keys.flip(dim).argsort(dim=dim, descending=descending, stable=True)
        else:
            order = keys.argsort(dim=dim, descending=descending, stable=True)
        order = order.narrow(dim, 0, given.get("k", keys.shape[dim]))
        return order if name == "argsort" else type(result)((keys.gather(dim, order), order))


class Ties:
    """The other right values that one output's elements are known to have. Floats count as equal within `slack`."""

    def __init__(self, want: Tensor, slack: Tensor | None, inputs: Sequence[Tensor]) -> None:
        self._want = self._other = widened(want)
        self._slack, self._inputs = slack, inputs
        self._distinct_along: int | None = None
        """The dimension along which the reference never repeats a value, as a top-k never repeats an index."""

    def resolved(self, got: Tensor) -> Tensor:
        """The result, with each known tie broken as the reference breaks it."""
        if self._is_biased(got) or (self._distinct_along is not None and _has_repeats(got, self._distinct_along)):
            return got
        return got.where(self._differs(got, self._other) | (self._other == self._want), self._want.to(got.dtype))

    def learn(
        self,
        got: Tensor,
        sorted_keys: Callable[[], Sorted],
        reordered: Iterable[Tensor | None],
        perturbed: Iterable[Tensor | None],
    ) -> None:
        """Looks for the ties that would explain this result. Each of the other results costs a reference call."""
        unexplained = self._differs(got, self._want) & self._differs(got, self._other)
        if not unexplained.any() or got.isnan().any() or self._is_biased(got):
            return
        if self._slack is None and (dim := self._dim_of_ties(got, sorted_keys)) is not None:
            self._other = got.where(unexplained, self._other)
            self._distinct_along = dim if dim < got.ndim else None
        elif any(
            other is not None and not self._differs(got, widened(other).to(got.device)).any() for other in reordered
        ):
            self._other = got.where(unexplained, self._other)
        elif self._slack is None or int(unexplained.sum()) <= max(1, MAX_FLOAT_SHARE * got.numel()):
            self._learn_by_perturbing(got, unexplained, perturbed)

    def _dim_of_ties(self, got: Tensor, sorted_keys: Callable[[], Sorted]) -> int | None:
        """Looks for equal keys among those that the reference sorts, and then among the inputs."""
        if is_inexact(got) or is_inexact(self._want):
            return None
        seen = sorted_keys()
        groups = [*([keys] for keys in seen.keys), () if seen.has_stable_sort else self._inputs]
        dims = (_dim_of_equal_keys(got, self._want, group) for group in groups)
        return next((dim for dim in dims if dim is not None), None)

    def _is_biased(self, got: Tensor) -> bool:
        """Whether integers quantised from bf16 have a wrong scale, or are truncated. Ties go both ways."""
        if self._slack is not None or not any(one.dtype is torch.bfloat16 for one in self._inputs):
            return False
        counts = self._want != 0
        sizes, outward = self._want[counts].abs().double(), ((got - self._want) * self._want.sign())[counts].double()
        if len(sizes) < MIN_LARGEST or sizes.max() < MIN_LARGEST or outward.abs().max() > MAX_STEPS:
            return False
        products, centred = outward * sizes, sizes - sizes.mean()
        if products.sum().abs() > MAX_SLOPE * sizes.square().sum() + STANDARD_ERRORS * products.norm():
            return True
        # Unlike a rounded scale, truncation takes as much from small values as from large ones.
        at_zero = outward.mean() - sizes.mean() * (outward @ centred) / (centred @ centred)
        return bool(torch.maximum(outward.mean(), at_zero) < -MAX_SHIFT)

    def _learn_by_perturbing(self, got: Tensor, unexplained: Tensor, perturbed: Iterable[Tensor | None]) -> None:
        left = left_before = int(unexplained.sum())
        is_distinct = self._slack is None and got.ndim > 0 and not _has_repeats(self._want, -1)
        for number, other in zip(range(1, MAX_PERTURBATIONS + 1), perturbed, strict=False):
            if other is None or other.shape != got.shape:
                break
            other = widened(other.to(got.device))
            moved = self._differs(other, self._want)
            if number == 1 and left > MORE_THAN_MOVED * int(moved.sum()) + FEW:
                break
            is_distinct = is_distinct and not _has_repeats(other, -1)
            explained = unexplained & moved & ~self._differs(got, other)
            self._other, unexplained = got.where(explained, self._other), unexplained & ~explained
            left = int(unexplained.sum())
            if not left or (number % PATIENCE == 0 and 2 * left > left_before):
                break
            if number % PATIENCE == 0:
                left_before = left
        if is_distinct:
            self._distinct_along = -1

    def _differs(self, got: Tensor, want: Tensor) -> Tensor:
        return got != want if self._slack is None else (got != want) & ~((got - want).abs() <= self._slack)


def _has_repeats(values: Tensor, dim: int) -> bool:
    return bool((values.sort(dim).values.diff(dim=dim) == 0).any())


def _dim_of_equal_keys(got: Tensor, want: Tensor, inputs: Sequence[Tensor]) -> int | None:
    """The dimension along which `want` indexes an input's largest or smallest keys, if `got` indexes equal ones.

    Where `want` has lost that dimension, as an argmax has, it is the one after its last. Perturbing would seldom pick
    one key of many equal ones, and never one of several zeros.
    """
    for keys in inputs:
        if keys.ndim not in (want.ndim, want.ndim + 1) or keys.is_complex() or keys.device != want.device:
            continue
        for dim in reversed(range(keys.ndim)):
            ours, theirs = (one if one.ndim == keys.ndim else one.unsqueeze(dim) for one in (got, want))
            if _is_top_k(theirs, keys, dim) and _indexes(ours, keys, dim) and not _has_repeats(ours, dim):
                # Another input of this shape may hold what breaks the ties.
                alike = (widened(one) for one in inputs if (one.shape, one.device) == (keys.shape, keys.device))
                if not any((one.gather(dim, ours) - one.gather(dim, theirs)).abs().gt(0).any() for one in alike):
                    return dim if keys.ndim == want.ndim else want.ndim
    return None


def _indexes(index: Tensor, keys: Tensor, dim: int) -> bool:
    fits = all(a == b or (n == dim and a <= b) for n, (a, b) in enumerate(zip(index.shape, keys.shape, strict=True)))
    return fits and bool(((index >= 0) & (index < keys.shape[dim])).all())


def _is_top_k(index: Tensor, keys: Tensor, dim: int) -> bool:
    if not _indexes(index, keys, dim) or len((keys := widened(keys.detach())).unique()) <= 2:  # a mask is no key
        return False
    chosen = keys.gather(dim, index).sort(dim).values
    extremes = (keys.topk(index.shape[dim], dim, largest).values.sort(dim).values for largest in (True, False))
    return any(torch.equal(chosen, values) for values in extremes)
