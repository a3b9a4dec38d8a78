"""The GPU as the engines' platform checks ask about it. Only a launch may ask: compiler processes have no GPU."""

import torch
import triton


def nvidia_capability() -> int:
    """0 on AMD. The interpreter passes for Hopper, so that it takes Hopper's paths."""
    if triton.knobs.runtime.interpret:
        return 90
    target = triton.runtime.driver.active.get_current_target()
    return int(target.arch) if target.backend == "cuda" else 0


def is_integrated(device: torch.device) -> bool:
    """Whether the GPU shares the host's memory, as a GB10 does."""
    return device.type == "cuda" and bool(torch.cuda.get_device_properties(device).is_integrated)


def allow_descriptors(device: torch.device) -> None:
    """A kernel that builds a tensor descriptor needs scratch memory for it."""
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
