"""The graph operators against torch, over seeded shapes, dimensions and reductions."""

import random

import pytest
import torch

from kexp.bench.kernel.check import Expected
from kexp.core.experiment import Method
from kexp.kernels import graph_ops
from kexp.kernels._graph.settings import DENSE, checked_settings

REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")
VARIANTS = [
    *({"operator": name} for name in ("gather", "index_select", "scatter")),
    *({"operator": "scatter_reduce", "reduce": r, "include_self": own} for r in REDUCTIONS for own in (True, False)),
    *({"operator": "index_reduce", "reduce": r, "include_self": own} for r in REDUCTIONS[1:] for own in (True, False)),
]


def draw(variant, rng, device):
    shape = [rng.choice([1, 2, 3, 7, 20]) for _ in range(rng.randint(1, 3))]
    dim, picks = rng.randrange(-len(shape), len(shape)), rng.choice([1, 5, 23])
    settings = {
        "input_shape": shape,
        "dim": dim,
        "indices": rng.choice(["uniform", "power_law"]),
        "sorted": rng.random() < 0.3,
    }
    if variant["operator"] in DENSE:
        index = [rng.choice([size, rng.randint(1, size)]) for size in shape]
        index[dim] = picks
        settings |= {"index_shape": index, "edges": rng.random() < 0.3}
        settings |= (
            {} if variant["operator"] == "gather" else {"src_shape": [size + rng.randint(0, 1) for size in index]}
        )
    else:
        settings |= {"index_size" if variant["operator"] == "index_select" else "index_shape": picks}
    torch.manual_seed(rng.randrange(2**31))
    return graph_ops.inputs(device, **checked_settings(variant | settings))[0]


def mismatch(result, call):
    return Expected(graph_ops.reference(call), [call.given], Method()).mismatch(graph_ops.comparable(result, call))


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: "-".join(map(str, variant.values())))
def test_matches_torch(device, variant):
    rng = random.Random(str(variant))
    for _ in range(8):
        call = draw(variant, rng, device)
        before = call.given.clone()
        result = graph_ops.run(call, 256, rng.choice([4, 16]), 2, PEEK=rng.random() < 0.5)
        assert mismatch(result, call) is None and mismatch(graph_ops.baseline(call), call) is None
        assert torch.equal(call.given, before)
        if variant["operator"] != "scatter":
            torch.testing.assert_close(result, graph_ops.baseline(call), atol=1e-5, rtol=1e-4)


def test_scatter_may_keep_any_duplicate_and_nothing_else():
    call = graph_ops.Call(
        "scatter", torch.tensor([7.0, 8.0]), 0, torch.tensor([0, 0]), torch.tensor([1.0, 2.0]), "replace", True
    )
    verdicts = [
        mismatch(torch.tensor(result), call) is None
        for result in ([1.0, 8.0], [2.0, 8.0], [3.0, 8.0], [7.0, 8.0], [1.0, 2.0])
    ]
    assert verdicts == [True, True, False, False, False]


def test_power_law_indices_crowd_a_few_nodes():
    settings = {"operator": "index_select", "input_shape": [1000], "dim": 0, "index_size": 10_000, "sorted": True}
    uniform, skewed = (graph_ops.inputs("cpu", **settings, indices=law)[0].ids for law in ("uniform", "power_law"))
    assert uniform.bincount().max() < 50 and skewed.bincount().max() > 500
    assert torch.equal(skewed, skewed.sort().values)
