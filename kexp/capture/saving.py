"""Copies one launch from the program's live arguments into the capture's folder."""

import inspect
import sys
import sysconfig
import time
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, product
from operator import mul
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from kexp.backends.triton.accesses import accesses_of
from kexp.backends.triton.hook import KernelCall, LaunchHook
from kexp.backends.triton.kernels import Arguments, KernelName, fits_a_table, key_value
from kexp.capture import STARTUP, memory
from kexp.capture.arguments import Encoder, target_of, tensors_of
from kexp.capture.memory import BlockCopy, Bytes, in_threads, used_pages
from kexp.capture.script import inputs_of
from kexp.capture.selection import Signature
from kexp.capture.spaces import derive_knobs
from kexp.capture.store import CaptureFolder, Launch, Launches, NotReplayableError, bytes_in
from kexp.core.point import Config, Point, point

# The values that a user's space may give a knob that the grid follows: for one or two knobs, and for three.
PROBES = {
    1: sorted({*range(1, 17), *(2**power for power in range(17))}),
    2: [2**power for power in range(15)],
    3: [2**power for power in range(10)],
}
HIGH_ADDRESS = 2**32  # no index is this large, and no GPU's memory lies lower
ADDRESS_SAMPLE = 2**16
MAX_LENGTHS = 2**16  # a tensor of integers with more elements than this is no list of lengths
OTHER_LENGTHS = 4  # the factor by which lengths must differ for a later launch to replace an earlier one
MIN_CACHE_PAGES = 16  # a cache is never cut shorter than this
CUT = 4  # nor unless it becomes this many times smaller

Result = TypeVar("Result")


class Copy:
    """A launch's arguments, with its memory on the host as it was before the launch, and then after it."""

    def __init__(self, hook: LaunchHook, name: KernelName | None, call: KernelCall, store: CaptureFolder) -> None:
        if name is None or (name.script and not name.script.is_file()):
            raise NotReplayableError("no module's file has the kernel by name, so another process cannot find it")
        configs = list(hook.allowed(call)) or [Point()]
        if odd := [knob for config in configs for knob, value in config.items() if not fits_a_table(value)]:
            raise NotReplayableError(f"a table cannot hold its configs' {odd[0]}")
        self._hook, self._name, self._store, self._positional = hook, name, store, len(call.args)
        self._knobs = derive_knobs(hook, call)
        self._grids = _grids(hook, call.arguments, configs)
        self._given = {key: value for key, value in call.arguments.items() if key not in ("grid", "warmup")}
        _out_of_sight(self._copy_arguments)

    def _copy_arguments(self) -> None:
        encoder = Encoder()
        self._arguments = {key: encoder.encode(value) for key, value in self._given.items()}
        if holder := _holding_addresses(self._given, self._hook.function):
            raise NotReplayableError(f"{holder} holds raw pointers, which mean nothing in another process")
        self._modules, self._largest = [self._name, *encoder.names], _largest_integers(self._hook, self._given)
        self._views: dict[str, list[tuple[str, Tensor]]] = {number: [] for number in encoder.blocks}
        """Each block's tensors, with the names of their arguments."""
        for name, value in self._given.items():
            for view in tensors_of(value):
                self._views[encoder.block_of(view)].append((name, view))
        used = {number: used_pages(block) for number, block in encoder.blocks.items()}
        self._check_room(sum(min(len(used[n]) * memory.PAGE_BYTES, len(block)) for n, block in encoder.blocks.items()))
        self._blocks = {number: BlockCopy(block, used[number]) for number, block in encoder.blocks.items()}

    def add_results(self) -> None:
        """Copies what the launch has changed, once it has run."""
        tuner = self._hook.autotuner
        self._config = point(tuner.best_config.all_kwargs() if tuner else {})
        _out_of_sight(self._copy_results)

    def _copy_results(self) -> None:
        for block in self._blocks.values():
            block.add_result()
        views = [(self._blocks[number], *named) for number, own in self._views.items() for named in own]
        is_idle = not any(_has_new_values(block, view.dtype) for block, _, view in views)
        self._blanks = list(dict.fromkeys(name for _, name, view in views if is_idle or _is_blank(view)))
        has_indices = any(view.dtype in (torch.int32, torch.int64) for _, _, view in views)
        for number, own in self._views.items():
            if has_indices:
                self._cut_cache(number)
            if {name for name, _ in own} <= accesses_of(self._hook.function).outputs:
                self._blocks[number].forget_before(min(view.itemsize for _, view in own))

    def _cut_cache(self, number: str) -> None:
        """Drops the end of a paged cache that is nearly all zeros, since a check holds several copies of each block.

        A server's cache fills the GPU, and its first requests take the first slots. Twice the used part is kept.
        """
        block, names = self._blocks[number], {name for name, _ in self._views[number]}
        size = max(2 * block.used_bytes, MIN_CACHE_PAGES * memory.PAGE_BYTES)
        if CUT * size > block.nbytes or not all(isinstance(self._given[name], Tensor) for name in names):
            return
        shapes = {name: _shape_within(self._given[name], size, self._largest.values()) for name in names}
        lengths = {*self._grids[0][1], *(value for value in self._given.values() if type(value) is int)} - {1}
        # A launch that is told a tensor's length goes over all of it, as over a gradient whose last rows are padding.
        if all(shapes.values()) and all(lengths.isdisjoint(accumulate(self._given[n].shape, mul)) for n in names):
            block.nbytes = size
            for name, shape in shapes.items():
                self._arguments[name] |= {"shape": shape, "whole_shape": self._arguments[name]["shape"]}

    def improves_on(self, saved: Launch) -> bool:
        """Whether it proves more than the saved launch, or as much on lengths that the program has gone on to."""
        if len(self._blanks) == len(saved.blanks):
            return _has_other_lengths(self._largest, saved)
        return len(self._blanks) < len(saved.blanks)

    def new_pages(self) -> dict[str, Bytes]:
        """Returns the pages that the folder lacks. The caller holds its lock."""
        pages = {name: data for block in self._blocks.values() for name, data in block.pages().items()}
        return {name: data for name, data in pages.items() if not (self._store.pages / name).exists()}

    def save(self, signature: Signature, record: Launches, replaced: Launch | None) -> Launch:
        """Writes the pages, and puts the launch into the record, in the place of any that it replaces."""
        pages = self.new_pages()
        self._check_room(sum(map(len, pages.values())), bytes_in(self._store.folder))
        in_threads(lambda name: self._store.write_page(name, pages[name].data), pages)
        on_host = [number for number, block in self._blocks.items() if block.live.is_cpu]
        launch = Launch(
            id=uuid.uuid4().hex[:8],
            **signature._asdict(),
            arguments=self._arguments,
            config=dict(self._config),
            grids=self._grids,
            host_blocks=on_host if len(on_host) < len(self._blocks) else [],
            blocks={number: block.saved() for number, block in self._blocks.items()},
            positional=self._positional,
            blanks=self._blanks,
            largest=self._largest,
            stored=sorted(accesses_of(self._hook.function).stored),
            saved=time.time(),
            knobs=self._knobs,
        )
        ids = [one.id for one in record.launches]
        number = ids.index(replaced.id) if replaced else len(ids)
        record.launches[number : number + 1] = [launch]
        record.target, record.scratch = target_of(self._name), record.scratch or self._scratch()
        record.scripts = list(dict.fromkeys([*record.scripts, *(str(n.script) for n in self._modules if n.script)]))
        record.python_path = list(dict.fromkeys([*record.python_path, *_own_path()]))
        if self._name.script:
            record.argv, record.environ = inputs_of(self._name.script, self._name.attribute)
        return launch

    def _scratch(self) -> list[str]:
        restored = {name: self._arguments.get(name) for name in getattr(self._hook.autotuner, "restore_value", ())}
        own = {
            name: tensor["block"] for name, tensor in restored.items() if isinstance(tensor, dict) and "block" in tensor
        }
        changed = {number for number, block in self._blocks.items() if block.changed}
        return list(own) if changed - {*own.values()} else []

    def _check_room(self, size: int, used: int = 0) -> None:
        if used + size > self._store.limits.gib * 2**30:
            limit = f"--max-gib {self._store.limits.gib:g}"
            raise NotReplayableError(f"its {size / 2**20:,.1f} MiB of tensors would take the folder past {limit}")


def may_improve_on(saved: Launch, hook: LaunchHook, call: KernelCall) -> bool:
    """Whether this launch has values where the saved one had only zeros, or has other lengths."""
    views = [view for name in saved.blanks for view in tensors_of(call.arguments.get(name))]
    return _out_of_sight(
        lambda: not all(map(_is_blank, views)) or _has_other_lengths(_largest_integers(hook, call.arguments), saved)
    )


def _out_of_sight(work: Callable[[], Result]) -> Result:
    return in_threads(lambda _: work(), [None])[0]


def _largest_integers(hook: LaunchHook, arguments: Arguments) -> dict[str, int]:
    loaded = accesses_of(hook.function).loaded
    tensors = {name: value for name, value in arguments.items() if name in loaded and isinstance(value, Tensor)}
    small = {name: one for name, one in tensors.items() if 0 < one.numel() <= MAX_LENGTHS}
    return {name: max(int(one.max()), 1) for name, one in small.items() if one.dtype in (torch.int32, torch.int64)}


def _has_other_lengths(largest: Mapping[str, int], saved: Launch) -> bool:
    pairs = ((largest[name], saved.largest[name]) for name in largest.keys() & saved.largest.keys())
    return any(max(pair) >= OTHER_LENGTHS * min(pair) for pair in pairs)


def _shape_within(view: Tensor, nbytes: int, indices: Collection[int]) -> list[int] | None:
    """Returns the view's shape with only the slots that lie in the first bytes of its block, if several do.

    It is None if one of the indices may name a slot beyond those.
    """
    shape, strides = list(view.shape), view.stride()
    if not view.numel() or not shape:
        return None
    outer = max(range(len(shape)), key=lambda dim: (shape[dim] > 1, strides[dim]))
    last = view.storage_offset() + sum((shape[dim] - 1) * strides[dim] for dim in range(len(shape)) if dim != outer)
    slots = (nbytes // view.itemsize - 1 - last) // max(strides[outer], 1) + 1
    if slots < CUT or any(slots <= index <= shape[outer] for index in indices):
        return None
    shape[outer] = min(shape[outer], slots)
    return shape


def _is_blank(view: Tensor) -> bool:
    return view.is_floating_point() and view.numel() > 0 and not _comparable(view).any()


def _has_new_values(block: BlockCopy, dtype: torch.dtype) -> bool:
    """Whether the launch has written anything but zeros into the block."""
    for is_changed, after in block.changes(dtype.itemsize):
        new = _comparable(torch.from_numpy(after).view(dtype))
        if (torch.from_numpy(is_changed) & (new != 0) & (new == new)).any():
            return True
    return False


def _comparable(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor  # torch has few operations on 8-bit floats


def _grids(hook: LaunchHook, arguments: Arguments, configs: Sequence[Config]) -> list[tuple[dict[str, Any], list[int]]]:
    """Returns each set of values of the knobs that the grid follows, with the grid. The first config's comes first.

    A grid is a closure over the program's variables, so only its answers can be saved.
    """
    if not callable(grid := arguments["grid"]):
        return [({}, list(map(int, grid)))]
    knobs = {*hook.constants, *(name for config in configs for name in config)}
    found: dict[Point, list[int]] = {}

    def evaluate(config: Mapping[str, Any]) -> None:
        sizes, read = hook.grid_of({**arguments, **config})
        found[Point({name: key_value(read[name]) for name in sorted(read.keys() & knobs)})] = list(map(int, sizes))

    evaluate(configs[0])
    followed = [name for name, value in next(iter(found)).items() if type(value) is int]
    probes = product(PROBES.get(len(followed), ()), repeat=len(followed))
    for config in (*configs[1:], *(configs[0] | dict(zip(followed, probe, strict=True)) for probe in probes)):
        with suppress(Exception):  # a trial of that config will say that it has no grid
            evaluate(config)
    evaluate(configs[0])  # some closures also set a descriptor's block
    return [(dict(values), sizes) for values, sizes in found.items()]


def _holding_addresses(arguments: Arguments, function: Any) -> str | None:
    """Finds an argument with a value that lies in this process's memory. CUDA maps the GPU's there too."""
    least = 2**16 if "pointer_type" in inspect.getsource(function) else HIGH_ADDRESS
    spans = (line.partition(" ")[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
    edges = torch.tensor([min(int(edge, 16), 2**63 - 1) for span in spans for edge in span])
    for name, value in arguments.items():
        numbers = [n for n in (value if isinstance(value, tuple) else [value]) if type(n) is int and 0 < n < 2**63]
        wide = (one for one in tensors_of(value) if one.dtype in (torch.int64, torch.uint64))
        for values in (torch.tensor(numbers, dtype=torch.int64), *(one.flatten()[:ADDRESS_SAMPLE] for one in wide)):
            values = values.cpu().view(torch.int64).contiguous()
            if ((values >= least) & (torch.searchsorted(edges, values, right=True) % 2 == 1)).any():
                return name
    return None


def _own_path() -> list[str]:
    """Lists the folders from which the program imports, beside Python's own and the installed packages."""
    installed = [str(STARTUP), *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))]
    folders = (Path(entry).absolute() for entry in sys.path)
    return [str(one) for one in folders if one.is_dir() and not any(map(one.is_relative_to, installed))]
