"""Launches a captured kernel again, and says what its right result is: what the program computed.

An output's memory is captured as the allocator left it, and often holds the right answer of an earlier step. So what
the launch writes is poisoned first, and no config can pass by leaving it unwritten.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from kexp.backends.triton.accesses import accesses_of
from kexp.backends.triton.hook import Choice, KernelCall, LaunchHook
from kexp.backends.triton.kernels import key_value
from kexp.capture.arguments import decode, elements_of, tensors_of
from kexp.capture.store import Launch
from kexp.core.point import Config, Point, format_pairs, point

CLOSE = 0.05  # of the largest value: atomics add in another order each time
SAME_SLOT = 0.01  # slots that agree this closely hold the same share of the work, in another order of addition

Blocks = dict[int, Tensor]
"""Whole blocks of memory as vectors, by address."""


@dataclass
class _Kept:
    """What a replay keeps beside its arguments. Tensors are named by their place among the arguments' own."""

    hook: LaunchHook
    choice: Choice
    """The config that the program ran, or the first of the kernel's own if it no longer has that one."""
    regrouping: list[dict[str, Any]]
    """The knobs of the author's other configs."""
    corrections: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Where a block now comes out otherwise than in the program: as it comes out, and as the program had it."""
    outputs: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """Each output before the launch and after it, if another config may fill other slots of it."""


class Replay:
    """One launch, with its tensors on the device. `results` has the blocks that it changed in the program.

    A capture of format 1 has no results, so there the captured config is the reference.
    """

    def __init__(
        self, launch: Launch, blocks: Mapping[str, Tensor], results: Mapping[str, Tensor] | None, hook: LaunchHook
    ) -> None:
        self.arguments = {name: decode(value, blocks) for name, value in launch.arguments.items()}
        self._launch, hook.knows_positions = launch, launch.positional is not None
        allowed = hook.allowed(self._call(hook))
        captured = point(launch.config)
        choice = hook.choice(captured if captured in allowed else next(iter(allowed), captured), allowed)
        others = [config.kwargs for config in allowed.values() if config.kwargs != choice.config.kwargs]
        kept = _Kept(hook, choice, others)
        self._kept = lambda: kept  # a function is not searched for the tensors that the check compares
        in_program = None if results is None else {_address(blocks[n]): data for n, data in results.items()}
        if in_program is not None:
            self._spoil_dropped_outputs(in_program)
        self._prepare(in_program)

    @property
    def config(self) -> Config:
        return self._kept().choice.values

    def as_in_program(self) -> None:
        """Leaves the program's results in the arguments.

        The check also asks how results move when the inputs do, which only a launch can tell. So this launches, and
        then takes away whatever the kernel now does otherwise than it did in the program.
        """
        self._as_captured()
        for place, (now, then) in self._kept().corrections.items():
            block = elements_of(self._views[place])
            moved = block + (then - now) if _is_wide_float(block) else block
            block.copy_(_where(_differs(block, now), moved, then))

    def as_hooked(self) -> bool:
        """Launches with the config on trial. Returns whether it is one that may fill other slots than the program's."""
        hook = self._kept().hook
        assert hook.run is not None
        call = self._call(hook)
        hook.run(*call.args, **call.kwargs)
        return (
            self.is_faithful and bool(hook.autotuner) and hook.autotuner.best_config.kwargs in self._kept().regrouping
        )

    def with_whole_shapes(self, record: Point | None) -> Point | None:
        """Puts the program's own shape of a cache that was cut into a pin's record. Only a heuristic could tell."""
        if record is None or self._kept().hook.heuristics:
            return record
        tensors = {name: value for name, value in self._launch.arguments.items() if isinstance(value, dict)}
        whole = {name: (one["whole_shape"], one["strides"]) for name, one in tensors.items() if "whole_shape" in one}
        return point(record | {"sizes": record["sizes"] | whole})

    def regroup_partial_sums(self) -> None:
        for place, (start, expected) in self._kept().outputs.items():
            _regroup(self._views[place], start, expected)

    @property
    def _views(self) -> list[Tensor]:
        return [view for view in tensors_of(self.arguments) if view.untyped_storage().nbytes()]

    def _spoil_dropped_outputs(self, in_program: Blocks) -> None:
        """Flips the bits of each argument that an edited kernel no longer touches, though it used to store to it.

        Its memory may have held the right values before the launch, so that the program's results show no change.
        """
        accesses = accesses_of(self._kept().hook.function)
        for name in set(self._launch.stored) - accesses.stored - accesses.loaded:
            for view in tensors_of(self.arguments.get(name)):
                block = elements_of(view)
                results = _as(in_program.setdefault(_address(view), block.clone()), block)
                flipped = (~_bits(results)).flatten().view(block.dtype)
                block.copy_(_where(_covered([view], block), flipped, block))

    def _prepare(self, in_program: Blocks | None) -> None:
        views, kept = self._views, self._kept()
        places = {_address(view): place for place, view in enumerate(views)}
        blocks = {address: elements_of(views[place]) for address, place in places.items()}
        captured = {address: block.clone() for address, block in blocks.items()}
        start, expected = _poisoned(blocks, captured, self._as_captured)
        _put(blocks, start)
        if in_program is not None:
            for address, block in blocks.items():
                now, then = expected[address], _as(in_program.get(address, captured[address]), block)
                # Other threads and streams may have written beside the arguments while the launch ran.
                counts = _differs(now, start[address]) | (_covered(views, block) & _differs(then, captured[address]))
                expected[address] = then = _where(counts, then, start[address])
                if _differs(now, then).any():
                    kept.corrections[places[address]] = now, then
        self.is_faithful = all(_agrees(*pair) for pair in kept.corrections.values())
        """Whether the kernel still does what it did in the program. Only then may other configs do it otherwise."""
        changes = {address: _differs(expected[address], start[address]) for address in blocks}
        outputs = {place: view for place, view in enumerate(views) if _through(view, changes, blocks)}
        if kept.regrouping:
            kept.outputs = {n: (_seen_as(view, start), _seen_as(view, expected)) for n, view in outputs.items()}
        self.is_idle = not any(changed.any() for changed in changes.values())
        """Whether the launch changes nothing, as a product with 1 in place does."""
        self.beyond_views = [b for address, b in blocks.items() if (changes[address] & ~_covered(views, b)).any()]
        """The blocks that it writes outside the tensors that it was given. They must be compared too."""
        # Flags cannot be poisoned, so a True that is written over a True shows as no change.
        changes = {
            address: changed | (blocks[address].dtype is torch.bool)
            for address, changed in changes.items()
            if changed.any()
        }
        written = [expected[address][changed] for address, changed in changes.items()]
        zeros = {n for n, view in enumerate(views) if view.is_floating_point() and _is_zero(_seen_as(view, expected))}
        self.is_blank = all(map(_is_zero, written)) or bool(zeros & outputs.keys() and zeros - outputs.keys())
        """Whether the launch proves nothing: it writes only zeros, or an output is all zeros and so is an input."""

    def _as_captured(self) -> None:
        kept = self._kept()
        kept.hook.launch(self._call(kept.hook), kept.choice)

    def _call(self, hook: LaunchHook) -> KernelCall:
        named = {**self.arguments, "grid": self._grid, "warmup": False}
        by_position = list(takewhile(named.__contains__, hook.names[: self._launch.positional or 0]))
        return hook.call([named.pop(name) for name in by_position], named)

    def _grid(self, meta: Mapping[str, Any]) -> tuple[int, ...]:
        for knobs, grid in self._launch.grids:
            if all(key_value(meta[name]) == value for name, value in knobs.items()):
                return tuple(grid)
        asked = format_pairs({name: meta[name] for name in self._launch.grids[0][0]})
        raise LookupError(
            f"the capture has no grid for {asked}. It has those of the kernel's configs and of powers of 2."
        )


def _poisoned(blocks: Blocks, captured: Blocks, launch: Callable[[], object]) -> tuple[Blocks, Blocks]:
    """Returns the blocks with NaN wherever the launch writes without reading, and the blocks after that launch."""

    def after(start: Blocks) -> Blocks:
        _put(blocks, start)
        launch()
        return {address: block.clone() for address, block in blocks.items()}

    before, right = captured, after(captured)
    changed = [address for address in blocks if _differs(right[address], before[address]).any()]
    # NaN in an input can become an index, so inputs are spared wherever there is any sign of the outputs.
    for address in filter(lambda address: _is_wide_float(blocks[address]), changed or list(blocks)):
        old = before[address]
        written = ~after(before | {address: torch.full_like(old, torch.nan)})[address].isnan()
        if not written.any():
            continue
        # Beside the output lies whatever was there, and a huge value would loosen the bounds of its neighbours.
        is_junk = old.isfinite() & (old.abs() > right[address][written].abs().max())
        for poisoned in (old.masked_fill(is_junk, 0), old.clone()):
            trial = before | {address: poisoned.masked_fill_(written, torch.nan)}
            got, expected = after(trial), right | {address: torch.where(written, right[address], poisoned)}
            if all(_agrees(got[one], expected[one]) for one in {*changed, address}):
                before, right, changed = trial, expected, list({*changed, address})
                break
    return before, dict(right)


def _regroup(output: Tensor, start: Tensor, expected: Tensor) -> None:
    """Rewrites partial sums that fill more or fewer slots than the program's, as the program's slots.

    Only the error in their total is left for the check to judge. Anything that is not such a regrouping stays as it is.
    """
    if output.is_complex() or output.itemsize == 1 or 0 in output.stride():
        return
    got, want = (torch.where(one.ne(start) & ~(one.isnan() & start.isnan()), one, 0) for one in (output, expected))
    spans = [(_span(got, dim), _span(want, dim)) for dim in range(output.ndim)]
    slots = [dim for dim, (now, then) in enumerate(spans) if now != then]
    if not slots or any(now.start > then.start for now, then in spans):  # results that have moved are no partial sums
        return
    got, want = got.double(), want.double()
    shared, filled = (got != 0) & (want != 0), want != 0
    if (got - want)[shared].norm() <= SAME_SLOT * want[shared].norm():  # the work is not regrouped, but left undone
        return
    error, counts = (got - want).sum(slots, keepdim=True), filled.sum(slots, keepdim=True)
    is_lost = error.ne(0) & (counts == 0) if output.is_floating_point() else error.ne(0)
    if not is_lost.any():
        # Independent errors of this size in each slot would add up to the error in the total.
        share = (error / counts.clamp(min=1).sqrt()).to(output.dtype)
        output.copy_(torch.where(filled, expected + share, expected))


def _span(values: Tensor, dim: int) -> range:
    """Returns from where to where along this dimension there are values other than zero."""
    used = values.ne(0).movedim(dim, 0).reshape(values.shape[dim], -1).any(1).nonzero()
    return range(int(used.min()), int(used.max()) + 1) if len(used) else range(0)


def _put(blocks: Blocks, values: Blocks) -> None:
    for address, block in blocks.items():
        block.copy_(values[address])


def _address(view: Tensor) -> int:
    return view.untyped_storage().data_ptr()


def _as(data: Tensor, block: Tensor) -> Tensor:
    return data.view(torch.uint8)[: block.nbytes].to(block.device).view(block.dtype)


def _seen_as(view: Tensor, blocks: Blocks) -> Tensor:
    """Returns the same view of another copy of its block."""
    twin = torch.empty(0, dtype=view.dtype, device=view.device)
    return twin.set_(blocks[_address(view)].untyped_storage(), view.storage_offset(), view.shape, view.stride())


def _flags_of(view: Tensor, flags: Tensor) -> Tensor:
    sizes = [size if stride else min(size, 1) for size, stride in zip(view.shape, view.stride(), strict=True)]
    return flags.as_strided(sizes, view.stride(), view.storage_offset())


def _covered(views: Sequence[Tensor], block: Tensor) -> Tensor:
    """Flags the block's elements that lie in one of these views."""
    flags = torch.zeros_like(block, dtype=torch.bool)
    for view in views:
        if _address(view) == _address(block) and view.itemsize == block.itemsize:
            _flags_of(view, flags).fill_(True)
    return flags


def _through(view: Tensor, changes: Blocks, blocks: Blocks) -> bool:
    """Whether any of the changes lies in this view."""
    address = _address(view)
    return view.itemsize == blocks[address].itemsize and bool(_flags_of(view, changes[address]).any())


def _is_wide_float(block: Tensor) -> bool:
    return block.is_floating_point() and block.itemsize > 1


def _is_zero(values: Tensor) -> bool:
    return not (values.view(torch.uint8) if values.itemsize == 1 else values).any()


def _bits(block: Tensor) -> Tensor:
    return block.view(torch.uint8).view(len(block), -1)


def _where(flags: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return torch.where(flags[:, None], _bits(first), _bits(second)).flatten().view(first.dtype)


def _differs(left: Tensor, right: Tensor) -> Tensor:
    """Compares bit by bit, so that NaN equals NaN."""
    return (_bits(left) != _bits(right)).any(1)


def _agrees(got: Tensor, want: Tensor) -> bool:
    if not (differing := _differs(got, want)).any():
        return True
    if not got.is_floating_point():
        return False
    got, want = got[differing].double(), want[differing].double()
    return torch.allclose(got, want, rtol=0, atol=CLOSE * float(want.nan_to_num(0, 0, 0).abs().max()), equal_nan=True)
