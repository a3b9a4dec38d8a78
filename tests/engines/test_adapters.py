"""The engines' jobs, against a stand-in for SGLang that has its interface and computes in torch."""

import json
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import DATA, MIXTRAL, ON_CPU, QUIET, python, relabel, table, trials, write_json

import kexp
from kexp.core.errors import InputError
from kexp.engines.moe.file import KNOBS, MoeName
from kexp.engines.moe.launch import loaded_file
from kexp.kernels._moe.routing import Router
from kexp.kernels._moe.routing_file import read_expert_ids

LAUNCHER = Path("sglang/kernels/ops/moe/fused_moe_triton_kernels.py")
TABLES = Path("sglang/srt/layers/moe/moe_runner/triton_utils")
JOB = ("run", "kernel=sglang_moe", "kernel.package=sglang", "model=tiny", "cases.M=[2,40]", "kernel.draws=1", "out=run")
NAME = "E=4,N=64,device_name=interpreter"


@pytest.fixture(autouse=True)
def package(monkeypatch):
    for variable in ("SGLANG_MOE_CONFIG_DIR", "VLLM_TUNED_CONFIG_FOLDER"):
        monkeypatch.delenv(variable, raising=False)
    for path in (LAUNCHER, TABLES / "fused_moe_triton_config.py"):
        path.parent.mkdir(parents=True)
        shutil.copy(DATA / "mock_engine.py", path)
    Path("sglang/_version.py").write_text("__version__ = '7.7'\n")


def entry(rows, columns, **more):
    return dict(zip(KNOBS, (rows, columns, 32, 1), strict=False)) | more


def test_the_pair_is_tuned_against_the_packaged_one_and_exported(cli):
    write_json(TABLES / f"configs/triton_1_0_0/{NAME}.json", **{"1": entry(16, 32), "64": entry(32, 64)})
    write_json(TABLES / f"configs/triton_2_0_0/{NAME}_down.json", **{"1": entry(64, 128, USE_TMA=True)})
    started = time.monotonic()
    said = cli(*JOB, *ON_CPU, "budget.configs=3").stdout
    whole_s = time.monotonic() - started
    assert sum(json.loads(path.read_text())["wall_s"] for path in Path("run").rglob("run.json")) < whole_s + 0.01
    assert f"Incumbent: {TABLES.absolute()}/configs/triton_1_0_0/{NAME}.json" in said and "triton_2_0_0" in said
    assert "sglang 7.7's own kernel" in said
    assert {trial["status"] for folder in ("run", "run/down") for trial in trials(folder)} == {"ok"}
    main, down = (json.loads(Path(folder, "run.json").read_text())["rows"] for folder in ("run", "run/down"))
    assert [row["incumbent"]["BLOCK_SIZE_M"] for row in main] == [16, 32]
    assert {(row["incumbent"]["BLOCK_SIZE_N"], row["incumbent"]["USE_TMA"]) for row in down} == {(128, True)}
    tiles = {one["case"]["M"]: one["config"]["BLOCK_SIZE_M"] for one in table("run")["entries"]}
    assert all(trial["config"]["BLOCK_SIZE_M"] == tiles[trial["case"]["M"]] for trial in trials("run/down"))

    relabel("run", "run/down")
    said = cli("export", "run", "--format", "sglang", "--to", "tuned").stdout
    assert [path.name.endswith("_down.json") for path in sorted(Path("tuned").rglob("*.json"))] == [False, True]
    assert f"hides SGLang's configs/triton_2_0_0/{NAME}_down.json" in said
    assert "was tuned for sglang" in cli("export", "run", "--format", "vllm", "--to", "tuned", expect=2).stderr

    cli(*JOB, *ON_CPU, "budget.configs=3", "cases.M=[2,3]", "kernel.down=false", "fresh=true")
    assert not Path("run/down").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def invoke_fused_moe_kernel", "def launch", "has no function invoke_fused_moe_kernel"),
        ("c_sorted,", "in_order,", "no longer takes c_sorted and now needs in_order"),
        ("C.view(", "unheard_of(C).view(", "uses sglang.compiled.unheard_of, which kexp cannot supply"),
    ],
)
def test_a_changed_engine_is_named_with_the_version_that_works(cli, old, new, message):
    LAUNCHER.write_text(LAUNCHER.read_text().replace(old, new, 1))
    error = cli(*JOB, *ON_CPU, expect=2).stderr
    assert message in error and "This is sglang 7.7, and kexp is known to work with 1.0.1" in error


def test_a_helper_that_a_kernel_lacks_is_named_when_triton_compiles_it():
    Path("sglang/kernel.py").write_text(
        "import triton\nfrom sglang.gone import helper\n\n@triton.jit\ndef kernel(x):\n    helper(x)\n"
    )
    script = """
from pathlib import Path
from kexp.engines.extractor import Extractor
try:
    Extractor(Path("sglang"), "sglang", (), "Try another.").extract("kernel", ["kernel"], {}).kernel.cache_key
except RuntimeError as error:
    print(error)
"""
    assert "uses sglang.gone.helper, which kexp cannot supply. Try another." in python(script, TRITON_INTERPRET="0")


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("kernel.package=nowhere", "nowhere is not the source of sglang"),
        ("engine=vllm", "sglang's own, and the engine is vllm"),
        ("kernel.routeing=skewed", "Did you mean 'routing'"),
        ("kernel.block_shape=[32,32]", "kernel.block_shape is for fp8"),
        ("kernel.routing_file=none.csv", "kernel.routing_file: there is no file none.csv"),
    ],
)
def test_bad_input(cli, word, message):
    assert message in cli(*JOB, *ON_CPU, word, expect=2).stderr


def test_the_order_in_which_the_engines_look(monkeypatch):
    name = MoeName(8, 64, "GPU")
    files = [f"own/{name.filename('vllm')}", f"in/configs/{name.filename('vllm')}"]
    files += [f"in/configs/triton_{version}/{name.filename('sglang')}" for version in ("3_6_0", "3_10_0", "3_9_0")]
    own, packaged, exact, newest, _ = (Path(write_json(file)) for file in files)
    assert loaded_file("vllm", name, Path("in"), "3.6.0") == packaged
    assert [loaded_file("sglang", name, Path("in"), triton) for triton in ("3.6.0", "3.7.0")] == [exact, newest]
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", "own")
    monkeypatch.setenv("SGLANG_MOE_CONFIG_DIR", "own")
    assert [loaded_file(engine, name, Path("in"), "3.6.0") for engine in ("vllm", "sglang")] == [own, None]


def test_a_run_is_never_exported_under_another_engines_shape(cli):
    labels = ("kernel=fused_moe", "model=deepseek_v3", "model.tp=8", "kernel.dtype=bf16", "hardware=h100")
    cli("run", f"replay={MIXTRAL}", *labels, "budget.configs=8", "strategy=random", QUIET, "out=run")
    assert "asks for another shape" in cli("export", "run", "--format", "sglang", "--to", "tuned", expect=2).stderr
    relabel("run")
    assert "not on vllm's own" in cli("export", "run", "--format", "vllm", "--to", "tuned").stdout


def test_refined_blocks_name_the_file(cli):
    shape = ("model=qwen3_30b_a3b", "model.tp=4", "model.precision=fp8", "model.block_shape=[128,128]", "hardware=h100")
    cli("run", f"replay={MIXTRAL}", "kernel=vllm_moe", *shape, "budget.configs=8", "strategy=random", QUIET, "out=run")
    cli("export", "run", "--format", "vllm", "--to", "tuned")
    assert Path("tuned/E=128,N=192,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8,block_shape=[64,64].json").exists()


@pytest.mark.parametrize(
    "text", ["[[0, 3], [2, 1]]", "[0, 3]\n[2, 1]\n", "a;b\r\n0;3\r\n\r\n2;1.0", "# ids\n0 3 4\n2 1 4"]
)
def test_recorded_routing(text):
    Path("ids").write_text(text)
    np.save("ids.npy", [[[0, 3]], [[2, 1]]])
    assert read_expert_ids(Path("ids"), 4, 2) == read_expert_ids(Path("ids.npy"), 4, 2) == [[0, 3], [2, 1]]
    _, experts = Router(5, 3, 1).draw(4, "uniform", str(Path("ids").absolute()), "cpu")
    assert sorted(experts.tolist()) == [[0, 3, 4]] * 2 + [[2, 1, 4]] * 2


@pytest.mark.parametrize("row", ["0,4", "1,1", "1", "0,x"])
def test_a_bad_row_of_ids_is_named(row):
    Path("ids.csv").write_text(f"0,1\n{row}\n")
    with pytest.raises(InputError, match=r"ids\.csv, line 2: a token needs 2 different ids from 0 to 3"):
        read_expert_ids(Path("ids.csv"), 4, 2)


def test_a_folder_of_our_own_fp8_and_fused_exports_serves_as_the_incumbent(cli):
    job = (f"replay={MIXTRAL}", "kernel=sglang_moe", "model=deepseek_v3", "model.tp=8", "hardware=h100", QUIET)
    job += ("budget.configs=12", "strategy=random")
    for out, precision in {"blocks": (), "tensor": ("model.block_shape=null", "seed=1")}.items():
        cli("run", *job, *precision, f"out={out}")
        cli("export", out, "--format", "sglang", "--to", "tuned")
    for out, precision in {"blocks": (), "tensor": ("model.block_shape=null",)}.items():
        cli("run", *job, *precision, "incumbent=tuned", "out=again", "fresh=true")
        rows = json.loads(Path("again/run.json").read_text())["rows"]
        assert [row["incumbent"] for row in rows] == [entry["config"] for entry in table(out)["entries"]]
    for dtype in ("fp8", "fp8_w8a8"):
        loaded = kexp.load_table("tuned", device="NVIDIA H100 80GB HBM3", dtype=dtype, block_shape=[128, 128])
        assert "E=257" in loaded.name
