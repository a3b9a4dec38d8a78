"""Small updates, quantised and discrete results, and the advice that a refusal gives."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from verdicts import assert_verdicts, verdicts

from kexp.bench.kernel.inputs import InputSample, Snapshot
from kexp.bench.kernel.referee import Referee
from kexp.core.errors import InputError
from kexp.core.experiment import Method


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def verdict(reference, run, *arguments, **check):
    """Judges one call as the worker does, but in this process. It is "ok", or the error."""
    source = SimpleNamespace(
        is_capture=False,
        has=lambda name: False,
        bind=lambda name, given, *_: lambda: reference(*given),
        parameter_names=lambda name, count: "abcde",
    )
    referee, inputs = Referee(source, Method(**check), {}, nullcontext), InputSample(arguments, Snapshot, ())
    answer = referee.answer(inputs)
    outputs = referee.collect(run(*arguments), lambda result: result, answer, inputs)
    if isinstance(outputs, str):
        return outputs
    outputs = [output.copy() for output in outputs]
    inputs.undo_changes()
    return referee.verdict(outputs, answer) or "ok"


def in_place(function):
    def update(x, *rest):
        x.copy_(function(x, *rest))

    return update


OPTIMIZER = """
def inputs(device, lr, dtype):
    weights = torch.randn(6144, device=device).to(getattr(torch, dtype))
    return weights, torch.randn(6144, device=device) / 5, torch.rand(6144, device=device) + 0.5, lr
def reference(weights, m, v, lr, returns):
    new = weights.double() - lr * m.double() / (v.double().sqrt() + 1e-8)
    return new.to(weights.dtype) if returns else (weights.copy_(new), None)[1]
def run(weights, m, v, lr, mode, returns):
    step = lr * m * v.rsqrt()
    step = {"none": 0 * step, "reversed": -step, "no root": lr * m / v}.get(mode, step)
    if mode == "two thirds": step[4096:] = 0
    if mode == "too long": step *= 1.25
    return (weights - step).to(weights.dtype) if returns else weights.sub_(step)
"""


@pytest.mark.parametrize(
    ("dtype", "lr", "returns"),
    [("float32", 1e-5, False), ("float32", 1e-4, True), ("float32", 1e-3, False), ("float16", 1e-2, False)],
)
def test_an_update_is_judged_by_what_changed(cli, dtype, lr, returns):
    wrong = dict.fromkeys(("two thirds", "reversed", "no root", "too long"), "the update is")
    expected = {"right": "ok", "none": "the update is missing", **wrong}
    words = f"kernel.dtype={dtype}", f"kernel.lr={lr}", f"kernel.returns={returns}"
    found = assert_verdicts(cli, OPTIMIZER, expected, *words)
    assert not any("check.rtol" in error for error in found.values())


def test_a_result_that_only_lies_near_its_input_is_not_refused(cli):
    code = """
    def inputs(device): return torch.nn.functional.normalize(torch.randn(64, 256, device=device)).half(),
    def compute(x, mode):
        if mode == "normalised again": return x / x.square().sum(1, keepdim=True).sqrt()
        if mode == "residual": return x + x @ x.T @ x / 64
        if mode == "decay": return x * 0.999
        return x.tanh() if mode == "tanh" else x.clamp(-0.2, 0.2)
    def reference(x, mode): return compute(x.double(), mode)
    def run(x, mode): return compute(x, mode)
    """
    assert_verdicts(cli, code, dict.fromkeys(("normalised again", "residual", "decay", "tanh", "clamp"), "ok"))


def normalised(x):
    return x * x.square().mean(1, keepdim=True).rsqrt()


NEAR_THE_INPUT = {
    "a soft cap": (lambda x, w: 50 * (x / 50).tanh(), lambda x, w: 50 * (2 * (x / 25).sigmoid() - 1)),
    "a norm through fp16": (lambda x, w: normalised(x) * w, lambda x, w: (normalised(x).half() * w).float()),
    "a residual through fp16": (lambda x, w: x + w / 300, lambda x, w: (x.half() + w / 300).float()),
    "a round trip": (lambda x, w: x * 1.7 / 1.7, lambda x, w: x.clone()),
}


@pytest.mark.parametrize("form", [lambda function: function, in_place], ids=["returned", "in place"])
@pytest.mark.parametrize("name", NEAR_THE_INPUT)
def test_a_result_near_its_input_may_have_the_errors_of_its_own_size(name, form):
    weight = torch.ones(4096, dtype=torch.float32 if name == "a soft cap" else torch.half)
    assert verdict(*map(form, NEAR_THE_INPUT[name]), torch.randn(16, 4096), weight) == "ok"


def stochastically_rounded(exact, dtype):
    step = exact.abs().log2().floor().exp2() * torch.finfo(dtype).eps
    return (exact / step + torch.rand_like(exact)).floor() * step


STEPS = {
    "rounded twice": ("ok", lambda w, step: w - step.to(w.dtype)),
    "in two halves": ("ok", lambda w, step: (w - step / 2).to(w.dtype) - step / 2),
    "rounded at random": ("ok", lambda w, step: stochastically_rounded(w - step, w.dtype)),
    "reversed": ("the update is", lambda w, step: w + step),
    "doubled": ("the update is", lambda w, step: w - 2 * step),
    "first block": ("missing in part", lambda w, step: torch.cat([(w - step)[:128], w[128:]])),
    "half": ("missing in part", lambda w, step: torch.cat([(w - step)[:2048], w[2048:]])),
    "no tail": ("to [4099] still", lambda w, step: torch.cat([(w - step)[:4096], w[4096:]])),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", STEPS)
def test_an_update_of_about_one_rounding_is_judged_too(name, dtype):
    (expected, run), weights = STEPS[name], (1 + torch.randn(4100) / 10).to(dtype)
    step = torch.randn(4100).sign() * (0.9 + torch.rand(4100) / 2) * torch.finfo(dtype).eps
    assert expected in verdict(in_place(lambda w, step: w - step), in_place(run), weights, step)


@pytest.mark.parametrize("gradient_type", [torch.float32, torch.bfloat16])
def test_weight_decay_counts_though_it_is_a_hundredth_of_the_step(gradient_type):
    arguments = torch.randn(8192), torch.randn(8192).to(gradient_type)
    reference = in_place(lambda w, u: w.double() * (1 - 1e-5) - 1e-3 * u.double())
    assert verdict(reference, in_place(lambda w, u: w * (1 - 1e-5) - 1e-3 * u), *arguments) == "ok"
    assert "weight decay" in verdict(reference, in_place(lambda w, u: w - 1e-3 * u.float()), *arguments)


def test_nan_that_the_reference_writes_stops_the_run():
    with pytest.raises(InputError, match="wrote NaN to the argument a"):
        verdict(in_place(lambda w, v: w - v / v), in_place(lambda w, v: v), torch.randn(8), torch.arange(8.0))


def test_what_the_reference_leaves_unwritten_must_stay_so():
    def store(keys, cache, slots):
        cache[slots] = keys

    def store_unpadded(keys, cache, slots):
        store(keys[slots >= 0], cache, slots[slots >= 0])

    arguments = torch.randn(3, 64), torch.full((32, 64), torch.nan), torch.tensor([3, 9, -1])
    assert verdict(store_unpadded, store_unpadded, *arguments) == "ok"
    assert "leaves unwritten: 64 elements, from [31, 0]" in verdict(store_unpadded, store, *arguments)


def test_fp8_may_round_a_tie_either_way_and_nothing_else(cli):
    code = """
    def inputs(device): return (torch.randn(128, 1024, device=device).half(),)
    def reference(x): return (x.float() / (x.float().abs().amax(1, keepdim=True) / 448)).to(torch.float8_e4m3fn)
    def run(x, mode):
        y = x.float() * (448 / x.float().abs().amax(1, keepdim=True))
        if mode == "scaled in fp16": y = y.half().float()
        if mode == "truncated": y = (y.view(torch.int32) >> 20 << 20).view(torch.float32)
        if mode == "through e5m2": y = y.to(torch.float8_e5m2).float()
        if mode == "small values dropped": y = y * (y.abs() >= 16)
        if mode == "tiny values dropped": y = y * (y.abs() >= 2)
        return y.clamp(-448, 448).to(torch.float8_e5m2 if mode == "as e5m2" else torch.float8_e4m3fn)
    """
    wrong = ("truncated", "through e5m2", "as e5m2", "small values dropped", "tiny values dropped")
    expected = dict.fromkeys(wrong, "Truncation, a coarser format or dropped values")
    assert_verdicts(cli, code, {"nearest": "ok", "scaled in fp16": "ok", **expected})


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_int8_may_round_a_tie_either_way_and_nothing_else(cli, dtype):
    code = """
    def inputs(device, dtype):
        x = torch.randn(8, 2048, device=device).half().to(getattr(torch, dtype))
        x[:4, 0], x[:4, 1:17] = 127 / 16, torch.arange(0.5, 16, device=device) / 16
        assert not torch.equal(run(x, "half up"), reference(x))
        return (x,)
    def reference(x): return (x.float() / (x.float().abs().amax(1, keepdim=True) / 127)).round().to(torch.int8)
    def run(x, mode):
        y = x.float() * (127 / x.float().abs().amax(1, keepdim=True))
        q = {"truncated": y.trunc(), "seven bits": (y / 2).round() * 2, "late": (y + 0.4).floor()}
        q = q.get(mode, (y + 0.5).floor())
        if mode == "small values dropped": q = q * (q.abs() > 1)
        if mode == "one element": q[3, (y[3] - y[3].round()).abs().argmin()] -= 1
        return q.clamp(-127, 127).to(torch.int8)
    """
    wrong = ("truncated", "seven bits", "late", "small values dropped", "one element")
    assert_verdicts(cli, code, {"half up": "ok", **dict.fromkeys(wrong, "elements differ")}, f"kernel.dtype={dtype}")


def test_a_top_k_may_break_a_tie_either_way_and_nothing_else(cli):
    code = """
    def inputs(device): return ((8 * torch.randn(256, 128, device=device)).round().half(),)
    def reference(x): return tuple(x.topk(8))
    def run(x, mode):
        places = x.argsort(dim=1, descending=True, stable=True)
        if mode == "last first": places = 127 - x.flip(1).argsort(dim=1, descending=True, stable=True)
        values = x.gather(1, places)
        if mode == "repeated": places[:, 1] = places[:, 0].where(values[:, 0] == values[:, 1], places[:, 1])
        if mode == "ninth": places[:, 7] = places[:, 8]
        return values[:, :8], places[:, :8]
    """
    assert_verdicts(cli, code, {"first first": "ok", "last first": "ok", "repeated": "output 1", "ninth": "output 1"})


def test_int8_from_bf16_may_not_pass_a_wrong_scale_or_truncation_off_as_ties():
    def quantised(x, top=127):
        return (x * (top / x.abs().amax(1, keepdim=True))).round().clamp(-127, 127).to(torch.int8)

    x, pixels = torch.randn(32, 512).bfloat16(), (0.3 + 0.7 * torch.rand(32, 512)).bfloat16()
    assert verdict(lambda x: quantised(x.float()), quantised, x) == "ok"
    assert "differ" in verdict(lambda x: quantised(x.float()), lambda x: quantised(x.float(), 128), x)
    assert verdict(lambda x: (x.float() * 237).round().byte(), lambda x: (x * 237).round().byte(), pixels) == "ok"
    assert "differ" in verdict(lambda x: (x.float() * 237).round().byte(), lambda x: (x.float() * 237).byte(), pixels)


def last_first(keys, **order):
    return keys.shape[-1] - 1 - keys.flip(-1).argsort(stable=True, **order)


def test_ties_among_keys_that_the_reference_makes_may_go_either_way_unless_its_sort_is_stable():
    experts, scores, future = torch.randint(8, (128, 2)), torch.randn(64, 64), torch.ones(64, 64).triu(1) > 0
    assert verdict(lambda ids: ids.flatten().argsort(), lambda ids: last_first(ids.flatten()), experts) == "ok"
    assert "differ" in verdict(lambda ids: ids.flatten().argsort(), lambda ids: last_first(ids.T.flatten()), experts)
    assert "differ" in verdict(lambda ids: ids.argsort(stable=True), last_first, experts.flatten())

    def causal(x):
        return x.masked_fill(future, -torch.inf)

    def reference(x):
        return causal(x).topk(8).indices

    assert verdict(reference, lambda x: last_first(causal(x), descending=True)[:, :8], scores) == "ok"
    assert "differ" in verdict(reference, lambda x: x.topk(8).indices, scores)


def test_a_router_may_break_a_tie_between_scores_that_it_computes(cli):
    code = """
    def inputs(device): return torch.randn(512, 64, device=device).half(), torch.randn(64, device=device).half() / 99
    def reference(x, bias): return (x.float().sigmoid() + bias).topk(4).indices
    def run(x, bias, mode): return (x.sigmoid().float() + bias * (mode == "right")).topk(4).indices
    """
    assert_verdicts(cli, code, {"right": "ok", "no bias": "elements differ"})


def test_a_norm_that_divides_by_its_block_gets_no_advice_to_loosen_the_check(cli):
    code = """
    def inputs(device):
        return (torch.randn(4, 5000, device=device).to(torch.bfloat16 if device == "cuda" else torch.half),)
    def reference(x): return x.float() / x.float().square().mean(1, keepdim=True).sqrt()
    def run(x, mode): return (x / (x.float().square().sum(1, keepdim=True) / mode).sqrt()).to(x.dtype)
    """
    found = verdicts(cli, code, [5000, 5120, 8192])
    assert found[5000] == "ok" and "A wrong scale" in found[5120] and "too large" in found[8192]
    assert not any("check.rtol" in error for error in found.values())


BUGS = {
    "a wrong scale": lambda want, share: want * (1 + share),
    "a shift": lambda want, share: want + share,
    "one wrong row": lambda want, share: want.index_add(0, torch.tensor([3]), want[:1] * share),
    "a scale for each row": lambda want, share: want * (1 + share * want[:, :1]),
    "another function": lambda want, share: want + share * (3 * want).sin(),
    "a dropped product": lambda want, share: want + share * want[:, :1] * want[:1],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("bug", BUGS)
def test_a_looser_tolerance_is_never_advised_for_a_bug(bug, dtype):
    x = torch.randn(128, 128).to(dtype)
    shares = (2**-power for power in range(1, 15))
    errors = [verdict(lambda x: 3 * x.float(), lambda x, s=s: BUGS[bug](3 * x.float(), s).to(dtype), x) for s in shares]
    assert errors[0] != "ok" and [error for error in errors if "check.rtol" in error] == []


def attention(q, k, v, cut=lambda x: x):
    return cut((cut(q) @ cut(k).T / 8).softmax(1)) @ cut(v)


def layer(dtype, bias):
    return torch.randn(64, 1024).to(dtype), torch.randn(1024, 256).to(dtype), (bias * torch.randn(256)).to(dtype)


DROPPED_TERMS = {
    "a bias": (lambda x, w, b: x @ w + b, lambda x, w, b: x @ w, lambda: layer(torch.float32, 0.02)),
    "a bias in fp16": (lambda x, w, b: x @ w + b, lambda x, w, b: x @ w, lambda: layer(torch.float16, 0.08)),
    "of a mean": (lambda x: x.mean(1), lambda x: x[:, :-1].mean(1), lambda: [1 + torch.randn(256, 4096)]),
    "a key": (
        attention,
        lambda q, k, v: attention(q, k[:-1], v[:-1]),
        lambda: (torch.randn(32, 64) / 10, torch.randn(1024, 64), 1 + torch.randn(1024, 64)),
    ),
}


@pytest.mark.parametrize("name", DROPPED_TERMS)
def test_a_dropped_term_that_looks_like_rounding_gets_no_such_advice_either(name):
    reference, run, inputs = DROPPED_TERMS[name]
    error = verdict(reference, run, *inputs())
    assert "elements differ" in error and "check.rtol" not in error


@pytest.mark.parametrize(
    "cut", [lambda x: (x.view(torch.int32) & -8192).view(torch.float32), lambda x: x.half().float()]
)
def test_tf32_gets_a_tolerance_that_passes_it(cut):
    for reference, run in (
        (lambda q, k, v: q @ k.T, lambda q, k, v: cut(q) @ cut(k).T),
        (attention, partial(attention, cut=cut)),
    ):
        arguments = [torch.randn(128, 64) for _ in range(3)]
        assert "check.rtol=0.005" in verdict(reference, run, *arguments)
        assert verdict(reference, run, *arguments, rtol=0.005) == "ok"


def test_tf32_with_a_wrong_scale_gets_no_such_advice():
    def cut(x):
        return (x.view(torch.int32) & -8192).view(torch.float32)

    error = verdict(torch.mm, lambda a, b: 1.002 * (cut(a) @ cut(b)), torch.randn(64, 1024), torch.randn(1024, 64))
    assert "elements differ" in error and "check.rtol" not in error


PARTS = {
    "rounded at random": ("ok", lambda w, step: stochastically_rounded(w - step, w.dtype)),
    "in two halves": ("ok", lambda w, step: (w - step / 2).to(w.dtype) - step / 2),
    "a quarter reversed": ("the update is", lambda w, step: w - torch.cat([step[:3072], -step[3072:]])),
    "a quarter misplaced": ("the update is", lambda w, step: w - torch.cat([step[:3072], step[:1024]])),
    "every second": ("the update is", lambda w, step: w - step * (torch.arange(4096) % 2)),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", PARTS)
def test_an_update_of_two_steps_may_not_be_wrong_in_a_part(name, dtype):
    (expected, run), weights = PARTS[name], (1 + torch.randn(4096) / 10).to(dtype)
    step = 2.05 * torch.randn(4096).sign() * torch.finfo(dtype).eps
    assert expected in verdict(in_place(lambda w, step: w - step), in_place(run), weights, step)


def truncated(values, part):
    values[part] = (values[part].view(torch.int32) >> 20 << 20).view(torch.float32)
    return values


FP8_PARTS = {
    "a scale that is too small by a rounding of bf16": ("ok", lambda y: y * (1 - 2**-7)),
    "in bf16": ("ok", lambda y: y.bfloat16()),
    "the last columns": ("from about column 512", lambda y: truncated(y, (..., slice(512, None)))),
    "the last rows": ("4 rows, from row 60", lambda y: truncated(y, slice(60, None))),
    "clipped early": ("its largest values", lambda y: y.clamp(-416, 416)),
}


@pytest.mark.parametrize("name", FP8_PARTS)
def test_fp8_may_not_be_truncated_in_a_part(name):
    def quantised(x, change=lambda y: y):
        return change(x.float() * (448 / x.float().abs().amax(1, keepdim=True))).to(torch.float8_e4m3fn)

    expected, change = FP8_PARTS[name]
    assert expected in verdict(quantised, partial(quantised, change=change), torch.randn(64, 576).half())


def test_what_is_made_from_tied_indices_may_follow_the_first_or_the_last():
    experts, counts, pages = torch.randint(8, (256,)), torch.randint(20, (64, 64)), torch.randperm(4096).view(64, 64)

    def tokens(ids):
        return ids.argsort() // 2

    def best_pages(counts, pages):
        return pages.gather(1, counts.topk(4).indices)

    for order in (partial(torch.argsort, stable=True), last_first):
        assert verdict(tokens, lambda ids, order=order: order(ids) // 2, experts) == "ok"
        assert verdict(best_pages, lambda c, p, order=order: p.gather(1, order(-c)[:, :4]), counts, pages) == "ok"
    assert "differ" in verdict(tokens, lambda ids: tokens(ids)[[0, *range(255)]], experts)
    assert "differ" in verdict(lambda ids: ids.argsort(stable=True) // 2, lambda ids: last_first(ids) // 2, experts)
