"""The LoRA, Mamba and dense kernels of each release, against kexp's references."""

from copy import deepcopy
from importlib import import_module

import pytest
import torch
from engine_releases import releases

from kexp.core.point import flatten
from kexp.engines.lora.experts import INTERFACE, entry_for, two_kernel_tokens
from kexp.engines.source import Package
from kexp.kernels import sglang_lora, vllm_lora, vllm_mamba, vllm_moe_lora

LAYERS = ("96x64+32+32", "80x48+48", "64x40")


def assert_agrees(kernel, arguments, config, **for_prepare):
    """In the result, and in all that is written to the arguments."""
    copies = deepcopy(arguments)
    expected = kernel.reference(*copies)
    prepared = kernel.prepare(*arguments, **for_prepare) if hasattr(kernel, "prepare") else arguments
    pairs = [(kernel.run(*prepared, **config), expected), *zip(arguments, copies, strict=True)]
    for own, right in (pair for pair in pairs if isinstance(pair[1], torch.Tensor)):
        torch.testing.assert_close(own, right, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(("engine", "version"), releases("vllm", "0.11.2"))
@pytest.mark.parametrize(("op", "add_inputs"), [("shrink", False), ("expand", True), ("expand", False)])
def test_vllms_lora(engine_source, device, engine, version, op, add_inputs):
    vllm_lora.load(str(engine_source(engine, version)))
    settings = {"op": op, "rank": 8, "max_loras": 3, "dtype": "fp16", "device": device}
    weights = vllm_lora.shared([{"layer": layer} for layer in LAYERS], **settings)
    tile = {"block_m": 16, "block_n": 32, "block_k": 32, "split_k": 2, "num_warps": 4, "num_stages": 2}
    for draw, (layer, M) in enumerate(zip(LAYERS, (2, 20, 37), strict=True)):
        arguments = vllm_lora.inputs(layer, M, shared=weights, draw=draw, add_inputs=add_inputs, **settings)
        assert len(arguments[2][vllm_lora.ADAPTERS].unique()) == (1 if draw == 1 else min(M, 3))
        assert_agrees(vllm_lora, arguments, tile)
    assert vllm_lora.default(LAYERS[0], 16, op, 8, 3)["block_m"] == (32 if op == "shrink" else 64)


def test_weights_at_the_address_of_freed_ones_get_their_own_strides(engine_source, device):
    vllm_lora.load(str(engine_source("vllm")))
    memory = torch.randn(2, 2 * 16 * 64, dtype=torch.float16, device=device)
    batch = vllm_lora.sorted_by_adapter(torch.ones(4, device=device).int(), max_loras=2)
    for K in (64, 32):
        weights = tuple(one[: 2 * 16 * K].view(2, 1, 16, K) for one in memory)
        arguments = torch.randn(4, K, dtype=torch.float16, device=device), weights, batch, None, False
        assert_agrees(vllm_lora, arguments, vllm_lora.default("64x16+16", 4, "shrink", 16, 2))


@pytest.mark.parametrize(("engine", "version"), releases("vllm", "0.11.2"))
@pytest.mark.parametrize(
    ("M", "E", "ep", "gated"), [(1, 8, 1, True), (5, 2, 1, True), (258, 2, 1, True), (5, 2, 2, False)], ids=str
)
def test_vllms_moe_lora(engine_source, device, engine, version, M, E, ep, gated):
    if version == "0.20.2" and device == "cpu":
        pytest.skip("this release multiplies in bf16, which the interpreter computes wrongly")
    vllm_moe_lora.load(str(engine_source(engine, version)))
    weights = vllm_moe_lora.shared(E, 32, 64, 16, 2, "fp16", device, gated)
    config = {**vllm_moe_lora.default(M, E, 32, 64, 2, 16, 2, gated), "block_m": 32}
    assert_agrees(vllm_moe_lora, vllm_moe_lora.inputs(M, 2, ep, "fp16", device, weights), config, block_m=32, ep=ep)


def test_the_moe_lora_incumbent_is_what_vllms_own_function_gives_each_kernel(engine_source, device):
    """The figures are vLLM 0.36.0's for Qwen3-30B-A3B on 132 SMs, worked out from its source."""
    if device == "cuda" and torch.cuda.get_device_properties(0).multi_processor_count != 132:
        pytest.skip("the defaults depend on the number of SMs")
    vllm_moe_lora.load(str(engine_source("vllm", "0.36.0")))
    one, many = (flatten(vllm_moe_lora.default(M, 128, 768, 2048, 8, 16, 4)) for M in (1, 2048))
    assert (one["block_m"], one["group_size_m"], many["block_m"]) == (16, 1, 64)
    assert [one[f"{group}.{knob}"] for group in ("shrink", "w2_shrink") for knob in ("split_k", "block_k")] == [
        *(16, 128),
        *(8, 64),
    ]
    assert (one["expand.block_n"], one["w2_expand.block_n"]) == (64, 64)


def test_a_moe_lora_table_with_one_config_for_both_gemms_still_exports():
    stored = {"block_m": 32, "shrink": {"block_n": 16, "split_k": 2}, "expand": {"block_n": 64}}
    assert entry_for(stored, "fused_moe_lora_w2_shrink") == {"block_m": 32, "group_size_m": 8, **stored["shrink"]}


@pytest.mark.parametrize(
    ("version", "rank", "limit"),
    [("0.11.2", 16, "inf"), ("0.24.0", 16, 0), ("0.36.0", 16, 256), ("0.36.0", 256, "inf")],
)
def test_the_batches_at_which_moe_lora_reads_more_than_its_row_tile(engine_source, version, rank, limit):
    assert two_kernel_tokens(Package(INTERFACE, engine_source("vllm", version)), rank) == float(limit)


@pytest.mark.parametrize(("engine", "version"), releases("sglang", "0.5.15"))
@pytest.mark.parametrize("op", ["shrink", "expand"])
def test_sglangs_lora(engine_source, device, engine, version, op):
    sglang_lora.load(str(engine_source(engine, version)))
    weights = sglang_lora.shared([{"layer": layer} for layer in LAYERS], op, 16, 3, "fp16", device)
    for draw, layer in enumerate(LAYERS):
        arguments = sglang_lora.inputs(layer, 16, op, [37, 2], 16, "fp16", device, weights, draw)
        assert_agrees(sglang_lora, arguments, {"BLOCK_N": 32, "BLOCK_K": 32}, chunk=16, rank=16)
    assert sglang_lora.default(op, 16, 16)["BLOCK_K"] == (256 if op == "shrink" else 16)


@pytest.mark.parametrize(("engine", "version"), releases("vllm", "0.24.0"))
@pytest.mark.parametrize("cache_dtype", ["fp16", "fp32"])
def test_vllms_mamba_takes_the_path_of_zero_strides(engine_source, device, monkeypatch, engine, version, cache_dtype):
    vllm_mamba.load(str(engine_source(engine, version)))
    launch, strides = vllm_mamba.vllm.launch, []
    spy = lambda **given: (strides.extend(given[name].stride(-1) for name in ("A", "dt", "dt_bias")), launch(**given))  # noqa: E731
    monkeypatch.setattr(vllm_mamba.vllm, "launch", spy)
    arguments = vllm_mamba.inputs(3, 4, 24, 16, 2, "fp16", cache_dtype, device)
    assert_agrees(vllm_mamba, arguments, {"BLOCK_SIZE_M": 16, "num_warps": 2})
    assert strides == [0, 0, 0] and vllm_mamba.default(128) == {"BLOCK_SIZE_M": 4, "num_warps": 4}


@pytest.mark.parametrize(("engine", "version"), releases("vllm", "0.11.2") + releases("sglang", "0.5.9"))
def test_dense_block_fp8(engine_source, device, engine, version):
    kernel = import_module(f"kexp.kernels.{engine}_dense")
    kernel.load(str(engine_source(engine, version)))
    weights = kernel.shared([{"layer": "256x192"}], (128, 128), device)
    assert_agrees(kernel, kernel.inputs("256x192", 5, (128, 128), "fp16", device, weights), kernel.default((128, 128)))
