"""The compile traffic, which only a GPU job uses, with stand-ins for Triton at both ends."""

import asyncio
import faulthandler
import os
import time
from pathlib import Path
from unittest.mock import patch

import pytest

from kexp.backends.protocol import Build
from kexp.bench.kernel import child, scheduler
from kexp.bench.kernel.faults import Fault, Stage
from kexp.core.experiment import Experiment, Hardware, Kernel, Method
from kexp.core.point import Point
from kexp.core.space import Space
from kexp.core.trial import Phase, Status, Trial

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

CASES = (Point(n=1), Point(n=2))


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    """A stage lasts only as long as `take` says, so no time limit is reached by accident."""
    monkeypatch.setattr(child, "monotonic", lambda: 0.0)


def take(seconds, reporter, stage, config=None):
    """Enters a stage of the child's as if it had begun so long ago."""
    with patch.object(child, "monotonic", lambda: -seconds):
        reporter.enter(stage, config)


class Worker:
    def __init__(self, experiment, reporter):
        faulthandler.disable()
        self.reporter = reporter

    def is_loaded_for(self, kernel):
        return True

    def begin(self, experiment, log):
        pass

    def prepare(self, case):
        pass

    def discover(self, config, cases):
        self.reporter.enter(Stage.RUN, config)
        if config["mode"] == "faults_on_garbage":
            os.abort()
        own = Build("fake", config["mode"], config["mode"].encode())
        return {case: [Build("fake", "common", b"common"), *([own] if case["n"] == 2 else [])] for case in cases}

    def measure(self, config, cases):
        for case in cases:
            self.reporter.emit(Trial(case, config, Status.OK, 1.0))

    def race(self, case, configs, rounds, phase):
        return sorted(Path("compiled").read_text().split())


class Compiler:
    def __init__(self, kernel, reporter):
        faulthandler.disable()
        self.reporter = reporter

    def wake(self):
        pass

    def build(self, build):
        recipe = build.recipe
        self.reporter.enter(Stage.COMPILE)
        with Path("compiled").open("ab") as log:
            log.write(recipe + b"\n")
        if recipe == b"dies":
            os.abort()
        if recipe == b"hangs":
            while not Path("time is up").exists():
                time.sleep(0.01)
            take(600, self.reporter, Stage.COMPILE)
            time.sleep(600)
        if recipe == b"raises":
            raise RuntimeError("PassManager::run failed\npages of IR")


def test_a_compilers_failure_costs_only_the_cases_that_need_that_kernel(monkeypatch):
    monkeypatch.setattr(scheduler, "Worker", Worker)
    monkeypatch.setattr("kexp.bench.kernel.scheduler.Compiler", Compiler)
    experiment = Experiment(Hardware("gpu"), Kernel("k", "k"), Space(), CASES, method=Method(compile_s=2))
    deserved = {"dies": "compile_error", "hangs": "timeout", "raises": "compile_error", "faults_on_garbage": "ok"}
    deserved["good"], trials = "ok", []

    def record(trial):
        trials.append(trial)
        if len(trials) == 8:  # the others do not wait for the one that hangs
            Path("time is up").touch()

    async def job():
        traffic = scheduler.Scheduler(experiment, 2)
        try:
            await traffic.pool.wake()
            await asyncio.gather(*(traffic.try_config(Point(mode=mode), CASES, record) for mode in deserved))
        finally:
            traffic.close()

    asyncio.run(job())
    assert len(trials) == 10
    assert all(trial.ok for trial in trials if trial.case["n"] == 1)
    assert {trial.config["mode"]: trial.status for trial in trials if trial.case["n"] == 2} == deserved
    assert Path("compiled").read_text().split().count("common") == 1


def test_the_pool_compiles_for_a_size_between_the_keys(monkeypatch):
    monkeypatch.setattr(scheduler, "Worker", Worker)
    monkeypatch.setattr("kexp.bench.kernel.scheduler.Compiler", Compiler)

    async def compiled_before_the_race():
        traffic = scheduler.Scheduler(Experiment(Hardware("gpu"), Kernel("k", "k"), Space(), CASES), 2)
        try:
            return await traffic.race(CASES[1], [Point(mode="a"), Point(mode="b")], 1, Phase.PROBE)
        finally:
            traffic.close()

    assert asyncio.run(compiled_before_the_race()) == ["a", "b", "common"]


@pytest.mark.parametrize(("compile_s", "builds"), [(2, 1), (3, 2)])
def test_builds_that_were_queued_ahead_serve_the_next_job_if_it_has_their_time_limit(monkeypatch, compile_s, builds):
    monkeypatch.setattr(scheduler, "Worker", Worker)
    monkeypatch.setattr("kexp.bench.kernel.scheduler.Compiler", Compiler)
    trials = []

    def with_limit(seconds):
        method = Method(compile_s=seconds)
        return scheduler.Scheduler(Experiment(Hardware("gpu"), Kernel("k", "k"), Space(), CASES, method=method), 2)

    async def two_jobs():
        first, second = with_limit(2), with_limit(compile_s)
        await first.queue_builds({Point(mode="hangs"): CASES})
        while not (Path("compiled").exists() and "hangs" in Path("compiled").read_text()):
            await asyncio.sleep(0.01)
        await second.take_over(first, Path("log"))
        Path("time is up").touch()
        try:
            await second.try_config(Point(mode="hangs"), CASES, trials.append)
        finally:
            second.close()

    asyncio.run(two_jobs())
    assert [trial.time_limit[1] for trial in trials if not trial.ok] == [compile_s]
    assert Path("compiled").read_text().split().count("hangs") == builds


def test_a_job_that_runs_out_of_time_frees_its_core_for_the_builds_of_later_jobs(monkeypatch):
    monkeypatch.setattr(scheduler, "Worker", Worker)
    monkeypatch.setattr("kexp.bench.kernel.scheduler.Compiler", Compiler)

    async def job(target, last):
        kernel = Kernel("k", "k", target=target, is_capture=True)
        traffic = scheduler.Scheduler(Experiment(Hardware("gpu"), kernel, Space(), CASES), 1)
        if last:
            await traffic.take_over(last, Path("log"))
        return traffic

    async def compiled(name):
        while not (Path("compiled").exists() and name in Path("compiled").read_text()):
            await asyncio.sleep(0.01)

    async def suite():
        traffic = await job("first", None)
        try:
            await traffic.queue_builds({Point(mode="hangs"): CASES})
            await compiled("hangs")
            await traffic.queue_builds({Point(mode="unwanted"): CASES})
            traffic = await job("second", traffic)
            await traffic.queue_builds({Point(mode="wanted"): CASES})
            traffic = await job("first", traffic)
            await traffic.pool.stop()
            await asyncio.wait_for(compiled("wanted"), 60)
        finally:
            await traffic.pool.clear()
            traffic.close()

    asyncio.run(suite())
    assert Path("compiled").read_text().split() == ["common", "hangs", "wanted"]


def one_after_another(modes, warn=pytest.fail):
    """The statuses of these configs' trials."""
    trials = []

    async def job():
        traffic = scheduler.Scheduler(Experiment(Hardware("gpu"), Kernel("k", "k"), Space(), CASES), 1, warn)
        try:
            for mode in modes:
                await traffic.try_config(Point(mode=mode), CASES, trials.append)
        finally:
            traffic.close()

    asyncio.run(job())
    return [trial.status for trial in trials]


class KeepsGarbage(Worker):
    spoilt = False

    def discover(self, config, cases):
        self.spoilt = True
        return {}

    def measure(self, config, cases):
        self.reporter.enter(Stage.RUN, config)
        if self.spoilt:
            raise Fault(Status.WRONG, "garbage")
        super().measure(config, cases)


def test_a_kernel_that_discovery_spoils_is_tuned_without_it(monkeypatch):
    monkeypatch.setattr(scheduler, "Worker", KeepsGarbage)
    warnings = []
    assert one_after_another("ab", warnings.append) == ["ok"] * 4
    assert len(warnings) == 1


class StartsSlowly(Worker):
    def __init__(self, experiment, reporter):
        super().__init__(experiment, reporter)
        time.sleep(1)

    def discover(self, config, cases):
        self.reporter.enter(Stage.DISCOVERY, config)
        if config["mode"] == "hangs":
            take(2.5, self.reporter, Stage.DISCOVERY, config)
            time.sleep(60)
            Path("waited_out").touch()
        return {}


def test_a_workers_slow_start_buys_a_hanging_discovery_no_time(monkeypatch):
    monkeypatch.setattr(scheduler, "Worker", StartsSlowly)
    assert one_after_another(["good", "hangs"]) == ["ok"] * 4, "only a trial can blame a config"
    assert not Path("waited_out").exists()


class CompilesInRun(Worker):
    def discover(self, config, cases):
        take(2 * scheduler.SLOW_DISCOVERY_S, self.reporter, Stage.DISCOVERY, config)
        with Path("calls").open("a") as calls:
            calls.write(f"discover-{config['mode']} ")
        return {}

    def measure(self, config, cases):
        with Path("calls").open("a") as calls:
            calls.write(f"time-{config['mode']} ")
        super().measure(config, cases)


def test_a_kernel_that_compiles_inside_run_has_its_incumbent_timed_first_and_gets_a_hint(monkeypatch):
    monkeypatch.setattr(scheduler, "Worker", CompilesInRun)
    warnings = []

    async def job():
        traffic = scheduler.Scheduler(Experiment(Hardware("gpu"), Kernel("k", "k"), Space(), CASES), 1, warnings.append)
        try:
            await asyncio.gather(*(traffic.try_config(Point(mode=mode), CASES, lambda _: None) for mode in "abcd"))
        finally:
            traffic.close()

    asyncio.run(job())
    assert Path("calls").read_text().split() == ["discover-a", "time-a", "discover-b", "time-b", "time-c", "time-d"]
    assert len(warnings) == 1 and "build(**config)" in warnings[0]
