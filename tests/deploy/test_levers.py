"""The levers that `kexp tune` picks, its search of them, and the command that it hands back."""

import json
import re
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import DATA, QUIET, ROOT, trials, write_json, write_yaml

from kexp.cli.tune import make_parser, prepare
from kexp.config.groups import ConfigGroups
from kexp.core.errors import InputError
from kexp.core.point import Point
from kexp.core.stats import SERVER
from kexp.core.trial import Gain, Status, Trial
from kexp.tuning import climb, experiment, search
from kexp.tuning.levers import find_moves
from kexp.tuning.script import Edit
from kexp.tuning.search import Budget, Found
from kexp.tuning.verify import ALONE, TUNED, UNTUNED, Race, Verification

LLAMA = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32, "num_hidden_layers": 2}
LLAMA |= {"vocab_size": 2000, "torch_dtype": "float16"}
LOW, HIGH = Point(concurrency=1), Point(concurrency=16)
FLAGS = {"fast": "[--pace-a,0.4]", "slow": "[--pace-b,5]", "broken": "[--broken]"}


def tried(words, **config):
    write_json("m/config.json", **LLAMA, **config)
    request = prepare(["--hardware", "h100", *shlex.split(words)], make_parser()).args[0]
    return " | ".join(move.edit.words for move in find_moves(request))


@pytest.mark.parametrize(
    ("words", "has", "lacks"),
    [
        ("-- vllm serve m", "--quantization fp8_per_tensor", "--stream-interval"),
        ("--hardware a100 -- vllm serve m", "TRITON_ATTN", "fp8"),
        ("-- vllm serve m -q awq --kv_cache_dtype=fp8_e5m2", "FLASHINFER", "fp8"),
        ("-- vllm serve m --enforce-eager --attention-backend TRITON_ATTN", "--no-enforce-eager", "TRITON_ATTN"),
        ("'objective.limits=[\"token_gap_p99_ms < 50\"]' -- vllm serve m", "batched-tokens 1024", "16384"),
        ("cases.concurrency=[1,2048] -- vllm serve m --gpu-memory-utilization 0.3", "--max-num-seqs 2048", "0.95"),
        ("cases.concurrency=512 -- vllm serve m", "--stream-interval", "--max-num-seqs"),
        ("cases.concurrency=512 --hardware a100 -- vllm serve m", "--max-num-seqs 512", "fp8"),
        ("-- vllm serve m --no-enable-chunked-prefill", "FLASHINFER", "batched-tokens"),
        ("-- vllm serve m -ac.backend=FLASHINFER", "interactivity", "--attention-backend"),
        ("-- vllm serve m --max-num-batched-tokens 16K --kv-cache-dtype auto", "--kv-cache-dtype fp8", "16384"),
        ("-- docker run --gpus all vllm/vllm-openai:v0.26.0 --model m", "FLASHINFER", "--stream-interval"),
        ("-- docker run --name vllm-openai vllm/vllm-openai --model m", "FLASHINFER", "--stream-interval"),
        ("-- apptainer exec docker://vllm/vllm-openai:v0.26.0 vllm serve m", "FLASHINFER", "--stream-interval"),
        ("-- docker run --entrypoint '' vllm/vllm-openai:v0.26.0 vllm serve m", "FLASHINFER", "--stream-interval"),
        ("objective.metric=${oc.env:GOAL,ttft_p99_ms} -- vllm serve m", "FLASHINFER", "--stream-interval"),
        ("-- vllm serve m -tp 2", "--tensor-parallel-size 1 --data-parallel-size 2", "expert"),
        ("-- vllm serve m -cc.mode=0", "FLASHINFER", "interactivity"),
        ("engine.levers.attention=null engine.levers.mine.flags=[--mine,3] -- vllm serve m", "--mine 3", "ATTN"),
        ("-- vllm serve m --enable-lora", "VLLM_LORA_ENABLE_DUAL_STREAM=1", "--api-server-count"),
        ("-- VLLM_LORA_ENABLE_DUAL_STREAM=1 vllm serve m --enable-lora", "FLASHINFER", "DUAL_STREAM"),
        ("-- vllm serve m --enable-lora --fully-sharded-loras", "FLASHINFER", "DUAL_STREAM"),
        ("-- sglang serve m --tp 2", "--tp-size 1 --dp-size 2", "--ep-size"),
        ("-- llama-server -m m.gguf -np 2", "--parallel 16 --kv-unified", "--cache-prompt"),
    ],
)
def test_the_levers_follow_the_command_the_gpu_and_the_load(words, has, lacks):
    assert has in tried(words) and lacks not in tried(words)


@pytest.mark.parametrize(("gpu", "is_tried"), [("a100", False), ("b200", True)])
def test_triton_is_tried_only_for_experts_that_run_on_something_else(gpu, is_tried):
    assert ("--moe-backend triton" in tried(f"--hardware {gpu} -- vllm serve mixtral_8x7b")) == is_tried


def test_an_old_release_gets_its_own_spelling_and_no_flag_that_it_lacks(engine_source):
    flags = tried(f"--package {engine_source('vllm', '0.11.2')} -- vllm serve m")
    assert "--quantization fp8 " in flags and "--attention-backend" not in flags and "interactivity" not in flags


def test_speculation_needs_real_weights_and_real_prompts():
    Path("text.jsonl").write_text('{"prompt": "Why?"}\n'), Path("ids.jsonl").write_text('{"input_ids": [5, 6, 7]}\n')
    real = "workload.file=text.jsonl engine.levers.draft.values=[org/draft] -- vllm serve m"
    assert "speculative" not in tried(real)
    Path("m/model.safetensors").touch()
    assert all(kind in tried(real, num_nextn_predict_layers=1) for kind in ('"ngram"', '"mtp"', '"org/draft"'))
    assert '"mtp"' not in tried(real)
    others = ("-- vllm serve m", real.replace("text", "ids"), f"{real} --load-format dummy", f"{real} -sc.method x")
    assert not [words for words in others if "speculative" in tried(words)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("engine.levers.mine.flags=[fast] -- vllm serve m", "engine.levers.mine.flags must be a list of words"),
        ("engine.levers.mine.why=none -- vllm serve m", "engine.levers.mine changes nothing"),
        ("engine.levers.mine.env.A=null -- vllm serve m", "engine.levers.mine changes nothing"),
        ("engine.levers.mine.env.A=[0,1] -- vllm serve m", "engine.levers.mine.env.A must be text or a number"),
        ("engine.levers.mine.env.A-B=1 -- vllm serve m", "'A-B' is not the name of a variable"),
        ("engine.levers.atention=null -- vllm serve m", "no such lever to drop. Did you mean 'attention'"),
        ("~engine.levers.attention -- vllm serve m", "Give engine.levers.attention=null"),
        ("objective.metric=banana -- vllm serve m", "objective.metric must be one of"),
        ("objective.limits=[ttft_p99<1000] -- vllm serve m", "'ttft_p99' is no metric"),
        ("cases.rate=max -- vllm serve m", "within a limit on latency, and there is none"),
        ("engine.levers.attention.wen=gpu -- vllm serve m", "Did you mean"),
        ("engine.levers.attention.when=stream -- vllm serve m", "names 'stream'"),
        ("engine.levers.kv_dtype.flags=[--a] -- vllm serve m", "has a knob named kv_dtype"),
        ("budget.seconds=soon -- vllm serve m", "budget.seconds must be a number"),
        ("workload.file=none.jsonl -- vllm serve m", "none.jsonl"),
        ("--lossy m", "needs the server's command"),
    ],
)
def test_bad_input(cli, words, message):
    write_json("m/config.json", **LLAMA)
    assert message in cli("tune", "--plan", "--hardware", "h100", *words.split(), expect=2).stderr


def climbed(knobs, time_of, at_once=1, live=()):
    """The configs that the strategy tries, as their changes, and those of the best."""
    strategy, times = climb.Strategy(SimpleNamespace(knobs=knobs, cases=(LOW, HIGH)), 0, live), {}
    today = Point({knob: values[0] for knob, values in knobs.items()})
    asked = [today, *strategy.ask(at_once - 1, {today})]
    while asked:
        for config in asked:
            times[config] = dict(zip((LOW, HIGH), time_of(**config), strict=True))
            strategy.tell(config, times[config])
        asked = strategy.ask(at_once, set(times))
    named = {config: "".join(f"{knob}{config[knob]}" for knob in climb.changes(config, today)) for config in times}
    return list(named.values()), named[climb.best(times, today, (LOW, HIGH))]


def test_each_lever_is_tried_on_the_best_so_far_and_a_winners_other_values_come_next():
    order, best = climbed({"a": [0, 1, 2], "b": [0, 1, 2], "c": [0, 1]}, lambda a, b, c: 2 * [(10 + a - b) / (1 + c)])
    assert (order, best) == (["", "a1", "b1", "b2", "b2c1", "a2b2c1", "c1"], "b2c1")


@pytest.mark.parametrize(
    ("time_of", "expected"),
    [
        (lambda a, b: 2 * [5 if b else 8 if a else 10], "b1"),  # b makes a needless
        (lambda a, b: 2 * [10 - 0.2 * a - 0.2 * b], ""),  # too little for a change
        (lambda a, b: [3 if a else 10, 10.5 if a else 10], ""),  # slower at one load
        (lambda a, b: [3 if a else 10, None if a else 10], ""),  # it breaks a limit that today's meets
        (lambda a, b: [10, 12 if b else None], "b1"),  # it meets a limit that today's breaks
    ],
)
def test_the_best_has_the_fewest_changes_and_is_slower_at_no_load(time_of, expected):
    assert climbed({"a": [0, 1], "b": [0, 1]}, time_of)[1] == expected


def test_changes_that_won_side_by_side_are_combined_next_and_one_at_a_time_if_they_clash():
    knobs = {knob: [0, 1] for knob in "abcd"}
    order, best = climbed(knobs, lambda a, b, c, d: 2 * [10 - 3 * a - 2 * b - c + d], at_once=4)
    assert (order[:6], best) == (["", "a1", "b1", "c1", "a1b1c1", "a1d1"], "a1b1c1")
    assert climbed(knobs, lambda a, b, c, d: 2 * [None if a and b else 10 - 3 * a - 2 * b - c], at_once=4)[1] == "a1c1"


def test_live_limits_are_swept_before_any_other_server_starts():
    knobs = {"a": [0, 1], "b": [0, 1, 2], "c": [0, 1]}
    order, best = climbed(knobs, lambda a, b, c: 2 * [10 + a - 2 * b + c], at_once=5, live=["b"])
    assert (order, best) == (["", "b1", "b2", "a1b2", "b2c1"], "b2")


def test_a_change_that_tied_beside_the_winner_is_tried_once_more_on_top_of_it():
    knobs = {knob: [0, 1] for knob in "abc"}
    order, best = climbed(knobs, lambda a, b, c: 2 * [10 - 3 * a - 2 * a * b + c], at_once=4)
    assert (order, best) == (["", "a1", "b1", "c1", "a1b1"], "a1b1")


@pytest.mark.parametrize(
    ("words", "count"),
    [
        ("--hardware h200 -- vllm serve M", 5),
        ("--hardware h100 -- vllm serve M", 2),
        ("--hardware h200 cases.rate=8 workload.input_len=[200,3800] -- vllm serve M", 2),
        ("--hardware l4 -- vllm serve M", None),
        ("--hardware h200 -- vllm serve M -tp 2", None),
        ("--hardware h200 -- vllm serve M --gpu-memory-utilization 0.2", None),
        ("--hardware h200 -- vllm serve M --kv-cache-memory-bytes 4G", None),
        ("--hardware h200 -- vllm serve M --gpu-memory-utilization 0.1 --kv-cache-memory-bytes 4G", 4),
        ("--hardware h200 -- vllm serve M --gpu-memory-utilization 0.4 --kv-cache-memory-bytes 4G", 2),
        ("--hardware h200 cases.concurrency=128 -- vllm serve M", None),
        ("--hardware h200 -- vllm serve M -q compressed-tensors", None),
        ("--hardware h200 -- sglang serve M", None),
    ],
)
def test_as_many_start_at_once_as_fit_with_a_cache_for_the_whole_load(words, count, monkeypatch):
    monkeypatch.setattr(experiment, "usable_cores", lambda: 16)
    monkeypatch.setattr(experiment.psutil, "virtual_memory", lambda: SimpleNamespace(total=128 * 2**30))
    request = prepare(words.replace("M", str(ROOT / "experiments/models/llama_8b")).split(), make_parser()).args[0]
    sharing = experiment.side_by_side(request, find_moves(request))
    assert (sharing and sharing[0]) == count
    edits = sharing[1] if sharing else []
    assert bool(edits) == bool(sharing and "--kv-cache" not in words)
    assert all(int(edit.flags[-1]) > 16 * 576 * 2**17 for edit in edits)  # a token of Llama 8B takes 128 KiB


def race(variant, ratio, today_unmet=(), unmet=()):
    today, rival = (
        Trial(LOW, Point(), Status.OK, *one[:1], unmet=one[1]) for one in ((ratio, today_unmet), (1, unmet))
    )
    return Race(variant, today, rival, Gain(ratio, 0.99 * ratio, 1.01 * ratio), SERVER)


@pytest.mark.parametrize(
    ("races", "winner"),
    [
        ([race(UNTUNED, 1.5), race(UNTUNED, 1.0)], UNTUNED),
        ([race(UNTUNED, 1.5), race(UNTUNED, 0.98)], None),
        ([race(UNTUNED, 1.015)], None),
        ([race(UNTUNED, 1.5), race(UNTUNED, 1.5, unmet=("a limit",))], None),
        ([race(UNTUNED, 1.0, today_unmet=("a limit",))], UNTUNED),
        ([race(UNTUNED, 1.5), race(TUNED, 1.51)], UNTUNED),
        ([race(UNTUNED, 1.5), race(TUNED, 1.7)], TUNED),
        ([race(UNTUNED, 0.98), race(ALONE, 1.13), race(TUNED, 1.05)], ALONE),
        ([race(ALONE, 1.13), race(TUNED, 1.14)], ALONE),
    ],
)
def test_the_races_winner_gains_at_some_load_and_loses_at_none(races, winner):
    assert Verification(races, [], [], []).winner == winner


@pytest.fixture
def tune(cli, stated_times):
    """`kexp tune` on a mock of vLLM, with only the levers that are named."""
    write_json("m/config.json", **LLAMA)
    Path("vllm").write_text(f'#!/bin/sh\nexec {sys.executable} {DATA / "mock_vllm.py"} "$@"\n')
    Path("vllm").chmod(0o755)

    def call(names, *words, flags=(), expect=0):
        levers = ["engine.levers.long_steps=null", *(f"engine.levers.{name}.flags={FLAGS[name]}" for name in names)]
        load = ("workload={samples:2,output_len:8,warmup:0}", "--hardware", "cpu", "out=out", QUIET)
        return cli("tune", *levers, *load, *words, "--", "./vllm", "serve", "m", *flags, expect=expect).stdout

    return call


def script():
    return Path("tuned/serve.sh").read_text().splitlines()[-1].removeprefix("exec ./vllm serve m").removesuffix('"$@"')


def starts():
    return [json.loads(line) for line in Path("started.jsonl").read_text().splitlines()]


def test_the_script_has_the_lever_that_won_and_the_search_resumes(tune):
    said = tune(FLAGS, flags=["--mine", "1"])
    assert script() == " --mine 1 --pace-a 0.4 " and "With the new settings, at concurrency=16" in said
    rows = {line.split("|")[1].strip(): line for line in said.splitlines() if line.startswith("| --")}
    assert "chosen" in rows["--pace-a 0.4"] and "lost" in rows["--pace-b 5"] and "no such back end" in rows["--broken"]
    assert "--pace-a 0.4" in Path("out/summary.md").read_text()
    rounds = {one["config"]["slow"]: one["metrics"]["rounds"] for one in trials("out/search/run") if "metrics" in one}
    assert rounds == {"today": 3, "slow": 1}
    assert not [words for words in starts() if "--gpu-memory-utilization" in words]
    searched, before = trials("out/search/run", None), len(starts())
    tune(FLAGS, flags=["--mine", "1"])
    assert trials("out/search/run", None) == searched and len(starts()) > before
    assert not [words for words in starts()[before:] if {"--broken", "--pace-b"} & set(words)]


def test_a_lever_may_set_a_variable_and_be_named_after_it(tune):
    said = tune([], "engine.levers.MOCK_PACE.env.MOCK_PACE='{value}'", "engine.levers.MOCK_PACE.values=[3,0.4]")
    assert "\nexport MOCK_PACE=0.4\n" in Path("tuned/serve.sh").read_text() and script() == " "
    assert "With the new settings" in said and re.search(r"MOCK_PACE=3 .* lost", said)


@pytest.mark.parametrize(("pace", "exported"), [(5, False), (0.3, True)])
def test_a_levers_variable_is_raced_though_the_command_has_its_flags(tune, pace, exported):
    tune([], f"engine.levers.both={{flags:[--pace-a,0.5],env:{{MOCK_PACE:{pace}}}}}", flags=["--pace-a", "0.5"])
    assert (f"export MOCK_PACE={pace}" in Path("tuned/serve.sh").read_text()) == exported
    assert all("--pace-a" in words for words in starts())


def test_a_levers_secrets_are_not_stored(tune, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "made-up-token-1")
    lever = {"env": {"MOCK_PACE": 0.3, "DB_PASSWORD": "made-up-2"}, "flags": ["--hf-token", "made-up-3"]}
    Path("conf/engine").mkdir(parents=True)
    write_yaml(
        "conf/engine/vllm.yaml",
        **ConfigGroups().content("engine", "vllm") | {"levers": {"long_steps": None, "mine": lever}},
    )
    words = ("engine.levers.mine.env.A_API_KEY=${oc.env:MY_TOKEN}", "engine.levers.mine.env.B_SECRET=made-up-4")
    knob = ("engine.knobs.login.flags.no=[]", "engine.knobs.login.flags.yes=[--hf-token,made-up-5]")
    said = tune([], "--config-dir", "conf", *words, *knob)
    assert any("made-up-3" in words for words in starts()) and "MOCK_PACE=0.3" in Path("tuned/serve.sh").read_text()
    stored = [path for folder in ("out", "tuned") for path in Path(folder).rglob("*") if path.is_file()]
    assert "made-up" not in said and not [path for path in stored if b"made-up" in path.read_bytes()]


@pytest.mark.parametrize(
    "lever",
    [
        '{flags:[--hf-token,"{value}"],values:[made-up-1]}',
        '{env:{DB_PASSWORD:"{value}"},values:[made-up-2]}',
        '{env:{DB_PASSWORD:"{value}"},values:[made-up-2],when:false}',
        r"""{env:{DB_PASSWORD:"{value}"},values:['made-up\1x']}""",
        '{flags:[--login,"{value}"],values:["Bearer made-up-3"]}',
    ],
)
def test_a_secret_cannot_name_a_trial(cli, lever):
    write_json("m/config.json", **LLAMA)
    said = cli(
        "tune", "--hardware", "cpu", "out=out", f"engine.levers.mine={lever}", "--", "vllm", "serve", "m", expect=2
    )
    assert "none may be a secret" in said.stderr and "made-up" not in said.stdout + said.stderr
    assert not [path for path in Path().rglob("*") if path.is_file() and b"made-up" in path.read_bytes()]


@pytest.mark.parametrize(
    "word", ["engine.knobs.login={flags:{no:[],yes:[]},implies:{yes:{tok:made-up-1}}}", "space.knobs.tok=[made-up-2]"]
)
def test_a_secret_cannot_be_a_knobs_value(cli, word):
    write_json("m/config.json", **LLAMA)
    serving = ("engine=vllm", "model.config=m", "workload.samples=2", "hardware=cpu", "out=out", QUIET)
    said = cli("run", *serving, "engine.knobs.tok={env:HF_TOKEN}", word, expect=2)
    assert "the knob tok sets HF_TOKEN" in said.stderr and "made-up" not in said.stdout + said.stderr
    assert not [path for path in Path().rglob("*") if path.is_file() and b"made-up" in path.read_bytes()]


def test_a_lever_may_be_named_like_a_secret(tune):
    tune([], f"engine.levers.fusion_pass.flags={FLAGS['fast']}")
    assert script() == " --pace-a 0.4 "


def test_servers_that_start_together_start_once_and_the_race_has_the_users_own_memory(tune, monkeypatch):
    monkeypatch.setattr("kexp.tuning.search.side_by_side", lambda *_: (4, [Edit("they fit", ("--small",))]))
    said = tune(FLAGS)
    assert script() == " --pace-a 0.4 " and "no such back end" in said
    searched = [{"--pace-a", "--pace-b", "--broken"} & set(words) for words in starts() if "--small" in words]
    assert sorted(map(sorted, searched)) == [[], ["--broken"], ["--pace-a"], ["--pace-b"]]
    assert "--small" not in starts()[-1]
    reports = [json.loads(path.read_text()) for path in Path("out/search_together").rglob("report.json")]
    assert {one["phase"] for report in reports for one in report["measurements"]} == {"search"}


@pytest.mark.parametrize(("flags", "threads"), [("", None), ("--enable-lora", "4"), ("--enable-lora", "7")])
def test_servers_that_load_adapters_together_share_the_cores(flags, threads, monkeypatch):
    write_json("m/config.json", **LLAMA)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(search, "usable_cores", lambda: 16)
    monkeypatch.setattr(search, "side_by_side", lambda *_: (4, []))
    monkeypatch.setattr(search, "_search", lambda request, *_: (request.line, search.Found()))
    own = "OMP_NUM_THREADS=7" if threads == "7" else ""
    request = prepare(f"--hardware h200 -- {own} vllm serve m {flags}".split(), make_parser()).args[0]
    assert search.search(request, [], [], 1)[0].variable("OMP_NUM_THREADS") == threads


@pytest.mark.parametrize(
    ("variable", "searched", "raced"),
    [("HOME", "a/.triton/cache", None), ("TRITON_HOME", "a/.triton/cache", None), ("TRITON_CACHE_DIR", "a", "a")],
)
def test_only_the_searchs_servers_are_given_tritons_default_cache(tune, monkeypatch, variable, searched, raced):
    for name in ("TRITON_HOME", "TRITON_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    tune(["fast"], f"engine.env.{variable}=a")
    for stage, cache in {"search": searched, "verify": raced}.items():
        logs = [path.read_text() for path in Path("out", stage).rglob("server.log")]
        assert len(logs) == 2 and all(f"Triton's cache is {cache}." in log for log in logs)


def test_the_races_servers_start_together_where_the_command_leaves_room(tune, monkeypatch):
    for stage in ("search", "verify"):
        monkeypatch.setattr(f"kexp.tuning.{stage}.side_by_side", lambda *_: (4, []))
    tune(["fast"])
    assert script() == " --pace-a 0.4 " and "starts_at_once: 4" in Path("out/verify/verify.yaml").read_text()


def test_servers_that_fail_together_start_one_at_a_time(tune, monkeypatch):
    monkeypatch.setattr("kexp.tuning.search.side_by_side", lambda *_: (2, [Edit("they fit", ("--broken",))]))
    tune(["fast"])
    assert script() == " --pace-a 0.4 "


def test_live_limits_are_swept_on_one_start_and_raced_as_plain_flags(tune, monkeypatch):
    words = ("objective.metric=latency_p50_ms", "workload.output_len=16")
    tune([], *words)
    assert script() == " --max-num-batched-tokens 2048 "
    assert len(trials("out/search_together/run")) == 4
    assert [("--scheduler-cls" in one, "2048" in one) for one in starts()[:3]] == [(1, 0), (0, 0), (0, 1)]
    monkeypatch.setenv("MOCK_VLLM", "no_hook")
    tune([], *words, "fresh=true", "engine.levers.short_steps.values=[2048]")
    assert script() == " --max-num-batched-tokens 2048 " and len(trials("out/search/run")) == 2


@pytest.mark.parametrize(
    ("keys", "flags", "live"),
    [
        ("", "", [1024, 2048, 512]),
        ("", "--max-num-batched-tokens 1k", [512]),
        ("", "--scheduler-cls mine.Scheduler", []),
        ("engine.levers.mine.env.PYTHONPATH=patched", "", []),
    ],
)
def test_a_limit_is_live_only_within_the_commands_own_and_on_vllms_scheduler(keys, flags, live):
    write_json("m/config.json", **LLAMA)
    words = f"--hardware h100 objective.metric=ttft_p99_ms {keys} -- vllm serve m {flags}"
    moves = find_moves(prepare(words.split(), make_parser()).args[0])
    assert [value for move in moves for value in move.limits.values()] == live


def test_steps_are_not_shortened_where_a_prompt_must_fit_one():
    write_json("m/config.json", **LLAMA)
    words = "--hardware h100 objective.metric=ttft_p99_ms -- vllm serve m"
    for flag, expected in (("--enable-chunked-prefill", 3), ("--no-enable-chunked-prefill", 0)):
        moves = find_moves(prepare([*words.split(), flag], make_parser()).args[0])
        assert [move.knob for move in moves].count("step_size") == expected


def test_a_launcher_gets_the_search_and_the_race(tune):
    pytest.importorskip("submitit")
    # Its jobs run in other processes, on the real clock, where the replies take 700 and 30 ms.
    lever = "engine.levers.fast.flags=[--pace-a,0.04]"
    tune([], lever, "hydra/launcher=submitit_local", flags=["--pace-own", "10"])
    assert script() == " --pace-own 10 --pace-a 0.04 "
    assert {path.parts[1] for path in Path("out").glob("*/run/.hydra/**/*_log.out")} == {"search", "verify"}


@pytest.mark.parametrize(
    ("words", "sets", "at_once"),
    [
        ("-- vllm serve M", 1, 5),
        ("parallel=gpus -- vllm serve M", 4, 16),
        ("parallel=2 -- vllm serve M", 2, 10),
        ("parallel=gpus -- vllm serve M -tp 2", 2, None),
        ("parallel=gpus -- sglang serve M --tp 4", 1, None),
    ],
)
def test_the_search_takes_other_gpus_only_if_it_is_told_to(words, sets, at_once, monkeypatch):
    monkeypatch.setattr(experiment, "usable_cores", lambda: 48)
    monkeypatch.setattr(experiment.psutil, "virtual_memory", lambda: SimpleNamespace(total=2**40))
    monkeypatch.setattr(experiment, "visible_gpus", lambda: 4 * [SimpleNamespace(name="NVIDIA H200")])
    words = f"--hardware h200 {words}".replace("M", str(ROOT / "experiments/models/llama_8b"))
    request = prepare(words.split(), make_parser()).args[0]
    sharing = experiment.side_by_side(request, find_moves(request))
    assert (experiment.gpu_sets(request), sharing and sharing[0]) == (sets, at_once)


def test_the_highest_rate_is_searched_and_raced_as_any_objective(tune):
    limit = "objective.limits=[latency_p50_ms < 75]"  # today's replies take 75 ms at any rate, and the rival's 33
    said = tune(["fast"], "cases.rate=max", limit, "engine.levers.short_steps=null", "workload.samples=8")
    assert script() == " --pace-a 0.4 " and "the new server meets all, and today's breaks" in said
    assert "max_rate_per_s" in said


def test_a_lossy_lever_is_named_and_tried_only_on_request(tune):
    lossy = "engine.levers.fast.lossy=0.05"
    said = tune(["fast", "slow"], lossy)
    assert "--lossy also tries what changes the answers a little: --pace-a 0.4." in said
    assert "is your own command" in said and script() == " " and not Path("out/verify").exists()
    assert "--lossy also" not in tune(["fast"], lossy, "--lossy") and script() == " --pace-a 0.4 "


def test_flags_whose_answers_could_not_be_checked_are_not_handed_back(tune):
    Path("m/model.safetensors").touch()  # real weights, and the mock gives no log-probabilities
    assert "these were not checked" in tune(["fast"], expect=1) and script() == " "


def test_a_command_that_does_not_start_is_handed_back_with_its_cause(tune):
    assert "Today's server failed" in tune(["fast"], flags=["--broken"], expect=1)
    assert script() == " --broken "


def test_a_race_of_one_round_is_refused_before_any_start(tune, cli):
    done = cli("tune", "--hardware=cpu", "timing.max_rounds=1", "--", "./vllm", "serve", "m", expect=2)
    assert "at least 2" in done.stderr


def test_a_budget_that_is_too_short_leaves_the_users_own_command(tune):
    assert "Raise budget.seconds" in tune(["fast"], "budget.seconds=0.1", expect=1) and script() == " "


def test_no_server_starts_that_the_budget_would_cut_short(tune, monkeypatch):
    slow_starts = property(lambda _: 10**6, lambda *_: None)
    monkeypatch.setattr("kexp.bench.serving.server_run.ServerRun.start_s", slow_starts, raising=False)
    tune(["fast", "slow"])
    assert script() == " --pace-a 0.4 " and not [words for words in starts() if "--pace-b" in words]


@pytest.mark.parametrize(
    ("budget_s", "round_s", "rounds", "clear_gain"),
    [(1000, 2, 16, 1.5), (350, 2, 16, 1.2), (200, 2, 16, 1.2), (200, 25, 6, 1.2), (600, 25, 8, 1.5)],
)
def test_the_race_runs_over_only_for_what_its_verdict_needs(budget_s, round_s, rounds, clear_gain, monkeypatch):
    monkeypatch.setattr("kexp.tuning.search.time.monotonic", lambda: 0)
    timing = Budget(budget_s, began=0).for_race(Found(config_s=100, round_s=round_s), has_tables=False)
    assert timing == {"max_rounds": rounds, "clear_gain": clear_gain}


def test_a_race_that_takes_longer_than_the_search_foretold_keeps_its_gain(tune, monkeypatch):
    monkeypatch.setattr(Budget, "_left_s", 0)
    monkeypatch.setattr(search, "_seconds", lambda *_: (1e-3, 1e-3))
    tune(["fast"])
    assert script() == " --pace-a 0.4 " and "budget" not in Path("out/verify/verify.yaml").read_text()


@pytest.mark.parametrize(
    ("word", "meant"),
    [
        ("budget.second=600", "seconds"),
        ("budgte.seconds=600", "budget"),
        ("cases.concurency=4", "concurrency"),
        ("workload.fiel=x", "file"),
    ],
)
def test_a_mistyped_key_is_refused_before_any_start(tune, word, meant):
    with pytest.raises(InputError, match=f"Did you mean '{meant}'"):
        prepare([word, "--plan", "--", "./vllm", "serve", "m"], make_parser())


def test_a_lever_that_was_asked_for_and_does_not_apply_says_what_it_needs(cli):
    write_json("m/config.json", **LLAMA)
    done = cli("tune", "--plan", "engine.levers.draft.values=[org/draft]", "--", "vllm", "serve", "m")
    assert "engine.levers.draft is not tried: either `real and" in done.stderr


def test_a_change_must_gain_more_in_the_highest_rate_than_in_a_steady_load():
    today, changed = Point(a=0), Point(a=1)
    for case, expected in ((HIGH, changed), (Point(rate="max"), today)):
        assert climb.best({today: {case: 1.1}, changed: {case: 1.0}}, today, [case]) == expected
