"""Any Triton kernel, launched as `kexp capture` saw a program launch it. A case is one of the saved launches.

The reference is the same launch with the config that the program ran. So a right config is one that agrees with that.
"""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import triton
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from kexp.core.errors import InputError, suggest
from kexp.core.launches import Launch, Launches
from kexp.core.point import Point, format_pairs, point
from kexp.core.protocols import CaseFacts
from kexp.kernels._captured.arguments import decode, tensors_of
from kexp.kernels._captured.outputs import poison_outputs
from kexp.kernels._captured.script import Script
from kexp.tables.steering import Steering, key_value

KEXP = {"strict": True, "capture": True}


class Replay:
    """One launch, with its tensors on the device."""

    def __init__(self, launch: Launch, blocks: Mapping[str, Tensor], steering: Steering) -> None:
        self._launch, self._steering = launch, lambda: steering  # as a function, it is not searched for tensors
        self.arguments = {name: decode(value, blocks) for name, value in launch.arguments.items()}
        self.is_idle, self.beyond_views = poison_outputs(list(tensors_of(self.arguments)), self.as_captured)

    def as_captured(self) -> None:
        self._steering().launch(point(self._launch.config), self._arguments)

    def as_steered(self) -> None:
        run = self._steering().run
        assert run is not None
        run(**self._arguments)

    @property
    def _arguments(self) -> dict[str, Any]:
        return {**self.arguments, "grid": self._grid, "warmup": False}

    def _grid(self, meta: Mapping[str, Any]) -> tuple[int, ...]:
        for knobs, grid in self._launch.grids:
            if all(key_value(meta[name]) == value for name, value in knobs.items()):
                return tuple(grid)
        asked = format_pairs({name: meta[name] for name in self._launch.grids[0][0]})
        raise LookupError(
            f"the capture has no grid for {asked}. It has those of the kernel's configs and of powers of 2."
        )


def load(python_path: Sequence[str] = (), scripts: Sequence[str] = ()) -> None:
    """Make the program's own modules importable."""
    sys.path += [folder for folder in python_path if folder not in sys.path]
    sys.modules.update({path.name: Script(path) for path in map(Path, scripts)})
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))  # for descriptors


def inputs(device: str, launch: int, launches_file: str, steering: Steering) -> tuple[Replay]:
    record = Launches.read(path := Path(launches_file))
    saved = _saved(record, launch, launches_file)
    if strange := [name for name in record.argument_names if name not in steering.names]:
        raise InputError(f"the kernel no longer takes {strange[0]}, as it did in {path}. Capture the program again.")
    tensors = path.with_name(Path(saved.tensors).name)
    try:
        blocks = load_file(tensors)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read the tensors in {tensors} ({error}). Capture the program again.") from None
    for name, block in blocks.items():
        stays = name in saved.host_blocks and device != "cpu"
        blocks[name] = block.pin_memory() if stays else block.to(device, copy=True)
    return (Replay(saved, blocks, steering),)


def reference(replay: Replay) -> float | None:
    replay.as_captured()
    return 0.0 if replay.is_idle else None


def run(replay: Replay) -> float | None:
    replay.as_steered()
    return 0.0 if replay.is_idle else None


def roles(replay: Replay, scratch: Sequence[str] = ()) -> list[tuple[Tensor, str, bool]]:
    """Each tensor, with its argument's name and whether that is scratch."""
    if strange := [name for name in scratch if name not in replay.arguments]:
        raise InputError(
            f"kernel.scratch: there is no argument '{strange[0]}'. {suggest(strange[0], replay.arguments)}"
        )
    return [(one, name, name in scratch) for name, value in replay.arguments.items() for one in tensors_of(value)]


def survey(replay: Replay, found: CaseFacts, has_space: bool, launch: int, launches_file: str) -> CaseFacts:
    """The facts of a case, with the key and the config that the program had."""
    record = Launches.read(Path(launches_file))
    saved, others = _saved(record, launch, launches_file), record.launches
    key = point({axis: saved.key.get(axis) for axis in dict.fromkeys(axis for one in others for axis in one.key)})
    default = point(saved.config) or found.default or Point()
    if replay.is_idle and has_space:
        raise InputError(
            f"launch {launch} changes no tensor, so no config can be checked. Take it out of cases.launch."
        )
    return CaseFacts(default, key=key, allowed=(default,) if replay.is_idle else found.allowed)


def labels(launches_file: str) -> dict[str, Any]:
    """What goes into the table's provenance."""
    saved = Launches.read(Path(launches_file))
    followed = {name for launch in saved.launches for knobs, _ in launch.grids for name in knobs}
    return {"pins": saved.name, "launches": [one.count for one in saved.launches], "grid_follows": sorted(followed)}


def _saved(record: Launches, number: object, launches_file: str) -> Launch:
    launches = record.launches
    if type(number) is not int or not 0 <= number < len(launches):
        raise InputError(f"cases.launch must be from 0 to {len(launches) - 1}, as in {launches_file}; got {number}")
    return launches[number]
