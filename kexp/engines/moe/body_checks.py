"""Whether a release of an engine can read an MoE file, and launch each of its entries."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

from kexp.core.errors import InputError
from kexp.engines.findings import CheckedTable, Finding, Level
from kexp.engines.loader import read_table
from kexp.engines.moe import file as moe
from kexp.engines.moe import launch
from kexp.engines.moe.release import Feature, Release

POWERS_OF_TWO = (*moe.REQUIRED_KNOBS, "num_warps")
LAUNCH_OPTIONS = ("num_ctas", "maxnreg")
OTHER_MAKERS = {"waves_per_eu": "amd", "matrix_instr_nonkdim": "amd", "kpack": "amd", "grf_mode": "intel"}
CUDA_MAX_ROWS, CUDA_GROUPS_A_STEP = 64, (1, 2, 4, 8)  # what vLLM's CUDA kernel for INT4 accepts


def check_body(checked: CheckedTable, release: Release, values: Mapping[str, Any]) -> Iterator[Finding]:
    """kexp forgives much in a file that an engine does not, so this reads it as plainly as they do.

    `values` describes the layer that the file is for, as far as that is known.
    """
    try:
        content = json.loads(checked.path.read_bytes().decode())
    except ValueError:
        text = f"{release.engine} reads only plain UTF-8, with no byte-order mark or comment."
        yield Finding(Level.FAIL, "body", text)
        return
    if content.pop("triton_version", False) is not False and release.engine == "sglang":
        problems = ["sglang raises on the key triton_version"]
    else:
        problems = [
            f"entry {key} {problem}"
            for key, entry in content.items()
            for problem in (*_key_problems(checked, release, values, entry), *_value_problems(checked, release, entry))
        ]
        problems += [
            f"the key '{key}' is not written as a whole number" for key in content if not key.strip().isdigit()
        ]
        problems += [*_cuda_problems(checked, release, values), *_pair_problems(checked, release)]
    if problems:
        more = f"; and {len(problems) - 3} more" * (len(problems) > 3)
        yield Finding(Level.FAIL, "body", "; ".join(problems[:3]) + more)
    else:
        yield Finding(Level.OK, "body", f"{len(content)} entries that {release.name} can launch")


def _key_problems(
    checked: CheckedTable, release: Release, values: Mapping[str, Any], entry: Mapping[str, object]
) -> Iterator[str]:
    is_vllm, down = release.engine == "vllm", checked.path.stem.endswith("_down")
    vendor, has_split = checked.hardware and checked.hardware.vendor, is_vllm and release.has(Feature.SPLIT_K)
    if "BLOCK_SIZE_M" not in entry:
        yield from () if is_vllm and down else ["has no tile sizes"]
    else:
        needed = [*(() if is_vllm else moe.REQUIRED_KNOBS), *(() if "grf_mode" in entry else ["GROUP_SIZE_M"])]
        needed += ["SPLIT_K"] if has_split and launch.is_grouped(values) else []
        yield from (f"lacks {knob}" for knob in needed if knob not in entry)
    # Where SGLang takes the key out, a false one is harmless even to grouped weights.
    is_harmless = not is_vllm and not entry.get(launch.TMA) and launch.has_tma(release, {}, down)
    for knob in entry.keys() - {*moe.KNOBS, *LAUNCH_OPTIONS, *(["SPLIT_K"] if has_split else [])}:
        if knob == launch.TMA:
            if not launch.has_tma(release, values, down) and not is_harmless:
                yield f"has {knob}, on which {release.name} crashes" + " with these weights" * launch.is_grouped(values)
        elif knob not in OTHER_MAKERS:
            yield f"has {knob}, and every key becomes an argument of the launch"
        elif vendor not in (None, OTHER_MAKERS[knob]):
            yield f"has {knob}, which Triton refuses on this GPU"


def _value_problems(checked: CheckedTable, release: Release, entry: Mapping[str, object]) -> Iterator[str]:
    for knob, value in entry.items():
        if knob in moe.KNOBS and (type(value) is not int or value < 1):
            yield f"has {knob}={value!r}, which is no whole number above 0"
        elif knob in POWERS_OF_TWO and isinstance(value, int) and value & (value - 1):
            yield f"has {knob}={value}, which is no power of two"
    step, blocks = entry.get("BLOCK_SIZE_K"), (name := moe.MoeName.parse(checked.path.name)) and name.block_shape
    if release.engine == "sglang" and blocks and blocks[0] and type(step) is int and step > 0 and blocks[1] % step:
        yield f"has BLOCK_SIZE_K={step} over blocks of {blocks[1]}, which sglang computes wrongly"


def _cuda_problems(checked: CheckedTable, release: Release, values: Mapping[str, Any]) -> Iterator[str]:
    limit = launch.cuda_int4_limit(release, values) if "topk" in values else 0
    served = {(match := checked.table.lookup(M=M)).case["M"]: match.config for M in range(1, limit + 1)}
    for key, config in served.items():
        step = config.get("BLOCK_SIZE_K") if "BLOCK_SIZE_N" in config else None
        is_whole = not step or (step / values["group_size"] in CUDA_GROUPS_A_STEP and not values["N"] % step)
        if not is_whole or config["BLOCK_SIZE_M"] > CUDA_MAX_ROWS:
            yield f"entry {key} has a tile that crashes the CUDA kernel, which gets batches up to {limit} tokens"


def _pair_problems(checked: CheckedTable, release: Release) -> Iterator[str]:
    if release.has(Feature.FREE_ROW_TILES):
        return
    stem = checked.path.stem
    with suppress(InputError):  # with no readable partner there is no pair
        other = read_table(
            checked.path.with_stem(stem.removesuffix("_down") if stem.endswith("_down") else f"{stem}_down")
        )
        keys = [sorted(entry.case["M"] for entry in table.entries) for table in (checked.table, other)]
        turns = {(low + high) // 2 + side for own in keys for low, high in pairwise(own) for side in (0, 1)}
        for M in sorted({1, *turns}):
            if len({table.lookup(M=M).config.get("BLOCK_SIZE_M") for table in (checked.table, other)}) > 1:
                yield f"at {M} tokens the main and _down files differ in BLOCK_SIZE_M, on which {release.name} crashes"
                return
