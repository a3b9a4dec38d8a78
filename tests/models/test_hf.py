"""`kexp model`: from a config.json to one rank's shapes."""

import json

import pytest
from helpers import QWEN_FP8, write_json

from kexp.models.hf import model_block

# E, topk, N, K, MLA heads, and the billions of parameters that the makers give for the language model
PUBLIC = {
    "mistralai--Mixtral-8x7B-v0.1_config.json": (8, 2, 14336, 4096, None, 46.7),
    "Qwen--Qwen3-30B-A3B_config.json": (128, 8, 768, 2048, None, 30.5),
    "Qwen--Qwen3-30B-A3B-FP8_config.json": (128, 8, 768, 2048, None, 30.5),
    "Qwen--Qwen3-235B-A22B_config.json": (128, 8, 1536, 4096, None, 235),
    "Qwen--Qwen3.5-35B-A3B_config.json": (256, 8, 512, 2048, None, 35),
    "deepseek-v2-lite": (64, 6, 1408, 2048, 16, 15.7),
    "deepseek-ai--DeepSeek-V3_config.json": (256, 8, 2048, 7168, 128, 671),
    "llama-4-scout-17b-16e-instruct": (16, 1, 8192, 5120, None, None),
    "openai--gpt-oss-20b_config.json": (32, 4, 2880, 2880, None, 21),
    "zai-org--GLM-4.7-FP8_config.json": (160, 8, 1536, 5120, None, 355),
    "google--gemma-4-26B-A4B_config.json": (128, 8, 704, 2816, None, 25),
    "moonshotai--Kimi-K3_config.json": (896, 16, 3072, 3584, 96, None),
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8_config.json": (512, 22, 2688, 1024, None, 120),
    "meta-llama--Meta-Llama-3.1-8B_config.json": (None, None, None, None, None, 8),
}
MIXTRAL_LIKE = {"hidden_size": 64, "intermediate_size": 96, "num_local_experts": 8, "num_experts_per_tok": 2}


@pytest.fixture
def shapes(cli):
    return lambda source, *words: json.loads(cli("model", source, "--json", *words).stdout)


def test_every_public_config(shapes, samples):
    assert {path.name for path in (samples / "hf_configs").iterdir()} == set(PUBLIC)
    for name, (*moe, heads, billions) in PUBLIC.items():
        found = shapes(path := samples / "hf_configs" / name)
        assert [(found["moe"] or {}).get(key) for key in ("E", "topk", "N", "K")] == moe, name
        assert found["mla"] == (heads and {"QH": heads, "KVH": 1, "QKD": 576, "VD": 512}), name
        size = model_block(json.loads((path / "config.json" if path.is_dir() else path).read_text()))["size"]
        assert billions is None or size["billions"] == pytest.approx(billions, rel=0.03), name


def test_vllm_refines_the_blocks_that_a_shard_would_cut(cli, shapes):
    path = write_json("qwen/config.json", **QWEN_FP8)
    assert shapes(path, "--tp", 8)["moe"] == {"E": 128, "N": 192, "K": 4096, "topk": 8, "block_shape": [64, 64]}
    assert shapes("qwen", "--tp", 4)["moe"]["block_shape"] == [128, 128]
    assert shapes(path, "--ep", 8)["moe"] == {"E": 16, "N": 1536, "K": 4096, "topk": 8, "block_shape": [128, 128]}
    assert shapes(path, "--tp", 8, "--engine", "sglang")["moe"]["block_shape"] == [64, 128]
    assert shapes(path, "--tp", 16, "--engine", "sglang")["moe"]["block_shape"] == [32, 128]
    assert "sglang refuses N=48" in cli("model", path, "--tp", 32, "--engine", "sglang").stderr


@pytest.mark.parametrize(
    ("words", "E", "topk"),
    [
        (["deepseek_v3", "--engine", "sglang", "--tp", 8], 257, 9),
        (["deepseek_v3", "--engine", "vllm", "--tp", 8], 256, 8),
        (["deepseek_v3", "--engine", "sglang", "--ep", 8], 32, 8),
        (["deepseek_v2_lite", "--engine", "sglang"], 64, 6),
    ],
)
def test_sglang_fuses_a_lone_shared_expert_under_pure_tp(shapes, words, E, topk):
    assert (shapes(*words)["moe"]["E"], shapes(*words)["moe"]["topk"]) == (E, topk)


@pytest.mark.parametrize(
    ("fields", "E"),
    [
        ({"model_type": "qwen3_next", "shared_expert_intermediate_size": 1536}, 129),
        ({"model_type": "qwen3_5_moe", "shared_expert_intermediate_size": 1536}, 128),
        ({"model_type": "glm4_moe", "n_shared_experts": 1}, 129),
        ({"model_type": "deepseek_v3", "n_shared_experts": 1}, 128),
        ({"model_type": "deepseek_v3", "n_shared_experts": 1, "num_experts": 256}, 257),
    ],
)
def test_sglang_fuses_by_architecture(shapes, fields, E):
    assert shapes(write_json("config.json", **QWEN_FP8 | fields), "--engine", "sglang")["moe"]["E"] == E


def test_two_degrees_at_once_are_spelt_out(cli):
    assert "over 64 GPUs" in cli("model", "deepseek_v3", "--tp", 8, "--ep", 8).stderr


@pytest.mark.parametrize(
    "config",
    [
        MIXTRAL_LIKE,
        {"hidden_size": 64, "intermediate_size": 96, "num_experts": "8", "num_experts_per_tok": 2.0},
        {"hidden_size": 64, "intermediate_size": 7, "moe_intermediate_size": 96, "moe_num_experts": 8, "moe_k": 2},
        {"d_model": 64, "ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 8, "moe_top_k": 2}},
        {"hidden_size": 64, "num_experts": 8, "moe_topk": [2, 2], "moe_intermediate_size": [96, 96]},
        {"hidden_size": 1280, "thinker_config": {"text_config": MIXTRAL_LIKE | {"top_k": 50, "num_experts": None}}},
    ],
)
def test_other_spellings_nestings_and_decoys(shapes, config):
    expected = {"E": 8, "N": 96, "K": 64, "topk": 2, "block_shape": None}
    assert shapes(write_json("config.json", **config)) == {"moe": expected, "mla": None}


@pytest.mark.parametrize("fields", [{}, {"num_experts": None}, {"num_experts": 0, "num_experts_per_tok": 2}])
def test_a_dense_model_says_so(cli, fields):
    assert "the model is dense" in cli("model", write_json("config.json", hidden_size=64, **fields)).stdout


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"moe_intermediate_size": None},
            "moe_intermediate_size (or expert_intermediate_size, ffn_hidden_size) is missing",
        ),
        ({"num_experts_per_tok": None}, "num_experts_per_tok (or"),
        ({"num_experts": None}, "n_routed_experts (or num_experts"),
        ({"hidden_size": None}, "hidden_size (or d_model, n_embd) is missing"),
        ({"num_local_experts": 64}, "ambiguous: num_experts is 128, and num_local_experts is 64"),
        ({"moe_intermediate_size": [512, 768]}, "moe_intermediate_size is ambiguous: its layers have 512, 768"),
        ({"kv_lora_rank": 512}, "qk_rope_head_dim is missing"),
        ({"num_experts": "many"}, "num_experts must be a whole number"),
        ({"quantization_config": {"bits": 4}}, "quantization_config.quant_method is missing"),
        ({"text_config": [1]}, "text_config must be a mapping"),
    ],
)
def test_nothing_is_guessed(cli, changes, message):
    error = cli("model", write_json("config.json", **QWEN_FP8 | changes), expect=2).stderr
    assert message in error and "config.json: " in error


def group(**weights):
    return {"weights": {"num_bits": 8, "type": "float", **weights}, "input_activations": {"num_bits": 8}}


@pytest.mark.parametrize(
    ("quantization", "precision", "blocks"),
    [
        ({"quant_method": "fp8"}, "fp8", None),
        ({"quant_method": "awq", "bits": 4}, "int4", None),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4", None),
        ({"config_groups": {"a": group(block_structure=[128, 64])}}, "fp8", [128, 64]),
        ({"config_groups": {"a": group(strategy="channel")}}, "fp8_per_channel", None),
        ({"config_groups": {"a": group() | {"input_activations": None}}}, "fp8_w8a16", None),
        ({"config_groups": {"a": group(), "b": group(num_bits=4, type="int")}}, "fp8+int4", None),
    ],
)
def test_precisions(quantization, precision, blocks):
    block = model_block(MIXTRAL_LIKE | {"quantization_config": quantization})
    assert (block["precision"], block.get("block_shape")) == (precision, blocks)


def experts_group(**weights):
    return {"targets": ["re:.*mlp.experts.*"], "weights": weights, "input_activations": None}


@pytest.mark.parametrize(
    ("quantization", "keys"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True}, {"precision": "int4", "group_size": 64}),
        (
            {"quant_method": "gptq", "bits": 8, "group_size": 128, "sym": False},
            {"precision": "int8_w8a16", "group_size": 128, "zero_points": True},
        ),
        ({"quant_method": "w8a8_int8"}, {"precision": "int8"}),
        ({"quant_method": "fp8", "activation_scheme": "static"}, {"precision": "fp8", "static_scales": True}),
        ({"quant_method": "mxfp4"}, {"precision": "mxfp4", "dense_precision": "bf16"}),
        ({"config_groups": {"a": group(type="int", strategy="channel")}}, {"precision": "int8"}),
        ({"config_groups": {"a": group(type="int", num_bits=4)}}, {"precision": "int4_w4a8"}),
        ({"config_groups": {"a": group(num_bits=4, group_size=16)}}, {"precision": "nvfp4"}),
        (
            {"config_groups": {"a": group(), "b": experts_group(num_bits=4, type="int", group_size=32)}},
            {"precision": "int4", "group_size": 32, "dense_precision": "fp8"},
        ),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"0.mlp.experts": {"quant_algo": "NVFP4"}, "0.q_proj": {"quant_algo": "FP8"}},
            },
            {"precision": "nvfp4", "dense_precision": "fp8"},
        ),
        (
            {"global_quant_config": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}}},
            {"precision": "fp8_per_channel"},
        ),
    ],
)
def test_how_the_experts_are_quantised(quantization, keys):
    block = model_block(MIXTRAL_LIKE | {"dtype": "bfloat16", "quantization_config": quantization})
    named = ("precision", "dense_precision", "group_size", "zero_points", "static_scales")
    assert {key: block[key] for key in named if key in block} == keys
