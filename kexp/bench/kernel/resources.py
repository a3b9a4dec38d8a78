"""What a config's kernels take of a multiprocessor, which often says why it is slow."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from triton.runtime.jit import JITFunction

from kexp.core.trial import Resources

# NVIDIA's allocation units, the same on every card that Triton supports.
WARP = 32
REGISTER_UNIT = 8  # for each thread
REGISTER_FILES = 4  # a warp's registers lie in one of them
SHARED_UNIT = 128
SHARED_RESERVE = 1024  # for each block
MAX_BLOCKS = 32


class Multiprocessor(NamedTuple):
    warps: int
    registers: int
    shared_bytes: int

    def occupancy(self, warps: int, registers: int, shared_bytes: int) -> float:
        """The share of its warps that blocks of this size can keep resident."""
        warp_registers = _rounded_up(max(registers, 1), REGISTER_UNIT) * WARP
        blocks = min(
            MAX_BLOCKS,
            self.warps // warps,
            self.registers // REGISTER_FILES // warp_registers * REGISTER_FILES // warps,
            self.shared_bytes // _rounded_up(shared_bytes + SHARED_RESERVE, SHARED_UNIT),
        )
        return round(blocks * warps / self.warps, 4)


@contextmanager
def watching_launches() -> Iterator[list[Any]]:
    """The list gets each compiled Triton kernel that is launched meanwhile."""
    launch, kernels = JITFunction.run, []

    def watched(*args: Any, **kwargs: Any) -> Any:
        kernels.append(kernel := launch(*args, **kwargs))
        return kernel

    JITFunction.run = watched
    try:
        yield kernels
    finally:
        JITFunction.run = launch


def heaviest(kernels: list[Any]) -> Resources | None:
    """That of the kernel that spills most, or else takes the most shared memory, or else the most registers."""
    loaded = [kernel for kernel in kernels if getattr(kernel, "n_regs", None) is not None]
    if not loaded:
        return None
    kernel = max(loaded, key=lambda kernel: (kernel.n_spills, kernel.metadata.shared, kernel.n_regs))
    unit, shared_bytes = _multiprocessor(), kernel.metadata.shared
    occupancy = unit and unit.occupancy(kernel.metadata.num_warps, kernel.n_regs, shared_bytes)
    return Resources(kernel.n_regs, kernel.n_spills, shared_bytes, occupancy)


@cache
def _multiprocessor() -> Multiprocessor | None:
    """AMD's cards allocate by other rules."""
    if torch.version.hip:
        return None
    card: Any = torch.cuda.get_device_properties(0)  # torch's stubs lack the registers
    warps = card.max_threads_per_multi_processor // WARP
    return Multiprocessor(warps, card.regs_per_multiprocessor, card.shared_memory_per_multiprocessor)


def _rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
