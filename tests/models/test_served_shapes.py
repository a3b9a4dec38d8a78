"""Recent models, as each engine shards and serves them."""

import json

import pytest
from helpers import QWEN_FP8, write_json
from model_configs import BLOCK_FP8, compressed, write_config

SGLANG = ("--engine", "sglang")


@pytest.fixture
def shapes(cli):
    return lambda source, *words: json.loads(cli("model", source, "--json", *words).stdout)


@pytest.mark.parametrize(
    ("name", "words", "expected"),
    [
        ("minimax_m3", ("--tp", 8, *SGLANG), {"E": 129, "N": 384, "topk": 5}),
        ("bailing_v3", ("--tp", 4, *SGLANG), {"E": 513, "topk": 9}),
        ("bailing_v3", ("--ep", 4, *SGLANG), {"E": 129, "topk": 9}),
        ("glm53", ("--tp", 8, *SGLANG), {"E": 289, "N": 256}),
        ("longcat", ("--tp", 8), {"E": 512, "N": 256}),
        ("deepseek_v4", ("--tp", 2, *SGLANG), {"E": 256, "block_shape": None}),
        ("mistral_large3", ("--tp", 8), {"E": 128, "N": 512, "K": 7168, "topk": 4}),
        ("mistral_large3", ("--tp", 8, *SGLANG), {"E": 128}),
        ("ernie45_vl", (), {"E": 64, "N": 1536}),
        ("qwen15", ("--ep", 8), {"E": 8, "N": 1408}),
        ("glm45_channel", ("--tp", 8, "--expert-parallel", *SGLANG), {"E": 20, "N": 1536, "topk": 8}),
        ("glm45_channel", ("--ep", 8, "--hardware", "mi300x", *SGLANG), {"E": 21, "topk": 9}),
    ],
)
def test_one_ranks_experts(shapes, name, words, expected):
    assert expected.items() <= shapes(write_config(name), *words)["moe"].items()


def test_one_model_type_may_have_an_architecture_that_is_not_fused(shapes):
    path = write_config("bailing_v3", architectures=["BailingMoeLinearV2ForCausalLM"])
    assert shapes(path, *SGLANG)["moe"]["E"] == 512


def test_bailing_keeps_a_partial_block(cli):
    done = cli("model", write_config("bailing_v3", quantization_config=BLOCK_FP8), "--tp", 4, *SGLANG)
    assert "N=192 K=2560 topk=9 block_shape=[128, 128]" in done.stdout and not done.stderr


def test_latent_attention_may_have_no_rotary_part(shapes):
    assert shapes(write_config("glm53"), "--tp", 8)["mla"] == {"QH": 8, "KVH": 1, "QKD": 512, "VD": 512}


def test_vision_experts_have_a_shape_of_their_own(shapes):
    assert shapes(write_config("ernie45_vl"))["vision_moe"]["N"] == 512


def test_experts_that_do_not_divide_are_uneven_in_vllm_and_refused_by_sglang(cli):
    assert "4 ranks have 8 experts, and 4 have 7" in cli("model", write_config("qwen15"), "--ep", 8).stdout
    assert "sglang refuses ep=8" in cli("model", "qwen15.json", "--ep", 8, *SGLANG).stderr
    assert "more than the experts" in cli("model", "qwen15.json", "--ep", 64, expect=2).stderr


def test_expert_parallel_divides_the_heads_too(cli, shapes):
    assert "give tp=8 and --expert-parallel" in cli("model", "deepseek_v3", "--tp", 8, "--ep", 8).stderr
    found = shapes("deepseek_v3", "--tp", 8, "--expert-parallel")
    assert (found["moe"]["E"], found["moe"]["N"], found["mla"]["QH"]) == (32, 2048, 16)
    found = shapes("deepseek_v3", "--tp", 8, "--ep", 4, "--expert-parallel")
    assert (found["moe"]["E"], found["moe"]["N"], found["mla"]["QH"]) == (64, 1024, 16)
    assert "must divide" in cli("model", "deepseek_v3", "--tp", 2, "--ep", 4, "--expert-parallel", expect=2).stderr


@pytest.mark.parametrize("sharding", [("model.tp=8",), ("profile=auto", "deployment.gpus=8")])
def test_a_run_takes_expert_parallel(cli, sharding):
    words = ("kernel=fused_moe", "model=qwen3_30b_a3b", "model.expert_parallel=true", "hardware=h100", "dry_run=true")
    assert "E=16 N=768 K=2048 topk=8 ep=8" in cli("run", *words, *sharding).stdout


def test_vllm_pads_a_shard_that_it_cannot_refine(cli):
    said = cli("model", write_json("config.json", **QWEN_FP8), "--tp", 32).stdout
    assert "N=128" in said and "pads N from 48" in said and "only with --moe-backend triton" in said


def test_vllm_pads_kimis_narrow_shards(shapes):
    path = write_config("qwen15", model_type="kimi_linear", moe_intermediate_size=1024)
    assert [shapes(path, "--tp", 8, "--engine", engine)["moe"]["N"] for engine in ("vllm", "sglang")] == [256, 128]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_compressed_tensors_blocks_are_never_refined(cli, engine):
    blocks = compressed({"num_bits": 8}, type="float", block_structure=[128, 128])
    path = write_json("config.json", **QWEN_FP8 | {"quantization_config": blocks})
    assert "in a compressed-tensors checkpoint" in cli("model", path, "--tp", 8, "--engine", engine).stderr


def test_groups_are_halved_until_the_shard_cuts_none(cli):
    assert "N=64 K=2048 topk=8 group_size=64" in cli("model", write_config("qwen35_awq"), "--tp", 8).stdout


def test_fp4_experts_size_the_model_and_have_no_table(cli):
    said = cli("model", write_config("deepseek_v4"), "--tp", 2, "--hardware", "h100", *SGLANG).stdout
    assert "mxfp4 experts, fp8 elsewhere" in said and "there is no table" in said and "runs FlashInfer" in said
    listing = json.loads(cli("profiles", "deepseek_v4.json", "--hardware", "gb10", "--gpus", 2, "--json").stdout)
    assert listing["selected"] == "vllm-mxfp4-tp2"


def test_longcats_layers_are_double(cli):
    assert "about 560" in cli("model", write_config("longcat")).stdout


@pytest.mark.parametrize(
    ("name", "advice"),
    [("glm45_channel", "kernel=sglang_moe have it"), ("qwen35_awq", "kernel=vllm_moe"), ("deepseek_v4", "no table")],
)
def test_no_run_is_advised_in_a_precision_that_the_server_will_not_load(cli, name, advice):
    error = cli("run", "kernel=fused_moe", f"model.config={write_config(name)}", "dry_run=true", expect=2).stderr
    assert advice in error and "kernel.dtype" not in error
