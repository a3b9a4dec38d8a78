"""Whether a serving sweep's answers are true, on a real engine.

    serving_proof.py sweep      the winner, the wall time, and how far the finals are from the search
    serving_proof.py itself     the incumbent against a second start of itself, which must show no gain
    serving_proof.py client     kexp's figures beside those of `vllm bench serve`, on one server

Any further words go to `kexp run`. The first may name another experiment than serving_vllm, such as a YAML file.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from statistics import median

from kexp.bench.serving.server import free_port
from kexp.config.yamlfile import read_yaml
from kexp.core import layout
from kexp.core.point import format_pairs
from kexp.results.run import Run
from kexp.results.serving_summary import command_of

# kexp's name for each figure, and vLLM's, whose ITL is over single gaps.
FIGURES = {"tokens_per_s": "output_throughput"} | {
    f"{ours}_{part}_ms": f"{part}_{theirs}_ms"
    for ours, theirs in {"ttft": "ttft", "tpot": "tpot", "token_gap": "itl"}.items()
    for part in ("mean", "p99")
}
BENCH_ROUNDS = 3
BENCH = "from vllm.entrypoints.cli.main import main; main()"


def run(folder: Path, *words: str) -> Run:
    command = [sys.executable, "-m", "kexp", "run", *words, f"out={folder}", "fresh=true", "tracking.enabled=false"]
    subprocess.run(command, check=True)
    return Run.read(folder)


def sweep(folder: Path, words: list[str]) -> None:
    for result in run(folder, *words).results:
        for config, final in result.standing.raced.items():
            change = final.time / result.standing.searched[config].time - 1
            where = f"{format_pairs(result.row.case)} {format_pairs(config)}"
            print(f"{where}: the finals are {change:+.1%} from the search")


def itself(folder: Path, words: list[str]) -> None:
    twin = (
        "engine.knobs.twin={env:KEXP_TWIN}",
        "space.knobs.twin=[1,2]",
        "strategy=list",
        "strategy.configs=[{twin:2}]",
    )
    for result in run(folder, *words, *twin).results:
        times = [trial.time for trial in result.standing.latest.values()]
        apart = max(times) / min(times) - 1
        print(f"{format_pairs(result.row.case)}: the twins differ by {apart:.1%}; gain {result.gain}")


def client(folder: Path, words: list[str]) -> None:
    """kexp's server is started again by the command in its report, and measured with the same lengths and loads."""
    measured = run(folder, *words, "budget.configs=1")
    saved, port = read_yaml(folder / layout.EXPERIMENT), free_port()
    command = str(command_of(measured, measured.results[0].winner.config)).replace(" 8000", f" {port}", 1)
    with (folder / "bench_server.log").open("w") as log:
        server = subprocess.Popen(["env", *shlex.split(command)], stdout=log, stderr=log)
    try:
        for load, result in enumerate(measured.results):
            # Each seed has prompts of its own, and the first round warms up.
            seeds = range(10 * load, 10 * load + 1 + BENCH_ROUNDS)
            rounds = [bench_serve(folder, saved, port, result.row.case["concurrency"], seed) for seed in seeds][1:]
            for ours, theirs in FIGURES.items():
                own, other = result.figures()[ours], median(one[theirs] for one in rounds)
                print(f"{format_pairs(result.row.case)} {ours:18} {own:10.2f} {other:10.2f} {own / other - 1:+7.1%}")
    finally:
        server.terminate()
        server.wait()


def bench_serve(folder: Path, saved: dict, port: int, concurrency: int, seed: int) -> dict[str, float]:
    workload, made_up, result = saved["workload"], folder / layout.SERVERS / "tokenizer", folder / "bench.json"
    flags = {
        "base-url": f"http://127.0.0.1:{port}",
        "model": saved["model"]["config"],
        "tokenizer": made_up if made_up.exists() else saved["model"]["config"],
        "dataset-name": "random",
        "random-prefix-len": workload["shared_prefix"],
        "random-input-len": workload["input_len"] - workload["shared_prefix"],
        "random-output-len": workload["output_len"],
        "num-prompts": workload["samples"],
        "max-concurrency": concurrency,
        "temperature": 0,
        "seed": seed,
        "ready-check-timeout-sec": 600 * (seed == 0),  # the check's own request would put the prefix in the cache
        "result-filename": result,
    }
    python = f"{venv}/bin/python" if (venv := saved["engine"].get("venv")) else sys.executable
    command = [python, "-c", BENCH, "bench", "serve", "--ignore-eos", "--save-result", "--disable-tqdm"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    with (folder / "bench.log").open("a") as log:
        subprocess.run(command, env=os.environ | {"VLLM_NO_USAGE_STATS": "1"}, stdout=log, stderr=log, check=True)
    return json.loads(result.read_text())


def main() -> None:
    proofs = {proof.__name__: proof for proof in (sweep, itself, client)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("proof", choices=proofs)
    parser.add_argument("--to", type=Path, default=Path("outputs/serving_proof"))
    parser.add_argument("words", nargs="*")
    options = parser.parse_intermixed_args()
    has_own = options.words and ("=" not in options.words[0] or options.words[0].startswith("experiment="))
    proofs[options.proof](
        options.to / options.proof, [*([] if has_own else ["experiment=serving_vllm"]), *options.words]
    )


if __name__ == "__main__":
    main()
