"""One config for all four MoE LoRA kernels, and the entries of their files that it stands for."""

from collections.abc import Mapping
from typing import Any

from kexp.core.point import Config, Point

ROW_TILE = "block_m"
# What the launcher takes where an entry is silent.
SILENT = {"block_m": 64, "block_n": 64, "block_k": 32, "num_warps": 4, "num_stages": 3, "split_k": 1}
OWN_KNOBS = {
    "shrink": ("block_n", "block_k", "split_k", "num_warps", "num_stages"),
    "expand": ("block_n", "block_k", "num_warps", "num_stages"),
}
GROUP_SIZE = 8


def row_tile(entry: Mapping[str, Any]) -> int:
    return int(_completed(entry)[ROW_TILE])


def from_entries(entries: Mapping[str, Mapping[str, Any]]) -> Config:
    """`entries` has one for `shrink`, for `expand` or for both."""
    parts = {op: Point({knob: _completed(entries.get(op, {}))[knob] for knob in own}) for op, own in OWN_KNOBS.items()}
    return Point({ROW_TILE: row_tile(next(iter(entries.values())))}, **parts)


def from_moe_entry(entry: Mapping[str, Any], rank: int) -> Config:
    """With no folder, vLLM takes the tiles of the experts' own GEMMs, and cuts them to the rank."""
    entry, side = _completed(entry) | {"split_k": 1}, 1 << (rank - 1).bit_length()
    shrink = entry | {"block_n": min(entry["block_n"], side)}
    return from_entries({"shrink": shrink, "expand": entry | {"block_k": max(16, min(entry["block_k"], side))}})


def entry_for(config: Mapping[str, Any], op: str) -> Config:
    return Point({ROW_TILE: config[ROW_TILE], "split_k": 1, **config[op], "group_size_m": GROUP_SIZE})


def _completed(entry: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM reads `block_m` and `BLOCK_SIZE_M` alike."""
    return SILENT | {knob.lower().replace("block_size_", "block_"): value for knob, value in entry.items()}
