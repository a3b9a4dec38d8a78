"""What one start of a program is told to do, and what each of its processes writes down."""

import json
import os
import signal
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from kexp.core.files import write_text

VARIABLE = "KEXP_PROBE"
RECORDS, RUNNING = "*.record", "*.running"
SHOW_STACKS = signal.SIGRTMAX  # a signal that programs leave alone
GRACE_S = 30  # from the first process that is stopped, for the others to follow


def process_file(folder: str | Path, pattern: str, pid: int) -> Path:
    return Path(folder, pattern.replace("*", f"{os.uname().nodename}-{pid}"))


class Beat(StrEnum):
    """Something that a program does again and again. The first of these that it has is what ends its steps."""

    OPTIMIZER = "optimizer step"
    BACKWARD = "backward pass"
    REPLAY = "CUDA graph replay"
    LAUNCH = "launch"  # it tells no steps, so such a program is traced as a whole


class ProbeSettings(NamedTuple):
    limits: Mapping[str, int]
    """The count of each beat at which the program is stopped."""
    seed: int
    beat: str | None = None
    """With None, the start only counts each beat, so that later ones know which to follow."""
    warmup: int = 0
    """The steps before the first that is traced."""
    folder: str = ""

    def environment(self, folder: Path) -> dict[str, str]:
        """Returns the variable that makes each Python of a program write its record into this folder."""
        return {VARIABLE: json.dumps(self._asdict() | {"folder": str(folder)})}


class TracedStep(NamedTuple):
    number: int
    wall_us: float
    kernels: dict[str, float]
    """The microseconds of each kernel. Where kernels overlap, a moment counts for only one of them."""


@dataclass
class ProbeRecord:
    rank: str = ""
    """What the same process is called in every start."""
    is_interpreted: bool = False
    counts: dict[str, int] = field(default_factory=dict)
    """How often each beat came."""
    was_stopped: bool = False
    functions: dict[str, str] = field(default_factory=dict)
    """The name that each Triton kernel has in a trace, by the name under which it is captured."""
    first_step_s: float = 0
    """From the start of the process to the end of its first step, or of the program if it has no steps."""
    autotuning_s: float = 0
    autotuned_configs: int = 0
    steps: list[TracedStep] = field(default_factory=list)
    results: dict[str, list[float]] = field(default_factory=dict)
    problem: str | None = None
    """The first error of the probe's own, which the program never sees."""

    def write(self, path: Path) -> None:
        write_text(path, json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> "ProbeRecord":
        content = json.loads(path.read_text())  # a result may be NaN
        return cls(**content | {"steps": [TracedStep(*step) for step in content["steps"]]})
