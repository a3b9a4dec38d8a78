"""Serving sweeps, against a server that the tests start themselves."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

import pytest
from helpers import COMMAND, DATA, QUIET, environment, mlflow_client, table, trials, wait_for_no_process_in, write_yaml

from kexp.bench.serving import fleet, load, server, server_run
from kexp.bench.serving.bench import ServingBench
from kexp.config.groups import EXPERIMENTS
from kexp.core import events
from kexp.core.errors import KexpError
from kexp.core.trial import Status, Trial
from kexp.hardware import detect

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


def starts():
    return sum(path.read_text().count("$ ") for path in Path("run/servers").glob("*/server.log"))


def test_the_quickstart_needs_no_gpu_and_no_download(cli, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    words = ("run", "experiment=serving_quickstart", "timing.rounds=2", "out=run")
    assert "Space: 4 configs" in cli(*words, "dry_run=true").stdout
    assert "To start the winner" in cli(*words, "budget.configs=2").stdout  # each config is a server's start
    searched = trials("run")
    assert len(searched) == 2
    assert all(t["metrics"][name] > 0 for t in searched for name in ("tokens_per_s", "ttft_p99_ms", "tpot_p99_ms"))
    assert {trial["metrics"]["tokens"] for trial in searched} == {16 * 8}
    assert list(Path("outputs/mlartifacts").rglob("pareto.png"))
    assert any("tokens_per_s" in run.data.metrics for run in mlflow_client("outputs/mlflow.db").search_runs(["1"]))


def test_the_rising_prompts_end_at_a_refusal_and_hide_no_crash(cli, monkeypatch):
    monkeypatch.setenv("LONGEST_PROMPT", "48")
    base = str(EXPERIMENTS / "models/llama_8b")
    workload = WORKLOAD | {"warmup_len": 100, "models": [base, "adapter"]}
    cli("run", experiment(["plain", "abort"], workload=workload, model={"config": base}, strategy="grid"), QUIET)
    assert [trial["status"] for trial in trials("run")] == ["ok", "crashed"]
    sent = [json.loads(line) for line in Path("prompts").read_text().splitlines()]
    assert [(len(prompt), model) for _, prompt, model in sent[:5]] == [(n, "adapter") for n in (16, 17, 32, 33, 48)]
    assert len(sent[5][1]) == WORKLOAD["input_len"]


def test_every_failure_is_a_trial_and_no_server_is_left(cli, tmp_path):
    deserved = {"slow": "ok", "refuse": "error", "memory": "out_of_resources", "drop": "error", "abort": "crashed"}
    deserved |= {"daemon": "ok", "curt": "error", "brief": "ok"}
    words = (experiment(list(deserved), strategy="grid"), QUIET, "workload.warmup=0")
    done = cli("run", *words)
    assert "mode=brief gave 50% of the tokens" in done.stderr and "ok, replies cut to 50%" in done.stdout
    found = {trial["config"]["mode"]: trial for trial in trials("run")}
    assert {mode: trial["status"] for mode, trial in found.items()} == deserved
    assert "Its log ends: ValueError: no such back end" in found["refuse"]["error"]
    assert wait_for_no_process_in(tmp_path) == []
    before = starts()
    assert "fresh=true" in cli("run", *words).stderr
    assert starts() == before


@pytest.mark.parametrize(("modes", "limit"), [(["mute", "mute too"], "start_s"), (["hang", "ping"], "run_s")])
def test_a_silent_server_is_a_timeout_and_the_next_is_tried(cli, tmp_path, modes, limit):
    """No server that works meets these short limits, since a busy host could hold it up for longer."""
    words = ("run", experiment(modes), QUIET, f"timeout.{limit}=0.5", "workload.warmup=0")
    cli(*words, expect=1)
    assert [(trial["status"], trial["time_limit"]["seconds"]) for trial in trials("run")] == [("timeout", 0.5)] * 2
    assert wait_for_no_process_in(tmp_path) == []
    cli(*words, expect=1)
    assert starts() == 2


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
    assert len({pid for pid, *_ in sent}) == 1 and {len(prompt) for _, prompt, _ in sent} == {12}
    prompts = [prompt for _, prompt, _ in sent]
    batches = [prompts[:2], *(prompts[at : at + 6] for at in range(2, len(prompts), 6))]
    assert all(len({tuple(prompt[:8]) for prompt in batch}) == 1 for batch in batches)
    assert all(a[0][:2] != b[0][:2] for a, b in combinations(batches, 2))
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


def test_the_fastest_config_loses_if_it_breaks_a_limit(cli, stated_times):
    # Eager's first token is due at 400 ms, and slow's at 20.
    objective = {"limits": ["ttft_p50_ms < 395"]}
    path = experiment(
        ["eager", "slow"], {"rate": [50, 200]}, objective=objective, workload=WORKLOAD | {"output_len": 130}
    )
    said = cli("run", path, QUIET).stdout
    assert [entry["config"]["mode"] for entry in table("run")["entries"]] == ["slow", "slow"]
    # Six requests of half a second each cannot be finished at 200 a second, or even at 12.
    sustained = re.search(r"slow +\| +([\d.]+), of \d+ offered +\|\n\| +eager +\| +none +\|", said)
    assert float(sustained[1]) < 12 and "--mode slow" in said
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
    words = ("run", experiment(["plain", "mute"]), QUIET)
    cli(*words, "budget.configs=1")  # so that the server that works is not in the budget
    cli(*words, "budget.seconds=3")
    assert [trial["config"]["mode"] for trial in trials("run")] == ["plain"]
    assert wait_for_no_process_in(tmp_path) == []


def report():
    (path,) = Path("run/servers").glob("*/report.json")
    return json.loads(path.read_text())


def test_each_load_is_warmed_up_until_it_settles(cli, stated_times):
    cli("run", experiment(["cold"]), QUIET)
    first, second, *_ = report()["left_out"]
    assert first["cause"] == second["cause"] == "warm-up"
    assert trials("run")[0]["metrics"]["latency_mean_ms"] < second["latency_mean_ms"]


def test_a_stall_in_a_later_round_is_left_out_and_counted(cli, stated_times):
    said = cli("run", experiment(["stall"]), QUIET, "timing.rounds=3").stdout
    slowest = max(report()["left_out"], key=lambda one: one["latency_mean_ms"])
    assert slowest["cause"] == "stall" and slowest["latency_mean_ms"] == 600 and " 1 stalled" in said


def test_a_token_with_no_text_is_still_a_token_arriving(cli):
    # Replies of a second each: only a host that stalls through every one of them could make all their gaps 0.
    engine = ENGINE | {"command": [*ENGINE["command"], "5", "200"]}
    workload = WORKLOAD | {"samples": 2, "warmup": 0}
    cli("run", experiment(["blank", "pairs"], {"concurrency": 1}, engine=engine, workload=workload), QUIET)
    blank, pairs = (trial["metrics"] for trial in trials("run"))
    assert blank["token_gap_mean_ms"] == pytest.approx(blank["tpot_mean_ms"], rel=1e-4) and blank["tpot_mean_ms"] > 0
    # Three chunks of two tokens have two gaps, over which the five tokens after the first are spread.
    assert pairs["token_gap_mean_ms"] == pytest.approx(2.5 * pairs["tpot_mean_ms"], rel=1e-4)
    assert (pairs["input_len_mean"], pairs["output_len_mean"]) == (12, 6) and "itl_p99_ms" not in pairs


def test_a_failed_start_gets_its_root_cause_and_status(cli):
    cli("run", experiment(["buried"]), QUIET, expect=1)
    (trial,) = trials("run")
    assert trial["status"] == "out_of_resources" and "The cause: ValueError: 3 GiB is more" in trial["error"]


def test_the_engines_warnings_are_shown_once(cli):
    assert cli("run", experiment(["grumble"]), QUIET).stdout.count("The engine warned: Using default MoE config.") == 1


def test_the_server_is_signalled_before_its_workers(cli):
    cli("run", experiment(["family"]), QUIET)
    assert "my worker's status is None" in next(Path("run/servers").glob("*/server.log")).read_text()


def test_requests_name_several_models_in_turn(cli):
    cli("run", experiment(["plain"]), QUIET, "workload.models=[base,a0,a1]", "workload.warmup=0", "cases.concurrency=1")
    assert [json.loads(line)[2] for line in Path("prompts").read_text().splitlines()][:6] == ["base", "a0", "a1"] * 2


def test_a_trace_is_replayed_at_its_own_pace_or_scaled(cli):
    Path("trace.csv").write_text("Timestamp,Request tokens,Response tokens\n5,20,2\n5.2,30,2\n5.4,40,2\n")
    path = experiment(["plain"], workload={"file": "trace.csv", "warmup": 0})
    cli("run", path, QUIET, "cases={speed:[1,4]}", "~cases.concurrency")
    assert [trial["metrics"]["offered_per_s"] for trial in trials("run")] == [5, 20]
    assert trials("run")[0]["metrics"]["seconds"] >= 0.4 and trials("run")[0]["metrics"]["input_len_mean"] == 30


def test_progress_counts_the_listed_configs(cli, monkeypatch):
    seen, emit = [], events.emit
    monkeypatch.setattr(events, "emit", lambda event: (seen.append(event), emit(event)))
    cli(
        "run",
        experiment(["plain", "slow", "pairs", "eager"]),
        QUIET,
        "strategy=list",
        "strategy.configs=[{mode:pairs}]",
    )
    assert {event.total for event in seen if getattr(event, "step", None) == "search"} == {2}


def test_a_run_whose_only_config_fails_its_finals_is_still_logged(cli, monkeypatch):
    monkeypatch.setattr(ServingBench, "race", lambda _, case, configs, *__: [Trial(case, configs[0], Status.ERROR)])
    assert "Nothing is lost" not in cli("run", experiment(["plain"]), expect=1).stderr
    assert mlflow_client("outputs/mlflow.db").search_runs(["1"])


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


def test_servers_that_start_together_are_dealt_out_over_the_gpus(cli, monkeypatch):
    gpus = [detect.Gpu(number, f"GPU-{number}", None, "", 90, 0, 0) for number in range(4)]
    for module in (fleet, detect):
        monkeypatch.setattr(module, "visible_gpus", lambda: gpus)
    command = ["sh", "-c", 'echo $CUDA_VISIBLE_DEVICES >> seen; exec "$@"', "sh", *ENGINE["command"]]
    engine = ENGINE | {"command": command, "starts_at_once": 2, "spread": 2}
    cli("run", experiment(["plain", "slow"], engine=engine, strategy="grid"), QUIET)
    assert sorted(Path("seen").read_text().split()) == ["0,1", "2,3"]


def test_a_port_that_is_reserved_or_in_use_is_given_to_no_other_server(monkeypatch):
    with socket.create_server((server.HOST, 0)) as another_programs, server.reserved_port() as reserved:
        monkeypatch.setattr(server, "PORTS", [reserved, another_programs.getsockname()[1]])
        with pytest.raises(KexpError, match="No loopback port"), server.reserved_port():
            pass


def test_servers_that_start_together_hold_their_ports_until_they_stop(cli, monkeypatch):
    held, held_at_start = set(), []

    @contextmanager
    def reserve():
        with server.reserved_port() as port:
            held.add(port)
            yield port
            held.remove(port)

    def start(*arguments):
        held_at_start.append(len(held))
        return server.Server(*arguments)

    monkeypatch.setattr(server_run, "reserved_port", reserve)
    monkeypatch.setattr(server_run, "Server", start)
    cli("run", experiment(["plain", "slow"], engine=ENGINE | {"starts_at_once": 2}, strategy="grid"), QUIET)
    assert held_at_start[:2] == [1, 2] and not held


def test_a_containers_page_cache_counts_as_free_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(fleet, "CGROUP", tmp_path)
    for name, text in {
        "max": "1000",
        "current": "900",
        "stat": "anon 200\nactive_file 300\ninactive_file 400\n",
    }.items():
        Path(f"memory.{name}").write_text(text)
    assert fleet._free_host_bytes() == 800
