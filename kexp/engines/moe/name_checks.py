"""Whether an engine asks for a file of this name, in this place; and if not, how near it comes."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from kexp.engines import sglang
from kexp.engines.findings import CheckedTable, Finding, Level
from kexp.engines.moe import launch
from kexp.engines.moe.file import MoeName, device_word
from kexp.engines.moe.shapes import SMALLEST_BLOCK, served_shapes
from kexp.engines.registry import engine_module

DTYPE_WORDS = {
    "vllm": (None, "fp8_w8a8", "fp8_w8a16", "int8_w8a16", "int4_w4a16", "float32"),
    "sglang": (None, "fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16", "float32"),
}


def engine_of(path: Path) -> str:
    """The engine that a file looks meant for."""
    in_folder = path.absolute().parent.name.startswith("triton_")
    return "sglang" if in_folder or re.search(r"\d, \d|per_channel_quant", path.name) else "vllm"


def check_name(checked: CheckedTable, engine: str) -> Iterator[Finding]:
    if (name := MoeName.parse(checked.path.name)) is None:
        yield Finding(Level.FAIL, "name", f"{engine} asks only for names like E=8,N=3584,device_name=NVIDIA_H200.json")
        return
    if checked.model and not checked.model.moe:
        yield Finding(Level.FAIL, "name", f"{checked.model.name} is dense, so its server asks for no MoE file")
        return
    asked = _asked_for(checked, engine, name)
    problems = [*differences(name, asked, engine), *_spelling(checked.path, name, engine)]
    if problems or asked.filename(engine) != checked.path.name:
        problems = problems or ["its name is spelt another way"]
        yield Finding(
            Level.FAIL,
            "name",
            f"{engine} will not load it: {'; '.join(problems)}. It asks for {asked.filename(engine)}",
        )
    else:
        unchecked = [
            what for what, known in (("--hardware", checked.hardware), ("--model", checked.model)) if not known
        ]
        more = f" (give {' and '.join(unchecked)} to check all of it)" if unchecked else ""
        yield Finding(Level.OK, "name", f"{engine} asks for this name{more}")
    yield from _place(checked, engine, name)
    yield from _back_end(checked, engine, name)


def differences(name: MoeName, asked: MoeName, engine: str) -> Iterator[str]:
    if name.device != asked.device:
        is_alias = engine == "vllm" and device_word(name.device, engine) == asked.device
        yield (
            "vLLM calls every H200 NVIDIA_H200"
            if is_alias
            else f"it is for {name.device or 'no device'}, not {asked.device}"
        )
    is_off_by_one = abs(name.E - asked.E) == 1 and max(name.E, asked.E) % 2  # routed experts come in even numbers
    if is_off_by_one:
        yield f"E is off by a shared expert, which {'SGLang fuses' if asked.E > name.E else 'is not fused here'}"
    elif (name.E, name.N) != (asked.E, asked.N):
        yield f"it is for E={name.E} and N={name.N}, so for another model, TP or EP"
    if is_off_by_one and name.N != asked.N:
        yield f"it is for N={name.N}"
    if name.dtype != asked.dtype:
        unnamed = "16-bit weights, which have no dtype in the name"
        yield f"it is for {name.dtype or unnamed}, not {asked.dtype or unnamed}"
    if name.block_shape != asked.block_shape:
        is_finer = name.block_shape and asked.block_shape and asked.block_shape < name.block_shape
        yield (
            f"{engine} refines blocks that N={asked.N} would cut"
            if is_finer and engine == "vllm"
            else "it has another block shape"
        )
    if name.per_channel != asked.per_channel:
        yield "per_channel_quant is in SGLang's names alone, and only for such weights"
    if name.backend:
        yield f"it is for the {name.backend} back end"


def _asked_for(checked: CheckedTable, engine: str, name: MoeName) -> MoeName:
    """Whatever the user has not said is taken to be as the name has it."""
    device = device_word((checked.hardware and checked.hardware.device_name) or name.device or "DEVICE", engine)
    if checked.model and (moe := served_shapes(checked.model, engine).get("moe")):
        asked = launch.name_for(engine, {**moe, "dtype": checked.model.precision}, device)
        if checked.model.precision in ("bf16", "fp16", "fp32", "fp8"):
            return asked._replace(down=name.down)
        name = name._replace(E=asked.E, N=asked.N)
    blocks = name.block_shape if name.block_shape and all(name.block_shape) else None
    if engine == "vllm" and blocks and name.dtype == "fp8_w8a8" and name.N % blocks[0]:
        side = math.gcd(*blocks, name.N)
        blocks = (side, side) if side >= SMALLEST_BLOCK else blocks
    dtype = name.dtype if name.dtype in DTYPE_WORDS[engine] else None
    per_channel = name.per_channel and engine == "sglang"
    return MoeName(name.E, name.N, device, dtype, blocks, per_channel, None, name.down)


def _spelling(path: Path, name: MoeName, engine: str) -> Iterator[str]:
    if name.block_shape and name.filename(engine) != path.name:
        yield f"{engine} writes the block shape with {'a' if engine == 'sglang' else 'no'} space after the comma"


def _place(checked: CheckedTable, engine: str, name: MoeName) -> Iterator[Finding]:
    folder, variable = checked.path.absolute().parent, engine_module(engine).FOLDER_VARIABLE
    if engine == "vllm":
        yield Finding(Level.NOTE, "place", f"the server needs {variable}={folder}")
        return
    if folder.parent.name != "configs" or not sglang.VERSION_FOLDER.fullmatch(folder.name):
        wanted = f"configs/triton_{checked.triton.replace('.', '_')}/"
        yield Finding(Level.FAIL, "place", f"sglang looks only in folders such as {wanted}, under {variable}")
        return
    root = folder.parents[1]
    if (first := sglang.search(root, name.filename(engine), checked.triton)) and first.parent != folder:
        yield Finding(Level.FAIL, "place", f"with Triton {checked.triton}, sglang finds {first} first")
    else:
        yield Finding(Level.NOTE, "place", f"the server needs {variable}={root}")
    if odd := [one.name for one in root.glob("configs/triton_*") if not sglang.VERSION_FOLDER.fullmatch(one.name)]:
        yield Finding(Level.FAIL, "place", f"sglang raises on the folder {odd[0]} whenever it misses a file")
    if not name.down and not sglang.search(root, name._replace(down=True).filename(engine), checked.triton):
        yield Finding(Level.NOTE, "place", "there is no _down file here, and this folder hides any packaged one")


def _back_end(checked: CheckedTable, engine: str, name: MoeName) -> Iterator[Finding]:
    hardware, model = checked.hardware, checked.model
    if engine == "sglang":
        yield Finding(Level.NOTE, "back end", "only the Triton runner reads it: --moe-runner-backend triton")
        return
    is_hopper = hardware is not None and hardware.capability == 90
    # What the user has not said is taken to suit.
    values = {"K": 4096, "ep": 1, **(model.shapes().get("moe", {}) if model else {}), "N": name.N}
    values |= {"block_shape": name.block_shape, "dtype": "fp8" if name.dtype == "fp8_w8a8" else None}
    if name.down and not launch.vllm_reads_down(values, hardware.capability if hardware else 90):
        needs = "only for 128x128 block FP8, on Hopper, with a hidden size from 4,096 and no expert parallelism"
        yield Finding(Level.FAIL, "back end", f"vllm uses a _down file {needs}")
    elif name.down:
        yield Finding(Level.NOTE, "back end", "vllm uses a _down file only while DeepGEMM's E8M0 scales are on")
    elif name.block_shape and name.dtype == "fp8_w8a8" and is_hopper and not (model and model.ep > 1):
        yield Finding(Level.OK, "back end", "vllm chooses Triton for block FP8 on Hopper, unless experts are parallel")
    else:
        rival = "FlashInfer, if it is installed," if is_hopper and not name.dtype else "another back end"
        yield Finding(Level.WARN, "back end", f"vllm may prefer {rival} and read no file. Add --moe-backend triton.")
