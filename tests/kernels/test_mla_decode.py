from itertools import product

import pytest
import torch

import kexp
from kexp.core.point import Point, point
from kexp.kernels import mla_decode
from kexp.kernels._common import torch_dtype
from kexp.kernels._mla import kinds
from kexp.kernels._mla.shipped import nearest_table
from kexp.tables.table import Entry, Rule, Table

DEEPSEEK = {"QH": 128, "KVH": 1, "QKD": 576, "VD": 512, "cache_dtype": "bf16"}
OPTIONS = {"num_warps": 4, "num_stages": 2}
KINDS = {
    "v1_2stages": ({"BLOCK_N": 16}, {"BLOCK_N": 32}),
    "v1_2stages_tc": ({"BLOCK_N": 32}, {"BLOCK_N": 16}),
    "v2": ({"BLOCK_N": 16, "NUM_KV_SPLITS": 3}, {}),
    "v2_tc": ({"BLOCK_N": 32, "BLOCK_DIM": 512, "NUM_KV_SPLITS": 3}, {}),
    "balanced_tc": ({"BLOCK_N": 32, "PER_SM": 2}, {}),
}


def config(kind, **changes):
    first, second = KINDS[kind]
    return {"kernel_kind": kind, "stage1": first | OPTIONS | changes, "stage2": second | OPTIONS}


def problem(device, lengths, QH=3, KVH=1, QKD=48, VD=32, page_size=16, dtype="fp16", cache_dtype=None):
    """Whatever lies past a sequence's end, in its last page or its block table, must never be used."""
    torch.manual_seed(0)
    width = -(-max(*lengths, 1) // page_size)
    cache = torch.randn(len(lengths) * width, page_size, KVH, QKD, device=device)
    block_table = torch.randperm(len(cache), device=device).view(len(lengths), width).int()
    for pages, length in zip(block_table, lengths, strict=True):
        cache[pages[(length - 1) // page_size], (length - 1) % page_size + 1 :] = torch.nan
        pages[(length - 1) // page_size + 1 :] = 2**30
    q = torch.randn(len(lengths), QH, QKD, device=device, dtype=torch_dtype(dtype))
    return q, cache.to(torch_dtype(cache_dtype or dtype)), block_table, torch.tensor(lengths, device=device).int(), VD


def assert_right(arguments, chosen, tolerance=3e-3):
    result = mla_decode.run(*arguments, **chosen)
    torch.testing.assert_close(result.float(), mla_decode.reference(*arguments), atol=tolerance, rtol=tolerance)


def test_the_reference_and_the_baseline_are_torchs_attention(device):
    cache = mla_decode.shared(device, [{"batch": 3, "kv_len": 20}], "fp16", 8, True, 2, 48)
    q, _, block_table, lengths = arguments = mla_decode.inputs(cache, "fp16", 3, 20, True, 4)
    assert sorted(lengths.tolist()) == [10, 20, 30]
    for row, (pages, length) in enumerate(zip(block_table, lengths, strict=True)):
        keys = cache[pages].flatten(0, 1)[:length].float().transpose(0, 1).repeat_interleave(2, 0)
        expected = torch.nn.functional.scaled_dot_product_attention(q[row, :, None].float(), keys, keys[..., :32])[:, 0]
        torch.testing.assert_close(mla_decode.reference(*arguments, 32)[row], expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(mla_decode.baseline(*arguments, 32)[row].float(), expected, atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "shape",
    [
        {"lengths": [1, 5, 16, 70]},
        {"lengths": [0, 0, 67, 0, 1, 0]},
        {"lengths": [33], "QH": 1, "QKD": 576, "VD": 512, "page_size": 64},
        {"lengths": [20, 3], "QH": 6, "KVH": 2, "QKD": 52, "VD": 40, "page_size": 5},
        {"lengths": [18], "QH": 19, "QKD": 32, "page_size": 1},
        {"lengths": [40], "cache_dtype": "fp8"},
    ],
    ids=str,
)
def test_matches_the_reference(device, kind, shape):
    assert_right(problem(device, **shape), config(kind))


@pytest.mark.parametrize(
    "changes", [{"NUM_KV_SPLITS": 1}, {"NUM_KV_SPLITS": 9}, {"NUM_KV_SPLITS": 70}, {"BLOCK_DIM": 16}], ids=str
)
def test_any_split_of_keys_and_columns_even_into_more_slices_than_keys(device, changes):
    assert_right(problem(device, [2, 50], QH=2), config("v2_tc", **changes))


@pytest.mark.parametrize("per_sm", [1, 3, 13])
@pytest.mark.parametrize("lengths", [[700], [1, 400, 0, 0, 33, 290], [0], [3] * 9, [512, 512, 512]], ids=str)
def test_any_cut_of_a_batch_into_shares(device, lengths, per_sm):
    assert_right(problem(device, lengths, QH=2), config("balanced_tc", PER_SM=per_sm, BLOCK_N=64))


@pytest.mark.parametrize(
    ("lengths", "pieces"),
    [([512] * 8, {1}), ([1024] * 2, {2}), ([512] * 7 + [448], {1, 2}), ([2048] * 8, {1, 2})],
    ids=["two each", "half each", "unequal", "too long to be worth it"],
)
def test_equal_sequences_are_cut_no_more_than_need_be(device, lengths, pieces, monkeypatch):
    made, share_out = [], kinds._share_out
    monkeypatch.setattr(kinds, "multiprocessors", lambda _: 5)
    monkeypatch.setattr(kinds, "_share_out", lambda *arguments: made.append(share_out(*arguments)) or made[0])
    assert_right(problem(device, lengths, QH=1), config("balanced_tc", PER_SM=1, BLOCK_N=64))
    assert set(made[0][1].spans[:, 1].tolist()) == pieces


def test_a_batch_beyond_the_usual_kernels_size(device):
    assert_right(problem(device, [0] * 255 + [2, 40], QH=1), config("balanced_tc"))


def test_128_heads(device):
    assert_right(problem(device, [40], QH=128), config("v2_tc", BLOCK_H=64, NUM_KV_SPLITS=1))


@pytest.mark.parametrize("kind", KINDS)
def test_a_cache_past_two_to_the_31_elements(device, kind):
    q, small, block_table, lengths, VD = problem(device, [40], QH=1)
    first = 2**31 // small[0].numel() + 1
    cache = small.new_empty(first + len(small), *small.shape[1:])  # pages that are never touched take no host memory
    cache[first:] = small
    assert_right((q, cache, block_table + first, lengths, VD), config(kind))


def table_of(*kinds):
    entries = [Entry(Point(batch=1, kv_len=100 * n), point(config(kind))) for n, kind in enumerate(kinds)]
    return Table("test", dict.fromkeys(["batch", "kv_len"], Rule.NEAREST), entries)


def test_decode_dispatches_through_a_table_and_applies_both_scales(device):
    q, cache, *paging, VD = problem(device, [7, 30], cache_dtype="fp8")
    expected = mla_decode.reference(2 * q, cache.float() / 4, *paging, VD)
    for mean_length in (None, 100):
        options = {"value_dim": VD, "cache_scale": 0.25, "mean_length": mean_length, "table": table_of("v2", "v2_tc")}
        result = mla_decode.decode(q, cache, *paging, scale=2 * 48**-0.5, **options)
        torch.testing.assert_close(result.float(), expected, atol=2e-3, rtol=2e-3)
    with pytest.raises(kexp.InputError, match="contiguous cache"):
        mla_decode.decode(q, cache[:, ::2], *paging, scale=1.0, **options)


@pytest.mark.filterwarnings("ignore::kexp.TableWarning")
def test_decode_needs_no_table_of_ones_own(device):
    *tensors, VD = arguments = problem(device, [9], QH=2)
    result = mla_decode.decode(*tensors, scale=48**-0.5, value_dim=VD)
    torch.testing.assert_close(result.float(), mla_decode.reference(*arguments), atol=3e-3, rtol=3e-3)


@pytest.mark.parametrize("heads", [16, 128])
def test_the_folder_of_shipped_tables_gives_the_default_file(heads):
    shape = {"QH": heads, "KVH": 1, "QKD": 576, "VD": 512, "cache_dtype": "bf16"}
    with pytest.warns(kexp.TableWarning, match="default"):
        default = kexp.load_table(mla_decode.SHIPPED_TABLES, device="NVIDIA L40S", **shape)
    assert default.exact(batch=128, kv_len=16384).config["kernel_kind"] in KINDS


@pytest.mark.parametrize(
    ("changes", "device", "capability", "ending"),
    [
        ({"QH": 64}, "NVIDIA H200", 90, "h200_128_heads.json"),
        ({"QH": 64, "cache_dtype": "fp8"}, "NVIDIA H100 PCIe", 90, "h100_128_heads.json"),
        ({"QH": 32}, "NVIDIA H20", 90, "h100_16_heads.json"),
        ({"QKD": 1088, "VD": 1024}, "NVIDIA H200", 90, "default.json"),
        ({"cache_dtype": "fp32"}, "NVIDIA H200", 90, "default.json"),
        ({}, "NVIDIA L40S", 89, "default.json"),
    ],
)
def test_a_card_borrows_the_nearest_table_of_its_architecture_that_fits(changes, device, capability, ending):
    with pytest.warns(kexp.TableWarning, match="no table for"):
        assert nearest_table(DEEPSEEK | changes, device, capability).name.endswith(ending)


@pytest.mark.filterwarnings("error")
def test_a_cards_own_table_comes_without_a_warning():
    for device, heads in product(("NVIDIA H100 80GB HBM3", "NVIDIA H200"), (16, 128)):
        found = nearest_table(DEEPSEEK | {"QH": heads}, device, 90).provenance
        assert (found["device"], found["shapes"]["QH"]) == (device, heads)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cache_dtype", ["bf16", "fp8"])
def test_deepseeks_shape_replays_in_a_cuda_graph_with_other_lengths(kind, cache_dtype):
    q, cache, block_table, lengths, VD = problem("cuda", [1000, 65], 16, 1, 576, 512, 64, "bf16", cache_dtype)
    mla_decode.decode(q, cache, block_table, lengths, scale=1.0, table=table_of(kind))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = mla_decode.decode(q, cache, block_table, lengths, scale=576**-0.5, table=table_of(kind))
    lengths -= 64
    graph.replay()
    expected = mla_decode.reference(q, cache, block_table, lengths, VD)
    torch.testing.assert_close(result.float(), expected, atol=2e-2, rtol=2e-2)


def in_roles(block):
    return {"kernel_kind": "balanced_wgmma", "stage1": {"BLOCK_N": block}, "stage2": OPTIONS}


on_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("lengths", [[0], [1], [0, 1, 4001, 64, 33, 0, 9000, 700], [3] * 300, [40_000]], ids=len)
@pytest.mark.parametrize(
    "shape",
    [{"QH": 128, "page_size": 64, "dtype": "bf16"}, *({"QH": 140, "KVH": 2, "page_size": n} for n in (32, 128))],
    ids=str,
)
def test_the_hopper_kind_matches_the_reference(lengths, shape):
    arguments = problem("cuda", lengths, QKD=576, VD=512, **shape)
    assert_right(arguments, in_roles(min(64, shape["page_size"])), 2e-2 if shape.get("dtype") == "bf16" else 3e-3)


@pytest.mark.parametrize("change", [{"cache_dtype": "fp8"}, {"page_size": 16}, {"QKD": 320, "VD": 256}], ids=str)
def test_the_hopper_kind_refuses_what_it_cannot_run(device, change):
    with pytest.raises(kexp.InputError, match="balanced_wgmma takes keys of 576"):
        mla_decode.run(*problem(device, [9], **{"QKD": 576, "VD": 512, "page_size": 64} | change), **in_roles(32))


@pytest.mark.gpu
@on_hopper
@pytest.mark.filterwarnings("ignore::kexp.TableWarning")
@pytest.mark.parametrize("heads", [16, 64, 128])
@pytest.mark.parametrize(
    "cache", [{"page_size": 64}, {"page_size": 16}, {"page_size": 64, "cache_dtype": "fp8"}], ids=str
)
def test_the_shipped_tables_serve_any_cache(heads, cache):
    *tensors, _ = arguments = problem(
        "cuda", [0, 1, 4001, 64, 33, 0, 9000, 700], heads, 1, 576, 512, dtype="bf16", **cache
    )
    result = mla_decode.decode(*tensors, scale=576**-0.5)
    torch.testing.assert_close(result.float(), mla_decode.reference(*arguments), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("change", [{"cache_dtype": "fp8"}, {"page_size": 16}], ids=str)
def test_a_shipped_entry_of_the_hopper_kind_gives_way_where_it_cannot_run(device, change, monkeypatch):
    table = nearest_table(DEEPSEEK, "NVIDIA H100 80GB HBM3", 90)
    assert table.lookup(batch=8, kv_len=4096).config["kernel_kind"] == "balanced_wgmma"
    monkeypatch.setattr(mla_decode, "_shipped_table", lambda *_: table)
    *tensors, _ = arguments = problem(device, [70, 1, *[0] * 6], **{"QKD": 576, "VD": 512, "page_size": 64} | change)
    result = mla_decode.decode(*tensors, scale=576**-0.5, mean_length=4096)
    torch.testing.assert_close(result.float(), mla_decode.reference(*arguments), atol=3e-3, rtol=3e-3)
    with pytest.raises(kexp.InputError, match="balanced_wgmma takes"):
        mla_decode.decode(*tensors, scale=1.0, mean_length=4096, table=table)
