"""Each family from a run to its export, and from there into the engine's own loader, `incumbent=` and `kexp check`."""

import json
import logging
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from engine_loader import H100
from engine_releases import releases
from filelock import FileLock
from helpers import ON_CPU, relabel, write_json, write_yaml

import kexp
from kexp.cli.main import main
from kexp.engines.checks import loaded_files
from kexp.engines.csgmv.tuning import INTERFACE as CSGMV
from kexp.engines.dense.tuning import INTERFACES as DENSE
from kexp.engines.lora.tuning import INTERFACE as LORA
from kexp.engines.mamba.tuning import INTERFACE as MAMBA
from kexp.engines.source import Package

LAUNCH = {"num_warps": 2, "num_stages": 2}
LORA_TILE = {"block_m": 16, "block_n": 32, "block_k": 64, **LAUNCH}
DENSE_TILE = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1, **LAUNCH}
MOE_TILE = {"block_n": 32, "block_k": 32, **LAUNCH}
LINEAR, CHUNKED = {"layer": ["64x32+16+16", "128x32"]}, {"rank": 16, "max_loras": 1, "tokens": [3], "draws": 1}
# Each kernel's settings, its cases, and the one config that its table gets, which is no default.
JOBS = {
    "vllm_lora_shrink": ({"max_loras": 2, "draws": 1}, LINEAR | {"M": [3]}, LORA_TILE | {"split_k": 2}),
    "vllm_lora_expand": ({"max_loras": 2, "draws": 1}, LINEAR | {"M": [3]}, LORA_TILE),
    "vllm_moe_lora": (
        {"max_loras": 1, "draws": 1},
        {"M": [1]},
        {"block_m": 32, "group_size_m": 8, "shrink": MOE_TILE | {"split_k": 2}, "expand": MOE_TILE}
        | {"w2_shrink": MOE_TILE | {"split_k": 4}, "w2_expand": MOE_TILE},
    ),
    "vllm_mamba": (
        {"heads": 2, "groups": 1, "head_dim": 16, "state_size": 16},
        {"batch": [1, 2]},
        {"BLOCK_SIZE_M": 8, "num_warps": 2},
    ),
    "vllm_dense": ({}, {"layer": ["128x64", "256x64"], "M": [3]}, DENSE_TILE),
    "sglang_dense": ({}, {"layer": ["128x64", "256x64"], "M": [3]}, DENSE_TILE),
    "sglang_lora_shrink": (CHUNKED, LINEAR | {"chunk": [16]}, {"BLOCK_N": 32, "BLOCK_K": 64, **LAUNCH}),
    "sglang_lora_expand": (CHUNKED, LINEAR | {"chunk": [16]}, {"BLOCK_N": 32, "BLOCK_K": 32, **LAUNCH}),
}
CARD = H100.replace(" ", "_")


def experiment(kernel, engine_source, path="job.yaml"):
    settings, cases, _ = JOBS[kernel]
    block = {"name": kernel, "package": str(engine_source(kernel.partition("_")[0])), **settings}
    return write_yaml(path, model="tiny", kernel=block, cases=cases, budget={"configs": 1}, timing={"rounds": 2})


@pytest.fixture
def exported(tmp_path_factory, engine_source, cli, worker_id):
    """Export these kernels' runs into `tuned`. Each is run once for all tests."""
    kept = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent

    def export(*kernels):
        for kernel in kernels:
            with FileLock(kept / f"{kernel}.lock"):
                if not (kept / kernel / "table.json").exists():
                    default = json.dumps(JOBS[kernel][2]).replace('"', "")
                    words = [
                        experiment(kernel, engine_source),
                        *ON_CPU,
                        f"space.default={default}",
                        f"out={kept / kernel}",
                    ]
                    assert main(["run", *words]) == 0
                    relabel(kept / kernel)
            shutil.copytree(kept / kernel, kernel, dirs_exist_ok=True)
        return cli("export", *kernels, "--format", kernels[0].partition("_")[0], "--to", "tuned").stdout

    return export


@pytest.fixture(autouse=True)
def no_folders(monkeypatch):
    for variable in ("VLLM_TUNED_CONFIG_FOLDER", "SGLANG_LORA_CONFIG_DIR"):
        monkeypatch.delenv(variable, raising=False)


def own_function(package, role, name, **more):
    """A function of the engine, unedited, on an H100 with the folder `tuned`. It logs through `logging`."""
    module, tuned, log = package.locate(role)[0], str(Path("tuned").absolute()), logging.getLogger("engine")
    say = lambda *args, **_: log.warning(*args)  # noqa: E731
    settings = {"VLLM_BATCH_INVARIANT": False, "VLLM_TUNED_CONFIG_FOLDER": tuned}
    stubs = {
        "__file__": str(package.extractor.path(module)),
        "triton": SimpleNamespace(__version__=package.triton),
        "torch": SimpleNamespace(
            cuda=SimpleNamespace(get_device_name=lambda: H100), _dynamo=SimpleNamespace(is_compiling=bool)
        ),
        "logger": SimpleNamespace(**dict.fromkeys(["info", "warning", "info_once", "warning_once"], say)),
        "log_info_on_rank0": lambda _, text: say(text),
        "envs": SimpleNamespace(**settings, SGLANG_LORA_CONFIG_DIR=SimpleNamespace(get=lambda: tuned)),
        "vllm_is_batch_invariant": bool,
        "current_platform": SimpleNamespace(get_device_name=lambda: H100),
        "get_device_name_as_file_name": lambda: CARD,
        "get_device_name": lambda: H100,
        "_is_cuda": True,
    }
    return getattr(package.extractor.extract(module, [name], stubs | more), name)


def assert_log_shows_every_file(caplog):
    assert sorted(map(Path, loaded_files(caplog.text))) == sorted(Path("tuned").absolute().rglob("*.json"))


@pytest.mark.parametrize(("engine", "version"), releases("vllm", "0.11.2"))
def test_vllm_loads_the_lora_files(exported, engine_source, caplog, engine, version):
    exported("vllm_lora_shrink", "vllm_lora_expand", "vllm_moe_lora")
    configs = own_function(Package(LORA, engine_source(engine, version)), "default", "get_lora_op_configs")
    for op, extra in (("shrink", {"split_k": 2}), ("expand", {})):
        for slices, width in ((1, 128), (3, 32)):
            assert configs(op, 3, 500, width, 16, slices, op == "expand" or None) == LORA_TILE | extra | {"num_ctas": 1}
        for gemm, slices in (("w13", 2), ("w13", 1), ("w2", 1)):
            entry = configs(f"fused_moe_lora_{gemm}_{op}", 1, 9, 64, 16, slices, moe_intermediate_size=64)
            split_k = 1 if op == "expand" else 2 if gemm == "w13" else 4
            assert entry == {"block_m": 32, "split_k": split_k, "group_size_m": 8, **MOE_TILE}
    assert_log_shows_every_file(caplog)


def test_an_expand_that_overwrites_gets_the_file_that_a_second_stream_reads(engine_source, cli):
    job = experiment("vllm_lora_expand", engine_source)
    cli("run", job, *ON_CPU, "kernel.add_inputs=0", f"space.default={LORA_TILE}".replace("'", ""), "out=run")
    relabel(Path("run"))
    cli("export", "run", "--format", "vllm", "--to", "tuned")
    configs = own_function(Package(LORA, engine_source("vllm")), "default", "get_lora_op_configs")
    assert configs("expand", 3, 500, 32, 16, 3, False) == LORA_TILE | {"num_ctas": 1}
    assert configs("expand", 3, 500, 32, 16, 3, True)["block_m"] == 64


def test_a_number_of_slices_that_was_not_tuned_keeps_vllms_default(exported, engine_source):
    exported("vllm_lora_shrink", "vllm_lora_expand")
    package = Package(LORA, engine_source("vllm"))
    with_file = own_function(package, "default", "get_lora_op_configs")
    without = own_function(package, "default", "get_lora_op_configs", load_lora_op_config=lambda *_: None)
    for question in [
        (op, 3, M, 4096, 16, slices, op == "expand" or None)
        for op in ("shrink", "expand")
        for M in (1, 127, 128, 9000)
        for slices in (2, 5, 8)
    ]:
        assert with_file(*question).items() <= without(*question).items()


def test_an_export_keeps_other_models_entries_at_every_batch_size(exported, engine_source):
    theirs = {M: {"8192": {"16": LORA_TILE | {"split_k": M, "num_ctas": 1}}} for M in (1, 64)}
    write_json(f"tuned/{CARD}_SHRINK.json", **{"3": {"1": theirs, "2": theirs}, "9": {"1": theirs}})
    exported("vllm_lora_shrink")
    configs = own_function(Package(LORA, engine_source("vllm")), "default", "get_lora_op_configs")
    for loras, slices in ((3, 1), (3, 2), (9, 1)):
        assert [configs("shrink", loras, M, 8192, 16, slices)["split_k"] for M in (1, 3, 64, 999)] == [1, 1, 64, 64]
    assert {configs("shrink", 3, M, 128, 16, 1)["split_k"] for M in (1, 3, 64, 999)} == {2}
    before = Path(f"tuned/{CARD}_SHRINK.json").read_text()
    exported("vllm_lora_shrink")
    assert Path(f"tuned/{CARD}_SHRINK.json").read_text() == before


def test_a_file_that_cannot_be_merged_is_left_as_it_is(exported, cli):
    exported("vllm_lora_shrink", "vllm_lora_expand")
    Path(f"tuned/{CARD}_SHRINK.json").write_text(text := '{"3": {"1": {"16": {"block_m": 16}}}}')
    Path(f"tuned/{CARD}_EXPAND_TRUE.json").unlink()
    said = cli("export", "vllm_lora_expand", "vllm_lora_shrink", "--format", "vllm", "--to", "tuned", expect=2).stderr
    assert "SHRINK.json: the key 'block_m' must be a whole number" in said
    assert [path.read_text() for path in Path("tuned").iterdir()] == [text]
    assert "with --format vllm" in cli("export", "vllm_lora_shrink", "--format", "sglang", "--to", "x", expect=2).stderr


@pytest.mark.parametrize(("engine", "version"), releases("vllm", "0.24.0"))
def test_vllm_loads_the_mamba_file(exported, engine_source, caplog, engine, version):
    exported("vllm_mamba")
    configs = own_function(Package(MAMBA, engine_source(engine, version)), "default", "get_ssm_configs")
    assert configs(16, 16, "bfloat16") == dict.fromkeys((2, 4), JOBS["vllm_mamba"][2])
    assert_log_shows_every_file(caplog)


@pytest.mark.parametrize(("engine", "version"), releases("sglang", "0.5.15"))
def test_sglang_loads_the_lora_files(exported, engine_source, caplog, monkeypatch, engine, version):
    exported("sglang_lora_shrink", "sglang_lora_expand")
    monkeypatch.setenv("SGLANG_LORA_CONFIG_DIR", str(Path("tuned").absolute()))
    for op, shapes in {"shrink": [(64, 3), (128, 1)], "expand": [(64, 3), (32, 1)]}.items():
        config = own_function(Package(CSGMV, engine_source(engine, version)), f"default_{op}", f"get_lora_{op}_config")
        assert [config(K, 16, slices, 16) for K, slices in shapes] == [JOBS[f"sglang_lora_{op}"][2]] * 2
    assert_log_shows_every_file(caplog)


@pytest.mark.parametrize(("engine", "version"), releases("vllm", "0.11.2") + releases("sglang", "0.5.9"))
def test_each_engine_loads_the_dense_files_once_they_are_in_its_package(
    exported, engine_source, caplog, engine, version
):
    assert f"/tuned/dense/* into the server's {engine}/" in exported(f"{engine}_dense")
    Path("tuned/dense").rename("tuned/configs")
    package = Package(DENSE[engine], engine_source(engine, version))
    configs = own_function(package, "launch", "get_w8a8_block_fp8_configs", __file__=str(Path("tuned/x.py").absolute()))
    assert [configs(64, K, 128, 128) for K in (128, 256)] == [{3: DENSE_TILE}] * 2
    assert_log_shows_every_file(caplog)


@pytest.mark.parametrize("kernel", JOBS)
def test_an_export_is_an_incumbent_and_passes_the_check(exported, engine_source, cli, kernel):
    exported(kernel)
    first, *_ = files = sorted(Path("tuned").rglob("*.json"))
    cli("run", experiment(kernel, engine_source), *ON_CPU, f"incumbent='{first}'", "out=again")
    assert {json.dumps(one.config, sort_keys=True) for one in kexp.open_run("again").table.entries} == {
        json.dumps(JOBS[kernel][2], sort_keys=True)
    }
    assert sorted(path.name for path in Path("again/kexp_inputs").rglob("*.json")) == [path.name for path in files]

    package = engine_source(kernel.partition("_")[0])
    found = json.loads(cli("check", "tuned", "--hardware", "h100", "--package", package, "--json").stdout)
    assert [[one["level"] for one in own if one["topic"] == "fit"] for own in found.values()] == [["ok"]] * len(files)


def test_the_folder_that_the_server_has_today_is_the_incumbent(exported, engine_source, cli, monkeypatch):
    exported("vllm_lora_expand", "vllm_mamba")
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", "tuned")
    for kernel, name in (("vllm_lora_expand", "EXPAND_TRUE"), ("vllm_mamba", "headdim=16")):
        job = ("run", experiment(kernel, engine_source), "hardware=h100", "dry_run=true")
        assert name in cli(*job).stdout.partition("Incumbent: tuned/")[2].splitlines()[0]
        assert name in cli(*job, "incumbent=tuned").stdout
    assert (
        "is not a table of this job's kernel" in cli(*job, f"incumbent=tuned/{CARD}_EXPAND_TRUE.json", expect=2).stderr
    )


def test_lookups_follow_each_files_own_keys(exported, cli):
    exported("vllm_lora_shrink", "vllm_mamba", "vllm_dense")
    found = cli("lookup", f"tuned/{CARD}_SHRINK.json", "max_loras=3", "slices=3", "m=7", "k=64", "n=16").stdout
    assert json.loads(found)["config"]["split_k"] == 2
    assert kexp.load_table("tuned", device=H100, head_dim=16).lookup(batch_heads=99).case == {"batch_heads": 4}
    assert kexp.load_table("tuned", device=H100, N=64, K=256).lookup(M=1).config == DENSE_TILE
    write_json(f"tuned/E=8,N=64,device_name={CARD}.json", **{"1": DENSE_TILE})
    assert kexp.load_table("tuned", device=H100, E=8).family == "moe"
    with pytest.raises(kexp.InputError, match="Name a shape or a file"):
        kexp.load_table("tuned", device=H100)


def failures(cli, path, *flags):
    (found,) = json.loads(cli("check", path, "--json", *flags, expect=None).stdout).values()
    return " ".join(one["text"] for one in found if one["level"] == "fail")


def test_the_check_names_what_would_go_wrong_in_the_server(exported, cli):
    exported("vllm_moe_lora", "vllm_dense", "vllm_mamba")
    entry = LORA_TILE | {"split_k": 1, "num_ctas": 1, "block_m": 24}
    said = failures(
        cli, write_json(f"{CARD}_SHRINK.json", **{"5": {"1": {"1": {"1": {"1": entry}}}}}), "--hardware", "h200"
    )
    assert "asks for NVIDIA_H200" in said and "2 under max_loras=5, 3 under" in said and "block_m=24" in said

    w13, w2 = (Path(f"tuned/{CARD}_FUSED_MOE_LORA_{gemm}_SHRINK.json") for gemm in ("W13", "W2"))
    w2.write_text(w2.read_text().replace('"block_m": 32', '"block_m": 16'))
    assert f"{w2.name} has another" in failures(cli, w13)

    dense = next(Path("tuned/dense").iterdir())
    write_json(dense, triton_version="3.6.0", **{"1": DENSE_TILE | {"BLOCK_SIZE_K": 256}})
    assert "raises on the key triton_version" in failures(cli, dense) and "does not divide 128" in failures(cli, dense)

    mamba = next(Path("tuned").glob("headdim*"))
    sizes = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "hybrid_override_pattern": "M"}
    model = write_json("config.json", model_type="nemotron_h", hidden_size=64, torch_dtype="float16", **sizes)
    assert "cache_dtype=float32.json" in failures(cli, mamba, "--model", model, "--hardware", "h100")
    Path("log").write_text(f"Using default Mamba SSU config. Config file not found at /a/{mamba.name}, /b/{mamba.name}")
    assert "did not find it" in failures(cli, mamba, "--log", "log")


def test_every_file_that_the_engines_ship_is_read(engine_source):
    patterns = ("N=*dtype=fp8_w8a8,block_shape*", "headdim=*", "lora_*,K=*")
    paths = [
        path for engine in DENSE for pattern in patterns for path in engine_source(engine).rglob(f"{pattern}.json")
    ]
    families = {kexp.engines.loader.read_table(path).family for path in paths}
    assert len(paths) > 350 and families == {"dense", "mamba", "csgmv"}


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("cases.layer=[4096]", "cases.layer must be an input width"),
        ("kernel.op=expand", "kernel.op must be"),
        ("kernel.rnak=4", "Did you mean"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(engine_source, cli, word, message):
    assert message in cli("run", experiment("vllm_lora_shrink", engine_source), *ON_CPU, word, expect=2).stderr
