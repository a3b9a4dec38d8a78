"""Whether an engine can use what is in an MoE table, which row it would use, and how to see that it fits."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

from kexp.core.errors import InputError
from kexp.core.point import Config, Point, format_pairs
from kexp.engines.findings import CheckedTable, CompileTarget, Finding, Level
from kexp.engines.moe import file as moe
from kexp.engines.moe import launch
from kexp.engines.moe.interface import INTERFACES
from kexp.engines.moe.log_checks import check_log
from kexp.engines.moe.name_checks import check_name, engine_of
from kexp.engines.source import Package

COMPILED_DTYPES = {None: "bf16", "fp8_w8a8": "fp8"}
USUAL_K = 4096
PREFILL = 8192  # the tokens in a chunk, for both engines on an H100
SMALL = 1024  # a config tuned under this many tokens is bound by memory, and prefill is not
POWERS_OF_TWO = (*moe.REQUIRED_KNOBS, "num_warps")
LAUNCH_OPTIONS = ("SPLIT_K", launch.TMA, "num_ctas", "maxnreg")
OTHER_MAKERS = {"waves_per_eu": "amd", "matrix_instr_nonkdim": "amd", "kpack": "amd", "grf_mode": "intel"}


def check(checked: CheckedTable) -> Iterator[Finding]:
    engine = _engine(checked)
    _package(checked)  # a wrong --package is bad input, even where nothing will be compiled
    yield from check_name(checked, engine)
    yield from check_body(checked, engine)
    yield from check_rows(checked, checked.tokens)
    if checked.log is not None:
        yield from check_log(checked, engine, checked.log)


def check_body(checked: CheckedTable, engine: str) -> Iterator[Finding]:
    """kexp forgives much in a file that an engine does not, so this reads it as plainly as they do."""
    try:
        content = json.loads(checked.path.read_bytes().decode())
    except ValueError:
        yield Finding(Level.FAIL, "body", f"{engine} reads only plain UTF-8, with no byte-order mark or comment.")
        return
    if "triton_version" in content and engine == "sglang":
        problems = ["sglang raises on the key triton_version"]
    else:
        content.pop("triton_version", None)
        problems = [
            problem for key, entry in content.items() for problem in _entry_problems(checked, engine, key, entry)
        ]
    if problems:
        yield Finding(
            Level.FAIL, "body", "; ".join(problems[:3]) + f"; and {len(problems) - 3} more" * (len(problems) > 3)
        )
    else:
        yield Finding(Level.OK, "body", f"{len(content)} entries that {engine} can launch")


def _entry_problems(checked: CheckedTable, engine: str, key: str, entry: dict[str, object]) -> Iterator[str]:
    name, vendor = moe.MoeName.parse(checked.path.name), checked.hardware and checked.hardware.vendor
    if not key.strip().isdigit():
        yield f"the key '{key}' is not written as a whole number"
    if "BLOCK_SIZE_M" not in entry and not (engine == "vllm" and name and name.down):
        yield f"entry {key} has no tile sizes"
    elif "BLOCK_SIZE_M" in entry and "GROUP_SIZE_M" not in entry and "grf_mode" not in entry:
        yield f"entry {key} lacks GROUP_SIZE_M"
    for knob, value in entry.items():
        if knob in moe.KNOBS and (type(value) is not int or value < 1):
            yield f"entry {key} has {knob}={value!r}, which is no whole number above 0"
        elif knob in POWERS_OF_TWO and isinstance(value, int) and value & (value - 1):
            yield f"entry {key} has {knob}={value}, which is no power of two"
        elif knob in OTHER_MAKERS and vendor not in (None, OTHER_MAKERS[knob]):
            yield f"entry {key} has {knob}, which Triton refuses on this GPU"
        elif knob not in (*moe.KNOBS, *LAUNCH_OPTIONS, *OTHER_MAKERS) or (knob == "SPLIT_K" and engine == "sglang"):
            yield f"entry {key} has {knob}, and every key becomes an argument of the launch"
    step, blocks = entry.get("BLOCK_SIZE_K"), name and name.block_shape
    if engine == "sglang" and blocks and blocks[0] and type(step) is int and step > 0 and blocks[1] % step:
        yield f"entry {key} has BLOCK_SIZE_K={step} over blocks of {blocks[1]}, which sglang computes wrongly"


def check_rows(checked: CheckedTable, tokens: Sequence[int]) -> Iterator[Finding]:
    table = checked.table
    for M in tokens or (1, PREFILL):
        match = table.lookup(M=M)
        yield Finding(Level.NOTE, "row", f"{M} tokens get row {match.case['M']}: {format_pairs(match.config)}")
    if (largest := max(entry.case["M"] for entry in table.entries)) < SMALL:
        text = (
            f"it stops at {largest} tokens, so a prefill chunk of {PREFILL:,} gets a decode config. Tune larger sizes."
        )
        yield Finding(Level.WARN, "prefill", text)


def compile_target(checked: CheckedTable) -> CompileTarget | str:
    engine, package = _engine(checked), _package(checked)
    if not (name := moe.MoeName.parse(checked.path.name)):
        return "its name does not say which kernel and shape it is for"
    if name.dtype not in COMPILED_DTYPES or name.per_channel:
        return "kexp compiles for 16-bit, per-tensor FP8 and block FP8 weights only"
    shapes = checked.model.shapes().get("moe") if checked.model else None
    blocks = name.block_shape if all(name.block_shape or [0]) else None
    values = Point(N=name.N, K=shapes["K"] if shapes else USUAL_K, dtype=COMPILED_DTYPES[name.dtype])
    kernel = f"kexp.kernels.{engine if package else 'fused'}_moe"
    return CompileTarget(
        kernel, Point(values, block_shape=blocks, down=name.down), engine, package.root if package else None
    )


def compiled_part(config: Config, target: CompileTarget) -> Config | None:
    if "BLOCK_SIZE_M" not in config:
        return None
    launched = launch.as_launched(config, str(target.engine), target.values["block_shape"], target.values["down"])
    return Point({knob: value for knob, value in launched.items() if knob != "GROUP_SIZE_M"})


def _engine(checked: CheckedTable) -> str:
    return checked.engine or engine_of(checked.path)


def _package(checked: CheckedTable) -> Package | None:
    """An installed engine that kexp cannot drive is passed over. One that the user named is not."""
    with suppress(*([] if checked.package else [InputError])):
        (package := Package(INTERFACES[_engine(checked)], checked.package)).verify()
        return package
    return None
