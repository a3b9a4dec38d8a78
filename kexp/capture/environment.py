"""How a wrapper tells the program's processes, and their children, what to do."""

import json
import os
from pathlib import Path
from typing import Any

ORDER = "KEXP_WRAPPER"
STARTUP = Path(__file__).with_name("startup")


def ordering(command: str, **settings: Any) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, ORDER: json.dumps({"command": command, **settings}, default=str)}


def order() -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(os.environ.get(ORDER, "{}"))
    return settings


def is_capturing() -> bool:
    """A program that pins its kernels can be captured again, so under `kexp capture` its pins stand back."""
    return order().get("command") == "capture"


def obey(_triton: object) -> None:
    """It is called in a wrapped process once that has imported Triton."""
    settings = order()
    if settings.get("command") == "capture":
        from kexp.capture.recorder import start_recording
        from kexp.capture.store import CaptureFolder, Limits

        start_recording(CaptureFolder(Path(settings["folder"]), Limits(*settings["limits"])))
    elif settings:
        from kexp.capture.pinned_folder import PinnedFolder, Report

        PinnedFolder(Path(settings["folder"]), settings["strict"], Report(Path(settings["report"]))).pin()
