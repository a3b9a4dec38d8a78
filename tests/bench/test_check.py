import pytest
import torch

from kexp.bench.kernel.check import Expected
from kexp.bench.kernel.memory import PoisonedAllocations, Snapshot
from kexp.core.errors import InputError
from kexp.core.experiment import Method


def mismatch(got, want, inputs=(), **tolerances):
    return Expected(want, inputs, Method(**tolerances)).mismatch(got)


@pytest.fixture
def want():
    return torch.randn(1000, 1000, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize("scale", [1, 8])
def test_rounding_passes_and_one_wrong_element_does_not(want, dtype, scale):
    got = want * scale
    assert mismatch(got.to(dtype), want * scale) is None
    got[7, 3] += 2 * scale
    assert "1 of 1,000,000 elements differ; at [7, 3]" in mismatch(got.to(dtype), want * scale)


def test_small_values_are_held_to_their_own_scale(want):
    assert mismatch(torch.zeros_like(want), want * 1e-9)


def test_a_small_shift_of_every_element_is_caught(want):
    sums, halves = 100 + want, [want.half()]
    assert "off throughout" in mismatch(sums * 0.994, sums, halves)


def test_a_narrower_result_buys_no_slack(want):
    expected = Expected(want, [want], Method())
    assert expected.mismatch(want) is None
    assert expected.mismatch(want.to(torch.float8_e4m3fn))


def test_huge_outliers_excuse_nothing(want):
    want[:, 400:] = -1e30
    assert mismatch(want + 0.1, want)


def test_the_tolerance_follows_the_narrowest_dtype_and_can_be_set(want):
    got = want * 1.002
    assert mismatch(got, want)
    assert mismatch(got, want, [torch.ones(1, dtype=torch.float16)]) is None
    assert mismatch(got, want, rtol=0.004) is None
    assert mismatch(want + 0.5, want, rtol=0, atol=0.6) is None
    assert mismatch(want.half(), want, rtol=0, atol=0)


def test_nan_never_passes_and_infinity_must_match():
    inf = torch.tensor([1.0, float("inf")])
    assert mismatch(inf, inf) is None
    assert mismatch(-inf, inf)
    assert mismatch(torch.ones(2), inf)
    assert mismatch(torch.tensor([1.0, float("nan")]), torch.ones(2), rtol=1e9, atol=1e9)
    with pytest.raises(InputError, match="NaN"):
        mismatch(inf, inf - inf)


def test_tuples_and_integers():
    want = (torch.ones(3), torch.tensor([10**9, 5]), torch.tensor([True]))
    assert mismatch((want[0], want[1].int(), want[2]), want) is None
    assert mismatch((want[0], want[1] + torch.tensor([1, 0]), want[2]), want).startswith("output 1")
    assert "returned 1 tensors" in mismatch(want[0], want)
    assert "shape" in mismatch(torch.ones(1), torch.ones(3))
    assert "returned None" in mismatch(None, want)


def test_new_memory_is_poisoned():
    with PoisonedAllocations():
        floats, integers, zeros = torch.empty(4), torch.zeros(1).new_empty(4, dtype=torch.int32), torch.zeros(4)
    assert floats.isnan().all()
    assert (integers > 2**30).all()
    assert not zeros.any()


def test_a_snapshot_sees_a_permutation_through_a_view():
    data = torch.tensor([[1.0, float("nan"), 3.0]])
    snapshot = Snapshot(data.T)
    assert not snapshot.changed()
    data.copy_(data.flip(1))
    assert snapshot.changed()
    snapshot.restore()
    assert data[0, 0] == 1
