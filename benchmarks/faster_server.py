"""What `kexp tune -- vllm serve` gains from cold caches, each gain confirmed by `vllm bench serve` on serve.sh.

    faster_server.py lossy             Llama 8B's shapes with --lossy, at 16 streams, in 10 minutes
    faster_server.py rate              the same without --lossy: the highest rate of mixed prompts within two limits
    faster_server.py lora              the same with four adapters, at 16 streams
    faster_server.py rewrite explain   SmolLM2 with real weights at one stream, on prompts that rewrite or explain code

Words with `=` go to `kexp tune`. --vllm may name a mock of the server, and --client a Python that has the real vLLM.
"""

import argparse
import inspect
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple
from urllib.request import ProxyHandler, build_opener

from kexp.bench.serving.command import write_tokenizer
from kexp.bench.serving.server import reserved_port
from kexp.config.groups import EXPERIMENTS, ConfigGroups
from kexp.core import stats
from kexp.core.files import read_json, write_json
from kexp.results.run import Run
from kexp.tuning.stubs import write_adapter

GOALS = {"lossy": 1.35, "rate": 1.5, "lora": 1.12, "rewrite": 1.0, "explain": 1.0}
TASKS = {"rewrite": "Rewrite this code, with `x` as its first argument", "explain": "Explain this code in plain words"}
CHAT = "<|im_start|>user\n{}:\n\n{}<|im_end|>\n<|im_start|>assistant\n"  # SmolLM2's template
LIMITS = {"ttft": ("ttft", 1000), "itl": ("token_gap", 50)}  # by vLLM's name: kexp's, and the p99 in milliseconds
ROUNDS, START_S = 3, 600
QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
CLIENT = """
import json, sys
from vllm.entrypoints.cli.main import main
for sys.argv in json.loads(sys.argv[1]):
    main()
"""


class Scenario(NamedTuple):
    server: list[str]
    """The words after `vllm serve`."""
    kexp: list[str]
    client: list[str]
    """The same load, for `vllm bench serve`."""


def with_random_weights(name: str, shapes: Path, folder: Path) -> Scenario:
    model = shutil.copytree(shapes, folder / "model", dirs_exist_ok=True)
    write_tokenizer(model, read_json(model / "config.json")["vocab_size"])
    server, client = [str(model), "--load-format", "dummy"], ["--dataset-name=random", "--ignore-eos"]
    if name == "rate":
        limits = ", ".join(f"{ours}_p99_ms < {ms}" for ours, ms in LIMITS.values())
        words = ["cases.rate=max", f"objective.limits=[{limits}]", "workload={input_len:[200,3800],output_len:96}"]
        lengths = ["--random-input-len=2000", "--random-output-len=96", '--random-range-ratio={"input":0.9,"output":0}']
        return Scenario(server, words, [*client, *lengths, "--num-prompts=128"])
    client += ["--random-input-len=512", "--random-output-len=64", "--num-prompts=64", "--max-concurrency=16"]
    if name == "lossy":
        return Scenario(server, ["--lossy", "budget.seconds=600"], client)
    groups, names = ConfigGroups(), [f"a{number}" for number in range(4)]
    whole = groups.model(str(model))
    write_adapter(folder / "adapter", whole, groups.layers(str(model), whole), 16, with_experts=False)
    server += ["--enable-lora", "--max-loras", "4", "--max-lora-rank", "16", "--lora-modules"]
    return Scenario(
        [*server, *(f"{one}={folder / 'adapter'}" for one in names)], [], [*client, "--lora-modules", *names]
    )


def with_real_weights(name: str, model: str, folder: Path) -> Scenario:
    sources = (inspect.getsource(one) for _, one in inspect.getmembers(stats, inspect.isfunction))
    prompts = [CHAT.format(TASKS[name], source) for source in sources if 300 < len(source) < 1200][:8]
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    turns = [[{"from": "human", "value": prompt}, {"from": "gpt", "value": prompt}] for prompt in prompts]
    write_json(folder / "sharegpt.json", [{"conversations": own} for own in turns])
    words = [f"workload.file={folder / 'prompts.jsonl'}", "workload.output_len=192", "workload.sampling.temperature=0"]
    client = ["--dataset-name=sharegpt", f"--dataset-path={folder / 'sharegpt.json'}", "--sharegpt-output-len=192"]
    load = [f"--num-prompts={len(prompts)}", "--max-concurrency=1"]
    return Scenario([model], [*words, "cases.concurrency=1"], [*client, *load])


def confirm(
    command: list[str], port: int, scenario: Scenario, loads: list[list[str]], python: str, folder: Path
) -> list[dict]:
    """Starts the server, and returns for each load the medians of its rounds but the first, which warms up."""
    folder.mkdir(exist_ok=True)
    address = ["--host=127.0.0.1", "--port", str(port)]
    common = ["vllm", "bench", "serve", *address, "--model", scenario.server[0], "--temperature=0", "--disable-tqdm"]
    common += ["--ready-check-timeout-sec=0", "--save-result", f"--result-dir={folder}", *scenario.client]
    rounds = [load for load in loads for _ in range(1 + ROUNDS)]
    calls = [[*common, *load, f"--seed={n}", f"--result-filename={n}.json"] for n, load in enumerate(rounds)]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen([*command, *address], stdout=log, stderr=log, start_new_session=True)
        try:
            wait_until_ready(server, port)
            subprocess.run([python, "-c", CLIENT, json.dumps(calls)], stdout=log, stderr=log, check=True)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)
            server.wait()
    results = [read_json(folder / f"{number}.json") for number in range(len(rounds))]
    if any(one["completed"] < one["num_prompts"] for one in results):
        sys.exit(f"requests failed: see {folder / 'log'}")
    names = ["output_throughput", *(f"p99_{name}_ms" for name in LIMITS)]
    kept = (results[first + 1 : first + 1 + ROUNDS] for first in range(0, len(rounds), 1 + ROUNDS))
    return [{name: round(median(one[name] for one in own), 1) for name in names} for own in kept]


def wait_until_ready(server: subprocess.Popen, port: int) -> None:
    deadline = time.monotonic() + START_S
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/health", timeout=5):
            return
        time.sleep(0.5)
    sys.exit("the server did not start")


def measure(name: str, words: list[str], options: argparse.Namespace) -> None:
    folder = options.to.absolute() / name
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(QUIET, VLLM_CACHE_ROOT=str(folder / "vllm_cache"), TRITON_CACHE_DIR=str(folder / "triton_cache"))
    if name in TASKS:
        scenario = with_real_weights(name, options.real, folder)
    else:
        scenario = with_random_weights(name, options.shapes, folder)
    today, script = [options.vllm, "serve", *scenario.server], folder / "tuned/serve.sh"
    if options.only != "confirm":
        own, began = ["--to", str(script.parent), f"out={folder / 'out'}", "tracking.enabled=false"], time.monotonic()
        tune = [
            sys.executable,
            "-m",
            "kexp",
            "tune",
            f"--hardware={options.hardware}",
            *own,
            *scenario.kexp,
            *words,
            "--",
            *today,
        ]
        status = subprocess.run(tune, stdout=sys.stderr).returncode
        seconds, runs = time.monotonic() - began, map(Run.read, folder.glob("out/search*/run"))
        measured = {trial.config for run in runs for trial in run.trials if trial.ok}
        print(f"{name}: {len(measured)} configs measured in {seconds:.0f} s, with exit status {status}", flush=True)
    print(script.read_text(), flush=True)
    if options.only == "tune" or "unchanged" in script.read_text():
        return
    loads: list[list[str]] = [[]]
    if name == "rate":  # both servers at today's highest rate, and at the new one
        (standing,) = Run.read(folder / "out/verify/run").standings.values()
        rates = [trial.metrics["max_rate_per_s"] for trial in standing.latest.values()]
        loads = [[f"--request-rate={rate}"] for rate in rates if rate]
        print(f"{name}: the highest rates are {rates}, and the goal is {GOALS[name]}x")
    sides = {"today": today, "new": [str(script)]}
    with reserved_port() as port:
        before, after = (
            confirm(one, port, scenario, loads, options.client, folder / side) for side, one in sides.items()
        )
    for load, old, new in zip(loads, before, after, strict=True):
        print(f"{name} {' '.join(load)}\n  today:    {old}\n  serve.sh: {new}")
        if not load:
            print(f"  {new['output_throughput'] / old['output_throughput']:.3f}x, and the goal is {GOALS[name]}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help=f"any of {', '.join(GOALS)}; by default all")
    parser.add_argument("--to", type=Path, default=Path("outputs/faster_server"), help="a new folder has cold caches")
    parser.add_argument("--only", choices=("tune", "confirm"), help="one half, where a command's time is limited")
    parser.add_argument("--shapes", type=Path, default=EXPERIMENTS / "models/llama_8b")
    parser.add_argument("--real", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model with real weights")
    parser.add_argument("--hardware", default="auto")
    parser.add_argument("--vllm", default="vllm")
    parser.add_argument("--client", default=sys.executable, help="the Python that has `vllm bench serve`")
    options = parser.parse_intermixed_args()
    names = [word for word in options.words if "=" not in word]
    if unknown := set(names) - GOALS.keys():
        parser.error(f"there is no scenario {min(unknown)}")
    for name in names or GOALS:
        measure(name, [word for word in options.words if "=" in word], options)


if __name__ == "__main__":
    main()
