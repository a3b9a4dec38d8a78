"""What a kernel's source shows about a knob. These functions are only read, never run."""

from pathlib import Path

import pytest
import triton
import triton.language as tl
from helpers import load

from kexp.backends.triton.tiling import tiling_of


def over_the_grid(x, n, B):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(x + at, 1.0, mask=at < n)


def with_no_mask(x, B):
    tl.store(x + tl.program_id(0) * B + tl.arange(0, B), 1.0)


def over_a_loop(x, out, n, B):
    total = tl.zeros([B], tl.float32)
    for start in range(0, n, B):
        at = start + tl.arange(0, B)
        total += tl.load(x + at, at < n, other=0.0)
    tl.store(out, tl.sum(total))


def counting_the_padding(x, out, n, B):
    total = tl.zeros([B], tl.float32)
    for start in range(0, n, B):
        at = start + tl.arange(0, B)
        total += tl.exp(tl.load(x + at, at < n, other=0.0))
    tl.store(out, tl.sum(total))


def centring_the_padding(x, out, mean, n, B):
    total = 0.0
    for start in range(0, n, B):
        at = start + tl.arange(0, B)
        centred = tl.load(x + at, at < n, other=0.0) - mean
        total += tl.sum(centred * centred)
    tl.store(out, total)


def masking_what_it_has_centred(x, out, mean, n, B):
    total = 0.0
    for start in range(0, n, B):
        at = start + tl.arange(0, B)
        centred = tl.where(at < n, tl.load(x + at, at < n, other=0.0) - mean, 0.0)
        total += tl.sum(centred * centred)
    tl.store(out, total)


def adding_each_tiles_largest(x, out, n, B):
    total = 0.0
    for start in range(0, n, B):
        at = start + tl.arange(0, B)
        total += tl.max(tl.load(x + at, at < n, other=0.0))
    tl.store(out, total)


def taking_the_largest_of_the_tiles_sums(x, out, n, B):
    most = 0.0
    for start in range(0, n, B):
        at = start + tl.arange(0, B)
        most = tl.maximum(most, tl.sum(tl.load(x + at, at < n, other=0.0)))
    tl.store(out, most)


def with_an_advancing_pointer(x, n, B):
    pointers = x + tl.arange(0, B)
    for step in range(tl.cdiv(n, B)):
        tl.store(pointers, 1.0, tl.arange(0, B) < n - step * B)
        pointers += B


def with_a_block_pointer(x, n, B):
    block = tl.make_block_ptr(x, (n,), (1,), (tl.program_id(0) * B,), (B,), (0,))
    tl.store(block, tl.zeros([B], tl.float32), boundary_check=(0,))


def covering_a_row(x, n, B):
    tl.store(x + tl.program_id(0) * n + tl.arange(0, B), 1.0, tl.arange(0, B) < n)


def with_a_slot_for_each_tile(x, slots, n, B):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(slots + tl.program_id(0), tl.sum(tl.load(x + at, at < n)))


def storing_the_knob(x, n, B):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(x + at, 1.0 / B, at < n)


def branching_on_the_knob(x, n, B):
    at = tl.program_id(0) * B + tl.arange(0, B)
    if n > B:
        tl.store(x + at, 1.0, at < n)


def with_a_fixed_number_of_tiles(x, n, B):
    for step in range(4):
        at = step * B + tl.arange(0, B)
        tl.store(x + at, 1.0, at < n)


@triton.jit
def running_total(values):
    return tl.cumsum(values, 0)


def scanning_in_a_helper(x, n, B):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(x + at, running_total(tl.load(x + at, at < n)), at < n)


def scaling_by_the_tiles_largest(x, n, B):
    at = tl.program_id(0) * B + tl.arange(0, B)
    values = tl.load(x + at, at < n)
    tl.store(x + at, values / tl.max(values), at < n)


def drawing_by_lane(x, seed, n, B):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(x + at, tl.rand(seed + tl.program_id(0), tl.arange(0, B)), at < n)


def within_one_page(cache, pages, n, PAGE, B):
    for start in range(0, n, B):
        lanes = tl.arange(0, B)
        tl.store(cache + tl.load(pages + start // PAGE) * PAGE + start % PAGE + lanes, 1.0, start + lanes < n)


def normalising_rows(x, n, D, B):
    block = tl.make_block_ptr(x, (n, D), (D, 1), (tl.program_id(0) * B, 0), (B, D), (1, 0))
    rows = tl.load(block, boundary_check=(0,))
    tl.store(block, rows / tl.sum(rows, 1)[:, None], boundary_check=(0,))


def checking_the_other_axis(x, n, D, B):
    block = tl.make_block_ptr(x, (n, D), (D, 1), (tl.program_id(0) * B, 0), (B, D), (1, 0))
    tl.store(block, tl.zeros([B, D], tl.float32), boundary_check=(1,))


def masked_only_sometimes(x, n, EVEN, B):
    at = tl.program_id(0) * B + tl.arange(0, B)
    mask = None if EVEN else at < n
    tl.store(x + at, 1.0, mask)


def adding_tiles_atomically(x, out, n, B):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.atomic_add(out, tl.sum(tl.load(x + at, at < n, other=0.0)))


def multiplying_along_k(a, b, out, n, B):
    sides, total = tl.arange(0, 16), tl.zeros([16, 16], tl.float32)
    for start in range(0, n, B):
        k = start + tl.arange(0, B)
        left = tl.load(a + sides[:, None] * n + k[None, :], k[None, :] < n)
        total += tl.dot(left, tl.load(b + k[:, None] * 16 + sides[None, :], k[:, None] < n))
    tl.store(out + sides[:, None] * 16 + sides[None, :], total)


@triton.jit
def unflattened(inner, middle=None):
    if middle is None:
        return tl.program_id(0) % inner, tl.program_id(0) // inner
    return tl.program_id(0) % inner, tl.program_id(0) // inner % middle, tl.program_id(0) // (inner * middle)


def over_a_flat_grid(x, n, B):
    tile, row = unflattened(tl.cdiv(n, B))
    at = tile * B + tl.arange(0, B)
    tl.store(x + row * n + at, 1.0, at < n)


def over_the_middle_of_a_flat_grid(x, n, B):
    head, tile, row = unflattened(4, tl.cdiv(n, B))
    at = tile * B + tl.arange(0, B)
    tl.store(x + (row * 4 + head) * n + at, 1.0, at < n)


def with_slots_in_a_flat_grid(x, slots, n, B):
    tile, row = unflattened(tl.cdiv(n, B))
    at = tile * B + tl.arange(0, B)
    tl.store(slots + row * 64 + tile, tl.sum(tl.load(x + row * n + at, at < n)))


def loading_by_a_method(x, B):
    tl.store(x, (x + tl.program_id(0) * B).load())


@triton.jit
def halved(values, times):
    return values if times == 0 else halved(values / 2, times - 1)


def recursing(x, B):
    tl.store(x + tl.program_id(0) * B + tl.arange(0, B), halved(1.0, 3))


def choosing_by_the_number_of_tiles(x, n, B):
    at = tl.program_id(0) * B + tl.arange(0, B)
    flag = None if tl.cdiv(n, B) > 1 else 1
    tl.store(x + at, flag is None, at < n)


def over_a_split_masked_at_its_end(x, n, split, B):
    first = tl.program_id(0) * split
    last = min(first + split, n)
    for start in range(first, last, B):
        at = start + tl.arange(0, B)
        tl.atomic_add(x + at, 1.0, (at < n) & (at < last))


def over_a_split_masked_at_the_rows_end(x, n, split, B):
    first = tl.program_id(0) * split
    for start in range(first, first + split, B):
        at = start + tl.arange(0, B)
        tl.atomic_add(x + at, 1.0, at < n)


def over_the_grid_of_a_split(x, n, split, B):
    at = tl.program_id(1) * split + tl.program_id(0) * B + tl.arange(0, B)
    tl.atomic_add(x + at, 1.0, at < n)


def with_a_scale_for_each_tile(x, scales, n, B):
    for start in range(0, n, B):
        at = start + tl.arange(0, B)
        tl.store(x + at, tl.load(scales), at < n)
        scales += 1


def decaying_at_each_tile(x, out, n, B):
    total = tl.zeros([B], tl.float32)
    for start in range(0, n, B):
        at = start + tl.arange(0, B)
        total *= 0.5
        total += tl.load(x + at, at < n, other=0.0)
    tl.store(out, tl.sum(total))


def rescaling_each_tile(x, n, B):
    for start in range(0, n, B):
        at = start + tl.arange(0, B)
        values = tl.load(x + at, at < n)
        values *= 0.5
        tl.store(x + at, values, at < n)


def dividing_by_the_grids_size(x, n, B):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(x + at, 1.0 / tl.num_programs(0), at < n)


def padding_to_whole_tiles(x, padded, n, B):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(padded + at, tl.load(x + at, at < n, other=0.0))


def masking_on_one_branch(x, n, EVEN, B):
    at = tl.program_id(0) * B + tl.arange(0, B)
    if EVEN:  # noqa: SIM108
        values = tl.load(x + at)
    else:
        values = tl.load(x + at, at < n)
    if EVEN:
        tl.store(x + at, values)
    else:
        tl.store(x + at, values, at < n)


def padding_to_another_end(x, padded, n, end, B):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(padded + at, tl.load(x + at, at < n, other=0.0), at < end)


def counting_the_tiles_that_hold_something(x, out, n, B):
    count = 0
    for start in range(0, n, B):
        at = start + tl.arange(0, B)
        count += tl.sum(tl.load(x + at, at < n, other=0.0)) > 0
    tl.store(out, count)


def with_an_online_softmax(x, out, n, B):
    most, total = float("-inf"), 0.0
    for start in range(0, n, B):
        at = start + tl.arange(0, B)
        values = tl.load(x + at, at < n, other=float("-inf"))
        before, most = most, tl.maximum(most, tl.max(values))
        total = total * tl.exp(before - most) + tl.sum(tl.exp(values - most))
    tl.store(out, most + tl.log(total))


def skipping_tiles_past_the_diagonal(x, n, ROWS, B):
    if tl.program_id(1) * B > tl.program_id(0) * ROWS:
        return
    at = tl.program_id(1) * B + tl.arange(0, B)
    tl.store(x + tl.program_id(0) * n + at, 1.0, at < n)


def scanning_a_broadcast_vector(x, n, B):
    at = tl.program_id(0) * B + tl.arange(0, B)
    rows = x + tl.arange(0, 4)[:, None] * n + at
    tl.store(rows, tl.cumsum(tl.load(rows, at < n), 1), at < n)


def choosing_what_pads(x, padded, n, B):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(padded + at, tl.where(at < n, tl.load(x + at), -1.0))


def padding_through_a_block_pointer(x, padded, n, room, B):
    if tl.program_id(0) * B >= n:
        return
    block = tl.make_block_ptr(padded, (room,), (1,), (tl.program_id(0) * B,), (B,), (0,))
    tl.store(block, tl.zeros([B], tl.float32), boundary_check=(0,))


def filling_a_loops_last_tile(x, n, room, B):
    for start in range(0, n, B):
        at = start + tl.arange(0, B)
        tl.store(x + at, -1.0, at < room)


def finding_the_last_of_a_tiles_largest(x, out, n, B):
    best, place = float("-inf"), 0
    for start in range(0, n, B):
        at = start + tl.arange(0, B)
        values = tl.load(x + at, at < n, other=float("-inf"))
        place = tl.where(tl.max(values) > best, tl.max(tl.where(values == tl.max(values), at, -1)), place)
        best = tl.maximum(best, tl.max(values))
    tl.store(out, place)


def comparing_with_the_padding(x, out, n, B):
    most = tl.full([B], float("-inf"), tl.float32)
    for start in range(0, n, B):
        at = start + tl.arange(0, B)
        most = tl.maximum(most, tl.load(x + at, at < n, other=0.0))
    tl.store(out, tl.max(most))


@pytest.mark.parametrize(
    ("bounds", "is_tiling"),
    [
        ("tiles", True),
        ("0, (n + B - 1) // B", True),
        ("tiles - 1, -1, -1", True),
        ("tiles - 1, -1, -2", False),
        ("(n + B) // B", False),
        ("tl.cdiv(n - B, B)", False),
        ("tl.minimum(tiles, most)", False),
        ("tl.maximum(tiles - most, 0), tiles", False),
        ("1 if most else tiles", False),
        ("one_or_all", False),
        ("tl.program_id(0) * tl.cdiv(tiles, most), tiles", False),
        ("tl.program_id(0), tiles, tl.num_programs(0)", False),
        ("0, most * tiles, B", False),
    ],
)
def test_a_loop_must_go_over_all_the_tiles(bounds, is_tiling):
    Path("loop.py").write_text(f"""
import triton.language as tl
def kernel(x, n, most, B):
    tiles = tl.cdiv(n, B)
    one_or_all = tiles
    if most:
        one_or_all = 1
    for tile in range({bounds}):
        at = tile * B + tl.arange(0, B)
        tl.store(x + at, 1.0, at < n)
""")
    assert bool(tiling_of(load(Path("loop.py")).kernel, "B")) == is_tiling


@pytest.mark.parametrize(
    ("kernel", "over_grid", "loops"),
    [
        (over_the_grid, True, []),
        (over_a_flat_grid, True, [7]),
        (over_the_middle_of_a_flat_grid, True, [7]),
        (over_a_loop, False, [7]),
        (with_an_advancing_pointer, False, [7]),
        (with_a_block_pointer, True, []),
        (normalising_rows, True, []),
        (masked_only_sometimes, True, []),
        (adding_tiles_atomically, True, []),
        (multiplying_along_k, False, [7]),
        (rescaling_each_tile, False, [7]),
        (counting_the_padding, False, [7]),
        (centring_the_padding, False, [7]),
        (masking_what_it_has_centred, False, [7]),
        (over_the_grid_of_a_split, True, []),
    ],
)
def test_a_knob_that_only_tiles(kernel, over_grid, loops):
    use = tiling_of(kernel, "B")
    assert (use.over_grid, use.loop_lengths({"n": 100}, 16)) == (over_grid, loops)


@pytest.mark.parametrize(
    "kernel",
    [
        covering_a_row,
        choosing_what_pads,
        padding_through_a_block_pointer,
        filling_a_loops_last_tile,
        finding_the_last_of_a_tiles_largest,
        comparing_with_the_padding,
        over_a_split_masked_at_the_rows_end,
        masking_on_one_branch,
        checking_the_other_axis,
        with_no_mask,
        with_a_slot_for_each_tile,
        with_slots_in_a_flat_grid,
        choosing_by_the_number_of_tiles,
        loading_by_a_method,
        recursing,
        storing_the_knob,
        branching_on_the_knob,
        with_a_fixed_number_of_tiles,
        scanning_in_a_helper,
        scaling_by_the_tiles_largest,
        drawing_by_lane,
        within_one_page,
        with_a_scale_for_each_tile,
        decaying_at_each_tile,
        dividing_by_the_grids_size,
        padding_to_whole_tiles,
        padding_to_another_end,
        counting_the_tiles_that_hold_something,
        with_an_online_softmax,
        skipping_tiles_past_the_diagonal,
        over_a_split_masked_at_its_end,
        scanning_a_broadcast_vector,
        adding_each_tiles_largest,
        taking_the_largest_of_the_tiles_sums,
    ],
)
def test_a_knob_that_may_do_more(kernel):
    assert tiling_of(kernel, "B") is None


def with_slots_on_request(x, slots, n, SLOTS, B):
    at = tl.program_id(0) * B + tl.arange(0, B)
    tl.store(x + at, 1.0, at < n)
    if SLOTS:
        tl.store(slots + tl.program_id(0), 1.0)


def test_only_a_branch_that_is_compiled_counts():
    assert tiling_of(with_slots_on_request, "B", {"SLOTS": False})
    assert not tiling_of(with_slots_on_request, "B", {"SLOTS": True})
    assert not tiling_of(with_slots_on_request, "B")
