"""`kexp tune` from end to end: the engine's real kernels in the interpreter, and a mock of its server."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from helpers import DATA, QUIET, mlflow_client, python, trials, write_json, write_yaml
from safetensors import safe_open

import kexp
from kexp.config.groups import CONF
from kexp.core.point import Point
from kexp.core.trial import Gain
from kexp.engines.plan import InstalledModule, TableRequirement, Usage, Used
from kexp.report.pages import batch_page
from kexp.results.batch import BatchResult
from kexp.tuning import report
from kexp.tuning.stages import run_servers, tune_tables
from kexp.tuning.stubs import write_overlay

DENSE = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32, "num_hidden_layers": 2}
DENSE |= {"vocab_size": 2000, "torch_dtype": "float16"}
MOE = DENSE | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
BRIEF = ("cases.M=[2]", "budget.configs=1", "kernel.draws=1", "timing.rounds=2", QUIET)
SERVING = ("--verify", "engine.venv=venv", "workload.samples=4", "workload.output_len=8", "workload.warmup=0")
FOLDER, SECOND_STREAM = "VLLM_TUNED_CONFIG_FOLDER", "VLLM_LORA_ENABLE_DUAL_STREAM"


@pytest.fixture
def tune(cli, engine_source, monkeypatch, stated_times):
    # No interpreted table may steer an engine, and here it is the only kind.
    # Those that bind the name on import come first, or they would keep the stub for good.
    for module in ("moe.tuning", "mla.tuning", "tuning"):
        monkeypatch.setattr(f"kexp.engines.{module}.tuned_device", lambda *_: "interpreter")
    monkeypatch.delenv("VLLM_TUNED_CONFIG_FOLDER", raising=False)
    Path("venv/bin").mkdir(parents=True)
    Path("venv/bin/vllm").write_text(f'#!/bin/sh\nexec {sys.executable} {DATA / "mock_vllm.py"} "$@"\n')
    Path("venv/bin/vllm").chmod(0o755)

    def call(config, *words, expect=0):
        flags = ("--package", engine_source("vllm"), "--hardware", "cpu", "out=out")
        return cli("tune", write_json("model/config.json", **config), *flags, *BRIEF, *words, expect=expect)

    return call


def test_an_moe_model_with_lora_is_tuned_exported_and_proved_and_then_resumes(tune, monkeypatch):
    said = tune(MOE, "--max-loras", 2, *SERVING).stdout
    assert len(list(Path("tuned").iterdir())) == 7 and "shows 7 of the folder's files loaded" in said
    low = float(said.partition("With the folder, at concurrency=16: ")[2].partition("interval: ")[2].split()[0])
    assert low > 1 and "weights and adapters were random" in said and "are an estimate" in said
    folder, lora = Path("tuned").absolute(), "--enable-lora --max-lora-rank 16 --max-loras 2"
    assert said.endswith(f"VLLM_TUNED_CONFIG_FOLDER={folder} vllm serve model {lora}\n")
    summary = Path("out/summary.md").read_text()
    assert f"{lora}\n" in summary
    assert all(text.count("vllm serve") == 1 and "--load-format" not in text for text in (said, summary))
    starts = [" ".join(json.loads(line)) for line in Path("started.jsonl").read_text().splitlines()]
    assert len(starts) == 2 and all(lora in words and "adapter1=" in words and "dummy" in words for words in starts)
    with safe_open("out/verify/adapter/adapter_model.safetensors", "numpy") as adapter:
        assert len(adapter.keys()) == 2 * 2 * (4 + 2 * 3)
        assert adapter.get_tensor("base_model.model.model.layers.1.mlp.experts.1.down_proj.lora_B.weight").shape == (
            32,
            16,
        )
    assert len(kexp.open_run("out/runs").tables) == 4

    before, edited = trials("out/runs/vllm_moe_lora", None), Path("out/experiments/vllm_moe.yaml")
    edited.write_text(f"{edited.read_text()}seed: 3\n")
    monkeypatch.setenv("MOCK_VLLM", "deaf")
    done = tune(MOE, "--max-loras", 2, *SERVING, expect=1)
    assert trials("out/runs/vllm_moe_lora", None) == before
    assert done.stdout.count("the log does not show") == 7
    assert ["seed: 3" in path.read_text() for path in Path("out").glob("experiments.*/*")] == [True]


def test_forcing_triton_is_advised_only_once_it_has_won(tune, monkeypatch):
    said = tune(MOE).stdout
    assert "--verify races Triton against it" in said and "Start the server" not in said
    assert tune(MOE, *SERVING).stdout.endswith("vllm serve model --moe-backend triton\n")
    monkeypatch.setenv("MOCK_VLLM", "slow_triton")
    said = tune(MOE, *SERVING).stdout
    assert "Triton did not win the race" in said and "Start the server" not in said


def test_one_page_has_its_jobs_its_race_and_the_files_to_deploy(tune, cli):
    tune(DENSE, "--lora-rank", 8, *SERVING)
    cli("ui", "--log-only", "out")
    client = mlflow_client("outputs/mlflow.db")
    pages = client.search_runs(["1"], "tags.kexp.run != ''")
    (top,) = (page for page in pages if "mlflow.parentRunId" not in page.data.tags)
    assert {page.data.params["kernel"] for page in pages if page is not top} == {
        "vllm_lora_shrink",
        "vllm_lora_expand",
        "vllm",
    }
    assert "VLLM_TUNED_CONFIG_FOLDER" in top.data.tags["mlflow.note.content"].replace("\\", "")
    files = batch_page(BatchResult.read(Path("out"))).files
    assert all(files[f"deploy/vllm/{path.name}"] == path.read_text() for path in Path("tuned").iterdir())


def test_a_servers_own_command_is_raced_and_handed_back(tune, cli, engine_source, monkeypatch):
    write_json("model/config.json", **DENSE)
    write_yaml("prod.yaml", **{"enable-lora": True, "max_lora_rank": 8, "api-key": "made-up-key-1"})
    own = ["venv/bin/vllm", "serve", "model", "--config", "prod.yaml", "--host", "0.0.0.0", "--unheard-of", "a b"]
    words = ("--package", engine_source("vllm"), "--hardware", "cpu", "out=out", *BRIEF, *SERVING[2:])
    words += ("engine.levers=null",)
    variables = ["MY_TOKEN=made-up-token-2", "DB_PWD=made-up-3", "REPO=https://made-up-token-4@localhost/r.git"]
    variables += ["STORE=AccountName=a;AccountKey=made-up-key-5==;Suffix=x", "STORE_KEY=MADEUP/0123456789+abcdefgh=="]
    flags = ["--header", "Authorization: Token made-up-6", "--api-keys", "made-up-7", "made-up-8"]
    done = cli("tune", *(word for word in words if word != QUIET), "--", *variables, *own, *flags)
    assert (
        "LoRA of rank 8 with 1 in a batch" in done.stdout and "leaves out --host 0.0.0.0" in done.stdout + done.stderr
    )
    assert done.stdout.count("vllm serve") == 1 and "dummy" not in done.stdout
    starts = [json.loads(line) for line in Path("started.jsonl").read_text().splitlines()]
    assert [start[:8] for start in starts] == 2 * [[*own[1:6], "127.0.0.1", *own[7:]]]
    assert not {"--max-model-len", "--max-num-seqs", "--tensor-parallel-size"} & set(starts[0])
    stored = [
        path.read_bytes()
        for folder in ("out", "outputs", "tuned")
        for path in Path(folder).rglob("*")
        if path.is_file()
    ]
    assert Path("outputs/mlflow.db").exists()
    assert not re.search(b"made-up|MADEUP", b"".join([*stored, done.stdout.encode(), done.stderr.encode()]))

    def served():
        """What serve.sh starts: the folder, the token, and the arguments."""
        Path("venv/bin/vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$VLLM_TUNED_CONFIG_FOLDER" "$MY_TOKEN" "$@"\n')
        return subprocess.check_output(["tuned/serve.sh", "--port", "1"], text=True).splitlines()

    mock = Path("venv/bin/vllm").read_text()
    assert served() == [str(Path("tuned").absolute()), "made-up-token-2", *own[1:], *flags, "--port", "1"]
    Path("venv/bin/vllm").write_text(mock)
    monkeypatch.setenv("MOCK_VLLM", "deaf")
    assert "is your own command" in cli("tune", *words, "--", *own, expect=1).stdout
    assert served() == ["", "", *own[1:], "--port", "1"]


@pytest.fixture
def tune_command(tune, cli, engine_source):
    """`kexp tune -- vllm serve`, with the shipped levers that apply on a CPU, less one that always would."""

    def call(config, levers, flags="", more=(), expect=0):
        write_json("model/config.json", **config)
        words = ("--package", engine_source("vllm"), "--hardware", "cpu", "out=out", *BRIEF, *SERVING[2:])
        words += ("workload.output_len=16", *(f"engine.levers.{one}" for one in ("long_steps=null", *levers)))
        return cli("tune", *words, *more, "--", "venv/bin/vllm", "serve", "model", *flags.split(), expect=expect).stdout

    return call


def script():
    """The variables that serve.sh sets for vLLM, and its flags."""
    text = Path("tuned/serve.sh").read_text()
    (flags,) = re.findall(r'serve model (.*) "\$@"$', text)
    return re.findall(r"^export (VLLM\w+)", text, re.MULTILINE), flags


def test_the_tables_are_those_of_the_command_that_won_the_search(tune_command):
    said = tune_command(MOE, ["mine.flags=[--moe-backend,triton,--pace-a,0.5]"])
    assert "With the new settings and the folder, at" in said and "Triton forced" not in said
    assert script() == ([FOLDER], "--moe-backend triton --pace-a 0.5")


def test_adapters_that_won_a_second_stream_get_the_tables_that_it_reads(tune_command):
    tune_command(DENSE, ["lora_stream={when:true,env:{MOCK_PACE:0.5}}"], "--enable-lora")
    assert {path.stem for path in Path("tuned").glob("*.json")} == {"interpreter_SHRINK", "interpreter_EXPAND_FALSE"}
    assert script() == ([SECOND_STREAM, FOLDER], "--enable-lora")


def test_the_race_leaves_every_entry_for_long_prompts_compiled(tune_command, monkeypatch):
    monkeypatch.setenv("PROMPTS", "prompts")
    tune_command(DENSE, ["lora_stream=null"], "--enable-lora", ["workload={warmup:1,input_len:8}"])
    sent = [json.loads(line) for line in Path("prompts").read_text().splitlines()]
    assert script() == ([FOLDER], "--enable-lora") and {model for *_, model in sent} == {"adapter0"}
    for family in ("vllm_lora_shrink", "vllm_moe_lora", "vllm_dense", "vllm_moe", "sglang_moe"):
        keys = yaml.safe_load((CONF / f"cases/{family}.yaml").read_text())["M"]
        for server in {pid for pid, *_ in sent}:
            sizes = [len(prompt) for pid, prompt, _ in sent if pid == server]
            compiled = {(min(keys, key=lambda key: abs(key - size)), size % 16 == 0) for size in sizes}
            assert compiled >= {(key, is_aligned) for key in keys if key >= 32 for is_aligned in (True, False)}


@pytest.mark.parametrize(("cache", "starts"), [(None, 2), ("mine", 1)])
def test_a_winner_that_compiled_its_graphs_into_a_cache_of_its_own_starts_again(
    tune_command, monkeypatch, cache, starts
):
    monkeypatch.setenv("MOCK_VLLM", "compiles")
    monkeypatch.setenv("PROMPTS", "prompts")
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    own = [f"engine.env.TRITON_CACHE_DIR={cache}"] if cache else []
    tune_command(MOE, [], more=["workload.warmup=1", "cases.concurrency=[2,4]", "timing.max_starts=1", *own])
    assert script() == ([FOLDER], "--moe-backend triton")
    is_forced = ["--moe-backend" in line for line in Path("started.jsonl").read_text().splitlines()]
    assert is_forced == [False, *[True] * starts]
    sent = [json.loads(line) for line in Path("prompts").read_text().splitlines()]
    assert len({pid for pid, prompt, _ in sent if len(prompt) > 8192}) == len(is_forced)
    assert {path.parent for path in Path("out").rglob("servers")} == {Path("out/verify/run")}


def test_a_winner_that_found_its_graphs_compiled_starts_once(tune_command, monkeypatch):
    monkeypatch.setenv("MOCK_VLLM", "compiles")
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    tune_command(DENSE, ["lora_stream=null"], "--enable-lora")
    assert script() == ([FOLDER], "--enable-lora") and len(Path("started.jsonl").read_text().splitlines()) == 2


@pytest.mark.parametrize("cause", ["the cached graph is damaged", "its job ended"])
def test_a_winner_that_fails_to_restart_is_not_handed_back(tune_command, monkeypatch, cause):
    def without_its_job(request, folder, name, *rest, fresh):
        stage = run_servers(request, folder, name, *rest, fresh=fresh)
        return replace(stage, jobs={}) if name == "restart" else stage

    monkeypatch.setenv("MOCK_VLLM", "bad_cache")
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    if "job" in cause:
        monkeypatch.setattr("kexp.tuning.verify.run_servers", without_its_job)
    assert cause in tune_command(MOE, [], expect=1) and "unchanged" in Path("tuned/serve.sh").read_text()


@pytest.mark.parametrize(("mode", "kept"), [("either", []), ("both", [SECOND_STREAM])])
def test_a_lever_that_won_narrowly_stays_only_if_it_adds_to_the_tables(tune_command, monkeypatch, mode, kept):
    monkeypatch.setenv("MOCK_VLLM", mode)
    said = tune_command(DENSE, ["lora_stream={when:true,env:{MOCK_PACE:0.9}}"], "--enable-lora")
    assert "With the folder alone, at" in said and said.count("| LoRA expand") == 1
    names = {path.stem.removeprefix("interpreter_") for path in Path("tuned").glob("*.json")}
    assert names == {"SHRINK", "EXPAND_TRUE", "EXPAND_FALSE"} and len(list(Path("out/experiments").iterdir())) == 3
    assert script() == ([*kept, FOLDER], "--enable-lora")


def test_the_tables_that_serve_alone_have_the_shapes_of_todays_command(tune_command, monkeypatch):
    monkeypatch.setenv("MOCK_VLLM", "either")
    tune_command(DENSE, ["mine={flags:[--max-loras,8,--max-lora-rank,32],env:{MOCK_PACE:0.9}}"], "--enable-lora")
    assert script() == ([FOLDER], "--enable-lora")
    shrink = json.loads(Path("tuned/interpreter_SHRINK.json").read_text())
    assert shrink["2"]["1"]["2"]["32"].keys() == {"16"}  # by adapters and one more, slices, tokens, width and rank


@pytest.mark.parametrize(
    ("pace", "kept"), [(0.9, ([FOLDER], "--moe-backend triton")), (0.3, ([], "--moe-backend flashinfer_cutlass"))]
)
def test_triton_is_not_forced_where_todays_command_has_it(tune_command, monkeypatch, pace, kept):
    monkeypatch.setenv("MOCK_VLLM", "either")
    lever = f"mine={{flags:[--moe-backend,flashinfer_cutlass],env:{{MOCK_PACE:{pace}}}}}"
    said = tune_command(MOE, [lever], "--moe-backend triton")
    assert script() == kept and "Triton forced" not in said


def test_a_lever_stays_when_a_failed_table_rules_the_folder_out(tune_command, monkeypatch):
    def without_the_experts_lora(*arguments):
        stage, commands = tune_tables(*arguments)
        return stage, [[t._replace(runs=[]) if t.requirement.adapts_experts else t for t in own] for own in commands]

    monkeypatch.setattr("kexp.tuning.pipeline.tune_tables", without_the_experts_lora)
    said = tune_command(MOE, ["mine.flags=[--pace-a,0.5]"], "--enable-lora")
    assert "Do not use this one" in said and script() == ([], "--enable-lora --pace-a 0.5")


def test_a_race_with_random_weights_prints_one_start_line_that_is_safe_to_paste(tune):
    said = tune(DENSE, "--lora-rank", 8, *SERVING, "engine.args=[--enforce-eager]").stdout
    (line,) = (line for line in said.splitlines() if "vllm serve" in line)
    assert line.endswith("vllm serve model --enable-lora --max-lora-rank 8 --max-loras 1 --enforce-eager")
    assert Path("started.jsonl").read_text().count("--enforce-eager") == 2


def test_the_folder_keeps_the_tables_that_it_would_hide(tune, engine_source, monkeypatch):
    entry = {"block_m": 16, "block_n": 16, "block_k": 32, "split_k": 1, "num_warps": 4, "num_stages": 2, "num_ctas": 1}
    write_json("old/interpreter_SHRINK.json", **{"9": {"1": {"2": {"512": {"8": entry}}}}})
    write_json("old/other.json", a=1)
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", "old")
    assert "also gets 2 of that folder's tables" in tune(DENSE, "--lora-rank", 8).stdout
    assert json.loads(Path("tuned/interpreter_SHRINK.json").read_text()).keys() == {"2", "9"}
    assert {path.suffix for path in Path("tuned").iterdir()} == {".json"} and Path("tuned/other.json").exists()
    assert "Give another --to" in tune(DENSE, "--lora-rank", 8, "--to", "old", *SERVING, expect=2).stderr


def test_its_experiments_are_ordinary_ones(tune, cli):
    tune(DENSE, "--lora-rank", 8, "dry_run=true")
    said = cli("run", "out/experiments/vllm_lora_expand.yaml", "hardware=h100", "dry_run=true").stdout
    assert "rank=8" in said and not Path("tuned").exists()


def test_an_overlay_has_the_new_tables_and_leaves_the_package_alone():
    write_json("site/engine/ops/configs/a.json", old=1), write_json("site/engine/ops/configs/b.json", old=1)
    for name in ("__init__.py", "ops/gemm.py", "other.py"):
        Path("site/engine", name).write_text("import os; HERE = os.path.dirname(os.path.realpath(__file__))")
    installed = InstalledModule(Path("site/engine").absolute(), Path("ops/gemm.py"))
    for _ in range(2):
        configs = write_overlay(Path("overlay").absolute(), installed, [Path(write_json("a.json", new=1))])
    assert {path.name: json.loads(path.read_text()) for path in configs.iterdir()} == {
        "a.json": {"new": 1},
        "b.json": {"old": 1},
    }
    assert json.loads((installed.configs / "a.json").read_text()) == {"old": 1}

    assert python(
        "import sys; sys.path.insert(0, 'overlay'); import engine.other, engine.ops.gemm as g; print(g.HERE)"
    ).strip() == str(configs.parent)


def test_the_estimate_is_each_layers_saving_at_the_nearest_size_times_its_launches():

    def result(layer, M, incumbent_us, gain):
        return SimpleNamespace(
            row=SimpleNamespace(case=Point(layer=layer, M=M)), gain=Gain(gain, 1, 9), incumbent_us=incumbent_us
        )

    run = SimpleNamespace(results=[result("a", 8, 20, 2), result("a", 4096, 300, 1.5), result("b", 64, 40, 4)])
    need = TableRequirement("lora", "", Usage(Used.YES, "", ""), launches={"a": 32, "b": 2})
    assert [report.saved_us(run, need, M) for M in (16, 8192)] == pytest.approx([32 * 10 + 2 * 30, 32 * 100 + 2 * 30])


def test_a_job_has_one_identity_whether_or_not_its_worker_has_run_another(tune):
    tune(DENSE, "--max-loras", 1, "budget.configs=2")
    hashes = {json.loads(path.read_text())["identity"]["kernel_hash"] for path in Path("out/runs").glob("*/run.json")}
    assert len(hashes) == 1
    said = tune(DENSE, "--max-loras", 1, "budget.configs=2").stderr
    assert said.count("Resuming") == 2 and "has moved" not in said
