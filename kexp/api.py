"""What a server calls: load a table, and pin a kernel to it."""

import os
import re
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, TypeVar

from kexp.core.errors import InputError
from kexp.core.point import spell
from kexp.tables.loader import has_shape, is_for_device, pick_table, read_or_fall_back
from kexp.tables.pinning import Pin
from kexp.tables.steering import Steering
from kexp.tables.table import Table

TritonKernel = TypeVar("TritonKernel")


def load_table(path: str | os.PathLike[str], *, device: str | None = None, strict: bool = False, **shape: Any) -> Table:
    """Read a kexp, vLLM, SGLang or MLA table. Given a folder, pick the one for this device and `shape`, such as `E=8`.

    A table from another GPU or Triton version warns once, and so does a lookup that falls back to the default.
    With `strict`, each raises a LookupError. `device` is a GPU's name, where it is not this machine's.
    """
    path, triton = Path(path).expanduser(), _triton_version()
    device = device or _device_name(ask_driver=strict or path.is_dir())
    table = pick_table(path, shape, device, triton, strict) if path.is_dir() else read_or_fall_back(path, strict)
    if shape and not path.is_dir() and not has_shape(table, shape):
        raise InputError(f"{path} was not tuned for {spell(shape)}")
    table.strict = strict
    tuned_on, tuned_with = table.provenance.get("device"), table.provenance.get("triton")
    if device and tuned_on and not is_for_device(table, device):
        table.complain("device", f"{table.name} was tuned on {tuned_on}, and this is {device}")
    if triton and tuned_with and str(tuned_with).partition("+")[0] != triton:
        table.complain("triton", f"{table.name} was tuned with Triton {tuned_with}, and this is {triton}")
    return table


def pin(
    kernel: TritonKernel,
    table: Table | str | os.PathLike[str],
    *,
    case: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None,
    strict: bool = False,
) -> TritonKernel:
    """Make every launch of a Triton kernel, autotuned or plain, take its config from a table. Returns the kernel.

    The table's axes are read from the launch's arguments of the same name; `case` maps the arguments to any others.
    """
    if not isinstance(table, Table):
        table = load_table(table, strict=strict)
    table.strict |= strict
    steering = Steering(kernel)
    steering.choose = Pin(steering, table, case)
    return kernel


def _device_name(ask_driver: bool) -> str | None:
    """Starting NVML costs more than all the rest of a first lookup, so it is asked only when the answer decides."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return str(torch.cuda.get_device_name())
    if not ask_driver and not torch:
        return None
    from kexp.hardware.detect import visible_gpus

    return next((gpu.name for gpu in visible_gpus()), None)


def _triton_version() -> str | None:
    """Without importing Triton."""
    if triton := sys.modules.get("triton"):
        return str(triton.__version__).partition("+")[0]
    spec = PathFinder.find_spec("triton")
    source = Path(spec.origin).read_text(encoding="utf-8") if spec and spec.origin else ""
    found = re.search(r"__version__ = ['\"]([^'\"+]+)", source)
    return found[1] if found else None
