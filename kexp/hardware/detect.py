"""The GPUs that a CUDA program started from here would see, found through NVML so that no context is made."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from kexp.hardware.amd import amd_cards
from kexp.hardware.cuda_order import fastest_first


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
    slices: tuple["Gpu", ...] = ()
    """The MIG slices of a card that is divided. CUDA sees those, and never the card."""


def visible_gpus() -> list[Gpu]:
    """The GPUs in the order of CUDA_VISIBLE_DEVICES. With no driver there are none."""
    with nvml_session() as nvml:
        gpus = list(_readable(nvml)) if nvml else []
    if not gpus:
        return [Gpu(**card) for card in amd_cards()]
    gpus, listing = _in_cuda_order(gpus), os.environ.get("CUDA_VISIBLE_DEVICES")
    return [gpu.slices[0] if gpu.slices else gpu for gpu in (gpus if listing is None else _listed(gpus, listing))]


def used_bytes(uuids: Sequence[str]) -> list[int]:
    return [gpu.total_bytes - gpu.free_bytes for gpu in visible_gpus() if gpu.uuid in uuids] if uuids else []


@cache
def driver_version() -> str | None:
    with nvml_session() as nvml:
        return str(nvml.nvmlSystemGetDriverVersion()) if nvml else None


def _in_cuda_order(gpus: list[Gpu]) -> list[Gpu]:
    """NVML numbers cards by their PCI address. By default CUDA does so only among cards of one kind."""
    if os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({gpu.name for gpu in gpus}) == 1:
        return gpus
    places = {uuid: place for place, uuid in enumerate(fastest_first())}
    ranked = sorted(gpus, key=lambda gpu: (places.get(gpu.uuid, len(places)), -(gpu.sms or 0) * (gpu.clock_mhz or 0)))
    return [replace(gpu, index=index) for index, gpu in enumerate(ranked)]


def _listed(gpus: list[Gpu], listing: str) -> Iterator[Gpu]:
    """CUDA's rule: indices or the starts of UUIDs, up to the first entry that names no one device."""
    devices = [device for gpu in gpus for device in (gpu, *gpu.slices)]
    for entry in map(str.strip, listing.split(",")):
        if entry.startswith(("GPU-", "MIG-")):
            named = [device for device in devices if device.uuid.startswith(entry)]
        else:
            named = [gpu for gpu in gpus if entry == str(gpu.index)]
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
    card = Gpu(index, uuid, name, f"{device:04x}:{vendor:04x}", capability, total, free, clock_mhz=clock, sms=sms)
    return replace(card, slices=tuple(_slices(nvml, handle, card)))


def _slices(nvml: Any, handle: Any, card: Gpu) -> Iterator[Gpu]:
    """Each has a name of its own, such as `NVIDIA H100 80GB HBM3 MIG 1g.10gb`, so it never passes for the card."""
    places = 0
    with suppress(nvml.NVMLError):  # most cards have no MIG
        if nvml.nvmlDeviceGetMigMode(handle)[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            places = nvml.nvmlDeviceGetMaxMigDeviceCount(handle)
    for place in range(places):
        with suppress(nvml.NVMLError):  # an empty place, or another container's slice
            own = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, place)
            memory = nvml.nvmlDeviceGetMemoryInfo(own)
            yield replace(
                card,
                uuid=nvml.nvmlDeviceGetUUID(own),
                name=nvml.nvmlDeviceGetName(own),
                total_bytes=memory.total,
                free_bytes=memory.free,
                sms=nvml.nvmlDeviceGetAttributes(own).multiprocessorCount,
            )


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
