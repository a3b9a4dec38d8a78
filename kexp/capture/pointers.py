"""Telling raw addresses from other integers. In another process they would point at anything."""

import inspect
from pathlib import Path
from typing import Any

import torch

from kexp.kernels._captured.arguments import tensors_of
from kexp.tables.steering import Arguments

HIGH = 2**32  # no index is this large, and no GPU's memory lies lower
SAMPLE = 2**16


def holding_addresses(arguments: Arguments, function: Any) -> str | None:
    """The name of an argument with a value that lies in this process's memory. CUDA maps the GPU's there too."""
    least = 2**16 if "pointer_type" in inspect.getsource(function) else HIGH
    spans = (line.partition(" ")[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
    edges = torch.tensor([min(int(edge, 16), 2**63 - 1) for span in spans for edge in span])
    for name, value in arguments.items():
        numbers = [n for n in (value if isinstance(value, tuple) else [value]) if type(n) is int and 0 < n < 2**63]
        wide = (one for one in tensors_of(value) if one.dtype in (torch.int64, torch.uint64))
        for values in (torch.tensor(numbers, dtype=torch.int64), *(one.flatten()[:SAMPLE] for one in wide)):
            values = values.cpu().view(torch.int64).contiguous()
            if ((values >= least) & (torch.searchsorted(edges.cpu(), values, right=True) % 2 == 1)).any():
                return name
    return None
