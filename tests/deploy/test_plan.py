"""`kexp tune --plan`, whose right answers were worked out from the configs and the engines' source."""

import json
import re
from pathlib import Path

import pytest
from helpers import QWEN_FP8, write_json

from kexp.models.hf import model_block
from kexp.models.hf_layers import read_layers
from kexp.models.model import Model

LLAMA = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 14336}
LLAMA |= {"num_hidden_layers": 32, "torch_dtype": "bfloat16", "model_type": "llama"}
BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
H100 = "NVIDIA_H100_80GB_HBM3"
# For each public config at tp=2 on an H100: the experts' file and its use in vLLM and in SGLang, and the dense use.
PUBLIC = {
    "Qwen--Qwen3-235B-A22B_config.json": ("E=128,N=768 if_forced", "E=128,N=768 yes", "no"),
    "Qwen--Qwen3-30B-A3B-FP8_config.json": ("E=128,N=384 yes", "E=128,N=384 yes", "if_forced"),
    "Qwen--Qwen3-30B-A3B_config.json": ("E=128,N=384 if_forced", "E=128,N=384 yes", "no"),
    "Qwen--Qwen3.5-35B-A3B_config.json": ("E=256,N=256 if_forced", "E=256,N=256 yes", "no"),
    "deepseek-ai--DeepSeek-V3_config.json": ("E=256,N=1024 yes", "E=257,N=1024 yes", "if_forced"),
    "deepseek-v2-lite": ("E=64,N=704 if_forced", "E=64,N=704 yes", "no"),
    "google--gemma-4-26B-A4B_config.json": ("E=128,N=352 if_forced", "E=128,N=352 yes", "no"),
    "llama-4-scout-17b-16e-instruct": ("E=16,N=4096 if_forced", "E=16,N=4096 yes", "no"),
    "meta-llama--Meta-Llama-3.1-8B_config.json": (None, None, "no"),
    "mistralai--Mixtral-8x7B-v0.1_config.json": ("E=8,N=7168 if_forced", "E=8,N=7168 yes", "no"),
    "moonshotai--Kimi-K3_config.json": ("None no", "None no", "no"),
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8_config.json": (
        "E=512,N=1344 if_forced",
        "E=512,N=1344 if_forced",
        "no",
    ),
    "openai--gpt-oss-20b_config.json": ("None no", "None no", "no"),
    "zai-org--GLM-4.7-FP8_config.json": ("E=160,N=768 if_forced", "E=161,N=768 yes", "no"),
}


@pytest.fixture
def plan(cli):
    def files(config, *flags, family=None):
        source = write_json("model/config.json", **config) if isinstance(config, dict) else config
        found = json.loads(cli("tune", source, "--hardware", "h100", *flags, "--plan", "--json").stdout)["files"]
        return [one for one in found if family in (None, one["family"])]

    return files


def shapes(config, tp=1):
    layers = read_layers(config, Model.parse({"name": "m", **model_block(config), "tp": tp}))
    return [(one.name, str(one.shape), len(one.layers)) for one in layers.linears]


@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_public_configs(plan, samples, name, engine):
    files = plan(samples / "hf_configs" / name, "--tp", 2, "--engine", engine)
    experts = [f"{','.join(str(one['name']).split(',')[:2])} {one['used']}" for one in files if one["family"] == "moe"]
    assert next(iter(experts), None) == PUBLIC[name][engine == "sglang"]
    assert {one["used"] for one in files if one["family"] == "dense"} == {PUBLIC[name][2]}
    states = [one["name"] for one in files if one["family"] == "mamba" and one["name"]]
    has_table = "Nemotron" in name and engine == "vllm"
    assert states == [f"headdim=64,dstate=128,device_name={H100},cache_dtype=float32.json"] * has_table
    assert all(one["reason"] and one["backend"] for one in files)


def test_a_model_with_nothing_to_tune_is_a_good_answer(cli):
    done = cli("tune", write_json("config.json", **LLAMA))
    assert done.stdout.endswith("Nothing to tune.\n") and "cuBLAS" in done.stdout
    assert [path.name for path in Path().iterdir()] == ["config.json"]


@pytest.mark.parametrize(
    ("version", "ends"),
    [
        ("0.36.0", ["FALSE"]),
        ("0.11.2", ["TRUE"]),
        pytest.param("0.24.0", ["TRUE", "FALSE"], marks=pytest.mark.all_releases),  # its merged layers keep one stream
    ],
)
def test_lora_on_a_second_stream_reads_another_expand_file(plan, engine_source, monkeypatch, version, ends):
    monkeypatch.setenv("VLLM_LORA_ENABLE_DUAL_STREAM", "1")
    files = plan(LLAMA, "--lora-rank", 16, "--package", engine_source("vllm", version), family="lora")
    assert [one["name"] for one in files] == [f"{H100}_SHRINK.json", *(f"{H100}_EXPAND_{end}.json" for end in ends)]


def test_lora_adds_its_files_and_makes_triton_the_experts_back_end(plan, cli, engine_source):
    names = [one["name"] for one in plan(LLAMA, "--lora-rank", 16, family="lora")]
    assert names == [f"{H100}_SHRINK.json", f"{H100}_EXPAND_TRUE.json"]
    assert len(plan(LLAMA, "--engine", "sglang", "--max-loras", 2, family="lora")) == 7  # o and down share an expand's
    qwen = {key: value for key, value in QWEN_FP8.items() if key != "quantization_config"}
    assert [plan(qwen, *flags, family="moe")[0]["used"] for flags in ((), ("--max-loras", 2))] == ["if_forced", "yes"]
    assert sum("FUSED_MOE_LORA" in one["name"] for one in plan(qwen, "--max-loras", 2, family="lora")) == 4
    old = ("--engine", "sglang", "--package", engine_source("sglang", "0.5.9"), "--lora-rank", 8)
    assert [(one["name"], one["used"]) for one in plan(LLAMA, *old, family="lora")] == [(None, "no")]
    assert json.loads(cli("tune", "model", *old, "--plan", "--json").stdout)["version"] == "0.5.9"


@pytest.mark.parametrize(
    ("engine", "version", "card", "used", "backend"),
    [
        ("vllm", "0.36.0", "h100", "if_forced", "DeepGEMM"),
        ("vllm", "0.36.0", "l40s", "if_forced", "Marlin"),
        ("vllm", "0.24.0", "l40s", "yes", "Triton"),
        ("vllm", "0.11.2", "h100", "no", "DeepGEMM"),
        ("vllm", "0.36.0", "mi300x", "yes", "Triton"),
        ("sglang", "1.0.1", "a100", "no", "Marlin"),
        ("sglang", "1.0.1", "rtx4090", "yes", "Triton"),
        ("sglang", "1.0.1", "h200", "if_forced", "DeepGEMM"),
    ],
)
def test_which_kernel_runs_block_fp8(plan, engine_source, engine, version, card, used, backend):
    files = plan(LLAMA | BLOCKS, "--engine", engine, "--package", engine_source(engine, version), "--hardware", card)
    assert {(one["used"], one["backend"].split()[0]) for one in files} == {(used, backend)}


def test_deepseeks_dense_shapes_are_those_for_which_sglang_ships_files(plan, samples, engine_source):
    flags = ("--engine", "sglang", "--package", engine_source("sglang"), "--tp", 8, "--hardware", "h200")
    files = plan(samples / "hf_configs/deepseek-ai--DeepSeek-V3_config.json", *flags, family="dense")
    sizes = {tuple(map(int, re.findall(r"\d+", one["name"])[:2])): bool(one["today"]) for one in files}
    shipped = ((3072, 1536), (4096, 512), (7168, 2048), (4608, 7168), (7168, 2304))
    assert sizes == {(2112, 7168): False} | dict.fromkeys(shipped, True)


def test_layers_that_the_checkpoint_leaves_in_16_bits_have_no_file(plan):
    skips = {"modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.0.mlp.down_proj"]}
    files = plan(LLAMA | {"quantization_config": BLOCKS["quantization_config"] | skips})
    assert [one["name"].partition(",dev")[0] for one in files] == ["N=28672,K=4096", "N=4096,K=14336"]


def test_a_ranks_share_of_each_kind_of_layer():
    assert shapes(LLAMA, tp=16) == [
        ("qkv_proj", "4096x256+128+128", 32),  # there are fewer KV heads than ranks
        ("o_proj", "256x4096", 32),
        ("gate_up_proj", "4096x896+896", 32),
        ("down_proj", "896x4096", 32),
    ]
    mamba = {"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
    nemotron = (
        LLAMA | mamba | {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*", "mlp_hidden_act": "relu2"}
    )
    assert shapes(nemotron, tp=2)[2:] == [
        ("in_proj", "4096x4096+4096+512+512+64", 2),
        ("out_proj", "4096x4096", 2),
        ("up_proj", "4096x7168", 1),
        ("down_proj", "7168x4096", 1),
    ]
    delta = {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_num_value_heads": 32}
    qwen = LLAMA | delta | {"linear_value_head_dim": 128, "model_type": "qwen3_next", "full_attention_interval": 4}
    assert shapes(qwen)[0] == ("qkv_proj", "4096x8192+1024+1024", 8)
    assert shapes(qwen)[2] == ("in_proj_qkvz", "4096x2048+2048+4096+4096", 24)


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"model_type": "mamba2", "num_heads": 128, "head_dim": 64, "state_size": 128, "n_groups": 8}, "64,dstate=128"),
        ({"model_type": "falcon_h1", "mamba_n_heads": 24, "mamba_d_head": 128, "mamba_d_state": 256}, "128,dstate=256"),
        (
            {"layer_types": ["mamba", "attention"], "mamba_n_heads": 128, "mamba_d_head": "auto", "mamba_d_state": 16},
            "64,dstate=16",
        ),
    ],
)
def test_each_spelling_of_a_mamba_layer(plan, config, name):
    (file,) = plan(LLAMA | config, family="mamba")
    assert file["name"] == f"headdim={name},device_name={H100},cache_dtype=float16.json"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--lora-rank", 24], "takes a LoRA rank of 1, 8, 16"),
        (["--max-loras", 0], "--max-loras must be at least 1"),
        (["--tp", 3], "does not divide the attention heads"),
        (["model.tp=2"], "Use --tp"),
        (["other.json"], "takes one MODEL"),
        (["--plan", "--verify"], "nothing to --verify"),
        (["--package", "nowhere"], "is not the source of vllm"),
        (["--lora-rank", 16], "vllm is not installed"),
    ],
)
def test_bad_input(cli, words, message):
    assert message in cli("tune", write_json("config.json", **LLAMA), *words, expect=2).stderr
