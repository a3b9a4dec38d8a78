"""What `kexp tune -- vllm serve` gains, each gain confirmed by `vllm bench serve` on serve.sh.

    faster_server.py lossy             Llama 8B's shapes with --lossy, at 16 streams, in 10 minutes
    faster_server.py rate              the same without --lossy: the highest rate of mixed prompts within two limits
    faster_server.py short_rate        the same with shorter prompts, hardly any of which breaks a limit by itself
    faster_server.py lora              the same with four adapters, at 16 streams
    faster_server.py rewrite explain   SmolLM2 with real weights at one stream, on prompts that rewrite or explain code

The first starts from cold caches, which the others share. All but `lossy` give each server a fixed cache, so that
rivals start together. Words with `=` go to `kexp tune`.
--vllm may name a mock of the server, and --client a Python that has the real vLLM.
"""

import argparse
import inspect
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import harmonic_mean, median
from typing import NamedTuple
from urllib.request import ProxyHandler, build_opener

from kexp.bench.serving.command import write_tokenizer
from kexp.bench.serving.server import reserved_port
from kexp.config.groups import EXPERIMENTS, ConfigGroups
from kexp.core import stats
from kexp.core.files import read_json, write_json
from kexp.core.serving import MAX_RATE
from kexp.results.run import Run
from kexp.tuning.experiment import TODAY
from kexp.tuning.stubs import write_adapter
from kexp.tuning.verify import KNOB

GOALS = {"lossy": 1.35, "rate": 1.5, "short_rate": 1.5, "lora": 1.12, "rewrite": 1.0, "explain": 1.0}
PROMPT_TOKENS = {"rate": (200, 3800), "short_rate": (200, 2500)}
TASKS = {"rewrite": "Rewrite this code, with `x` as its first argument", "explain": "Explain this code in plain words"}
CHAT = "<|im_start|>user\n{}:\n\n{}<|im_end|>\n<|im_start|>assistant\n"  # SmolLM2's template
LIMITS = {"ttft": ("ttft", 1000), "itl": ("token_gap", 50)}  # by vLLM's name: kexp's, and the p99 in milliseconds
NEW, SCRIPT = "new", "tuned/serve.sh"
ROUNDS, START_S = 6, 600
SMALL_CACHE, LARGE_CACHE = (["--gpu-memory-utilization=0.05", f"--kv-cache-memory-bytes={n}G"] for n in (2, 12))
SHARES, RATE_S = {TODAY: (1, 1.3, 1.7), NEW: (0.8, 1)}, 15  # each is sent these multiples of its highest rate, so long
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
    model = shutil.copytree(shapes, folder.with_name("model"), dirs_exist_ok=True)
    write_tokenizer(model, read_json(model / "config.json")["vocab_size"])
    cache = [] if name == "lossy" else LARGE_CACHE if name in PROMPT_TOKENS else SMALL_CACHE
    server, client = [str(model), "--load-format", "dummy", *cache], ["--dataset-name=random", "--ignore-eos"]
    if name in PROMPT_TOKENS:
        least, most = PROMPT_TOKENS[name]
        limits = ", ".join(f"{ours}_p99_ms < {ms}" for ours, ms in LIMITS.values())
        workload = f"workload={{samples:32,input_len:[{least},{most}],output_len:96}}"
        spread = json.dumps({"input": (most - least) / (most + least), "output": 0})
        client += [f"--random-input-len={(least + most) // 2}", f"--random-range-ratio={spread}"]
        words = ["cases.rate=max", f"objective.limits=[{limits}]", workload]
        return Scenario(server, words, [*client, "--random-output-len=96"])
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
    return Scenario([model, *SMALL_CACHE], [*words, "cases.concurrency=1"], [*client, *load])


@contextmanager
def serving(commands: dict[Path, list[str]]) -> Iterator[dict[Path, int]]:
    """Starts the servers together, and yields their ports. Each key says where that server's log goes."""

    def stop(server: subprocess.Popen) -> None:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()

    with ExitStack() as stack:
        ports, servers = {side: stack.enter_context(reserved_port()) for side in commands}, {}
        for side, command in commands.items():
            log = stack.enter_context(side.with_suffix(".log").open("w"))
            words = [*command, "--host=127.0.0.1", "--port", str(ports[side])]
            servers[side] = subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True)
            stack.callback(stop, servers[side])
        for side, server in servers.items():
            wait_until_ready(server, ports[side])
        yield ports


def bench(rounds: list[tuple[int, list[str]]], scenario: Scenario, python: str, folder: Path) -> list[dict]:
    """Returns the result of `vllm bench serve` for each port and load."""
    common = ["vllm", "bench", "serve", "--host=127.0.0.1", "--model", scenario.server[0], "--temperature=0"]
    common += ["--disable-tqdm", "--ready-check-timeout-sec=0", "--save-result", f"--result-dir={folder}"]
    calls = [[*common, *scenario.client, f"--port={port}", *load] for port, load in rounds]
    for n, call in enumerate(calls):  # with its own salt, no round finds its prompts in the cache
        call += [f"--seed={n}", f"--result-filename={n}.json", f"--extra-body={json.dumps({'cache_salt': str(n)})}"]
    with (folder / "client.log").open("w") as log:
        subprocess.run([python, "-c", CLIENT, json.dumps(calls)], stdout=log, stderr=log, check=True)
    results = [read_json(folder / f"{number}.json") for number in range(len(rounds))]
    if any(one["completed"] < one["num_prompts"] for one in results):
        sys.exit(f"requests failed: see {folder / 'client.log'}")
    return results


def confirm_speed(ports: dict[str, int], scenario: Scenario, python: str, folder: Path) -> float:
    """Returns the gain in tokens a second, from the medians of rounds in turns. The first round warms up.

    A median hides a stall, so the gain over all the rounds together is shown too.
    """
    results = bench([(port, []) for port in ports.values()] * (1 + ROUNDS), scenario, python, folder)
    before, after = ([one["output_throughput"] for one in results[first::2]] for first in (0, 1))
    print(f"  tokens a second: today {list(map(round, before))}, serve.sh {list(map(round, after))}")
    print(f"  over all rounds, the first too: {harmonic_mean(after) / harmonic_mean(before):.3f}x")
    return median(after[1:]) / median(before[1:])


def confirm_rate(ports: dict[str, int], scenario: Scenario, python: str, folder: Path) -> float:
    """Returns the least gain that the rounds allow: the new server's best rate over today's first failure."""
    (standing,) = Run.read(folder / "out/verify/run").standings.values()
    highest = {trial.config[KNOB] != TODAY: trial.metrics[MAX_RATE] for trial in standing.latest.values()}
    loads = [(side, share * highest[side != TODAY]) for side in ports for share in SHARES[side]]
    rounds = [(ports[side], [f"--request-rate={rate}", f"--num-prompts={RATE_S * rate:.0f}"]) for side, rate in loads]
    results = bench([*((port, ["--num-prompts=16"]) for port in ports.values()), *rounds], scenario, python, folder)
    met, broken = [0.0], [math.inf]
    for (side, rate), result in zip(loads, results[len(ports) :], strict=True):
        p99s = {name: round(result[f"p99_{name}_ms"]) for name in LIMITS}
        is_met = all(p99s[name] < ms for name, (_, ms) in LIMITS.items())
        print(f"  {side} at {rate:.2f} requests a second: p99 {p99s} ms, {'within' if is_met else 'past'} the limits")
        if is_met != (side == TODAY):
            (met if is_met else broken).append(rate)
    return max(met) / min(broken)


def wait_until_ready(server: subprocess.Popen, port: int) -> None:
    deadline = time.monotonic() + START_S
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/health", timeout=5):
            return
        time.sleep(0.5)
    sys.exit("the server did not start")


def prepare(name: str, options: argparse.Namespace) -> tuple[Scenario, Path]:
    folder = options.to.absolute() / name
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.pop("TRITON_CACHE_DIR", None)  # torch then chooses it, as it does for most users
    os.environ.update(QUIET, VLLM_CACHE_ROOT=f"{folder.parent}/vllm_cache", TRITON_HOME=str(folder.parent))
    if name in TASKS:
        return with_real_weights(name, options.real, folder), folder
    return with_random_weights(name, options.shapes, folder), folder


def tune(name: str, words: list[str], options: argparse.Namespace) -> None:
    (scenario, folder), began = prepare(name, options), time.monotonic()
    own = ["--to", str(folder / "tuned"), f"out={folder / 'out'}", f"--hardware={options.hardware}"]
    own += ["tracking.enabled=false", *scenario.kexp, *words, "--", options.vllm, "serve", *scenario.server]
    status = subprocess.run([sys.executable, "-m", "kexp", "tune", *own], stdout=sys.stderr).returncode
    seconds, runs = time.monotonic() - began, map(Run.read, folder.glob("out/search*/run"))
    measured = {trial.config for run in runs for trial in run.trials if trial.ok}
    print(f"{name}: {len(measured)} configs measured in {seconds:.0f} s, with exit status {status}")
    print((folder / SCRIPT).read_text(), flush=True)


def confirm(names: list[str], options: argparse.Namespace) -> None:
    """Starts both servers of each scenario that gained, all together, and then measures one at a time."""
    prepared = {name: prepare(name, options) for name in names}
    gained = {name: one for name, one in prepared.items() if "unchanged" not in (one[1] / SCRIPT).read_text()}
    commands = {}
    for name, (scenario, folder) in gained.items():
        cache = SMALL_CACHE if name == "lossy" else []  # the others have a fixed cache already
        commands[folder / TODAY] = [options.vllm, "serve", *scenario.server, *cache]
        commands[folder / NEW] = [str(folder / SCRIPT), *cache]
    with serving(commands) as ports:
        for name, (scenario, folder) in gained.items():
            own = {side: ports[folder / side] for side in (TODAY, NEW)}
            gain = (confirm_rate if name in PROMPT_TOKENS else confirm_speed)(own, scenario, options.client, folder)
            print(f"{name}: {gain:.3f}x by `vllm bench serve`, and the goal is {GOALS[name]}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help=f"any of {', '.join(GOALS)}; by default all")
    parser.add_argument("--to", type=Path, default=Path("outputs/faster_server"), help="a new folder has cold caches")
    parser.add_argument("--only", choices=("tune", "confirm"), help="one half, where a command's time is limited")
    parser.add_argument("--together", type=int, default=1, help="scenarios to confirm from one start; an H200 holds 3")
    parser.add_argument("--shapes", type=Path, default=EXPERIMENTS / "models/llama_8b")
    parser.add_argument("--real", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model with real weights")
    parser.add_argument("--hardware", default="auto")
    parser.add_argument("--vllm", default="vllm")
    parser.add_argument("--client", default=sys.executable, help="the Python that has `vllm bench serve`")
    options = parser.parse_intermixed_args()
    names = [word for word in options.words if "=" not in word]
    if unknown := set(names) - GOALS.keys():
        parser.error(f"there is no scenario {min(unknown)}")
    chosen = names or list(GOALS)
    for name in chosen if options.only != "confirm" else ():
        tune(name, [word for word in options.words if "=" in word], options)
    for first in range(0, len(chosen), options.together) if options.only != "tune" else ():
        confirm(chosen[first : first + options.together], options)


if __name__ == "__main__":
    main()
