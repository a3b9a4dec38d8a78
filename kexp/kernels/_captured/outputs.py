"""Finding what a captured launch writes, and making sure that no config can pass by leaving it unwritten.

An output's memory is captured as the allocator left it, and often holds the right answer of an earlier step.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

CLOSE = 0.05  # of the largest value: atomics add in another order each time


class Outputs(NamedTuple):
    is_idle: bool
    """Whether the launch changes nothing, as a product with 1 in place does."""
    beyond_views: list[Tensor]
    """The blocks of memory that it writes outside the tensors that it was given. They must be compared too."""


def poison_outputs(views: Sequence[Tensor], launch: Callable[[], object]) -> Outputs:
    """Put NaN into each element that the launch writes without reading it."""
    blocks = {_address(view): _elements(view) for view in views if view.untyped_storage().nbytes()}
    before = {place: block.clone() for place, block in blocks.items()}
    right = _after(launch, blocks, before)
    changed = [place for place in blocks if _differs(right[place], before[place]).any()]
    # NaN in an input can become an index, so inputs are spared wherever there is any sign of the outputs.
    for place in changed or list(blocks):
        if blocks[place].is_floating_point() and blocks[place].itemsize > 1:
            captured = before[place]
            written = ~_after(launch, blocks, before | {place: torch.full_like(captured, torch.nan)})[place].isnan()
            if not written.any():
                continue
            # Beside the output lies whatever was there, and a huge value would loosen the bounds of its neighbours.
            is_junk = captured.isfinite() & (captured.abs() > right[place][written].abs().max())
            for poisoned in (captured.masked_fill(is_junk, 0), captured.clone()):
                trial = before | {place: poisoned.masked_fill_(written, torch.nan)}
                got = _after(launch, blocks, trial)
                expected = right | {place: torch.where(written, right[place], poisoned)}
                if all(_agrees(got[one], expected[one]) for one in {*changed, place}):
                    before, right, changed = trial, expected, list({*changed, place})
                    break
    _put(blocks, before)
    unseen = {place: _differs(right[place], before[place]) for place in changed}
    for view in views:
        if (mask := unseen.get(place := _address(view))) is not None and view.itemsize == blocks[place].itemsize:
            sizes = [size if stride else min(size, 1) for size, stride in zip(view.shape, view.stride(), strict=True)]
            mask.as_strided(sizes, view.stride(), view.storage_offset()).fill_(False)
    return Outputs(not changed, [blocks[place] for place in blocks if place in changed and unseen[place].any()])


def _after(
    launch: Callable[[], object], blocks: Mapping[int, Tensor], start: Mapping[int, Tensor]
) -> dict[int, Tensor]:
    _put(blocks, start)
    launch()
    return {place: block.clone() for place, block in blocks.items()}


def _put(blocks: Mapping[int, Tensor], values: Mapping[int, Tensor]) -> None:
    for place, block in blocks.items():
        block.copy_(values[place])


def _address(view: Tensor) -> int:
    return view.untyped_storage().data_ptr()


def _elements(view: Tensor) -> Tensor:
    return torch.empty(0, dtype=view.dtype, device=view.device).set_(view.untyped_storage())


def _differs(left: Tensor, right: Tensor) -> Tensor:
    """Bit by bit, so that NaN equals NaN."""
    return (left.view(torch.uint8) != right.view(torch.uint8)).view(len(left), -1).any(1)


def _agrees(got: Tensor, want: Tensor) -> bool:
    if not (differing := _differs(got, want)).any():
        return True
    if not got.is_floating_point():
        return False
    got, want = got[differing].double(), want[differing].double()
    return torch.allclose(got, want, rtol=0, atol=CLOSE * float(want.nan_to_num(0, 0, 0).abs().max()), equal_nan=True)
