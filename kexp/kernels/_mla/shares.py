"""Splits a ragged batch into equal shares, on the device and from the real lengths.

The sequences' blocks of keys are laid end to end, each sequence followed by a gap that stands for the cost of starting
the next, and that line is cut into one share for each worker. A sequence within one share goes straight to the result.
One that is cut leaves a piece in each of its shares, and `merge_pieces` joins them.

A share has at most two such pieces, so there are two slots for each worker, whatever the batch: the even one for the
sequence that enters its share, and the odd one for the sequence that leaves it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

GAP = tl.constexpr(128)  # in keys: loading the queries and storing the result take about as long as attending to these
CUT = tl.constexpr(256)  # in keys: a cut adds such a gap to a share, and two pieces to be written and merged


class Share(NamedTuple):
    first: tl.tensor
    stop: tl.tensor
    """The range of sequences that the share touches."""
    start: tl.tensor
    """The share's start, counted from its first sequence's first block. It is negative if the share starts in a gap."""
    size: tl.tensor


class ShareResults(NamedTuple):
    out: tl.tensor
    """[batch, heads, value_dim]"""
    pieces: tl.tensor
    """[slots, heads, value_dim]"""
    log_masses: tl.tensor
    """[slots, heads]"""
    spans: tl.tensor
    """[batch, 2]: the first worker of each sequence, and how many it has."""


@triton.jit
def _share_size(total: tl.tensor, longest: tl.tensor, batch: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Returns the least size that covers the line, unless one that is hardly larger lines up with equal sequences.

    With the least, 66 workers would cut every other one of 128 equal sequences. Each can take two whole ones instead.
    """
    workers = tl.num_programs(1)
    least, parts = (total + workers - 1) // workers, tl.maximum(workers // batch, 1)
    aligned = longest * ((batch + workers - 1) // workers) // parts
    lines_up = (total == longest * batch) & (longest % parts == 0)
    return tl.where(lines_up & (aligned <= least + CUT // BLOCK_N), aligned, least)


@triton.jit
def own_share(lengths: tl.tensor, batch: tl.tensor, sequences: tl.tensor, BLOCK_N: tl.constexpr) -> Share:
    """Returns this worker's share. The workers are the grid's second axis, and `sequences` must cover the batch."""
    real = sequences < batch
    blocks = (tl.load(lengths + sequences, real, other=0).to(tl.int32) + BLOCK_N - 1) // BLOCK_N
    costs = tl.where(real, blocks + GAP // BLOCK_N, 0)
    starts = tl.cumsum(costs, 0) - costs
    size = _share_size(tl.sum(costs, 0), tl.max(costs, 0), batch, BLOCK_N)
    start = tl.program_id(1) * size
    # An empty sequence belongs to the share in which its gap begins.
    passed = real & (starts + tl.maximum(blocks, 1) <= start)
    begun = real & (starts < start + size)
    first, stop = tl.sum(passed.to(tl.int32), 0), tl.sum(begun.to(tl.int32), 0)
    return Share(first, stop, start - tl.sum(tl.where(passed, costs, 0), 0), size)


@triton.jit
def own_keys(start: tl.tensor, size: tl.tensor, length: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tuple:
    """Returns the share's range of keys in one sequence, and its `start` counted from the next sequence."""
    onward = start - (length + BLOCK_N - 1) // BLOCK_N - GAP // BLOCK_N
    return tl.maximum(start, 0) * BLOCK_N, tl.minimum((start + size) * BLOCK_N, length), onward


@triton.jit
def own_slot(first_key: tl.tensor) -> tl.tensor:
    """Returns this piece's slot. A whole sequence may use it too, since the piece that leaves the share writes last."""
    return 2 * tl.program_id(1) + (first_key == 0).to(tl.int32)


@triton.jit
def destination(
    results: ShareResults,
    sequence: tl.tensor,
    first_key: tl.tensor,
    end: tl.tensor,
    length: tl.tensor,
    AT: tl.constexpr,
) -> tl.tensor:
    """Returns the address for the [heads, value_dim] result of these keys."""
    SIZE: tl.constexpr = AT.heads * AT.value_dim
    whole, piece = results.out + tl.cast(sequence, tl.int64) * SIZE, results.pieces + own_slot(first_key) * SIZE
    return tl.where(end - first_key == length, whole, piece)


@triton.jit
def note_span(
    spans: tl.tensor, sequence: tl.tensor, start: tl.tensor, size: tl.tensor, length: tl.tensor, BLOCK_N: tl.constexpr
) -> None:
    if start <= 0 and tl.program_id(0) == 0:
        tl.store(spans + 2 * sequence, tl.program_id(1))
        tl.store(spans + 2 * sequence + 1, ((length + BLOCK_N - 1) // BLOCK_N - start + size - 1) // size)


@triton.jit
def merge_pieces(
    results: ShareResults, AT: tl.constexpr, PIECES: tl.constexpr, HEADS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Merges a cut sequence's pieces by a softmax over their log masses, reading PIECES of them at once.

    The heads are a tile's first axis, so that the warps divide those. A sum across warps goes through shared memory.
    """
    sequence = tl.program_id(0).to(tl.int64)
    worker, count = tl.load(results.spans + 2 * sequence), tl.load(results.spans + 2 * sequence + 1)
    if count > 1:
        heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
        columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
        tile = heads[:, None] * AT.value_dim + columns[None, :]
        inside = (heads < AT.heads)[:, None] & (columns < AT.value_dim)[None, :]
        top = tl.full((HEADS,), float("-inf"), tl.float32)
        mass, total = tl.zeros((HEADS,), tl.float32), tl.zeros((HEADS, COLUMNS), tl.float32)
        for first in range(0, count, PIECES):
            pieces = first + tl.arange(0, PIECES)
            rows, real = (2 * (worker + pieces) + (pieces == 0)) * AT.heads, pieces < count
            at = results.log_masses + tl.minimum(heads, AT.heads - 1)[:, None] + rows[None, :]
            scores = tl.load(at, real[None, :], other=float("-inf"))
            at = results.pieces + (rows * AT.value_dim)[None, :, None] + tile[:, None, :]
            values = tl.load(at, real[None, :, None] & inside[:, None, :], other=0.0)
            higher = tl.maximum(top, tl.max(scores, 1))
            fade, weights = tl.exp2(top - higher), tl.exp2(scores - higher[:, None])
            total = total * fade[:, None] + tl.sum(weights[:, :, None] * values, 1)
            top, mass = higher, mass * fade + tl.sum(weights, 1)
        tl.store(results.out + sequence * AT.heads * AT.value_dim + tile, total / mass[:, None], inside)
