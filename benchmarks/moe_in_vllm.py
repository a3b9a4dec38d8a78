"""Whether vLLM's own `fused_experts`, given an export, gains what kexp reported. It needs a GPU and vLLM installed.

python benchmarks/moe_in_vllm.py RUN ...      # runs of kernel=vllm_moe or fused_moe, in bf16 or fp16

The whole call is timed, with the grouping, the activation and the sum, which no table changes. Under expert
parallelism, `fused_experts` of vLLM 0.26 drops other ranks' tiles, and its server does not. Both ways are timed.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean, mean
from unittest.mock import patch

import torch
from common import graph_times

from kexp.kernels import fused_moe
from kexp.kernels._moe.routing import Router
from kexp.results.export import export, find_exportables
from kexp.results.run import Run

vllm = import_module("vllm.model_executor.layers.fused_moe.fused_moe")

align = vllm.moe_align_block_size

ROUTINGS = 4


def with_tables(folder: str, call: Callable[[], torch.Tensor]) -> torch.Tensor:
    os.environ["VLLM_TUNED_CONFIG_FOLDER"] = folder
    vllm.get_moe_configs.cache_clear()
    return call()


def keeping_all_tiles(*args: object, ignore_invalid_experts: bool) -> object:
    return align(*args)


def compare(run: Run, empty: str, exported: str) -> None:
    E, N, K, topk, ep = (run.manifest.context[name] for name in ("E", "N", "K", "topk", "ep"))
    w1, w2 = fused_moe.shared("cuda", run.manifest.context["dtype"], E, N, K)
    ids = torch.arange(E * ep, device="cuda", dtype=torch.int32)
    sharding = {"global_num_experts": E * ep, "expert_map": ids.where(ids < E, -1)} if ep > 1 else {}
    gains = []
    for result in (result for result in run.results if not result.row.added):
        M, times = result.row.case["M"], []
        for _ in range(ROUTINGS):
            routing = Router.of_rank(E, ep, topk, 0, None).draw(M, "uniform", None, w1.device)
            call = partial(vllm.fused_experts, w1.new_empty(M, K).normal_(), w1, w2, *routing, **sharding)
            times.append(graph_times(*(partial(with_tables, folder, call) for folder in (empty, exported))))
        before, after = map(mean, zip(*times, strict=True))
        gains.append((result.gain.ratio, before / after))
        said = f"{result.incumbent_us:.1f} to {result.winner.time:.1f}: {result.gain.ratio:.3f}x"
        print(f"M={M:<6} {before:8.1f} us to {after:8.1f}: {before / after:.3f}x; kexp said {said}")
    said, found = map(geometric_mean, zip(*gains, strict=True))
    print(
        f"{run.name}: {found:.3f}x in vLLM, and {min(gain for _, gain in gains):.3f}x at worst; kexp said {said:.3f}x"
    )


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as exported:
            print(*export(find_exportables([folder]), "vllm", Path(exported)), sep="\n")
            compare(run := Run.read(folder), empty, exported)
            if run.manifest.context["ep"] > 1:
                print("With other ranks' tiles kept, as in the server:")
                with patch.object(vllm, "moe_align_block_size", keeping_all_tiles):
                    compare(run, empty, exported)
