"""Kernels that get their configs from outside: tuned without an edit, then pinned."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from helpers import DATA, ON_CPU, ROOT, load, table, trials, write_yaml

import kexp
from kexp.core.point import Point
from kexp.tables.table import Entry, Rule, Table

TUTORIAL = ROOT / "experiments" / "tutorial"
AS_LAUNCHED = {"num_warps": 4, "num_ctas": 1, "num_stages": 3}


@pytest.fixture
def package():
    return load(DATA / "tuned_already.py")


@pytest.fixture
def experiment():
    kernel = {"source": str(DATA / "tuned_already.py"), "target": "add_up"}
    return write_yaml("sum.yaml", kernel=kernel, cases={"n": [16, 128], "dtype": ["float16", "float32"]})


def pinned_table(*blocks):
    entries = [
        Entry(Point(n=n, ODD=False, dtypes=f"{dtype},fp32,int32"), Point(BLOCK=block, **AS_LAUNCHED))
        for n, dtype, block in blocks
    ]
    return Table("test", dict.fromkeys(entries[0].case, Rule.NEAREST), entries)


def test_an_autotuners_configs_are_the_space_and_its_key_is_the_case(cli, experiment, package, device):
    cli("run", experiment, *ON_CPU)
    tried = {(trial["case"]["n"], trial["config"]["BLOCK"], trial["status"]) for trial in trials("outputs/sum")}
    assert tried == {(16, 4, "ok"), (16, 16, "ok"), (128, 4, "ok"), (128, 16, "ok"), (128, 256, "ok")}
    last = table("outputs/sum")["entries"][-1]
    assert last["case"] == {"n": 128, "ODD": False, "dtypes": "fp32,fp32,int32"}
    kexp.pin(package.add_up, kexp.load_table("outputs/sum", device="Triton interpreter"))
    assert list(map(int, package.total_and_block(torch.ones(200, device=device)))) == [200, last["config"]["BLOCK"]]


def test_an_autotuned_kernel_runs_in_the_interpreter_with_no_target(cli):
    write_yaml("sum.yaml", kernel={"source": str(DATA / "tuned_already.py")}, cases={"n": 16, "dtype": "float32"})
    cli("run", "sum.yaml", *ON_CPU)
    assert {trial["status"] for trial in trials("outputs/sum")} == {"ok"}


def test_a_block_that_was_too_small_for_one_case_is_pinned_at_no_other_width(cli, device):
    space = {"knobs": {"BLOCK": [16, 64]}, "default": {"BLOCK": 64}}
    write_yaml(
        "own.yaml",
        kernel={"source": str(TUTORIAL / "softmax.py")},
        cases={"rows": [2, 4], "cols": [16, 64]},
        space=space,
    )
    assert "right at one cols, and wrong at another" in cli("run", "own.yaml", *ON_CPU).stdout
    module = load(TUTORIAL / "softmax.py")
    kexp.pin(module.softmax_kernel, kexp.load_table("outputs/own", device="Triton interpreter"))
    with pytest.warns(kexp.TableWarning, match="using what its launcher passes"):
        for cols in (16, 30, 200):
            (x,) = module.inputs(device, 3, cols)
            torch.testing.assert_close(module.run(x, BLOCK=256), module.reference(x).half())
    narrow = "cases.cols=[16]"
    later = {key: [f"{key}=outputs/own", narrow] for key in ("retime", "incumbent", "warm_start")}
    for out, words in (later | {"outputs/own": [narrow]}).items():
        cli("run", "own.yaml", *ON_CPU, *words, f"out={out}")
        assert table(out)["provenance"]["exact_axes"] == ["cols"]
    cli("run", "own.yaml", *ON_CPU, "space.constraints=['BLOCK >= cols']", "warm_start=retime", "out=outputs/own")
    assert "exact_axes" not in table("outputs/own")["provenance"]


def test_tritons_own_autotuner_can_choose(cli, experiment):
    cli("run", experiment, *ON_CPU, "strategy=autotune", "out=run")
    choices = [json.loads(path.read_text()) for path in Path("run/autotune").iterdir()]
    assert len(choices) == len(trials("run")) == 4
    assert all(
        choice["kernel_us"] > 0 and choice["reference_us"] > 0 and choice["config"]["BLOCK"] for choice in choices
    )


def test_a_plain_kernel_is_tuned_against_what_its_launcher_passes(cli):
    kernel = {"source": str(TUTORIAL / "softmax.py"), "target": "softmax_kernel"}
    write_yaml("plain.yaml", kernel=kernel, cases={"rows": 8, "cols": 32}, space={"knobs": {"BLOCK": [16, 32]}})
    cli("run", "plain.yaml", *ON_CPU)
    statuses = {trial["config"]["BLOCK"]: trial["status"] for trial in trials("outputs/plain")}
    assert statuses == {4096: "ok", 16: "wrong", 32: "ok"}


def test_pinned_it_keeps_dtypes_pruning_and_the_pre_hook(package, device):
    def block(n, dtype):
        total, used = package.total_and_block(torch.ones(n, dtype=dtype, device=device))
        assert total == n
        return used

    kexp.pin(package.add_up, pinned_table((64, "fp32", 256), (8, "fp32", 16), (64, "fp16", 4)))
    assert (block(100, torch.float32), block(100, torch.float16)) == (256, 4)
    assert block(50, torch.float32) == 16, "the nearest entry is too wide for the kernel's own pruning"
    package.add_up.fn.do_bench = lambda *_, times=[1.0, 2.0, 3.0], **__: [times.pop()] * 3
    with pytest.warns(kexp.TableWarning, match="the autotuner's choice"):
        assert block(101, torch.float64) == 256, "a miss gets the fastest of the kernel's own configs, not the first"


def test_strict_pinning_refuses_a_fallback(package, device):
    kexp.pin(package.add_up, pinned_table((64, "fp16", 4)), strict=True)
    with pytest.raises(kexp.NoConfigError, match="fp32"):
        package.total_and_block(torch.ones(64, device=device))


def test_an_axis_that_is_no_argument_needs_a_case_function(device):
    softmax, x = load(TUTORIAL / "softmax.py"), torch.ones(2, 32, device=device)
    by_size = Table("test", {"size": Rule.EXACT}, [Entry(Point(size=64), Point(BLOCK=32))])
    with pytest.raises(kexp.InputError, match="case=lambda"):
        kexp.pin(softmax.softmax_kernel, by_size)
    kexp.pin(softmax.softmax_kernel, by_size, case=lambda arguments: {"size": arguments["x"].numel()})
    torch.testing.assert_close(softmax.run(x, BLOCK=2), x / 32)


@pytest.mark.filterwarnings("ignore::kexp.TableWarning")
def test_the_tutorial(cli, capsys, monkeypatch):
    shutil.copytree(TUTORIAL, "tutorial")
    cli("run", "tutorial/softmax.yaml", *ON_CPU, "cases.rows=[4,8]", "budget.configs=4")
    monkeypatch.syspath_prepend("tutorial")
    runpy.run_path("tutorial/serve.py")
    assert "case={'rows': 8, 'cols': 512}" in capsys.readouterr().out


@pytest.mark.gpu
def test_an_unseen_key_under_graph_capture(package):
    kexp.pin(package.add_up, pinned_table((64, "fp32", 16)))
    package.total_and_block(torch.ones(64, device="cuda"))
    x = torch.ones(4096, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total, used = package.total_and_block(x)
    x.fill_(2)
    graph.replay()
    assert (total, used) == (8192, 16)
