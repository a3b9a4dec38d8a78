"""The breakdown, the budget and the race of a program, on traces that the tests write."""

import math
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

from kexp.probe.record import Beat, ProbeRecord, ProbeSettings, TracedStep
from kexp.probe.tracing import KernelSpan, split_steps
from kexp.report.text import for_terminal
from kexp.tuning.program import report
from kexp.tuning.program.agreement import printed
from kexp.tuning.program.breakdown import Breakdown, Work
from kexp.tuning.program.kernels import LEAST_S, TYPICAL_USE, divide, worthy
from kexp.tuning.program.race import BUSY, WALL, Advice, ProgramRace
from kexp.tuning.program.starts import Start

MARK = "at::cuda::(anonymous namespace)::spin_kernel(long)"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def test_a_trace_is_cut_at_its_marks_and_hidden_communication_does_not_count():
    spans = [(0, 9, "warm"), (10, 11, MARK), (12, 50, ALL_REDUCE), (20, 40, "a"), (30, 45, "b"), (60, 61, MARK)]
    spans = [KernelSpan(*span) for span in (*spans, (70, 80, "a"), (90, 91, MARK), (95, 99, "late"))]
    assert split_steps(spans, [2, 3, 4, 5]) == [
        TracedStep(4, 50, {"a": 20, "b": 5, ALL_REDUCE: 13}),
        TracedStep(5, 30, {"a": 10}),
    ]
    assert split_steps(spans, [4, 5]) == [], "the program has launched a mark of its own"


@pytest.mark.parametrize(
    ("name", "work"),
    [
        ("matmul_kernel", Work.TRITON),
        ("matmul_kernel_0", Work.TRITON),
        ("triton_scan", Work.TRITON),
        ("triton_poi_fused_add_mul_3", Work.INDUCTOR),
        ("triton_tem_fused_mm_0", Work.INDUCTOR),
        ("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", Work.GEMM),
        ("sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64", Work.GEMM),
        ("void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_64x64_16x6_nt_align4>(Params)", Work.GEMM),
        ("void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128, cutlass::bfloat16_t>>", Work.OTHER),
        ("void at::native::vectorized_elementwise_kernel<4>", Work.OTHER),
        ("Memcpy HtoD (Pageable -> Device)", Work.OTHER),
        (ALL_REDUCE, Work.COMMUNICATION),
    ],
)
def test_kinds_of_kernel(name, work):
    found = Breakdown(TracedStep(1, 10, {name: 7}), {"matmul_kernel", "triton_scan"})
    assert found.times_us == dict.fromkeys(Work, 0) | {work: 7, Work.IDLE: 3}


def test_the_budget_follows_the_shares():
    shares = {"small": 0.021, "large": 0.6, "medium": 0.3, "negligible": 0.01, "unused": 0}
    assert worthy(shares) == ["large", "medium", "small"]
    assert list(divide(shares, 45 * TYPICAL_USE).items()) == [("large", 30), ("medium", 15)]
    assert divide(shares, 2 * LEAST_S * TYPICAL_USE) == {"large": 2 * LEAST_S}
    assert list(divide(shares, 1000)) == worthy(shares) and divide(shares, -10) == {}


def start(name, triton_us, idle_us=0, steps=20, gradient=(1.0, 2.0), output=""):
    """Each step has its own size, which is the same in every start, and a little noise."""
    noise, traced = random.Random(name), []
    for number in range(steps):
        size = (1 + number % 3 / 4) * noise.uniform(0.999, 1.001)
        kernels = {"scan": triton_us * size, "nvjet": 600 * size}
        traced.append(TracedStep(number, sum(kernels.values()) + idle_us, kernels))
    Path(name).mkdir()
    Path(name, "output.log").write_text(output)
    results = {"losses": [3.0, 2.0], "gradient 0": list(gradient)}
    return Start(Path(name), 10, [ProbeRecord("0", steps=traced, results=results)])


def race(pinned, first=None, second=None):
    unpinned = [start(f"unpinned_{n}", **{"triton_us": 400, **(own or {})}) for n, own in enumerate((first, second))]
    return ProgramRace({"scan"}, unpinned, [start("pinned_1", **{"triton_us": 400, **pinned})])


def said(race):
    request = SimpleNamespace(to=Path("tuned"), line=SimpleNamespace(variables={"A": "b c"}, argv=["python", "x.py"]))
    probe = ProbeSettings({}, 0, Beat.OPTIMIZER)
    blocks = [*report.where_time_goes(race, probe), *report.race(race), *report.verdict(race, request, Path())]
    return for_terminal(blocks)


def test_a_faster_pin():
    won = race({"triton_us": 300})
    gain = won.gain(WALL)
    assert gain.ratio == pytest.approx(1000 / 900, abs=0.001) and 1.09 < gain.low < gain.high < 1.13
    assert won.advice is Advice.FASTER and not won.wants_more_starts(has_time=True)
    assert "Triton's 40.0%, so it could gain at most 1.67x" in said(won)
    assert said(won).endswith("A='b c' kexp pin tuned -- python x.py")


@pytest.mark.parametrize(
    ("sides", "advice"),
    [
        ([{}], Advice.NO_GAIN),
        ([{"triton_us": 450}], Advice.SLOWER),
        ([{"triton_us": 300, "idle_us": 500}], Advice.SLOWER),
        ([{"triton_us": 300, "idle_us": 900}, {"idle_us": 800}, {"idle_us": 1000}], Advice.LESS_GPU_TIME),
        ([{"gradient": (1.0, 2.01)}], Advice.NO_GAIN),
        ([{"triton_us": 300, "gradient": (1.0, 2.5)}], Advice.CHANGES_RESULTS),
        ([{"gradient": (1.0, math.nan)}], Advice.CHANGES_RESULTS),
        ([{"gradient": (1.0, 2.5)}, {}, {"gradient": (1.0, 1.5)}], Advice.NO_GAIN),
        ([{"output": "sum 32"}, {"output": "sum 500"}, {"output": "sum 500"}], Advice.PRINTS_OTHERWISE),
    ],
)
def test_advice(sides, advice):
    raced = race(*sides)
    assert raced.advice is advice
    is_recommended = advice in (Advice.NO_GAIN, Advice.LESS_GPU_TIME)
    assert ("To run it pinned" in said(raced), "not recommended" not in said(raced)) == (is_recommended,) * 2


def test_results_that_are_all_nan_are_said_to_prove_nothing():
    text = " ".join(said(race(*[{"gradient": (math.nan, math.inf)}] * 3)).split())
    assert "each gradient of the first step is NaN or infinite" in text and "each loss" not in text


def test_starts_that_differ_widen_the_interval_and_call_for_more():
    unsure = race({"triton_us": 350}, {"triton_us": 390}, {"triton_us": 410})
    assert unsure.gain(BUSY).low < 1 < unsure.gain(BUSY).ratio
    assert unsure.wants_more_starts(has_time=True) and not unsure.wants_more_starts(has_time=False)


def test_with_too_few_steps_the_starts_are_the_samples():
    short = race({"triton_us": 300, "steps": 1}, {"steps": 1}, {"steps": 1})
    assert short.gain(WALL) is None and short.wants_more_starts(has_time=False)
    short.pinned += [start("pinned_2", 300, steps=1), start("pinned_3", 300, steps=1)]
    short.unpinned.append(start("unpinned_3", 400, steps=1))
    assert short.advice is Advice.FASTER
    short.has_steps = False
    assert short.advice is Advice.LESS_GPU_TIME and "| A step" not in said(short)


def test_a_step_that_stalls_is_left_out():
    steps = [TracedStep(number, wall_us, {}) for number, wall_us in enumerate([10, 11, 900, 10])]
    assert list(Start(Path(), 0, [ProbeRecord(steps=steps)]).steps) == [0, 1, 3]


def test_printed_numbers():
    def log(pid, first, second, loss, ms):
        return f"[{pid}] rank {first} loss {loss}\n[{pid}] rank {second} loss {loss}\nstep time: {ms}, {ms} tokens/s\n"

    today = log(11, 0, 1, 2.5, 40), log(12, 1, 0, 2.5, 40)
    assert printed(*today, log(13, 1, 0, 2.51, 30)) == (4, [])
    assert printed(*["STAGE:2026-01-01 ActivityProfilerController.cpp:314] Completed Stage"] * 3) == (0, [])
    assert ("[11] rank 0 loss 2.5", "[13] rank 0 loss nan") in printed(*today, log(13, 0, 1, "nan", 40)).changed
