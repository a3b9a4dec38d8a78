"""AMD GPUs, through torch. It runs as a process of its own: asking for free memory makes a context on each card."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

DRIVER = Path("/dev/kfd")
LISTINGS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")  # the first that is set counts, and torch applies it
PATIENCE_S = 120


@cache
def amd_cards() -> list[dict[str, Any]]:
    if not DRIVER.exists():
        return []
    try:
        answer = subprocess.run([sys.executable, "-P", __file__], capture_output=True, check=True, timeout=PATIENCE_S)
        return list(json.loads(answer.stdout.splitlines()[-1]))
    except (subprocess.SubprocessError, ValueError, IndexError):
        return []


def _ask_torch() -> list[dict[str, Any]]:
    import torch

    listing = next((os.environ[name].split(",") for name in LISTINGS if os.environ.get(name)), None)
    cards = []
    for index in range(torch.cuda.device_count() if torch.version.hip else 0):
        card, (free, total) = torch.cuda.get_device_properties(index), torch.cuda.mem_get_info(index)
        cards.append(
            {
                "index": index,
                "uuid": listing[index].strip() if listing else str(index),  # what selects it in a new process
                "name": card.name,
                "pci_id": "",
                "capability": 10 * card.major + card.minor,
                "total_bytes": total,
                "free_bytes": free,
                "vendor": "amd",
                "sms": card.multi_processor_count,
            }
        )
    return cards


if __name__ == "__main__":
    json.dump(_ask_torch(), sys.stdout)
