"""The one loop: ask, measure, record, tell. Then the finals, and the sizes between the keys."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from kexp.core.errors import KexpError
from kexp.core.journal import Journal
from kexp.core.manifest import Ending, Gaps, Row
from kexp.core.point import Case, Config
from kexp.core.protocols import Bench, ReportProgress, SearchStrategy
from kexp.core.standings import Standings
from kexp.core.trial import Phase, Status, TimeLimit, Timer, Trial
from kexp.search.finals import Races
from kexp.search.plan import Plan
from kexp.search.pruner import Pruner
from kexp.search.strategies import Listed

GIVE_UP_AFTER = 12  # configs in a row that failed alike, with none working before them
SEARCH_SHARE = 0.75  # of a time budget; the rest is for the finals
IDLE_S, POLL_S = 0.1, 0.02  # after so long with no trial, the GPU is taken to be waiting for a compiler

logger = logging.getLogger(__name__)


class Tuned(NamedTuple):
    rows: list[Row]
    """The table's rows, with any that were added."""
    gaps: Gaps | None


@dataclass
class Runner:
    """Runs the search. The budget counts compile-time configs, and the run-time knobs are swept for each."""

    plan: Plan
    bench: Bench
    strategy: SearchStrategy
    journal: Journal
    deadline: float = math.inf
    """When the run must end, on the monotonic clock."""
    progress: ReportProgress = lambda *_: None
    on_finals: Callable[[], None] = lambda: None
    """It is called when the given cases are decided, if sizes between them are still to be timed."""

    def __post_init__(self) -> None:
        self._problem = self.plan.problem
        self._standings = Standings(filter(self._still_counts, self.journal.trials))
        self._pruner = Pruner(self.plan, self.strategy)
        self._tried: dict[Config, list[Trial]] = {}
        self._pending: dict[Config, int] = {}  # trials still to come, for each config under way
        self._known: set[Config] = set()  # to the strategy: told, or pending
        self._failures: list[Trial] = []
        self._any_ok = any(trial.ok for trial in self.journal.trials)
        self._budget = self.plan.budget
        self.ending: Ending | None = None
        """Why a guided search stopped."""

    def run(self) -> Tuned:
        races = Races(self.plan, self.bench, self._standings, self._record, self.deadline, self.progress)
        if self.bench.timer is Timer.REPLAY and self.journal.trials and not isinstance(self.strategy, Listed):
            self._resume_replay()
        else:
            self._search(races.begin_early() if self.bench.timer is Timer.GPU else None)
        races.hold_finals()
        if not self.plan.experiment.search.between_keys:
            return Tuned(self.plan.rows, None)
        self.on_finals()
        return Tuned(*races.fill_gaps())

    def _resume_replay(self) -> None:
        """Repeats the search from the start to reach the same table, since replayed trials cost nothing."""
        with TemporaryDirectory() as folder, Journal(Path(folder, "rehearsal"), self.bench.timer) as journal:
            (rehearsal := replace(self, journal=journal))._search()
        kept = set(self._resume())
        kept.update([config for config in rehearsal._tried if config not in kept][: max(0, self._budget - len(kept))])
        wanted = (trial for trial in journal.trials if self._problem.compile_time(trial.config) in kept)
        self._record([trial for trial in wanted if trial.config not in self._standings[trial.case].searched])
        self.ending = rehearsal.ending

    def _search(self, spare_work: Iterator[None] | None = None) -> None:
        """`spare_work` goes on by a step whenever the GPU has only the last compiles to wait for."""
        now = last_trial = time.monotonic()
        until = now + SEARCH_SHARE * (self.deadline - now)
        waiting = deque(self._resume())
        for compiled in self._tried:  # all that is known goes before any choice of cases
            self._tell(compiled)
        while (left_s := until - time.monotonic()) > 0:
            while waiting and len(self._pending) < self.bench.capacity:
                self._submit(waiting.popleft())
            allowed = min(self._budget, self._pruner.allowance())
            # A capture's few proposals are worth little until the times of the kernel's own configs can guide them.
            is_ready = not waiting and (not self.plan.own or self._pending.keys().isdisjoint(self.plan.seeds))
            if is_ready and (room := min(self.bench.capacity - len(self._pending), allowed - len(self._tried))) > 0:
                for compiled in self.strategy.ask(room, self._known):
                    self._submit(compiled)
            if not self._pending:
                self.ending = self._pruner.ending(len(self._tried), is_out_of_time=False)
                return
            if spare_work and is_ready and len(self._pending) < self.bench.capacity:  # no more are to come
                left_s = min(left_s, POLL_S)
                if time.monotonic() > last_trial + IDLE_S:
                    next(spare_work, None)
            if trials := self.bench.collect(None if left_s == math.inf else left_s):
                self._take(trials)
                last_trial = time.monotonic()
            total = max(min(allowed, self.plan.most_configs), len(self._tried))
            self.progress("search", len(self._tried) - len(self._pending), total)
        self.bench.cancel()
        self.ending = self._pruner.ending(len(self._tried), is_out_of_time=True)

    def _still_counts(self, trial: Trial) -> bool:
        """Returns False for a search trial that timed out under another limit, which is made again."""
        limit, experiment = trial.time_limit, self.plan.experiment
        limits = [None, *experiment.method.time_limits]
        if experiment.derived_space:
            limits.append(TimeLimit("compiling", experiment.method.derived_compile_s))
        return trial.phase is not Phase.SEARCH or limit in limits

    def _resume(self) -> list[Config]:
        """Reads the journal, and returns what comes before any proposal: incumbents, unfinished configs, seeds."""
        cases, compile_time = set(self._problem.cases), self._problem.compile_time
        for trial in self.journal.trials:
            if trial.phase is Phase.SEARCH:
                known = self._tried.setdefault(compile_time(trial.config), [])
                known += [trial] if trial.case in cases and self._still_counts(trial) else []
        # A new incumbent is raced even when an earlier command has spent the budget.
        incumbents = list(dict.fromkeys(map(compile_time, self.plan.incumbents)))
        first = dict.fromkeys([*incumbents[: self._budget], *self._tried])
        seeds = [compiled for compiled in dict.fromkeys(map(compile_time, self.plan.seeds)) if compiled not in first]
        return [*first, *seeds[: max(0, self._budget - len(first))]]

    def _submit(self, compiled: Config) -> None:
        """Submits each run-time variant of the config, on those of its untried cases that are worth it."""
        self._tried.setdefault(compiled, [])
        untried = {
            config: [case for case in cases if config not in self._standings[case].searched]
            for config, cases in self.plan.trials_for(compiled).items()
        }
        for config, cases in self._pruner.worth_timing(compiled, untried).items():
            if cases:
                self._pending[compiled] = self._pending.get(compiled, 0) + len(cases)
                self.bench.submit(config, cases)
        # An old config that none of today's cases can run has nothing to tell, and is not pending either.
        if self._tried[compiled] or compiled in self._pending:
            self._known.add(compiled)

    def _take(self, trials: Sequence[Trial]) -> None:
        self._record(trials)
        for trial in trials:
            compiled = self._problem.compile_time(trial.config)
            self._tried[compiled].append(trial)
            self._pruner.note(compiled)
            self._any_ok |= trial.ok
            self._pending[compiled] -= 1
            if not self._pending[compiled]:
                del self._pending[compiled]
                self._tell(compiled)
                self._submit(compiled)  # its times may call for cases that were skipped
                if compiled not in self._pending:
                    self._give_up_if_hopeless(trial)

    def _tell(self, compiled: Config) -> None:
        """Tells the strategy a config's time on each case, which is that of its best run-time variant."""
        times: dict[Case, float | None] = {}
        for trial in sorted(self._tried[compiled], key=lambda trial: trial.time if trial.is_valid else math.inf):
            times.setdefault(trial.case, trial.time if trial.is_valid else None)
        if times:
            self.strategy.tell(compiled, times)
            self._pruner.tell(compiled, times)

    def _give_up_if_hopeless(self, failure: Trial) -> None:
        if self._any_ok:
            return
        self._failures = [*self._failures, failure][-GIVE_UP_AFTER:]
        if len(self._failures) == GIVE_UP_AFTER and len(set(map(_kind_of_failure, self._failures))) == 1:
            raise KexpError(f"stopped early: {GIVE_UP_AFTER} configs failed alike ({failure.status}): {failure.error}")

    def _record(self, trials: Sequence[Trial]) -> None:
        self.journal.append(trials)
        for trial in trials:
            logger.debug(
                "%s %s %s: %s %s", trial.phase, trial.case, trial.config, trial.status, trial.time_us or trial.error
            )
        self._standings.add(trials)


def _kind_of_failure(failure: Trial) -> tuple[Status, str]:
    """Returns what failures with one cause share. The figures of a wrong answer are left out, since they vary."""
    if failure.error is None:  # a recording gives no causes
        return failure.status, repr(failure.config)
    return failure.status, "" if failure.status is Status.WRONG else failure.error
