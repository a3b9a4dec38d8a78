"""Pinned kernels under torch.compile. Each writes down the block that it was given.

On a GPU, Inductor compiles them. Elsewhere Dynamo and AOTAutograd do all that they would, and the graph's launches go
to Triton's interpreter. The test runs this file with the interpreter off, since Dynamo takes only real kernels.
"""

import warnings
from itertools import product
from pathlib import Path

import pytest
import torch
import torch.utils._triton
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

import kexp
from kexp.backends.triton import dynamo
from kexp.backends.triton.hook import LaunchHook
from kexp.core.files import write_json
from kexp.core.point import Point
from kexp.tables import native
from kexp.tables.table import Entry, Rule, Table

DEVICE, BACKEND = ("cuda", "inductor") if torch.cuda.is_available() else ("cpu", "aot_eager")
BUILD = triton.JITFunction.run
if DEVICE == "cpu":
    import offline  # noqa: F401

    torch.utils._triton.has_triton = lambda: True
    triton.JITFunction.run = lambda self, *args, **kwargs: InterpretedFunction(self.fn).run(*args, **kwargs)
import torch._dynamo.testing  # noqa: E402
import torch._inductor.runtime.triton_heuristics  # noqa: E402


def double(x, out, used, n, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)
    tl.store(used, BLOCK)
    tl.store(used + 1, WHOLE)


def autotuned(**options):
    configs = [triton.Config({"BLOCK": block}, pre_hook=options.pop("hook", None)) for block in (16, 32, 64)]
    return triton.autotune(configs, key=["n"], do_bench=lambda *_, **__: 1 / 0, **options)(triton.jit(double))


def table(**provenance):
    blocks = {100: 32, 200: 32, 1000: 64}
    entries = [Entry(Point(n=n, dtypes="fp32,fp32,int32"), Point(BLOCK=b, num_warps=2)) for n, b in blocks.items()]
    return Table("test", dict.fromkeys(entries[0].case, Rule.NEAREST), entries, provenance=provenance)


def launcher(kernel, grid=None, **given):
    def run(x):
        out, used, n = torch.empty_like(x), torch.zeros(2, dtype=torch.int32, device=x.device), len(x)
        kernel[grid or (lambda meta: (triton.cdiv(n, meta["BLOCK"]),))](x, out, used, n, **given)
        return out, used

    return run


def compiled(run, fullgraph=True):
    """What each size's kernel was given, and the counter of graphs."""
    torch.compiler.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend(BACKEND)
    function = torch.compile(run, backend=counter, fullgraph=fullgraph, dynamic=True)

    def given(n):
        out, used = function(x := torch.randn(n, device=DEVICE))
        torch.testing.assert_close(out, 2 * x)
        return used.tolist()

    return given, counter


def check_ranges(kernel, **arguments):
    given, counter = compiled(launcher(kexp.pin(kernel, table(), strict=True), WHOLE=False, **arguments))
    assert [given(n)[0] for n in (50, 100, 151, 600, 601, 1000, 3000)] == [32, 32, 32, 32, 64, 64, 64]
    assert counter.frame_count == 2, "one graph for each config, and none for each size"


check_ranges(autotuned())
check_ranges(triton.jit(double), BLOCK=16, num_warps=8)


def typed(x, out, used, n, KIND: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n).to(KIND), at < n)
    tl.store(used, BLOCK)


# Sizes share a graph beside a constant that a table holds as text, and also where no entry has that constant.
for kind, block in {tl.float32: 32, tl.float64: 16}.items():
    by_kind = Table(
        "test", dict.fromkeys(("n", "KIND"), Rule.NEAREST), [Entry(Point(n=9, KIND="fp32"), Point(BLOCK=32))]
    )
    given, counter = compiled(launcher(kexp.pin(triton.jit(typed), by_kind), KIND=kind, BLOCK=16))
    assert ([given(n)[0] for n in (50, 100, 151)], counter.frame_count) == ([block] * 3, 1)

# A back end other than Inductor has Triton build the stand-in for a kernel that has never been launched.
stand_in = dynamo._unhooked_copy([triton.jit(double)])
assert BUILD(stand_in, *[torch.ones(4, device=DEVICE)] * 3, 4, 16, False, grid=(1,), warmup=True).name == "double"

# Heuristics around a plain kernel see the table's config, and those around an autotuner still work.
whole = triton.heuristics({"WHOLE": lambda named: named["BLOCK"] == 64})
given, _ = compiled(launcher(kexp.pin(whole(triton.jit(double)), table()), BLOCK=16))
assert [given(100), given(1000)] == [[32, 0], [64, 1]]
given, _ = compiled(launcher(kexp.pin(triton.heuristics({"WHOLE": lambda _: True})(autotuned()), table())))
assert given(1000) == [64, 1]

# The kernel's own pruning holds, on symbols too.
narrow = {
    "early_config_prune": lambda configs, named, **_: [c for c in configs if 12 * c.kwargs["BLOCK"] <= named["n"]]
}
given, _ = compiled(launcher(kexp.pin(autotuned(prune_configs_by=narrow), table()), WHOLE=False))
assert [given(700)[0], given(800)[0]] == [32, 64]


# A block that the author does not list serves on its evidence, and only where the grid follows it.
def with_evidence(kernel):
    hook, case = LaunchHook(kernel), Point(n=1000, dtypes="fp32,fp32,int32")
    facts = {"pins": "", "users_space": False, "triton": triton.__version__, "architecture": hook.architecture}
    facts |= {"target_hash": hook.source_hash, "list_hash": hook.list_hash}
    record = {"constants": {"WHOLE": "False"}, "any_size": {"BLOCK": [8]}, "over_grid": ["BLOCK"]}
    evidence = {"provenance": facts, "figures": {case: {"launch": record}}}
    entries = [Entry(case, Point(BLOCK=8))]
    return kexp.pin(kernel, Table("test", dict.fromkeys(case, Rule.NEAREST), entries, **evidence), strict=True)


assert compiled(launcher(with_evidence(autotuned()), WHOLE=False))[0](500)[0] == 8
with pytest.raises(Exception, match="nothing shows that BLOCK=8"):
    compiled(launcher(with_evidence(autotuned()), grid=(32,), WHOLE=False))[0](500)

# A launcher may look its own config up.
unpinned, own_table = triton.jit(double), table()
given, counter = compiled(lambda x: launcher(unpinned, WHOLE=False, **own_table.lookup(n=len(x)).config)(x))
assert ([given(n)[0] for n in (50, 500, 700)], counter.frame_count) == ([32, 32, 64], 2)

# A lookup gives the same as outside a graph where it passes the nearest row by, for a later axis or for the size.
rows = [(8, 64, 64), (16, 128, 64), (16, 128, 128), (16, 128, 512), (16, 64, 128), (16, 64, 512)]
for rule, depth in product((Rule.ROUND_UP, Rule.NEAREST), (64, 128)):
    axes = {"causal": Rule.NEAREST, "H": Rule.NEAREST, "D": Rule.EXACT, "n": rule}
    deep = Table("test", axes, [Entry(Point(causal=True, H=h, D=d, n=n), Point(BLOCK=n)) for h, d, n in rows])

    def block(x, lookup=deep.lookup, depth=depth):
        return x.new_zeros(()) + lookup(causal=1, H=8, D=depth, n=len(x)).config["BLOCK"]

    torch.compiler.reset()
    traced, vectors = torch.compile(block, backend="eager", dynamic=True), list(map(torch.ones, (500, 100, 9)))
    assert list(map(traced, vectors)) == list(map(block, vectors))

# A function that was compiled before the pin is compiled again.
late = triton.jit(double)
given, _ = compiled(launcher(late, BLOCK=16, WHOLE=False))
assert given(1000)[0] == 16
kexp.pin(late, table())
assert given(1000)[0] == 64

# torch.compile cannot take a pre_hook, so the launch is left to Python, where the pin holds.
given, _ = compiled(launcher(kexp.pin(autotuned(hook=lambda _: None), table()), WHOLE=False), fullgraph=False)
assert given(1000)[0] == 64

# A custom operator's launches are traced by another part of torch.
wrapped = kexp.pin(autotuned(), table())


@torch.library.triton_op("kexp_test::double", mutates_args=())
def operator(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return launcher(torch.library.wrap_triton(wrapped), WHOLE=False)(x)


given, _ = compiled(operator)
assert [given(100)[0], given(1000)[0]] == [32, 64]

# A case that depends on a tensor's values cannot be worked out while tracing.
by_value = {"case": lambda named: {"n": int(named["x"].isfinite().sum().numpy())}}
with warnings.catch_warnings(record=True, action="always") as caught:
    compiled(launcher(kexp.pin(triton.jit(double), table(), **by_value), BLOCK=16, WHOLE=False))[0](1000)
assert any("kexp cannot use test" in str(warning.message) for warning in caught)
with pytest.raises(Exception, match="kexp cannot use test"):
    compiled(launcher(kexp.pin(triton.jit(double), table(), strict=True, **by_value), BLOCK=16, WHOLE=False))[0](9)

# A folder's table finds a kernel that has only ever been launched in a graph.
named = autotuned()
write_json(Path("tuned/named/table.json"), native.encode(table(pins="under_compile:named", users_space=True)))
kexp.pin_all("tuned")
assert compiled(launcher(named, WHOLE=False))[0](1000)[0] == 64

# The kernels that Inductor writes for itself, such as the one that fills `used`, are left alone.
assert "__wrapped__" not in vars(torch._inductor.runtime.triton_heuristics.CachingAutotuner.run)
