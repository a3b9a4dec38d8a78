"""The one loop: ask, measure, record, tell. Then the finals, and the sizes between the keys."""

import math
import re
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kexp.core.errors import KexpError
from kexp.core.journal import Journal
from kexp.core.manifest import Gaps, Row
from kexp.core.point import Case, Config
from kexp.core.roles import Bench, Strategy
from kexp.core.standings import Standings
from kexp.core.trial import Phase, Status, Timer, Trial
from kexp.search import between, finals
from kexp.search.plan import Plan

GIVE_UP_AFTER = 12  # configs in a row that failed alike, with none working before them
SEARCH_SHARE = 0.75  # of a time budget; the rest is for the finals

Progress = Callable[[str, float, float], None]
"""Takes what is being done, how much of it is done, and how much there is."""


@dataclass
class Runner:
    plan: Plan
    bench: Bench
    strategy: Strategy
    journal: Journal
    deadline: float = math.inf
    """On the monotonic clock."""
    progress: Progress = lambda *_: None

    def __post_init__(self) -> None:
        self._standings = Standings(filter(self._stands, self.journal.trials))
        self._tried: dict[Config, list[Trial]] = {}
        self._owed: dict[Config, int] = {}  # trials still to come, for each config under way
        self._failures: list[Trial] = []
        self._any_ok = any(trial.ok for trial in self.journal.trials)

    def run(self) -> tuple[list[Row], Gaps | None]:
        """Returns the table's rows, with any that were added, and how it does between them."""
        self._search()
        for done, row in enumerate(self.plan.rows):
            self.progress("finals", done, len(self.plan.rows))
            if not (standing := self._standings[row.case]).lacks(row.incumbent):
                self._race(row, finals.finalists(standing, row.incumbent), Phase.FINAL)
        return self._fill_gaps() if self.plan.experiment.search.between_keys else (self.plan.rows, None)

    def _search(self) -> None:
        now = time.monotonic()
        until = now + SEARCH_SHARE * (self.deadline - now)
        budget = self.plan.experiment.search.max_configs or self.plan.problem.space.size + len(self.plan.incumbents)
        waiting = deque(self._resume(budget))
        while (left_s := until - time.monotonic()) > 0:
            while waiting and len(self._owed) < self.bench.capacity:
                self._submit(waiting.popleft())
            if not waiting and (room := min(self.bench.capacity - len(self._owed), budget - len(self._tried))) > 0:
                for config in self.strategy.ask(room, self._tried.keys()):
                    self._submit(config)
            if not self._owed:
                return
            self._take(self.bench.collect(None if left_s == math.inf else left_s))
            self.progress("search", len(self._tried) - len(self._owed), budget)
        self.bench.cancel()

    def _stands(self, trial: Trial) -> bool:
        """A search trial that timed out under another limit is made again."""
        if trial.status is not Status.TIMEOUT or trial.phase is not Phase.SEARCH or not trial.error:
            return True
        return trial.error.endswith(self.plan.experiment.method.timeout_reasons)

    def _resume(self, budget: int) -> list[Config]:
        """Take up the journal, and list what comes before any proposal: incumbents, unfinished configs, then seeds."""
        cases = set(self.plan.problem.cases)
        for trial in self.journal.trials:
            if trial.phase is Phase.SEARCH:
                known = self._tried.setdefault(trial.config, [])
                known += [trial] if trial.case in cases and self._stands(trial) else []
        # A new incumbent is raced even when an earlier command has spent the budget.
        first = dict.fromkeys([*self.plan.incumbents[:budget], *self._tried])
        seeds = [config for config in self.plan.seeds if config not in first]
        return [*first, *seeds[: max(0, budget - len(first))]]

    def _submit(self, config: Config) -> None:
        known = self._tried.setdefault(config, [])
        cases = [case for case in self.plan.problem.cases_for(config) if config not in self._standings[case].searched]
        if cases:
            self._owed[config] = len(cases)
            self.bench.submit(config, cases)
        elif known:
            self.strategy.tell(known)

    def _take(self, trials: Sequence[Trial]) -> None:
        self._record(trials)
        for trial in trials:
            self._tried[trial.config].append(trial)
            self._any_ok |= trial.ok
            self._owed[trial.config] -= 1
            if not self._owed[trial.config]:
                del self._owed[trial.config]
                self.strategy.tell(self._tried[trial.config])
                self._give_up_if_hopeless(trial)

    def _give_up_if_hopeless(self, failure: Trial) -> None:
        if self._any_ok:
            return
        self._failures = [*self._failures, failure][-GIVE_UP_AFTER:]
        if len(self._failures) == GIVE_UP_AFTER and len(set(map(_manner, self._failures))) == 1:
            raise KexpError(f"stopped early: {GIVE_UP_AFTER} configs failed alike ({failure.status}): {failure.error}")

    def _race(self, row: Row, rivals: Sequence[Config], phase: Phase) -> list[Trial]:
        """The trials of the rivals that finish. There are none if all fail, or if the time is up."""
        standing = self._standings[row.case]
        while rivals := [config for config in rivals if not standing.has_failed(config)]:
            verdict = standing.decided and standing.decided.verdict
            is_repeat = verdict and set(verdict.rivals) == set(rivals) and verdict.incumbent == row.incumbent
            if is_repeat and standing.raced[rivals[0]].phase in (phase, Phase.FINAL):
                return [standing.raced[config] for config in rivals]
            round_us = sum(standing.searched[config].time for config in rivals if config in standing.searched)
            round_us *= self._launches_per_sample
            rounds = between.ROUNDS if phase is Phase.PROBE else finals.rounds_for(round_us)
            if time.monotonic() + (rounds + 1) * round_us / 1e6 > self.deadline:
                break
            trials = [replace(t, phase=phase) for t in self.bench.race(row.case, rivals, rounds, phase)]
            self._record(finals.judge(trials, row.incumbent) if trials[0].ok else trials)
            if not trials[0].ok and phase is Phase.FINAL:
                rivals = finals.finalists(standing, row.incumbent)
        return []

    def _fill_gaps(self) -> tuple[list[Row], Gaps | None]:
        rows = {row.case: row for row in self.plan.rows}
        gaps, probed, losses = deque(between.find_gaps(rows)), 0, dict[Case, float]()
        while gaps and time.monotonic() < self.deadline:
            self.progress("between the keys", probed, probed + len(gaps))
            gap = gaps.popleft()
            row = self.plan.row(gap.middle, self.bench.survey(gap.middle))._replace(added=True)
            row = row if row.incumbent in self._tried else row._replace(incumbent=None)
            if (loss := self._probe(row, [rows[case] for case in gap])) is None:
                continue
            probed += 1
            if loss > between.TOLERATED_LOSS and len(rows) < 2 * len(self.plan.rows):
                rows[row.case], loss = row, 0.0
                gaps += gap.halves()
            losses[row.case] = loss
        if not losses:
            return list(rows.values()), None
        worst = max(losses, key=losses.__getitem__)
        report = Gaps(probed, round(losses[worst], 4) if losses[worst] < math.inf else None, worst)
        return sorted(rows.values(), key=lambda row: tuple(row.case.values())), report

    def _probe(self, row: Row, neighbours: Sequence[Row]) -> float | None:
        """The loss at a size that has no entry. Only configs that are compiled already take part."""
        winners = [self._standings[other.case].winner(other.incumbent) for other in neighbours]
        served = [won.config for won in winners if won and self.plan.problem.allows(won.config, row.case)]
        others = [config for other in neighbours for config in between.runners_up(self._standings[other.case])]
        rivals = [config for config in dict.fromkeys([row.incumbent, *served, *others]) if config in self._tried]
        rivals = [config for config in rivals if config and self.plan.problem.allows(config, row.case)]
        trials = self._race(row, rivals, Phase.PROBE)
        if trials and between.loss(trials, served) > between.TOLERATED_LOSS:  # a new key deserves proper finals
            trials = self._race(row, rivals, Phase.FINAL)
        return between.loss(trials, served) if trials else None

    def _record(self, trials: Sequence[Trial]) -> None:
        self.journal.append(trials)
        self._standings.add(trials)

    @property
    def _launches_per_sample(self) -> int:
        kernel = self.plan.experiment.kernel
        return 0 if kernel is None or self.bench.timer is Timer.REPLAY else kernel.draws


def _manner(failure: Trial) -> tuple[Status, str]:
    """Wrong answers differ in their figures even where the cause is one."""
    reason = failure.error or repr(failure.config)
    return failure.status, re.sub(r"[-+\d.,e]+", "", reason) if failure.status is Status.WRONG else reason
