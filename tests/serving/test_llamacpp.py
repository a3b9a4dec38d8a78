"""A sweep of a real llama-server, on a Llama of random weights."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
from helpers import ON_CPU, QUIET, lever_flags, table, trials, wait_for_no_process_in, write_yaml

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on the path")

LAYERS, WIDTH, HEADS, VOCABULARY = 4, 256, 4, 1024
SPECIAL = [b"<unk>", b"<s>", b"</s>"]
BYTES = [b"<0x%02X>" % byte for byte in range(256)]


def write_model(path, seed=0):
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(seed)
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(2 * WIDTH)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    words = [f"\N{LOWER ONE EIGHTH BLOCK}w{n}".encode() for n in range(VOCABULARY - len(SPECIAL + BYTES))]
    kinds = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(SPECIAL + BYTES + words)
    writer.add_token_scores([0.0] * VOCABULARY)
    writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * len(words)])
    shapes = {"token_embd": (VOCABULARY, WIDTH), "output_norm": (WIDTH,), "output": (VOCABULARY, WIDTH)}
    for layer in range(LAYERS):
        own = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (WIDTH, WIDTH))
        own |= dict.fromkeys(("ffn_gate", "ffn_up"), (2 * WIDTH, WIDTH)) | {"ffn_down": (WIDTH, 2 * WIDTH)}
        own |= dict.fromkeys(("attn_norm", "ffn_norm"), (WIDTH,))
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
    for name, shape in shapes.items():
        values = np.ones(shape) if len(shape) == 1 else rng.normal(scale=0.05, size=shape)
        if name == "output":  # the server answers 500 to a reply with stray bytes
            values[: len(SPECIAL + BYTES)] = 0
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def due_times():
    """A millisecond for each token that the server says it computed. On the real clock its cache gains only 3x."""
    return lambda reply: [(reply.prompt_tokens - (reply.cached_tokens or 0) + n) / 1e3 for n in range(reply.tokens)]


@pytest.fixture
def sweep(cli):
    write_model("tiny.gguf")
    path = write_yaml(
        "sweep.yaml", engine="llamacpp", model={"config": "tiny.gguf"}, cases={"concurrency": 2}, out="run"
    )
    args = "engine.args=[--threads,1,--ctx-size,4096,--cache-ram,0]"
    return lambda *words, **options: cli("run", path, args, "check.prompts=0", *words, *ON_CPU, **options)


def test_a_sweep_finds_that_the_prompt_cache_wins(sweep, tmp_path, stated_times):
    workload = "workload={samples:8,input_len:200,shared_prefix:192,output_len:4,warmup:2}"
    said = sweep(workload, "space.knobs={block_reuse:[false,true],flash_attention:[false],max_requests:[2]}").stdout
    found = {trial["config"]["block_reuse"]: trial["metrics"] for trial in trials("run")}
    assert [(one["requests"], one["input_len_mean"], one["output_len_mean"]) for one in found.values()] == [
        (8, 200, 4)
    ] * 2
    assert found[False]["cache_hit_rate"] == 0 and found[True]["cache_hit_rate"] > 0.6
    assert table("run")["entries"][0]["config"]["block_reuse"] is True
    assert "To start the winner" in said and "--no-cache-prompt" not in said
    assert wait_for_no_process_in(tmp_path) == []


def test_kexp_tune_hands_back_the_command_with_its_prompt_cache_on(cli, tmp_path, stated_times):
    write_model("tiny.gguf")
    own = "llama-server -m tiny.gguf -t 1 -c 1024 --cache-ram 0 --offline --no-cache-prompt"
    words = ("workload={samples:8,input_len:200,shared_prefix:196,output_len:2,warmup:2}", "cases.concurrency=1")
    words += ("check.prompts=1", "check.max_len=400", "engine.levers.attention=null", "engine.levers.micro_batch=null")
    said = cli("tune", *words, QUIET, "--", *own.split()).stdout
    command = shlex.split(Path("tuned/serve.sh").read_text().splitlines()[-1])
    assert command == ["exec", *own.replace("--no-cache", "--cache").split(), "$@"]
    assert "With the new settings, at concurrency=1" in said and "Answers were checked against today's server" in said
    assert wait_for_no_process_in(tmp_path) == []


def test_every_lever_passes_its_parser():
    for flags in lever_flags("llamacpp"):  # it reads the flags in their order, and stops at the first that is wrong
        done = subprocess.run(["llama-server", *flags, "--version"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def test_other_weights_are_wrong_and_a_second_start_is_not(sweep):
    write_model("other.gguf", seed=1)
    rule = "engine.knobs.rival={flags:{today:[],again:[],other:[--model,other.gguf]}}"
    space = "space.knobs={rival:[today,again,other],block_reuse:[true],flash_attention:[true],max_requests:[4]}"
    words = ("workload={samples:2,input_len:8,output_len:2,warmup:0}", "timing={rounds:1,max_starts:1}")
    said = sweep(rule, space, *words, "check.prompts=4", "check.max_len=600").stdout
    found = {trial["config"]["rival"]: trial for trial in trials("run")}
    statuses = {name: trial["status"] for name, trial in found.items()}
    assert statuses == {"today": "ok", "again": "ok", "other": "wrong"}
    assert found["other"]["metrics"]["token_mismatch"] > 0.9 > 0.02 > found["again"]["metrics"]["token_mismatch"]
    assert "time_us" not in found["other"] and "Answers were checked against today's server" in said


def test_conversations_go_through_its_chat_endpoint(sweep):
    Path("turns.jsonl").write_text('{"turns": ["Name 2 rivers.", "Now sort them."]}\n' * 2)
    said = sweep("workload={file:turns.jsonl,output_len:4,warmup:0}", "timing.rounds=1", "budget.configs=1").stdout
    metrics = trials("run")[0]["metrics"]
    assert (metrics["requests"], metrics["tokens"]) == (4, 16) and metrics["cache_hit_rate"] > 0.2
    assert "2 real conversations with 4 requests, in the model's chat template" in said


def test_text_is_counted_as_the_server_counts_it(sweep):
    words = ("workload={samples:2,input_len:20,output_len:2,warmup:0}", "engine.prompts=text", "timing.rounds=1")
    said = sweep(*words, "budget.configs=1").stdout
    assert trials("run")[0]["metrics"]["input_len_mean"] > 60
    assert "where workload.input_len is 20" in said


def test_every_knob_passes_its_parser(sweep):
    values = {"block_reuse": False, "flash_attention": True, "max_batch_tokens": 256, "micro_batch_tokens": 128}
    values |= {
        "max_requests": 2,
        "cache_tokens": 4096,
        "k_dtype": "q8_0",
        "v_dtype": "q8_0",
        "threads": 1,
        "gpu_layers": 0,
    }
    knobs = json.dumps({name: [value] for name, value in values.items()}).replace('"', "")
    sweep("workload={samples:2,input_len:8,output_len:2,warmup:0}", f"space.knobs={knobs}", "timing.rounds=1")
    assert [trial["status"] for trial in trials("run")] == ["ok"]


def test_a_broken_model_gives_its_cause(sweep):
    Path("tiny.gguf").write_bytes(b"GGUF")
    sweep("workload={samples:2}", "budget.configs=1", expect=1)
    (trial,) = trials("run")
    assert trial["status"] == "error" and "failed to load model" in trial["error"]
