"""`cases.rate=max` and the energy counter. The servers are simulated queues, in which no time passes."""

import asyncio
import heapq
import selectors
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path
from statistics import fmean, geometric_mean
from types import SimpleNamespace

import pynvml
import pytest
from helpers import QUIET, table, trials, write_yaml

from kexp.bench.serving import fleet, load
from kexp.bench.serving.client import Client
from kexp.bench.serving.load import LoadGenerator, LoadResult, Reply, round_metrics
from kexp.bench.serving.max_rate import LOWEST, STEP, find_max_rate
from kexp.bench.serving.requests import Request, arrivals
from kexp.bench.serving.server_run import ServerRun
from kexp.core.constraints import Constraint
from kexp.core.files import read_json
from kexp.core.point import Point
from kexp.core.serving import MAX_RATE, Objective
from kexp.core.stats import paired_gain
from kexp.hardware.gpu import Gpu
from kexp.report.plots import job_plots
from kexp.results.run import Run

REQUEST, REAL_SEND = Request([1], 5), LoadGenerator.send


def queue(requests, schedule, slots, service_s):
    """Serves in order of arrival, so many at a time. Its capacity is `slots / service_s`."""
    free, replies = [0.0] * slots, []
    for request, arrival in zip(requests, schedule or [0.0] * len(requests), strict=True):
        began = max(arrival, free[0])
        heapq.heapreplace(free, began + service_s)
        times = [began - arrival + service_s * (n + 1) / request.output_len for n in range(request.output_len)]
        replies.append(Reply(request, "", times, request.output_len, 1, None, arrival))
    return LoadResult(replies, max(free), False)


def measure(samples, rate, seed, *server):
    schedule = arrivals([REQUEST] * samples, rate, None, seed)
    outcome = queue([REQUEST] * samples, schedule, *server)
    return round_metrics(outcome, schedule, [{"host_gib": 0, "gpu_gib": []}], 0, 0)


def searches(seeds, limits, *server, samples=128):
    """Returns the rate that each search found, and the points that it measured."""
    objective, burst = Objective(MAX_RATE, tuple(map(Constraint, limits))), measure(samples, None, 0, *server)
    rates, points = [], []
    for seed in seeds:

        async def send(rate, least, seed=seed):
            return measure(max(samples, least), rate, seed, *server)

        best, tried = asyncio.run(find_max_rate(send, objective, burst, rates))
        rates.append(best[MAX_RATE])
        points.append(tried)
    return rates, points


@pytest.mark.parametrize(("slots", "service_s"), [(1, 0.1), (8, 2), (512, 2)])
def test_a_loose_limit_gives_the_capacity_even_if_the_workload_could_not_fill_the_server(slots, service_s):
    rates, points = searches(range(8), ["ttft_p99_ms < 1e9"], slots, service_s)
    assert geometric_mean(rates) == pytest.approx(slots / service_s, rel=0.06)
    assert len(points[0]) <= 9 and fmean(map(len, points[1:])) <= 4


def test_a_tight_limit_gives_the_rate_of_queueing_theory():
    # With one slot and a fixed service time S, the mean wait is S * load / (2 * (1 - load)): S / 2 at half load.
    rates, points = searches(range(24), ["latency_mean_ms < 150", "tokens_per_s > 1e9"], 1, 0.1, samples=1000)
    assert geometric_mean(rates) == pytest.approx(5 / STEP**0.5, rel=0.04)  # half a step under it
    for rate, tried in zip(rates, points, strict=True):
        assert rate == max(point["rate"] for point in tried if point["latency_mean_ms"] < 150)
        assert min(point["rate"] for point in tried if not point["passed"]) == pytest.approx(STEP * rate, rel=0.002)


def test_a_rate_that_the_server_has_served_before_is_sustained_however_its_arrivals_bunch():
    async def send(rate, _):
        return Point(requests_per_s=0.8 * min(rate, 25), kept_up_share=0.9)

    burst = Point(requests_per_s=17, latency_mean_ms=1500, ttft_mean_ms=500)
    rates = [
        asyncio.run(find_max_rate(send, Objective(MAX_RATE), burst, [16], seen))[0][MAX_RATE] for seen in ([], [20])
    ]
    assert 17 / STEP < rates[0] <= 17 and 20 / STEP < rates[1] <= 20


def test_a_limit_that_no_rate_meets_ends_the_search():
    rates, (tried,) = searches([0], ["ttft_p99_ms < 1"], 1, 0.1)
    assert rates == [0] and len(tried) <= 10 and tried[-1]["rate"] > 10 * LOWEST / 1.5


@pytest.mark.parametrize("gain", [1.02, 1.3])
def test_the_interval_holds_the_true_gain(gain):
    """A server that is faster in every way, under a limit that is as much tighter, has exactly that gain."""
    held = 0
    for race in range(30):
        seeds = range(4 * race, 4 * race + 4)
        old, _ = searches(seeds, ["ttft_p99_ms < 600"], 4, 0.5, samples=64)
        new, _ = searches(seeds, [f"ttft_p99_ms < 600 / {gain}"], 4, 0.5 / gain, samples=64)
        found = paired_gain(new, old)
        held += found.low <= gain <= found.high
    assert held >= 28


@pytest.fixture
def sweep(cli, monkeypatch):
    """The knob is the milliseconds that a request takes in one of four slots."""
    sent = []

    async def start(self):
        self._server = SimpleNamespace(log=str, exit_description=str, host_bytes=int, stop=str, explain=lambda one: one)
        self.client.service_s = self._config["ms"] / 1e3
        self._report(starts=1)

    async def send(self, requests, _, schedule):
        sent.append(schedule)
        return queue(requests, schedule, 4, self.client.service_s)

    monkeypatch.setattr(ServerRun, "start", start)
    monkeypatch.setattr(LoadGenerator, "send", send)
    path = write_yaml(
        "sweep.yaml",
        engine={"name": "given", "command": ["{python}"], "knobs": {"ms": {"flag": "--ms"}}},
        workload={"samples": 64, "input_len": 4, "output_len": 5},
        space={"knobs": {"ms": [400, 200, 4000]}},
        cases={"rate": "max"},
        objective={"limits": ["ttft_p99_ms < 500"]},
        strategy="grid",
        hardware="cpu",
        out="run",
    )
    return SimpleNamespace(run=lambda *words, **options: cli("run", path, *words, **options), sent=sent)


def test_configs_are_ranked_and_raced_by_their_highest_rate_and_the_run_resumes(sweep):
    said = sweep.run(QUIET).stdout
    found = {trial["config"]["ms"]: trial for trial in trials("run")}
    assert 6 < found[400]["metrics"][MAX_RATE] < 10.5 and 14 < found[200]["metrics"][MAX_RATE] < 21
    assert found[4000]["metrics"][MAX_RATE] == 0 and "breaks ttft_p99_ms < 500" in said
    assert "joules_per_token" not in found[200]["metrics"]
    assert table("run")["entries"][0]["config"] == {"ms": 200} and "The finals at rate=max were clear" in said
    drawn = job_plots(Run.read(Path("run")))["pareto"].args[-1]
    assert len(drawn) == sum(map(bool, sweep.sent)) and {point.is_within_limits for point in drawn} == {True, False}
    sweep.sent.clear()
    sweep.run(QUIET)
    assert not sweep.sent and table("run")["entries"][0]["config"] == {"ms": 200}
    sweep.run(QUIET, "objective.limits=[max(ttft_p50_ms, 0) < 1, 'tpot_p99_ms < 2', tpot_p50_ms<3]", expect=1)
    assert Run.read(Path("run")).provenance["limited"] == ("tpot_p50_ms", "tpot_p99_ms", "ttft_p50_ms")


def test_one_round_ranks_the_configs_with_no_finals(sweep):
    sweep.run(QUIET, "timing.max_rounds=1")
    assert {(trial["phase"], trial["metrics"]["rounds"]) for trial in trials("run")} == {("search", 1)}
    assert table("run")["entries"][0]["config"] == {"ms": 200}


def test_finals_that_the_searchs_rounds_do_not_decide_add_to_them(sweep):
    said = sweep.run(QUIET, "space.knobs.ms=[400,390]", "timing.max_rounds=5", "timing.max_starts=1").stdout
    assert {len(trial["samples_us"]) for trial in trials("run", "final")} == {5}
    records = [read_json(path) for path in Path("run/servers").glob("*/report.json")]
    assert [len(record["measurements"]) for record in records] == [5, 5]
    assert "5 rounds, 3 of them from the search" in said


def test_rounds_that_were_measured_ahead_for_another_load_are_kept(sweep, monkeypatch):
    monkeypatch.setattr(fleet.Fleet, "_has_room", lambda *_: False)
    limits = ("timing.max_rounds=5", "timing.max_starts=1")
    sweep.run(QUIET, "space.knobs.ms=[400,390]", "cases.concurrency=[32,64]", *limits)
    records = [read_json(path) for path in Path("run/servers").glob("*/report.json")]
    assert [len(record["measurements"]) for record in records] == [2 * 5] * 2
    assert {len(trial["samples_us"]) for trial in trials("run", "final")} == {5}


def test_another_objective_is_refused(sweep):
    assert "left out with cases.rate=max" in sweep.run("objective.metric=ttft_p50_ms", expect=2).stderr


def test_joules_come_from_the_counters_of_the_servers_gpus(sweep, monkeypatch):
    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    gpus, counter = [Gpu(index, f"GPU-{index}", None, "", 90, 0, 0) for index in range(2)], count(step=80_000)
    monkeypatch.setattr(fleet, "visible_gpus", lambda: gpus)
    monkeypatch.setattr(fleet, "gpu_count", lambda *_: 2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", int)
    for name in ("Init", "Shutdown", "DeviceGetHandleByUUID"):
        monkeypatch.setattr(pynvml, f"nvml{name}", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", lambda _: next(counter))
    words = (QUIET, "cases.rate=2", "objective.metric=joules_per_token", "budget.configs=1", "fresh=true")
    assert "joules_per_token" in sweep.run(*words).stdout
    assert trials("run")[0]["metrics"]["joules_per_token"] == 2 * 160 / (64 * 5)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", unsupported)
    sweep.run(*words, expect=1)
    assert "no GPU's energy counter has moved" in trials("run")[0]["error"]


class SimulatedLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock jumps to the next timer, and otherwise stands still."""

    def __init__(self):
        self.now, selector = 1.0, selectors.DefaultSelector()
        selector.select = self.jump
        super().__init__(selector)

    def jump(self, seconds):
        self.now += seconds
        return []

    def time(self):
        return self.now


def test_the_load_generators_own_arrivals_and_timestamps_hold_a_server_to_its_capacity(sweep, monkeypatch):
    loop, slots = SimulatedLoop(), asyncio.Semaphore(4)

    async def stream():
        async with slots:
            for _ in range(5):
                await asyncio.sleep(0.08)
                yield b'data: {"choices": [{"text": "a"}], "usage": {"completion_tokens": 5}}\n'

    answer = SimpleNamespace(content=SimpleNamespace(iter_any=stream))
    monkeypatch.setattr(Client, "request", lambda *_: nullcontext(answer))
    monkeypatch.setattr(LoadGenerator, "send", REAL_SEND)
    monkeypatch.setattr(load, "time", SimpleNamespace(perf_counter=loop.time, monotonic=loop.time, thread_time=float))
    monkeypatch.setattr(asyncio, "Runner", partial(asyncio.Runner, loop_factory=lambda: loop))
    sweep.run(QUIET, "space.knobs.ms=[400]", "timing.rounds=1", "objective.limits=['ttft_p99_ms < 5000']")
    metrics = trials("run")[0]["metrics"]
    assert metrics[MAX_RATE] == pytest.approx(4 / 0.4, rel=0.1) and metrics["tpot_mean_ms"] == 80
