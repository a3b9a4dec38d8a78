"""The probe in programs that do what could get in its way. One interpreter forks them all, to import torch once."""

import json
import subprocess
import sys
from pathlib import Path

from capturing import INTERPRETED
from helpers import python

from kexp.tuning.program.starts import Start

PROGRAMS = """
import json, multiprocessing, os, sys
import torch, torch._dynamo, triton, triton.language as tl
from torch.utils.checkpoint import checkpoint
from kexp.probe.hooks import ProcessProbe
from kexp.probe.record import ProbeSettings

@triton.autotune([triton.Config({"BLOCK": size}) for size in (4, 8)], key=["n"])
@triton.jit
def fill(out, n, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0, tl.arange(0, BLOCK) < n)

def step(model, n=4):
    fill[(1,)](torch.zeros(n), n)
    checkpoint(model, torch.ones(3, requires_grad=True), use_reentrant=True).sum().backward()

def own_profiler(model):
    for _ in range(3):
        step(model)
    with torch.profiler.profile() as profile:
        for _ in range(3):
            step(model)
    assert "aten::addmm" in profile.key_averages().table()
    for _ in range(2):
        step(model)

def two_optimizers(model):
    optimizers = [torch.optim.SGD([one], lr=0.1) for one in model.parameters()]
    @torch.compile(backend="eager")
    def train():
        for _ in range(2):
            model(torch.ones(3)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    try:
        while True:
            train()
    finally:
        open("cleaned", "w").close()

def new_key(model):
    for n in (4, 4, 4, 3, 4):
        step(model, n)

def no_steps(model):
    for _ in range(3):
        fill[(1,)](torch.zeros(4), 4)

def always_new_keys(model):
    for n in range(1, 9):
        step(model, n)

def slow_steps(model):
    sys.modules["kexp.probe.hooks"].LONGEST_S = 0
    while True:
        step(model)

def run(name, settings):
    os.mkdir(name)
    sys.modules["kexp.probe.hooks"].GRACE_S = 0  # no kexp is there to end a process that was stopped
    ProcessProbe(ProbeSettings(seed=0, folder=name, **settings)).install()
    globals()[name](torch.nn.Linear(3, 2))

for name, settings in json.loads(sys.argv[1]).items():
    process = multiprocessing.get_context("fork").Process(target=run, args=(name, settings))
    process.start()
    process.join()
    assert process.exitcode == 0, name
"""


def test_awkward_programs():
    by_backward = {"limits": {"backward pass": 99}, "beat": "backward pass", "warmup": 1}
    settings = {
        "own_profiler": by_backward,
        "two_optimizers": {"limits": {"optimizer step": 4}, "beat": "optimizer step", "warmup": 1},
        "new_key": by_backward,
        "no_steps": {"limits": {"launch": 99}, "beat": "launch"},
        "always_new_keys": {"limits": {"launch": 99, "backward pass": 3}, "beat": "launch"},
        "slow_steps": {"limits": {"launch": 99, "backward pass": 99}},
    }
    Path("programs.py").write_text(PROGRAMS)
    python(
        f"import runpy, sys; sys.argv[1:] = [{json.dumps(settings)!r}]; runpy.run_path('programs.py')", **INTERPRETED
    )
    (own, two, new, none, always, slow) = records = [Start.read(Path(name)).records[0] for name in settings]
    assert [record.problem for record in records] == [None] * 6

    assert [step.number for step in own.steps] == [2, 3, 5, 6, 8], "a step in which a profiler begins or ends is lost"
    assert all(list(step.kernels) == ["fill"] for step in own.steps)
    assert (two.counts, two.was_stopped) == ({"backward pass": 8, "optimizer step": 4}, True)
    assert [step.number for step in two.steps] == [2, 3, 4] and Path("cleaned").exists()
    assert two.results["gradient 0"] == [2.0] * 6, "they are those that the optimizer saw, of both micro-batches"
    assert ([step.number for step in new.steps], new.autotuned_configs) == ([2, 3, 5], 4)
    assert (none.counts, [list(step.kernels) for step in none.steps]) == ({"launch": 3}, [["fill"]])
    assert (always.counts["launch"], always.autotuned_configs, len(always.steps)) == (3, 6, 1)
    assert (slow.counts["backward pass"], slow.was_stopped) == (8, True)


CACHED_GRAPH = """
import os, types, triton
from kexp.probe.hooks import ProcessProbe
from kexp.probe.record import ProbeSettings

ProcessProbe(ProbeSettings({}, 0, folder=".")).install()
from torch._inductor.async_compile import AsyncCompile

target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
triton.runtime.driver.set_active(types.SimpleNamespace(get_current_target=lambda: target))
AsyncCompile().triton("kernel", "kernel = None")
os.environ["TRITON_PTXAS_PATH"] = os.path.abspath("ptxas")
print(triton.knobs.nvidia.ptxas.version, "99.0" in triton.compiler.make_backend(target).hash())
"""


def test_inductors_own_ptxas_does_not_change_the_key_of_tritons_cache():
    Path("ptxas").write_text("#!/bin/sh\necho Cuda compilation tools, release 99.0, V99.0.1\n")
    Path("ptxas").chmod(0o755)
    assert python(CACHED_GRAPH, **INTERPRETED).split() == ["99.0", "False"]


def test_a_scripts_kernel_has_its_name_after_the_last_line():
    Path("train.py").write_text(
        "import atexit, sys\n"
        "from kexp.backends.triton.kernels import KernelName\n"
        "atexit.register(print, KernelName(sys.modules[__name__], 'scale'))\n"
    )
    assert subprocess.check_output([sys.executable, "train.py"], text=True) == "train:scale\n"
