"""Launches each kind of MLA decode attention, in two stages. `mla_decode` has the shapes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from kexp.core.errors import InputError
from kexp.kernels._common import cdiv, multiprocessors, next_pow2
from kexp.kernels._mla.shares import ShareResults, merge_pieces
from kexp.kernels._mla.steps import Layout, attend_share, attend_slice, merge_slices, weigh_values, write_scores
from kexp.kernels._platform import nvidia_capability

Stage = Mapping[str, int]

MIN_DOT = 16  # the least size of a matrix product's operand
DEFAULT_SPLITS = 4  # what a table made for a reader that ignores the split count was tuned with
MIN_SEQUENCES = 256  # that a balanced kind is compiled for, so that all usual batches share one kernel
V1_COLUMNS = 64  # v1 cannot split a sequence, so its second stage finds its parallelism across columns
# By the pieces of a usual sequence: how many are read at once, and the heads and columns of a program.
MERGE_TILES = {2: (2, 8, 512), 16: (4, 2, 512), math.inf: (16, 4, 128)}


class Attention(NamedTuple):
    q: Tensor
    cache: Tensor
    block_table: Tensor
    lengths: Tensor
    value_dim: int
    score_scale: float
    value_scale: float

    @property
    def layout(self) -> Layout:
        (_, heads, key_dim), (_, page_size, kv_heads, _) = self.q.shape, self.cache.shape
        widths = (self.value_dim, key_dim - self.value_dim)
        return Layout(heads, kv_heads, *widths, page_size, *(max(MIN_DOT, next_pow2(width)) for width in widths))


def attend(call: Attention, kind: str, stage1: Stage, stage2: Stage) -> Tensor:
    if kind == "balanced_wgmma":
        return _shares_in_roles(call, stage1, stage2)
    block_h = stage1.get("BLOCK_H", MIN_DOT) if kind.endswith("_tc") else 1
    launches = {"v1": _scores_then_values, "v2": _slices_then_merge, "balanced": _shares_then_merge}
    return launches[kind.partition("_")[0]](call, block_h, stage1, stage2)


def _shares_then_merge(call: Attention, block_h: int, stage1: Stage, stage2: Stage) -> Tensor:
    grid, results = _share_out(call, block_h, stage1["PER_SM"])
    attend_share[grid](
        call.q, call.cache, *_share_arguments(call, results), block_h, stage1["BLOCK_N"], **_options(stage1)
    )
    return _merge_pieces(call, results, stage2)


def suits_wgmma(call: Attention, block_n: int) -> bool:
    at, is_16_bit = call.layout, call.cache.dtype == call.q.dtype and call.q.itemsize == 2
    has_shape = (at.value_dim, at.rope_dim) == (512, 64) and at.page_size % block_n == 0
    return nvidia_capability() == 90 and is_16_bit and has_shape


def _shares_in_roles(call: Attention, stage1: Stage, stage2: Stage) -> Tensor:
    at, block_n = call.layout, stage1["BLOCK_N"]
    if not suits_wgmma(call, block_n):
        raise InputError(
            "balanced_wgmma takes keys of 576 and values of 512 columns, q and the cache in one 16-bit dtype, and "
            f"pages of a multiple of {block_n} tokens, on a Hopper GPU; got {at}, {call.q.dtype} and {call.cache.dtype}"
        )
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    from kexp.kernels._mla import hopper  # Gluon is experimental, and no other kind should depend on it

    grid, results = _share_out(call, hopper.HEADS.value, 1)
    blocks = call.cache.view(-1, block_n, at.kv_heads * call.q.shape[2])
    latent, rope = (
        TensorDescriptor.from_tensor(blocks, [1, block_n, width], hopper.TMA_TILE.value)
        for width in (at.value_dim, at.rope_dim)
    )
    # Four groups of warps start with an equal part of the registers, and then trade them.
    hopper.attend_share_in_roles[grid](call.q, latent, rope, *_share_arguments(call, results), maxnreg=128)
    return _merge_pieces(call, results, stage2)


def _share_out(call: Attention, block_h: int, per_sm: int) -> tuple[tuple[int, int], ShareResults]:
    """Sizes the grid to the workers that run at once. A worker's groups of heads are adjacent, to share keys in L2."""
    at, batch, groups = call.layout, call.q.shape[0], _head_groups(call.layout, block_h)
    workers = max(1, per_sm * multiprocessors(call.q.device) // groups)
    return (groups, workers), ShareResults(
        call.q.new_empty(batch, at.heads, at.value_dim),
        call.q.new_empty(2 * workers, at.heads, at.value_dim),
        call.q.new_empty(2 * workers, at.heads, dtype=torch.float32),
        call.q.new_empty(batch, 2, dtype=torch.int32),
    )


def _share_arguments(call: Attention, results: ShareResults) -> tuple[object, ...]:
    (batch, max_pages), scales = call.block_table.shape, (call.score_scale * math.log2(math.e), call.value_scale)
    sequences = max(MIN_SEQUENCES, next_pow2(batch))
    return call.block_table, call.lengths, results, *scales, batch, max_pages, call.layout, sequences


def _merge_pieces(call: Attention, results: ShareResults, stage2: Stage) -> Tensor:
    at, batch = call.layout, call.q.shape[0]
    usual = len(results.pieces) // 2 // batch + 1  # the pieces of a sequence of the mean length
    pieces, heads, columns = next(tile for most, tile in MERGE_TILES.items() if usual <= most)
    columns = min(columns, at.value_block)
    grid = (batch, cdiv(at.heads, heads), cdiv(at.value_dim, columns))
    merge_pieces[grid](results, at, pieces, heads, columns, **_options(stage2))
    out: Tensor = results.out
    return out


def _slices_then_merge(call: Attention, block_h: int, stage1: Stage, stage2: Stage) -> Tensor:
    at, batch, splits = call.layout, call.q.shape[0], stage1.get("NUM_KV_SPLITS", DEFAULT_SPLITS)
    block_dim = min(stage1.get("BLOCK_DIM", at.value_block), at.value_block)
    parts = call.q.new_empty(batch, at.heads, splits, at.value_dim)
    log_masses = call.q.new_empty(batch, at.heads, splits, dtype=torch.float32)
    attend_slice[(_head_groups(at, block_h) * cdiv(at.value_dim, block_dim), splits, batch)](
        *(call.q, call.cache, call.block_table, call.lengths, parts, log_masses),
        *(call.score_scale * math.log2(math.e), call.value_scale, call.block_table.shape[1], splits),
        *(at, block_h, stage1["BLOCK_N"], block_dim),
        **_options(stage1),
    )
    if splits == 1:
        return parts.squeeze(2)
    out = call.q.new_empty(batch, at.heads, at.value_dim)
    # Many slices go with few sequences, where only narrow tiles can occupy the GPU. Three shapes serve all counts.
    slices, columns = (4, 512) if splits <= 4 else (16, 256) if splits <= 16 else (64, 64)
    columns = min(columns, at.value_block)
    grid = (batch * at.heads, cdiv(at.value_dim, columns))
    merge_slices[grid](parts, log_masses, out, splits, at, slices, columns, **_options(stage2))
    return out


def _scores_then_values(call: Attention, block_h: int, stage1: Stage, stage2: Stage) -> Tensor:
    at, batch, max_pages = call.layout, call.q.shape[0], call.block_table.shape[1]
    paged, groups, columns = call[1:4], _head_groups(at, block_h), min(V1_COLUMNS, at.value_block)
    scores = call.q.new_empty(batch, at.heads, max_pages * at.page_size, dtype=torch.float32)
    out = call.q.new_empty(batch, at.heads, at.value_dim)
    write_scores[(cdiv(max_pages * at.page_size, stage1["BLOCK_N"]), groups, batch)](
        *(call.q, *paged, scores, call.score_scale * math.log2(math.e), max_pages, at, block_h, stage1["BLOCK_N"]),
        **_options(stage1),
    )
    weigh_values[(cdiv(at.value_dim, columns), groups, batch)](
        scores, *paged, out, call.value_scale, max_pages, at, block_h, stage2["BLOCK_N"], columns, **_options(stage2)
    )
    return out


def _head_groups(at: Layout, block_h: int) -> int:
    return at.kv_heads * cdiv(at.heads // at.kv_heads, block_h)


def _options(stage: Stage) -> dict[str, int]:
    return {"num_warps": stage["num_warps"], "num_stages": stage["num_stages"]}
