"""The serving bench. One start of a server measures its config at every load, and if possible in the finals too."""

import asyncio
import json
import math
import sys
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import Distribution
from pathlib import Path
from statistics import median
from typing import Self

from kexp.bench.serving.fleet import Fleet
from kexp.bench.serving.load import medians
from kexp.bench.serving.requests import make_requests
from kexp.bench.serving.server import Failure
from kexp.bench.serving.server_run import Traffic
from kexp.core import secrets, stats
from kexp.core.experiment import Experiment
from kexp.core.point import Case, Config, Point
from kexp.core.protocols import CaseFacts, Description
from kexp.core.serving import MAX_RATE, digest, is_max_rate
from kexp.core.standings import FINALISTS_WITHIN, SERVING_CHALLENGERS, Standings
from kexp.core.trial import Phase, Status, Timer, Trial
from kexp.hardware.detect import driver_version

SEARCH_ROUNDS = 3  # the fewest that give an interval narrow enough to settle a large gain with no second start
LOST = 1.25  # times the best cost so far: two starts of one server have differed by 17%
ROOM_FOR_A_CONTROL = 3  # servers at once. With two, a control would double the time of the search.
DRIFT = "drift"


class ServingBench:
    """Its event loop runs only inside `collect` and `race`, which return between two measurements and never in one."""

    timer = Timer.SERVING

    def __init__(self, experiment: Experiment, folder: Path, deadline: float) -> None:
        assert experiment.serving is not None
        self._experiment, self._serving, self._deadline = experiment, experiment.serving, deadline
        self._requests = make_requests(self._serving.workload, self._serving.engine.takes_tokens, experiment.seed)
        self._waiting, self._search_deadline = list[Config](), math.inf
        self._measuring_s: list[float] = []
        self._runner = asyncio.Runner()
        self._work: asyncio.Task[None] | None = None
        self._done: deque[Trial] = deque()
        self._has_result = asyncio.Event()
        self._fleet, self._standings = Fleet(experiment, Traffic(self._requests), folder, self._regret), Standings()
        self._rounds = defaultdict[tuple[Phase, Case, Config], list[Point]](list)
        self._raced: set[Case] = set()
        self._drift = defaultdict[Case, float](lambda: 1.0)
        self._starts_at_drift: dict[Case, int] = {}
        self._search_rounds = min(experiment.method.rounds or experiment.method.max_rounds, SEARCH_ROUNDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._fleet.stop_all()
        finally:
            self._runner.close()  # which frees the GPUs' locks

    @property
    def capacity(self) -> int:
        """How many servers start at once, less any control. It is 0 once none would be measured within the search.

        It takes two starts to tell how long a start is, since the first may have filled the caches.
        """
        starts_s = self._fleet.start_times_s
        needed_s = min(self._measuring_s, default=0) + (min(starts_s) if len(starts_s) > 1 else 0)
        is_too_late = time.monotonic() + needed_s > self._search_deadline
        return 0 if is_too_late else self._serving.engine.starts_at_once - (self._control is not None)

    @property
    def description(self) -> Description:
        hardware, engine = self._experiment.hardware, self._serving.engine
        as_data = json.loads(json.dumps(engine, default=vars))
        facts = {
            "device": hardware.device_name or "CPU",
            "driver": hardware.uuid and driver_version(),
            "timing": f"a client's wall clock{self._experiment.method.sampling}",
            "server_hash": digest(
                [secrets.for_identity(as_data), self._serving.model, secrets.for_identity(vars(self._serving.check))]
            ),
            "requests_hash": digest(self._requests),
        }
        folders = list(map(str, Path(engine.venv).glob("lib/*/site-packages"))) if engine.venv else sys.path
        for installed in Distribution.discover(name=engine.name, path=folders):
            facts.setdefault("engine_version", installed.version)
        if self._serving.has_random_weights:
            facts["weights"] = "random"
        return Description(facts)

    def survey(self, case: Case) -> CaseFacts:
        return CaseFacts()

    def submit(self, config: Config, cases: Sequence[Case]) -> None:
        async def after(last: asyncio.Task[None] | None) -> None:
            await (last or asyncio.sleep(0))
            await self._search(config, cases)

        def wake(work: asyncio.Task[None]) -> None:
            if not work.cancelled():
                work.exception()  # or asyncio would print a Ctrl-C that struck inside it
            self._has_result.set()

        self._waiting.append(config)
        self._work = self._runner.get_loop().create_task(after(self._work))
        self._work.add_done_callback(wake)

    def collect(self, timeout_s: float | None) -> list[Trial]:
        async def wait() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    while not self._done and self._work and not self._work.done():
                        self._has_result.clear()
                        await self._has_result.wait()

        self._search_deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
        self._runner.run(wait())
        if not self._done and self._work and self._work.done():
            self._work.result()  # raises any bug of kexp's
        trials, self._done = list(self._done), deque()
        return trials

    def cancel(self) -> None:
        async def stop(work: asyncio.Task[None]) -> None:
            work.cancel()
            await asyncio.wait([work])

        if self._work:
            self._runner.run(stop(self._work))
        self._work, self._done, self._waiting = None, deque(), []

    def prepare(self, case: Case, configs: Sequence[Config]) -> None:
        """Starts nothing ahead, since a second server would disturb the one that is being measured."""

    def race(self, case: Case, configs: Sequence[Config], rounds: int, phase: Phase) -> list[Trial]:
        """Brings each config's rounds at this load up to `rounds`, in turns if the servers can all be up.

        If that needs a server to start, or a round is a whole search for the highest rate, the first call returns the
        search's rounds, which may be enough to decide.
        """
        self.cancel()
        method = self._experiment.method
        if method.max_rounds == 1 and not method.rounds:  # one round has no interval
            return []
        is_first, self._raced = case not in self._raced, self._raced | {case}
        searched = [self._rounds[Phase.SEARCH, case, config] for config in configs]
        lacking = [config for config in configs if len(self._rounds[phase, case, config]) < rounds]
        down = [config for config in lacking if config not in self._fleet]
        trials: list[Trial] = []
        is_whole = all(len(own) == self._search_rounds for own in searched)  # a loser moves up if the leaders fail
        wants_no_more = method.max_starts == 1 and method.max_rounds <= self._search_rounds
        if is_first and (down or is_max_rate(case) or wants_no_more) and is_whole and not method.rounds:
            trials = [self._trial(case, config, phase, own) for config, own in zip(configs, searched, strict=True)]
            if not self._needs_start(case, trials):
                return self._with_start_noise(case, trials)
        round_s = sum(medians(own)["seconds"] for own in searched if own)
        missing = rounds - min(len(self._rounds[phase, case, config]) for config in configs)
        if lacking and time.monotonic() + missing * round_s + len(down) * self._fleet.start_s > self._deadline:
            return self._with_start_noise(case, trials)  # any rounds of the search's, with the margin of one start
        if failed := self._runner.run(self._run_rounds(case, configs, rounds, phase)):
            return [failed]
        held = min(len(self._rounds[phase, case, config]) for config in configs)  # more may have been measured ahead
        trials = [self._trial(case, config, phase, self._rounds[phase, case, config][-held:]) for config in configs]
        if invalid := [trial for trial in trials if not trial.is_valid]:
            return invalid[:1]
        self._runner.run(self._measure_starts(case, trials))
        return self._with_start_noise(case, trials)

    def confirm(self, case: Case, config: Config) -> None:
        """Checks nothing more, since each server was checked before it was timed."""

    async def _search(self, config: Config, cases: Sequence[Case]) -> None:
        wanted = list(map(self._fleet.host_of, self._waiting))
        for other in self._fleet.configs:
            if other not in wanted and self._regret(other) > FINALISTS_WITHIN:
                self._fleet.stop(other)
        await self._fleet.start_together(self._waiting, keep=self._control)
        self._waiting.remove(config)
        failure = None
        for case in cases:
            if not (failure and failure.at_start):  # a server that fails at one load is started again for the next
                try:
                    lost_us = self._lost_us(config, case)
                    measured = await self._fleet.measure(config, case, Phase.SEARCH, self._search_rounds, (), lost_us)
                    await self._measure_drift(case)
                    if (drift := self._drift[case]) != 1:
                        measured = [Point(metrics | {DRIFT: drift}) for metrics in measured]
                    self._rounds[Phase.SEARCH, case, config], failure = measured, None
                    if is_max_rate(case):  # such rounds are too dear to be made again
                        self._rounds[Phase.FINAL, case, config] = list(measured)
                except Failure as error:
                    failure = error
            if failure:
                trial = failure.trial(case, config, Phase.SEARCH)
            else:
                trial = self._trial(case, config, Phase.SEARCH, measured)
            self._standings.add([trial])
            self._done.append(trial)
            self._has_result.set()
        if spent_s := sum(one["seconds"] for case in cases for one in self._rounds[Phase.SEARCH, case, config]):
            self._measuring_s.append(spent_s)

    @property
    def _control(self) -> Config | None:
        """The fastest server that is up. If there is room, it stays beside the next ones to show any drift."""
        engine = self._serving.engine
        if engine.starts_at_once < ROOM_FOR_A_CONTROL or engine.spread > 1:
            return None
        first, *others = (self._standings[case].ranking() for case in self._experiment.cases)
        sound = {trial.config for trial in first}.intersection(*({trial.config for trial in own} for own in others))
        return next((t.config for t in first if t.config in sound and self._fleet.host_of(t.config) is not None), None)

    async def _measure_drift(self, case: Case) -> None:
        """Measures the control again, once after each start of new servers.

        Starts are minutes apart, and on an H200 the same servers have been 9% slower after that time.
        """
        starts, control = len(self._fleet.start_times_s), self._control
        if self._starts_at_drift.setdefault(case, starts) != starts and control is not None:
            with suppress(Failure):  # the last drift stands
                rounds = await self._fleet.measure(control, case, Phase.PROBE, self._search_rounds)
                if (again := self._trial(case, control, Phase.PROBE, rounds)).is_valid:
                    self._drift[case] = round(again.time / self._standings[case].searched[control].time, 4)
        self._starts_at_drift[case] = starts

    def _lost_us(self, config: Config, case: Case) -> float:
        """Returns the cost beyond which one round settles a config's search. It is then no finalist either."""
        if config == self._experiment.space.default or self._experiment.method.rounds:
            return math.inf
        # The leader's slowest round, since a search for the highest rate may be unlucky in its arrivals.
        leaders = self._standings[case].ranking()[:1]
        costs = (self._cost_us(one) for leader in leaders for one in self._rounds[Phase.SEARCH, case, leader.config])
        return LOST * self._drift[case] * max(costs, default=math.inf)

    def _cost_us(self, metrics: Point) -> float:
        """Returns a round's cost, less any drift."""
        return float(self._serving.objective.cost_us(metrics) / metrics.get(DRIFT, 1))

    async def _run_rounds(self, case: Case, configs: Sequence[Config], rounds: int, phase: Phase) -> Trial | None:
        """Measures the missing rounds. Returns the trial of a config that fails, if one does."""
        while lacking := [config for config in configs if len(self._rounds[phase, case, config]) < rounds]:
            in_turns = self._fleet.can_hold(configs)
            if in_turns:  # the order is reversed in every other round, so that a drift favours none
                done = min(len(self._rounds[phase, case, config]) for config in lacking)
                config = min(lacking[:: (-1) ** done], key=lambda one: len(self._rounds[phase, case, one]))
            else:
                config = max(lacking, key=self._fleet.__contains__)
            own = self._rounds[phase, case, config]
            try:
                wanted, rivals = (1, configs) if in_turns else (rounds - len(own), ())
                own += await self._fleet.measure(config, case, phase, wanted, rivals)
            except Failure as failure:
                return failure.trial(case, config, phase)
            if not in_turns:
                await self._measure_ahead(config, rounds, phase)
        return None

    async def _measure_ahead(self, config: Config, rounds: int, phase: Phase) -> None:
        """Measures a config at the loads whose finals are to come, before its server is stopped for a rival's."""
        with suppress(Failure):  # that load's own finals will meet it again
            for case in self._experiment.cases:
                own = self._rounds[phase, case, config]
                if case not in self._raced and len(own) < rounds and self._regret(config, [case]) <= FINALISTS_WITHIN:
                    own += await self._fleet.measure(config, case, phase, rounds - len(own))

    async def _measure_starts(self, case: Case, trials: Sequence[Trial]) -> None:
        """Starts the incumbent again, for as long as a rival's lead might be only how two starts differ."""
        incumbent = trials[0].config
        rounds_s = (1 + self._search_rounds) * self._fleet.starts(incumbent, case)[-1][-1]["seconds"]
        with suppress(Failure):  # its rounds so far stand
            while (
                self._needs_start(case, trials) and time.monotonic() + self._fleet.start_s + rounds_s < self._deadline
            ):
                self._fleet.stop(incumbent)
                for load in [case, *(other for other in self._experiment.cases if other not in self._raced)]:
                    is_led = self._standings[load].ranking()[:1] != [self._standings[load].searched.get(incumbent)]
                    if load == case or (is_led and time.monotonic() + rounds_s < self._deadline):
                        await self._fleet.measure(incumbent, load, Phase.PROBE, self._search_rounds)

    def _needs_start(self, case: Case, trials: Sequence[Trial]) -> bool:
        """Whether another start may be made, and could decide the race. The first trial is the incumbent's."""
        incumbent, leader = trials[0], min(trials, key=lambda trial: trial.time)
        if leader is incumbent or len(self._fleet.starts(incumbent.config, case)) >= self._experiment.method.max_starts:
            return False
        gain = stats.paired_gain(incumbent.samples_us, leader.samples_us)
        return stats.needs_more_starts(gain, self._start_costs(case, trials), self._experiment.method.clear_gain)

    def _start_costs(self, case: Case, trials: Sequence[Trial]) -> list[list[float]]:
        """Returns, for each of these configs, the objective of each of its starts."""
        cost = self._serving.objective.cost_us
        return [[median(map(cost, own)) for own in self._fleet.starts(trial.config, case)] for trial in trials]

    def _with_start_noise(self, case: Case, trials: Sequence[Trial]) -> list[Trial]:
        """Adds to a race's trials how far their starts differed, and the margin that a gain must therefore exceed."""
        if len(trials) < 2:
            return list(trials)
        costs = self._start_costs(case, trials)
        noise = {stats.START_MARGIN: round(stats.start_bias(costs) - 1, 4)}
        if spreads := [max(own) / min(own) - 1 for own in costs if len(own) > 1]:
            noise["start_spread"] = round(max(spreads), 4)
        return [
            replace(trial, metrics=Point(trial.metrics or {}, starts=len(own), **noise))
            for trial, own in zip(trials, costs, strict=True)
        ]

    def _regret(self, config: Config, cases: Sequence[Case] = ()) -> float:
        """Returns a config's cost over the best, at the load where that is least. The incumbent's is always 0."""
        regrets = [math.inf]
        for case in cases or self._experiment.cases:
            ranking = self._standings[case].ranking()
            for rank, trial in enumerate(ranking):
                if trial.config == config == self._experiment.space.default:
                    return 0  # it is in every final
                if trial.config == config and rank <= SERVING_CHALLENGERS:
                    regrets.append(trial.time / ranking[0].time)
        return min(regrets)

    def _trial(self, case: Case, config: Config, phase: Phase, rounds: Sequence[Point]) -> Trial:
        rounds = [one for one in rounds if one.get(MAX_RATE) == 0][:1] or rounds  # a median must not hide that
        objective, metrics = (
            self._serving.objective,
            Point(medians(rounds), rounds=len(rounds), **self._fleet.checked[config]),
        )
        costs = tuple(map(self._cost_us, rounds))
        samples, unmet = () if phase is Phase.SEARCH else costs, objective.unmet(metrics)
        return Trial(
            case, config, Status.OK, median(costs), phase=phase, samples_us=samples, metrics=metrics, unmet=unmet
        )
