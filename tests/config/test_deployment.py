"""`kexp run` with a config.json and a profile."""

from pathlib import Path

import pytest
import yaml
from helpers import ON_CPU, QWEN_FP8, table, write_json, write_yaml

PLAN = ("hardware=h100", "dry_run=true")
TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "vocab_size": 100,
    "torch_dtype": "float16",
}


def test_one_config_tunes_both_kernels_and_skips_what_does_not_apply(cli):
    write_json("tiny/config.json", **TINY)
    write_json("plain/config.json", **TINY | {"kv_lora_rank": None})
    words = ["kernel=fused_moe,mla_decode", "model.config=tiny,plain", "profile=auto", "deployment.gpus=2", "out=sweep"]
    cases = ["cases.M=2", "cases.batch=1", "cases.kv_len=20", "budget.configs=1", "kernel.draws=1"]
    done = cli("run", "-m", *words, *cases, "engine=sglang", *ON_CPU)
    assert "Profile sglang-fp16-tp2: one rank of tp=2 ep=1 in fp16" in done.stdout
    assert "does not apply to plain, which has no MLA layers" in done.stdout
    moe, mla = (
        table(f"sweep/{name}-tiny-tp2-sglang-cpu-draws_1")["provenance"] for name in ("fused_moe", "mla_decode")
    )
    assert moe["shapes"] == {"E": 5, "N": 32, "K": 64, "topk": 3, "ep": 1, "fused_experts": 1}
    assert (mla["shapes"]["QH"], mla["profile"]) == (2, "sglang-fp16-tp2")
    saved = Path("sweep/mla_decode-tiny-tp2-sglang-cpu-draws_1/experiment.yaml")
    assert yaml.safe_load(saved.read_text())["model"]["moe"]["experts"] == 4


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["profile=auto", "deployment.gpus=8"], "N=1792"),
        (["profile=default", "deployment.gpus=8"], "N=7168"),
        (["profile=auto", "deployment.gpus=8", "model.tp=4"], "N=3584"),
        (["profile=auto", "deployment.gpus=8", "deployment.order={tp:ascending}"], "N=7168"),
        (["profile=auto", "deployment.gpus=8", "model.ep=4"], "E=2 N=7168"),
        (["profile=vllm-bf16-tp4", "deployment.force=true"], "N=3584"),
        (["profile=half", "deployment.manifest=own.yaml", "deployment.gpus=2"], "N=7168 K=4096 topk=2 ep=1 dtype=fp16"),
    ],
)
def test_a_profile_sets_sharding_and_precision(cli, words, expected):
    write_yaml("own.yaml", profiles=[{"name": "half", "precision": "fp16", "tp": 2}])
    assert expected in cli("run", "kernel=fused_moe", "model=mixtral_8x7b", *words, *PLAN).stdout


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["model=mixtral_8x7b", "profile=auto"], 1, "set deployment.gpus"),
        (["model=mixtral_8x7b", "profile=vllm-bf16-tp2", "deployment.gpus=8", "model.tp=4"], 2, "another tp"),
        (["model=mixtral_8x7b", "profile=auto", "deployment.precisions=[fp8]"], 2, "has no fp8"),
        (["model=mixtral_8x7b", "deployment.gpus=8"], 2, "Add profile=auto"),
        (["model=mixtral_8x7b", "profile=auto", "deployment.gups=8"], 2, "Did you mean 'gpus'"),
        (["profile=auto"], 2, "needs a model"),
        (["model.config=fp8.json"], 2, "kernel=fused_moe has no fp8, the precision of fp8"),
        (["model.config=untyped.json"], 2, "no dtype or torch_dtype field"),
        (["model.config=dense.json"], 2, "which is dense"),
    ],
)
def test_refusals(cli, words, status, message):
    write_json("fp8.json", **QWEN_FP8)
    write_json("untyped.json", **TINY | {"torch_dtype": None})
    write_json("dense.json", hidden_size=64, dtype="float16")
    assert message in cli("run", "kernel=fused_moe", *words, *PLAN, expect=status).stderr


def test_another_precision_on_purpose_drops_the_blocks(cli):
    write_json("fp8.json", **QWEN_FP8)
    for choice in ("kernel.dtype=bf16", "model.precision=bf16"):
        said = cli("run", "kernel=fused_moe", "model.config=fp8.json", "model.tp=8", choice, *PLAN).stdout
        assert "E=128 N=192 K=4096 topk=8 ep=1 dtype=bf16" in said


def test_a_config_replaces_a_files_named_model_and_its_text_stays_text(cli):
    write_json("models/a/config.json", **TINY | {"torch_dtype": "${oc.env:HOME}"})
    write_yaml("models/run.yaml", kernel="fused_moe", model={"name": "mixtral_8x7b", "tp": 2})
    words = ["models/run.yaml", "model.config=models/a", *PLAN]
    assert "E=4 N=32 K=64" in cli("run", *words, "model.dtype=bf16").stdout
    assert "has no ${oc.env:home}" in cli("run", *words, expect=2).stderr
    write_yaml("models/run.yaml", kernel="mla_decode", model={"config": "a", "dtype": "fp16"})
    assert "QH=4" in cli("run", "models/run.yaml", *PLAN).stdout
