"""The space that is derived for a captured kernel: its values, its configs, its YAML, and who may win in it."""

import asyncio
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
import yaml
from capturing import capture, pin
from helpers import ON_CPU, table, trials

from kexp.backends.protocol import Build
from kexp.backends.triton.hook import LaunchHook
from kexp.bench.kernel import scheduler
from kexp.bench.kernel.faults import Stage
from kexp.capture.experiments import write_experiment
from kexp.capture.spaces import MAX_CONFIGS, derive_knobs, derived_configs, gaps_among
from kexp.capture.store import Launch, Launches
from kexp.core.experiment import Experiment, Hardware, Kernel, Method
from kexp.core.point import Point
from kexp.core.protocols import CaseFacts
from kexp.core.space import DerivedSpace, Space
from kexp.core.trial import Status
from kexp.pinning.grounds import LaunchRequest


def column_sums(a, out, M, K, BM: tl.constexpr, BK: tl.constexpr, ROW: tl.constexpr):
    rows, total = tl.program_id(0) * BM + tl.arange(0, BM), tl.zeros([BM, ROW], tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        tile = tl.load(a + rows[:, None] * K + k[None, :], (rows[:, None] < M) & (k[None, :] < K))
        total += tl.dot(tile, tl.full([BK, ROW], 1.0, tl.float32))
    tl.store(out + rows[:, None] * ROW + tl.arange(0, ROW)[None, :], total, rows[:, None] < M)


def double(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 2 * tl.load(x + at, at < n), at < n)


def launch_of(function, *args, configs=(), **kwargs):
    kernel = triton.jit(function)
    hook = LaunchHook(triton.autotune(configs, [])(kernel) if configs else kernel)
    return hook, hook.call(args, kwargs)


def sums(*configs, **kwargs):
    tensor, grid = torch.empty(1), lambda meta: (triton.cdiv(1000, meta["BM"]),)
    return launch_of(column_sums, tensor, tensor, 1000, 64, configs=configs, ROW=16, grid=grid, **kwargs)


def test_an_autotuners_tiles_and_options_go_one_step_further():
    configs = [triton.Config({"BM": m, "BK": k}, w, 2) for m, k, w in product((16, 64), (32, 64), (2, 4))]
    assert derive_knobs(*sums(*configs)) == {
        "BM": [16, 32, 64],  # tl.dot takes no side under 16
        "BK": [16, 32, 64],
        "num_warps": [1, 2, 4, 8],
        "num_stages": [1, 2, 3],
    }


def test_a_plain_kernels_block_is_derived_only_if_it_tiles_and_the_grid_follows_it():
    assert "ROW" not in derive_knobs(*sums(BM=64, BK=32))
    given = {"BLOCK": 256, "num_warps": 16}
    follows = launch_of(double, torch.empty(1), 500, grid=lambda meta: (triton.cdiv(500, meta["BLOCK"]),), **given)
    assert derive_knobs(*follows) == {"BLOCK": [64, 128, 256], "num_warps": [4, 8, 16, 32]}
    assert derive_knobs(*launch_of(double, torch.empty(1), 500, grid=(2,), **given)) == {"num_warps": [4, 8, 16, 32]}


def test_the_nearest_configs_come_first_and_new_mixes_before_new_values():
    request = LaunchRequest(*sums(triton.Config({"BM": 32, "BK": 32}), triton.Config({"BM": 64, "BK": 64})))
    configs = [(one["BM"], one["BK"]) for one in derived_configs(request, {"BM": [16, 32, 64], "BK": [16, 32, 64]})]
    assert configs[:4] == [(64, 32), (32, 64), (16, 32), (32, 16)] and len(configs) == 7
    assert {one["BM"] for one in derived_configs(request, {"BM": [8]})} == {8}, "a user has taken the others out"
    assert len(derived_configs(request, dict.fromkeys(("BM", "BK", "num_stages"), range(1, 200)))) == MAX_CONFIGS


def test_a_knob_that_the_launcher_passes_is_set_only_where_it_changes():
    request = LaunchRequest(*sums(triton.Config({"BM": 32}), BK=32))
    configs = derived_configs(request, {"BM": [32, 64], "BK": [16, 32]})
    assert {(one["BM"], one.get("BK")) for one in configs} == {(64, None), (32, 16), (64, 16)}


def configs_of(*rows):
    return [Point(zip(("B", "warps", "stages"), row, strict=True)) for row in rows]


def test_a_gap_reaches_beyond_the_authors_values():
    listed = configs_of(*(row for row in product((32, 128), (2, 4), (2, 3)) if row[:2] != (32, 4)))
    gaps = configs_of((32, 4, 2), (32, 4, 5), (16, 4, 3), (32, 8, 2), (64, 4, 2))
    others = configs_of((16, 2, 2), (256, 8, 4), (64, 2, 3), (32, 1, 1))
    assert gaps_among([*gaps, *others, *listed], listed) == set(gaps)


def test_configs_that_were_picked_one_by_one_have_no_gaps():
    listed = configs_of((128, 8, 3), (64, 4, 3), (32, 2, 3))
    assert not gaps_among(configs_of(*product((32, 64, 128), (2, 4, 8), (3,))), listed)


def write(*knobs):
    """Writes the YAML file of a kernel that has a launch with each of these, and reads its derived knobs."""
    Path("add").mkdir(exist_ok=True)
    launches = [Launch("0", {}, {}, {}, [], [], knobs=one) for one in knobs]
    record = Launches("library:add", "library:add", [], 0, launches=launches)
    write_experiment(Path("add"), record, [record])
    content = yaml.safe_load(Path("add.yaml").read_bytes())
    assert "space" not in content, "that would be the user's word"
    return content.get("derived_space", {}).get("knobs")


def test_an_unedited_block_follows_the_launches():
    assert write({}) is None
    assert write({"BLOCK": [16, 32]}) == {"BLOCK": [16, 32]}
    Path("add.yaml").write_text(Path("add.yaml").read_text() + "check: {rtol: 0.1}\n", "utf-8-sig", newline="\r\n")
    assert write({"BLOCK": [16, 32]}, {"BLOCK": [32, 64]}) == {"BLOCK": [16, 32, 64]}
    assert write({"TILE": [4, 8]}) == {"TILE": [4, 8]} and "rtol: 0.1" in Path("add.yaml").read_text()


@pytest.mark.parametrize(
    ("edit", "kept"),
    [
        (lambda text: text.replace("[16, 32]", "[16, 256]"), {"BLOCK": [16, 256]}),
        (lambda text: text + "    num_warps: [2]\n", {"BLOCK": [16, 32], "num_warps": [2]}),
        (lambda text: text + "\n# Mine\n    num_warps: [2]\n", {"BLOCK": [16, 32], "num_warps": [2]}),
        (lambda text: text.partition("derived_space:")[0], None),
    ],
)
def test_a_users_edit_survives_later_captures(edit, kept):
    write({"BLOCK": [16, 32]})
    Path("add.yaml").write_text(edit(Path("add.yaml").read_text()))
    assert write({"BLOCK": [16, 32]}) == write({}) == write({"BLOCK": [16, 32, 64], "num_warps": [4, 8]}) == kept


PROGRAM = """
import torch, triton, triton.language as tl

configs = [triton.Config({"BLOCK": b}, w) for b in (16, 32) for w in (2, 4) if (b, w) != (16, 4)]
narrow = {"early_config_prune": lambda configs, *_, **__: [c for c in configs if c.num_warps < 8]}

@triton.autotune(configs, ["n"], narrow)
@triton.jit
def double(x, out, n, BLOCK: tl.constexpr, FACTOR: tl.constexpr = 2):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, FACTOR * tl.load(x + at, at < n), at < n)

double[lambda meta: (triton.cdiv(60, meta["BLOCK"]),)](torch.rand(60), torch.empty(60), 60)
"""


def test_gaps_are_searched_only_on_request_and_the_pruner_always_binds(cli):
    def tried(*words):
        done = cli("run", "captured", "out=tuned", *ON_CPU, "timing.rounds=2", "strategy=grid", *words)
        assert not table("tuned/double")["constraints"] and not table("tuned/double")["provenance"]["users_space"]
        configs = [trial["config"] for trial in trials("tuned/double")]
        return {(config["BLOCK"], config["num_warps"]) for config in configs}, done.stdout + done.stderr

    Path("program.py").write_text(PROGRAM)
    capture("program.py")
    own, everything, gaps = {(16, 2), (32, 2), (32, 4)}, set(product((8, 16, 32), (1, 2, 4))), {(8, 4), (16, 4)}
    assert "derived BLOCK: 8, 16, 32\n" in cli("run", "captured", *ON_CPU, "dry_run=true").stdout
    configs, said = tried()
    assert configs == everything - gaps and "author's configs" not in said and "not tried" not in said
    configs, said = tried("derived_space.gaps=true")
    assert configs == everything and "in the author's configs" in said
    assert tried("derived_space=null")[0] == own
    configs, said = tried("derived_space.knobs.FACTOR=[3]")
    assert configs == own and "some values of FACTOR are not tried" in said
    assert (
        "derived_space.knobs.BLOK"
        in cli("run", "captured/double.yaml", *ON_CPU, "derived_space.knobs.BLOK=[8]", expect=2).stderr
    )
    assert (
        "for a captured kernel"
        in cli("run", "kernel=matmul", "model=tiny", *ON_CPU, "derived_space.knobs.B=[8]", expect=2).stderr
    )


class SlowCompiler:
    def __init__(self, kernel, reporter):
        self._reporter = reporter

    def build(self, build):
        self._reporter.enter(Stage.COMPILE)
        time.sleep(float(build.recipe))


class SlowBuilds(scheduler.Scheduler):
    async def _call(self, method, case):
        return CaseFacts(own=(Point(seconds=0.5),))

    async def _discover(self, config, cases):
        return {case: [Build("test", str(config), str(config["seconds"]).encode())] for case in cases}, False

    async def _prepare_while_idle(self, cases):
        pass

    async def _measure(self, config, left, *_, trusted):
        self.measured += [config for _ in left]


def test_only_a_derived_config_has_the_short_limit_on_compiling(monkeypatch):
    async def try_both(bench):
        await bench.ask("survey", Point())
        for seconds in (600, 0.5):
            await bench.try_config(Point(seconds=seconds), [Point()], failures.append)

    monkeypatch.setattr(scheduler, "Compiler", SlowCompiler)
    experiment = Experiment(Hardware("cpu"), Kernel("k", "k"), Space(), (), method=Method(derived_compile_s=0.05))
    bench, failures = SlowBuilds(replace(experiment, derived_space=DerivedSpace({})), 1), []
    bench.measured = []
    try:
        asyncio.run(try_both(bench))
    finally:
        bench.close()
    assert [(trial.config, trial.status) for trial in failures] == [({"seconds": 600}, Status.TIMEOUT)]
    assert bench.measured == [{"seconds": 0.5}]


ROW = """
import sys, torch, triton, triton.language as tl

@triton.jit
def negate(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), -tl.load(x + tl.arange(0, BLOCK)))

negate[(1,)](torch.rand(n := int(sys.argv[1])), n, num_warps=8)
"""


def test_a_plain_kernel_is_not_pinned_while_its_launcher_keeps_every_key(cli):
    Path("row.py").write_text(ROW)
    capture("row.py", 16)
    cli("run", "captured", "out=tuned", *ON_CPU, "timing.rounds=2", "budget.configs=1")
    (entry,) = table("tuned/negate")["entries"]
    assert entry["config"] == entry["fallback"] == {"num_warps": 8}
    pin("row.py", 32, flags=["--strict"])
