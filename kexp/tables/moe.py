"""The fused-MoE files of vLLM and SGLang. They look alike, and neither engine loads the other's."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kexp.core.errors import InputError
from kexp.core.fields import whole
from kexp.core.point import Config, Point, point
from kexp.tables.table import Entry, Rule, Table

KNOBS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
REQUIRED_KNOBS = KNOBS[:3]  # shipped files leave out each of the others somewhere
NAME = re.compile(
    r"E=(?P<E>\d+),N=(?P<N>\d+),device_name=(?P<device>.*?)(?:,dtype=(?P<dtype>\w+?))?"
    r"(?:,block_shape=\[(?P<bn>\d+),(?P<space> ?)(?P<bk>\d+)\])?(?P<per_channel>,per_channel_quant=True)?"
    r"(?:,backend=(?P<backend>\w+?))?(?P<down>_down)?\.json"
)


class MoeName(NamedTuple):
    """What a file's name says. The hidden size and topk are not part of it."""

    E: int
    N: int
    device: str
    dtype: str | None = None
    """Absent for bf16 and fp16, which share a file."""
    block_shape: tuple[int, int] | None = None
    per_channel: bool = False
    backend: str | None = None
    down: bool = False

    @classmethod
    def parse(cls, filename: str) -> "MoeName | None":
        if not (m := NAME.fullmatch(filename)):
            return None
        blocks = (int(m["bn"]), int(m["bk"])) if m["bn"] else None
        flags = bool(m["per_channel"]), m["backend"], bool(m["down"])
        return cls(int(m["E"]), int(m["N"]), m["device"], m["dtype"], blocks, *flags)

    def filename(self, engine: str) -> str:
        parts = [f"E={self.E}", f"N={self.N}", f"device_name={self.device}"]
        if self.dtype:
            parts.append(f"dtype={self.dtype}")
        if self.block_shape:
            comma = ", " if engine == "sglang" else ","
            parts.append(f"block_shape=[{comma.join(map(str, self.block_shape))}]")
        if self.per_channel:
            parts.append("per_channel_quant=True")
        if self.backend:
            parts.append(f"backend={self.backend}")
        return ",".join(parts) + ("_down.json" if self.down else ".json")


def device_word(device_name: str, engine: str) -> str:
    """A GPU's name as the engine writes it in a file name."""
    if engine == "sglang":
        return device_name.replace(" ", "_")
    word = re.sub(r"[\s/]+", "_", device_name)
    return "NVIDIA_H200" if "H200" in word.split("_") else word


def relative_path(name: MoeName, engine: str, triton_version: str) -> Path:
    """Where the engine looks, under the folder that its environment variable names."""
    folder = Path("configs", f"triton_{triton_version.replace('.', '_')}") if engine == "sglang" else Path()
    return folder / name.filename(engine)


def body(configs: Mapping[int, Config], engine: str, triton_version: str | None) -> str:
    """Keys ascend, so that a tie goes to the smaller. An entry becomes launch arguments, so it holds knobs only."""
    # SGLang turns every top-level key into an integer, and would raise on the version.
    content: dict[str, Any] = {"triton_version": triton_version} if engine == "vllm" and triton_version else {}
    for M, config in sorted(configs.items()):
        content[str(M)] = {knob: config[knob] for knob in KNOBS} | config
    return json.dumps(content, indent=4) + "\n"


def decode(content: Mapping[str, Any], path: Path) -> Table:
    entries: dict[int, Entry] = {}
    for key, config in content.items():
        if key == "triton_version":
            continue
        if not isinstance(M := whole(key), int):
            raise InputError(f"{path} is no table that kexp reads: its key '{key}' is not a batch size")
        if not isinstance(config, dict) or not _is_entry(config):
            found = ", ".join(config) if isinstance(config, dict) else repr(config)
            raise InputError(f"{path}: entry {key} must hold {', '.join(REQUIRED_KNOBS)}; it holds {found}")
        knobs = {knob: whole(config[knob]) for knob in KNOBS if knob in config}
        for knob in (knob for knob, value in knobs.items() if type(value) is not int):
            raise InputError(f"{path}: in entry {key}, {knob} must be a whole number; got {config[knob]!r}")
        if M in entries:
            raise InputError(f"{path} has two entries for the batch size {M}")
        entries[M] = Entry(Point(M=M), point(config | knobs))
    if not entries:
        raise InputError(f"{path} has no entries")
    return Table(str(path), {"M": Rule.FIRST_NEAREST}, list(entries.values()), provenance=_provenance(content, path))


def _is_entry(config: Mapping[str, Any]) -> bool:
    """In a `_down` file, USE_TMA alone turns the second GEMM's own config off at that size."""
    return all(knob in config for knob in REQUIRED_KNOBS) or config.keys() == {"USE_TMA"}


def _provenance(content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    folder = re.fullmatch(r"triton_(\d+(?:_\d+)+)", path.absolute().parent.name)
    provenance = {"triton": content.get("triton_version") or (folder and folder[1].replace("_", "."))}
    if name := MoeName.parse(path.name):
        shapes = {"E": name.E, "N": name.N, "block_shape": name.block_shape}
        settings = {"dtype": name.dtype or ["bf16", "fp16"], "down": name.down}
        provenance |= {"device": name.device, "shapes": shapes, "settings": settings}
    return provenance
