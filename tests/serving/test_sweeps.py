"""Serving sweeps, against a server that the tests start themselves."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from itertools import combinations
from pathlib import Path

import pytest
from helpers import COMMAND, DATA, QUIET, environment, mlflow_client, table, trials, wait_for_no_process_in, write_yaml

from kexp.bench.serving import load

ENGINE = {
    "name": "paced",
    "command": ["{python}", str(DATA / "paced_server.py"), "{port}"],
    "env": {"PROMPTS": "prompts"},
    "knobs": {"mode": {"flag": "--mode"}, "tables": {"env": "TABLES", "loaded": "Using {value}"}},
}
WORKLOAD = {"samples": 6, "input_len": 12, "shared_prefix": 8, "output_len": 6, "warmup": 2}


def experiment(modes, cases=None, **more):
    content = {"engine": ENGINE, "workload": WORKLOAD, "space": {"knobs": {"mode": modes}}, "timing": {"rounds": 1}}
    return write_yaml(
        "sweep.yaml", **content | {"hardware": "cpu", "out": "run", "cases": cases or {"concurrency": 2}} | more
    )


def test_the_quickstart_needs_no_gpu_and_no_download(cli, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    words = ("run", "experiment=serving_quickstart", "timing.rounds=2", "out=run")
    assert "Space: 4 configs" in cli(*words, "dry_run=true").stdout
    assert "To start the winner" in cli(*words, "budget.configs=2").stdout  # each config is a server's start
    searched = trials("run")
    assert len(searched) == 2
    assert all(t["metrics"][name] > 0 for t in searched for name in ("tokens_per_s", "ttft_p99_ms", "itl_p99_ms"))
    assert {trial["metrics"]["tokens"] for trial in searched} == {16 * 8}
    assert list(Path("outputs/mlartifacts").rglob("pareto.png"))
    assert any("tokens_per_s" in run.data.metrics for run in mlflow_client("outputs/mlflow.db").search_runs(["1"]))


def test_every_failure_is_a_trial_and_no_server_is_left(cli, tmp_path):
    deserved = {"slow": "ok", "refuse": "error", "memory": "out_of_resources", "mute": "timeout", "hang": "timeout"}
    deserved |= {"drop": "error", "abort": "crashed", "daemon": "ok", "ping": "timeout", "curt": "error", "brief": "ok"}
    words = (
        experiment(list(deserved), strategy="grid"),
        QUIET,
        "timeout.start_s=1.5",
        "timeout.run_s=0.5",
        "workload.warmup=0",
    )
    assert "mode=brief gave 50% of the tokens" in cli("run", *words).stderr
    found = {trial["config"]["mode"]: trial for trial in trials("run")}
    assert {mode: trial["status"] for mode, trial in found.items()} == deserved
    assert "Its log ends: ValueError: no such back end" in found["refuse"]["error"]
    assert not [line for line in wait_for_no_process_in(tmp_path) if "supervisor" not in line]
    starts = sum(path.read_text().count("$ ") for path in Path("run/servers").glob("*/server.log"))
    assert "fresh=true" in cli("run", *words).stderr
    assert sum(path.read_text().count("$ ") for path in Path("run/servers").glob("*/server.log")) == starts


def test_no_server_outlives_kill_9(tmp_path):
    kexp = subprocess.Popen(
        [*COMMAND, "run", experiment(["daemon"]), QUIET, "workload.output_len=99999"], env=environment()
    )
    while not Path("prompts").exists():
        assert kexp.poll() is None
        time.sleep(0.1)
    kexp.send_signal(signal.SIGKILL)
    kexp.wait()
    assert wait_for_no_process_in(tmp_path) == []


def test_one_start_serves_all_loads_and_no_measurement_shares_a_prefix_with_another(cli):
    cli("run", experiment(["pairs"], {"concurrency": [1, 3]}), QUIET)
    sent = [json.loads(line) for line in Path("prompts").read_text().splitlines()]
    first = [prompt for pid, prompt in sent if pid == sent[0][0]]
    batches = [first[:2], first[2:8], first[8:]]
    assert list(map(len, batches)) == [2, 6, 6] and {len(prompt) for prompt in first} == {12}
    assert all(len({tuple(prompt[:8]) for prompt in batch}) == 1 for batch in batches)
    assert all(a[0][0] != b[0][0] for a, b in combinations(batches, 2))
    assert {trial["metrics"]["tokens"] for trial in trials("run")} == {36}, "tokens are counted, and not chunks"
    (report,) = (json.loads(path.read_text()) for path in Path("run/servers").glob("*/report.json"))
    assert [(one["case"]["concurrency"], one["phase"]) for one in report["measurements"]][:3] == [
        (1, "search"),
        (3, "search"),
        (1, "final"),
    ]
    assert report["measurements"][0]["memory"][-1]["host_gib"] > 0 and "--port" not in report["command"]


def test_a_server_that_dies_at_one_load_is_started_again_for_the_next(cli):
    cli("run", experiment(["fragile"], {"concurrency": [6, 1]}), QUIET, "workload.output_len=40")
    assert [trial["status"] for trial in trials("run")] == ["crashed", "ok"]


def test_the_fastest_config_loses_if_it_breaks_a_limit(cli):
    # Eager's first token never comes before 400 ms. Slow's is due at 20, which leaves room for a host that stalls.
    objective = {"limits": ["ttft_p50_ms < 395"]}
    path = experiment(
        ["eager", "slow"], {"rate": [50, 200]}, objective=objective, workload=WORKLOAD | {"output_len": 130}
    )
    said = cli("run", path, QUIET).stdout
    assert [entry["config"]["mode"] for entry in table("run")["entries"]] == ["slow", "slow"]
    assert re.search(r"slow \| +200 \|\n\| +eager \| +none \|", said) and "--mode slow" in said
    assert "breaks ttft_p50_ms" in Path("run/results.csv").read_text()
    cli("run", path, QUIET, "objective.limits=['ttft_p50_ms < 0']", "cases.rate=200", expect=1)


def test_a_table_must_show_in_the_log(cli):
    for name in ("good/table.json", "unread/other.json"):
        Path(name).parent.mkdir()
        Path(name).touch()
    cli("run", experiment([], space={"knobs": {"tables": [None, "good", "unread"]}}), QUIET)
    found = {trial["config"]["tables"]: trial.get("error", "ok") for trial in trials("run")}
    assert found[None] == found["good"] == "ok" and "the table was not loaded" in found["unread"]


def test_configs_can_be_listed_skipped_and_capped(cli):
    path = experiment(["plain", "slow", "pairs", "eager"], strategy="grid")
    assert "Left: 3 configs" in cli("run", path, "space.skip=[{mode:slow}]", "dry_run=true").stdout
    assert "at most 8 configs" in cli("run", path, "strategy=guided", "dry_run=true").stdout
    cli("run", path, QUIET, "strategy=list", "strategy.configs=[{mode:pairs},{mode:slow}]", "budget.configs=2")
    assert [trial["config"]["mode"] for trial in trials("run")] == ["plain", "pairs"]


def test_a_time_budget_stops_a_server_midway(cli, tmp_path):
    cli("run", experiment(["plain", "mute"]), QUIET, "budget.seconds=5")
    assert [trial["config"]["mode"] for trial in trials("run")] == ["plain"]
    assert not [line for line in wait_for_no_process_in(tmp_path) if "supervisor" not in line]


def test_a_saturated_client_says_so(cli, monkeypatch):
    monkeypatch.setattr(load, "BUSY", 0)
    assert "the load generator was short of CPU" in cli("run", experiment(["plain"]), QUIET).stderr


def test_profiles_rank_by_what_was_measured(cli):
    manifest = write_yaml("own.yaml", profiles=[{"name": "wide", "tp": 2}, {"name": "narrow", "tp": 1}])
    profile = ("model=tiny", "profile=narrow", f"deployment.manifest={manifest}")
    cli("run", experiment(["plain"]), *profile, QUIET)
    words = ("profiles", manifest, "--hardware", "h100", "--gpus", 2, "--json")
    assert json.loads(cli(*words).stdout)["selected"] == "wide"
    ranked = json.loads(cli(*words, "--measured", "run").stdout)
    assert ranked["selected"] == "narrow" and "tokens/s" in ranked["runnable"][0]["reason"]


@pytest.mark.skipif("KEXP_SERVE" not in os.environ, reason="KEXP_SERVE does not name a model for `transformers serve`")
def test_against_transformers_serve(cli):
    command = [
        str(Path(sys.executable).with_name("transformers")),
        "serve",
        "{model}",
        "--host",
        "127.0.0.1",
        "--port",
        "{port}",
    ]
    engine = {"name": "serve", "command": command, "prompts": "text", "request": {"model": "{model}"}}
    workload = {"samples": 4, "input_len": 16, "output_len": 8, "warmup": 1}
    cli(
        "run",
        experiment([], engine=engine, space=None, workload=workload, model={"config": os.environ["KEXP_SERVE"]}),
        QUIET,
    )
    (trial,) = trials("run")
    assert (
        4 <= trial["metrics"]["tokens"] <= 32
        and 0 < trial["metrics"]["ttft_p50_ms"] < trial["metrics"]["latency_p99_ms"]
    )
