"""The real command on a real GPU."""

import json
from pathlib import Path

import pytest
from helpers import QUIET, STATUSES, faulty_experiment, table, trials

pytestmark = pytest.mark.gpu


def test_every_fault_gets_its_status_and_the_right_config_wins(cli):
    deserved = {**STATUSES, "stray": "crashed", "spin": "timeout", "last": "ok"}
    cli("run", faulty_experiment(deserved), QUIET, "timeout.run_s=1.5")
    assert {trial["config"]["mode"]: trial["status"] for trial in trials("outputs/faulty")} == deserved
    assert table("outputs/faulty")["entries"][0]["config"] == {"mode": "best"}


def test_moe_is_tuned_checked_and_exported(cli):
    cli("run", "kernel=fused_moe", "model=qwen3_30b_a3b", "model.tp=2", "cases.M=[1,512]", "budget.configs=8", QUIET)
    entries = table("outputs/fused_moe-qwen3_30b_a3b-tp2")["entries"]
    assert all(entry["confirmed"] and entry["gain"] >= 1 for entry in entries)
    assert all(entry["time_us"] > entry.get("floor_us", 0) for entry in entries)
    assert "wrong" not in {trial["status"] for trial in trials("outputs/fused_moe-qwen3_30b_a3b-tp2")}
    cli("export", "outputs", "--format", "vllm", "--to", "tuned")
    (file,) = Path("tuned").glob("E=128,N=384,device_name=*.json")
    assert list(json.loads(file.read_text())) == ["triton_version", "1", "512"]


def test_a_warm_cache_is_faster_where_the_weights_fit_in_it(cli):
    times = {}
    for cache in ("cold", "warm"):
        words = ["kernel=matmul", "kernel.N=8192", "kernel.K=1024", "cases.M=16", "budget.configs=1", QUIET]
        cli("run", *words, f"timing.cache={cache}", f"out={cache}")
        times[cache] = table(cache)["entries"][0]["baseline_us"]
    assert times["warm"] < times["cold"]


def test_a_config_too_large_for_shared_memory_says_so(cli):
    config = "{BLOCK_M:128,BLOCK_N:256,BLOCK_K:256,GROUP_M:1,num_warps:8,num_stages:4}"
    words = ["kernel=matmul", "cases.M=256", "space.constraints=[]", "strategy=list", f"strategy.configs=[{config}]"]
    cli("run", *words, QUIET, "out=run")
    assert sorted(trial["status"] for trial in trials("run")) == ["ok", "out_of_resources"]


def test_a_compile_past_its_limit_is_a_timeout(cli):
    # No earlier run can have left this shape in Triton's cache.
    words = ["kernel=matmul", f"kernel.N={Path.cwd().stat().st_ino % 9973 + 64}", "cases.M=8", "budget.configs=2"]
    cli("run", *words, "timeout.compile_s=0.02", QUIET, "out=run", expect=1)
    assert {(trial["status"], trial["error"][:9]) for trial in trials("run")} == {("timeout", "compiling")}
