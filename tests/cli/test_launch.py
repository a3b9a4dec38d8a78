"""`kexp launch`. It loads the kernel into its own process, so each launch here is a real command."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import COMMAND, ON_CPU, QUIET, environment, kexp

WATCHED = """
import json, os, torch
KEXP = {"cases": {"n": [4, 8]}, "space": {"knobs": {"B": [1, 2]}, "default": {"B": 1}}}

def inputs(n):
    return torch.empty(n).uniform_()

def reference(x):
    return 2 * x

def build(B):
    return f"built for {B}"

def run(x, B, built):
    out = torch.empty_like(x)
    own_bytes = [one.untyped_storage().nbytes() for one in (x, out)]
    guards = len(torch.overrides._get_current_function_mode_stack())
    uncached = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING")
    print(json.dumps([os.getppid(), len(x), B, built, own_bytes, guards, uncached]))
    if len(x) == 8:
        raise ValueError("no good")
    return torch.add(x, x, out=out) if B == 2 else x
"""
# The read past the end is never stored, so the result is right and only a sanitizer can see it.
PLANTED = """
import torch, triton, triton.language as tl
KEXP = {"cases": {"n": [1000]}, "space": {"knobs": {"PAST": [0]}, "default": {"PAST": 0}}}

@triton.jit
def double_kernel(x, out, n, past):
    places = tl.arange(0, 1024)
    values = tl.load(x + places, places < n + past, other=0.0)
    tl.store(out + places, 2 * values, places < n)

def inputs(device, n):
    return torch.randn(n, device=device).abs()

def reference(x):
    return 2 * x

def run(x, PAST):
    out = torch.empty_like(x)
    double_kernel[1,](x, out, len(x), PAST)
    return out
"""
PLANTED_CU = """
extern "C" __global__ void double_kernel(const volatile float* x, float* out, int n, int past) {
    int place = threadIdx.x;
    float value = place < n + past ? x[place] : 0.0f;
    if (place < n) out[place] = 2 * value;
}
"""
PLANTED_BUILD = """
import kexp, pathlib

def build(capability):
    return kexp.compile_cuda(pathlib.Path(__file__).with_name("planted.cu"), "double_kernel", capability)

def run(x, PAST, built):
    out = torch.empty_like(x)
    built.launch((1,), (1024,), x, out, len(x), PAST)
    return out
"""


def test_one_unguarded_call_in_this_very_process(cli):
    Path("own.py").write_text(WATCHED)
    cli("run", "own.py", *ON_CPU, expect=1)
    Path("own.py").write_text("the run's own copy is launched")

    done = kexp("launch", "outputs", "n=4")
    assert "Launching the winner B=2 at n=4" in done.stderr
    assert json.loads(done.stdout) == [os.getpid(), 4, 2, "built for 2", [16, 16], 0, "1"]

    done = kexp("launch", "outputs/own", "B=3", expect=1)  # the case with no winner comes first
    assert json.loads(done.stdout)[1:4] == [8, 3, "built for 3"]
    assert "ValueError: no good" in done.stderr

    assert "has no case with n=5. It has n=4; n=8." in cli("launch", "outputs", "n=5", expect=2).stderr
    assert "Known: B, n." in cli("launch", "outputs", "rows=5", expect=2).stderr


def under(tool, *words, values=()):
    if not (program := shutil.which(tool) or shutil.which(tool, path="/usr/local/cuda/bin")):
        pytest.skip(f"needs {tool}")
    command = [program, *words, *COMMAND, "launch", "outputs/planted", *values]
    done = subprocess.run(command, capture_output=True, text=True, env=environment())
    if "Device not supported" in done.stdout or "ERR_NVGPUCTRPERM" in done.stdout or "LibraryNotLoaded" in done.stdout:
        pytest.skip(f"this host does not let {tool} use the GPU")
    return done


@pytest.fixture(params=["triton", "cuda"])
def planted(request, cli):
    code = PLANTED
    if request.param == "cuda":
        pytest.importorskip("cuda.core")
        Path("planted.cu").write_text(PLANTED_CU)
        code += PLANTED_BUILD
    Path("planted.py").write_text(code)
    cli("run", "planted.py", QUIET)


@pytest.mark.gpu
def test_the_sanitizer_finds_a_read_just_past_the_end(planted):
    words = ("compute-sanitizer", "--padding", "1024", "--report-api-errors", "no", "--error-exitcode", "1")
    clean, faulty = under(*words), under(*words, values=["PAST=8"])
    assert clean.returncode == 0 and "ERROR SUMMARY: 0 errors" in clean.stdout, clean.stdout + clean.stderr
    assert faulty.returncode and "Invalid __global__ read" in faulty.stdout, faulty.stdout + faulty.stderr
    assert "double_kernel" in faulty.stdout


@pytest.mark.gpu
def test_ncu_profiles_only_the_winners_kernel(planted):
    done = under("ncu", "--profile-from-start", "off", "--clock-control", "none", "--metrics", "gpu__time_duration.sum")
    assert re.findall(r'==PROF== Profiling "(.*?)"', done.stdout) == ["double_kernel"], done.stdout + done.stderr
