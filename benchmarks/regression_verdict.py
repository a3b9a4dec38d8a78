"""Whether `kexp compare` is quiet on the graph suite measured twice, and catches one kernel made 5% slower.

python benchmarks/regression_verdict.py [key=value ...]
"""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

from kexp.results.run import Run

SUITE = Path(__file__).parents[1] / "experiments" / "gnn_ops"
OUT = Path("outputs/regression_verdict")
VICTIM, SLOWDOWN = "gather_128", 0.05
SLOWED = """
import torch
from kexp.kernels import graph_ops
from kexp.kernels.graph_ops import baseline, comparable, cost, inputs, reference

def run(call, BLOCK, COLUMNS, num_warps):
    if call.given.is_cuda:
        torch.cuda._sleep({cycles})
    return graph_ops.run(call, BLOCK, COLUMNS, num_warps)
"""


def kexp(*words: object) -> str:
    done = subprocess.run([sys.executable, "-m", "kexp", *map(str, words)], stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0 or (done.returncode == 1 and words[0] == "compare"), done.stdout
    return done.stdout


def verdicts(before: Path, after: Path) -> str:
    cases = json.loads(kexp("compare", before, after, "--json"))
    changes = sorted(case["after_us"] / case["before_us"] - 1 for case in cases)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(case["verdict"] for case in cases).items())
    return f"{counts}; times moved by {changes[0]:+.1%} to {changes[-1]:+.1%}"


def main(words: list[str]) -> None:
    for name in ("before", "after"):
        kexp("run", SUITE, *words, f"out={OUT / name}")
    print(f"The same suite twice: {verdicts(OUT / 'before', OUT / 'after')}")
    run = Run.read(OUT / "before" / VICTIM)
    cycles = round(SLOWDOWN * run.results[0].winner.time * run.provenance.get("clock_mhz", 0))
    (source := OUT / "slowed.py").write_text(SLOWED.format(cycles=cycles))
    kexp(
        "run", SUITE / "common.yaml", SUITE / f"{VICTIM}.yaml", *words, f"kernel.source={source}", f"out={OUT / VICTIM}"
    )
    print(f"{VICTIM}, held up for {SLOWDOWN:.0%} of its time: {verdicts(run.folder, OUT / VICTIM)}")


if __name__ == "__main__":
    main(sys.argv[1:])
