"""One launch, from the program's live arguments to the capture's folder."""

import sys
import sysconfig
from pathlib import Path

import torch
from safetensors.torch import save_file

from kexp.capture.environment import STARTUP
from kexp.capture.grids import grids_of
from kexp.capture.pointers import holding_addresses
from kexp.capture.store import CaptureFolder
from kexp.core.launches import Launch, Launches, NotReplayableError
from kexp.core.point import Config, Point
from kexp.kernels._captured.arguments import Encoder, target_of
from kexp.tables.kernel_names import KernelName
from kexp.tables.steering import Arguments, Steering, fits_a_table


def is_in_graph() -> bool:
    """Whether a CUDA graph is being captured, during which no memory can be read."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Copy:
    """A launch's arguments, with its memory on the host as it was before the launch."""

    def __init__(self, steering: Steering, name: KernelName | None, arguments: Arguments, store: CaptureFolder) -> None:
        if name is None or (name.script and not name.script.is_file()):
            raise NotReplayableError("no module's file has the kernel by name, so another process cannot find it")
        self._name, self._store, encoder = name, store, Encoder()
        configs = steering.allowed(arguments) or (Point(),)
        for config in configs:
            if odd := [knob for knob, value in config.items() if not fits_a_table(value)]:
                raise NotReplayableError(f"a table cannot hold its configs' {odd[0]}")
        self._grids = grids_of(steering, arguments, configs)
        self.is_empty = 0 in self._grids[0][1]
        given = {key: value for key, value in arguments.items() if key not in ("grid", "warmup")}
        self._arguments = {key: encoder.encode(value) for key, value in given.items()}
        self._modules = [name, *encoder.functions]
        if holder := holding_addresses(given, steering.layers[-1].fn):
            raise NotReplayableError(f"{holder} holds raw pointers, which mean nothing in another process")
        self._size = sum(block.nbytes for block in encoder.blocks.values())
        self._check_room()
        on_host = [number for number, block in encoder.blocks.items() if block.is_cpu]
        self._host_blocks = on_host if len(on_host) < len(encoder.blocks) else []
        self._live, self._restored = encoder.blocks, list(getattr(steering.autotuner, "restore_value", ()))
        self._blocks = {number: block.to("cpu", copy=True) for number, block in encoder.blocks.items()}

    def save(self, key: Point, config: Config, folder: Path, record: Launches) -> None:
        self._check_room()
        tensors = folder / f"{len(record.launches)}.safetensors"
        folder.mkdir(exist_ok=True)
        save_file(self._blocks, tensors)
        record.launches.append(
            Launch(dict(key), self._arguments, dict(config), self._grids, tensors.name, self._host_blocks)
        )
        record.scratch = record.scratch or self._scratch()
        record.target = target_of(self._name)
        record.scripts = list(dict.fromkeys([*record.scripts, *(str(n.script) for n in self._modules if n.script)]))
        record.python_path = list(dict.fromkeys([*record.python_path, *_own_path()]))

    def _scratch(self) -> list[str]:
        """It is called after the launch."""
        tensors = {name: self._arguments.get(name) for name in self._restored}
        own = {
            name: tensor["block"] for name, tensor in tensors.items() if isinstance(tensor, dict) and "block" in tensor
        }
        others = (number for number in self._blocks if own and number not in own.values())
        return list(own) if any(not torch.equal(self._blocks[n], self._live[n].cpu()) for n in others) else []

    def _check_room(self) -> None:
        if self._size > self._store.bytes_left:
            limit = f"--max-gib {self._store.limits.gib:g}"
            raise NotReplayableError(f"its {self._size / 2**20:,.1f} MiB of tensors would take the folder past {limit}")


def _own_path() -> list[str]:
    """The folders from which the program imports, beside Python's own and the installed packages."""
    installed = [str(STARTUP), *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))]
    folders = (Path(entry).absolute() for entry in sys.path)
    return [str(one) for one in folders if one.is_dir() and not any(map(one.is_relative_to, installed))]
