"""The GPUs that a CUDA program started from here would see, found through NVML so that no context is made."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from kexp.hardware.amd import amd_cards


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    pci_id: str
    """device:vendor, in hex."""
    capability: int
    total_bytes: int
    free_bytes: int
    vendor: str = "nvidia"
    clock_mhz: int | None = None
    sms: int | None = None


def visible_gpus() -> list[Gpu]:
    """The GPUs in the order of CUDA_VISIBLE_DEVICES. With no driver there are none."""
    with nvml_session() as nvml:
        gpus = list(_readable(nvml)) if nvml else []
    if not gpus:
        return [Gpu(**card) for card in amd_cards()]
    listing = os.environ.get("CUDA_VISIBLE_DEVICES")
    return gpus if listing is None else list(_listed(gpus, listing))


def used_bytes(uuids: Sequence[str]) -> list[int]:
    return [gpu.total_bytes - gpu.free_bytes for gpu in visible_gpus() if gpu.uuid in uuids] if uuids else []


@cache
def driver_version() -> str | None:
    with nvml_session() as nvml:
        return str(nvml.nvmlSystemGetDriverVersion()) if nvml else None


def _listed(gpus: list[Gpu], listing: str) -> Iterator[Gpu]:
    """CUDA's rule: indices or the starts of UUIDs, up to the first entry that names no one device."""
    for entry in map(str.strip, listing.split(",")):
        named = [gpu for gpu in gpus if entry == str(gpu.index) or (entry[:4] == "GPU-" and gpu.uuid.startswith(entry))]
        if len(named) != 1:
            return
        yield named[0]


def _readable(nvml: Any) -> Iterator[Gpu]:
    for index in range(nvml.nvmlDeviceGetCount()):
        # A card that has fallen off the bus, or that is another job's, is not here for CUDA either.
        with suppress(nvml.NVMLError):
            yield _read(nvml, index)


def _read(nvml: Any, index: int) -> Gpu:
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    device, vendor = divmod(nvml.nvmlDeviceGetPciInfo(handle).pciDeviceId, 2**16)
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = memory.total, memory.free
    except nvml.NVMLError:  # a card that shares the host's memory has no figure of its own
        total = free = 0
    uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
    capability, clock, sms = 10 * major + minor, None, None
    with suppress(nvml.NVMLError):
        clock = nvml.nvmlDeviceGetMaxClockInfo(handle, nvml.NVML_CLOCK_SM)
    with suppress(nvml.NVMLError):  # NVML counts FP32 cores, of which an SM has 64 up to the A100, and 128 since
        sms = nvml.nvmlDeviceGetNumGpuCores(handle) // (64 if capability <= 80 else 128)
    return Gpu(index, uuid, name, f"{device:04x}:{vendor:04x}", capability, total, free, clock_mhz=clock, sms=sms)


@contextmanager
def nvml_session() -> Iterator[Any]:
    import pynvml  # as slow to import as the rest of a table lookup

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield None
        return
    try:
        yield pynvml
    finally:
        pynvml.nvmlShutdown()
