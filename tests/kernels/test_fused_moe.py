import pytest
import torch

from kexp.engines.moe.file import KNOBS
from kexp.kernels import fused_moe
from kexp.kernels._moe.steps import PAIRS_AT_ONCE, group_pairs


def layer(device, M, E=4, N=40, K=72, topk=2, ep=1, routing="uniform", dtype="fp16"):
    torch.manual_seed(M)
    return fused_moe.inputs(fused_moe.shared(device, dtype, E, N, K), M, topk, ep, routing)


def config(*values):
    return dict(zip(KNOBS, values, strict=True))


def test_the_reference_is_the_definition(device):
    x, w1, w2, weights, experts = arguments = layer(device, 5, ep=2)
    expected = torch.zeros(x.shape, dtype=torch.float64, device=device)
    for token, choice in (experts < len(w1)).nonzero().tolist():
        expert = experts[token, choice]
        gate, up = (w1[expert].double() @ x[token].double()).chunk(2)
        expected[token] += weights[token, choice] * (w2[expert].double() @ (gate * gate.sigmoid() * up))
    torch.testing.assert_close(fused_moe.reference(*arguments).double(), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("tiling", [(16, 32, 64, 1, 4, 2), (32, 64, 64, 16, 4, 3), (16, 32, 128, 3, 8, 2)])
@pytest.mark.parametrize(
    "shape",
    [{"M": 1}, {"M": 37}, {"M": 20, "E": 33, "topk": 3, "routing": "skewed"}, {"M": 9, "E": 1, "ep": 4}],
    ids=str,
)
def test_matches_the_reference_where_no_block_divides(device, shape, tiling):
    arguments = layer(device, **shape)
    result = fused_moe.run(*arguments, **config(*tiling))
    torch.testing.assert_close(result.float(), fused_moe.reference(*arguments), atol=3e-3, rtol=3e-3)


def test_ungated_experts_and_a_fused_shared_one(device):
    weights = fused_moe.shared(device, "fp16", E=5, N=40, K=72, gated=False)
    x, w1, w2, scores, experts = arguments = fused_moe.inputs(weights, 7, 3, 1, "uniform", fused_experts=1)
    assert (experts[:, -1] == 4).all() and (experts[:, :-1] < 4).all()
    outputs = torch.einsum("ekn,ten->tek", w2.float(), torch.einsum("enk,tk->ten", w1.float(), x.float()).relu() ** 2)
    expected = (outputs[torch.arange(7)[:, None], experts] * scores[..., None]).sum(1)
    torch.testing.assert_close(fused_moe.reference(*arguments), expected, atol=1e-4, rtol=1e-4)
    result = fused_moe.run(*arguments, **config(16, 32, 64, 1, 4, 2))
    torch.testing.assert_close(result.float(), expected, atol=1e-2, rtol=5e-3)


def test_groups_hold_each_pair_once_under_its_own_expert(device):
    experts = torch.randint(0, 5, (PAIRS_AT_ONCE + 9, 1), device=device)
    experts[experts == 3] = 0
    groups = group_pairs(experts, 5, 32)
    used, tile_experts, slots = groups.plan.split([1, groups.most_tiles, 32 * groups.most_tiles])
    tiles = slots.view(-1, 32)[: int(used)]
    real = tiles < groups.pairs
    assert sorted(tiles[real].tolist()) == list(range(len(experts)))
    assert torch.equal(experts[tiles[real], 0], tile_experts[: len(tiles), None].expand_as(tiles)[real].long())
    assert real.any(dim=1).all()


def test_skewed_routing_favours_some_experts(device):
    def busiest(routing):
        return layer(device, 2000, E=16, routing=routing)[-1].flatten().bincount().max()

    assert busiest("skewed") > 3 * busiest("uniform")


@pytest.mark.parametrize(
    ("M", "E", "expected"),
    [
        (32, 8, (16, 64, 128, 1, 4, 4)),
        (96, 8, (32, 128, 64, 1, 4, 3)),
        (1024, 8, (128, 128, 64, 1, 8, 3)),
        (1536, 8, (128, 128, 64, 16, 8, 3)),
        (4096, 128, (128, 128, 64, 1, 8, 3)),
    ],
)
def test_the_incumbent_is_vllms_default(M, E, expected):
    assert fused_moe.default(M, E) == config(*expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_replays_in_a_cuda_graph_with_another_routing(dtype):
    """Capture fails on any host synchronisation."""
    arguments, tiling = layer("cuda", 300, E=128, N=384, K=2048, topk=8, dtype=dtype), fused_moe.default(300, 128)
    fused_moe.run(*arguments, **tiling)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fused_moe.run(*arguments, **tiling)
    arguments[-1].copy_((arguments[-1] + 7) % 128)
    graph.replay()
    torch.testing.assert_close(result.float(), fused_moe.reference(*arguments), atol=1e-2, rtol=2e-2)
