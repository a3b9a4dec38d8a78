"""A tuned MLA table against the recorded H100 times of vLLM's Triton kernel, as shipped and retuned. Needs no GPU.

kexp run kernel=mla_decode model=deepseek_v3 model.tp=8 && python benchmarks/mla_vs_vllm.py outputs/mla_decode-*tp8
"""

import csv
import sys
from pathlib import Path
from statistics import geometric_mean

from common import RECORDINGS

from kexp.core.point import Point
from kexp.results.run import Run
from kexp.results.tabular import markdown

HEADER = ["batch", "length", "kexp", "floor", "torch", "vLLM", "retuned", "over vLLM", "over retuned"]


def compare(run: Run) -> None:
    heads, results = run.provenance["shapes"]["QH"], {result.row.case: result for result in run.results}
    rows, gains = [], []
    for line in csv.DictReader((RECORDINGS / "mla_vllm.csv").read_text().splitlines()):
        if int(line["heads"]) == heads:
            result = results[Point(batch=int(line["batch"]), kv_len=int(line["kv_len"]))]
            theirs = [float(line["shipped_us"]), float(line["retuned_us"])]
            times = [result.winner.time, result.row.floor_us, result.winner.baseline_us, *theirs]
            gains.append([time / result.winner.time for time in theirs])
            cells = [f"{time:,.1f}" if time else "-" for time in times] + [f"{gain:.2f}x" for gain in gains[-1]]
            rows.append([line["batch"], line["kv_len"], *cells])
    shipped, retuned = zip(*gains, strict=True)
    print(f"{heads} heads on {run.provenance['device']}, microseconds\n\n{markdown(HEADER, rows)}\n")
    print(f"{geometric_mean(shipped):.2f}x over vLLM (geometric mean); at worst {min(retuned):.2f}x over retuned\n")


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        compare(Run.read(Path(folder)))
