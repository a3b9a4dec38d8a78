"""Engines' YAML, and sample files."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import ROOT

from kexp.bench.serving.command import command_for
from kexp.bench.serving.requests import make_requests
from kexp.config.blocks.serving import parse_serving
from kexp.config.groups import CONF
from kexp.config.yamlfile import read_yaml
from kexp.core.errors import InputError
from kexp.core.fields import Fields

MODEL = f"model.config={ROOT / 'experiments/models/llama_1b'}"


def serving(engine, **workload):
    content = {"engine": read_yaml(CONF / "engine" / f"{engine}.yaml"), "model": {"config": "my model; rm x"}}
    return parse_serving(Fields(content | {"workload": workload}, ""))


def test_knobs_become_flags_environment_and_options():
    config = {"block_reuse": False, "multi_block": False, "expert_parallel": False, "tp": 2, "moe_table": "/t"}
    launch = command_for(serving("vllm"), config, 1, Path("o"))
    assert launch.words[2] == "my model; rm x" and "'my model; rm x'" in str(launch)
    assert launch.words[7:] == [
        *("--no-enable-prefix-caching", "--attention-config.flash_attn_max_num_splits_for_cuda_graph", "1"),
        *("--tensor-parallel-size", "2"),
    ]
    assert (launch.env["VLLM_TUNED_CONFIG_FOLDER"], launch.proofs) == ("/t", ["Using configuration from /t/"])
    config = {"block_reuse": True, "kv_dtype": "fp8", "scheduling": "no_evict", "custom_all_reduce": True}
    assert command_for(serving("trtllm"), config, 1, Path("o")).options == {
        "kv_cache_config": {"enable_block_reuse": True, "dtype": "fp8"},
        "scheduler_config": {"capacity_scheduler_policy": "GUARANTEED_NO_EVICT"},
    }


@pytest.mark.parametrize(("engine", "alone"), [("vllm", 16), ("sglang", 16), ("trtllm", 8)])
def test_all_reduce_is_a_knob_only_with_several_gpus(cli, engine, alone):
    for tp, size in ((1, alone), (2, 2 * alone)):
        said = cli("run", "experiment=serving", f"engine={engine}", MODEL, f"model.tp={tp}", "dry_run=true").stdout
        assert f"Left: {size} configs" in said


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_every_flag_is_in_the_engines_source(engine_source, engine):
    files = ["engine/arg_utils.py"] if engine == "vllm" else ["srt/server_args.py", "srt/arg_groups/fields/*.py"]
    source = "".join(path.read_text() for pattern in files for path in engine_source(engine).glob(pattern))
    flags = set(re.findall(r"--[a-z-]+", (CONF / "engine" / f"{engine}.yaml").read_text())) - {"--host", "--port"}
    names = {
        f'"{flag.replace("--no-", "--")}"' if engine == "vllm" else f" {flag[2:].replace('-', '_')}:" for flag in flags
    }
    assert len(names) > 10 and [name for name in names if name not in source] == []


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("space.knobs.block_resue=[true]", "Did you mean 'block_reuse'"),
        ("space.knobs.block_reuse=[maybe]", "has no 'maybe'"),
        ("space.knobs.moe_table=[nowhere]", "there is no nowhere"),
        ("cases.concurency=[1]", "Did you mean 'concurrency'"),
        ("cases.rate=[0]", "cases.rate must be a number above 0"),
        ("objective.limits=['ttft_p95_ms < 1']", "'ttft_p95_ms' is no metric"),
        ("workload.shared_prefix=5000", "at most the input length"),
        ("workload.file=none.json", "cannot read"),
        ("engine.command='vllm serve'", "a list of words"),
        ("engine.command=[vllm,'{prot}']", "Did you mean {port}"),
        ("engine.command=[vllm,{port:null}]", "in quotes"),
        ("engine=none", "a workload needs a server"),
        ("kernel=matmul", "neither kernel="),
    ],
)
def test_bad_input(cli, word, message):
    assert message in cli("run", "experiment=serving", "engine=vllm", MODEL, "dry_run=true", word, expect=2).stderr


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        (json.dumps({"metadata": {}, "samples": [{"input_ids": [1, 2], "output_len": 3}] * 3}), [[1, 2]] * 2),
        ('{"task_id": 0, "input_ids": [1, 2], "output_tokens": 3}\n\n' * 3, [[1, 2]] * 2),
        ('{"prompt": "a b", "output_len": "3"}', ["a b"]),
        ('// Ours.\n{"prompt": "a b", "max_tokens": 3}', ["a b"]),
        ("# Ours.\nfirst\r\n\r\nsecond\r\nthird", ["first", "second"]),
    ],
)
def test_sample_files(text, prompts):
    Path("samples").write_text(text, encoding="utf-16")
    workload = serving("vllm", file="samples", samples=2, output_len=3).workload
    assert make_requests(workload, True, 0) == [(prompt, 3) for prompt in prompts]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"input_ids": [1]}\n{"input_ids": [1', "line 2: not valid JSON"),
        ('[{"output_len": 1}]', "sample 1: a sample needs"),
        ("", "no samples"),
        ('{"prompt": "a"}\n{"prompt": "a", "prompt": "b"}', "line 2: the key 'prompt' appears twice"),
        ('{"prompt": "a"}\n' + "[" * 10**5, "line 2: the JSON is nested too deeply"),
    ],
    ids=lambda value: value[:40],
)
def test_a_bad_sample_is_named(text, message):
    Path("samples").write_text(text)
    with pytest.raises(InputError, match=message):
        make_requests(replace(serving("vllm").workload, file="samples"), True, 0)


def test_a_spreadsheet_of_samples():
    Path("samples.csv").write_text('Prompt;output_len\n"a; b\nc";5\n;\nd;\n', encoding="utf-8-sig")
    workload = serving("vllm", file="samples.csv", output_len=3).workload
    assert make_requests(workload, True, 0) == [("a; b\nc", 5), ("d", 3)]
