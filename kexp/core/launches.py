"""launches.json: what `kexp capture` has recorded of one kernel."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kexp.core.errors import InputError
from kexp.core.files import check_format, read_json, write_json

FORMAT = 1
LAUNCHES = "launches.json"


class NotReplayableError(Exception):
    """Why a launch is left out of a capture."""


@dataclass
class Launch:
    """The first launch that had one key."""

    key: dict[str, Any]
    arguments: dict[str, Any]
    config: dict[str, Any]
    """What an autotuned kernel ran with. That of a plain kernel is among its arguments."""
    grids: list[tuple[dict[str, Any], list[int]]]
    """The grid for each set of values of the knobs that it follows."""
    tensors: str
    """The name of the safetensors file beside this one."""
    host_blocks: list[str]
    """The blocks of memory that a GPU's launch had on the host."""
    count: int = 0
    """How many launches had this key, in all processes."""


@dataclass
class Launches:
    name: str
    """The name by which `kexp pin` knows the kernel."""
    target: str | None
    """None until a launch has been saved."""
    argument_names: list[str]
    configs: int
    """How many its autotuner has. A plain kernel has none."""
    python_path: list[str] = field(default_factory=list)
    scripts: list[str] = field(default_factory=list)
    scratch: list[str] = field(default_factory=list)
    """The inputs that its autotuner restores between benchmarks, where the kernel has other outputs too."""
    launches: list[Launch] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """For each key that was not saved, the reason."""

    @classmethod
    def read(cls, path: Path) -> "Launches":
        content = read_json(path)
        check_format(content.pop("format", None), FORMAT, path)
        try:
            launches = [Launch(**launch) for launch in content.pop("launches")]
            return cls(**content, launches=launches)
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{path} is not a whole record of launches ({error}). Capture the program again."
            ) from None

    def write(self, path: Path) -> None:
        write_json(path, {"format": FORMAT, **asdict(self)}, indent=1)
