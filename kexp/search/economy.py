"""What a guided search saves: the pairs that cannot win, and the configs after more has stopped paying."""

from collections.abc import Mapping

from kexp.core.manifest import Ending
from kexp.core.point import Case, Config
from kexp.core.protocols import Strategy
from kexp.search.plan import Plan
from kexp.search.skipping import PairFilter
from kexp.search.stopping import StoppingRule


class Economy:
    """For any other strategy, and for a server, it saves nothing."""

    def __init__(self, plan: Plan, strategy: Strategy) -> None:
        self._plan, self._expected = plan, getattr(strategy, "expected", None)
        self._is_on = plan.is_guided and self._expected is not None and not plan.experiment.serving
        self._filter = PairFilter(plan.problem.cases)
        base_of = plan.problem.base_of
        incumbents, seeds = set(map(base_of, plan.incumbents)), set(map(base_of, plan.trusted_seeds))
        self._rule = StoppingRule(plan.problem.cases, incumbents, seeds, plan.problem.for_strategies.space.size)
        self._incumbents = {row.case: row.incumbent for row in plan.rows}

    def note(self, base: Config) -> None:
        """Note that a trial of this base has ended. Their order is the journal's, so a resumed run decides alike."""
        self._rule.note(base)

    def tell(self, base: Config, times: Mapping[Case, float | None]) -> None:
        if self._is_on:
            self._filter.tell(base, times)
            self._rule.tell(base, times)

    def worth_timing(self, base: Config, untried: dict[Config, list[Case]]) -> dict[Config, list[Case]]:
        """`untried` has each config of the base with its cases. An incumbent is always timed on its own."""
        if not self._is_on or self._expected is None:
            return untried
        cases = list(dict.fromkeys(case for own in untried.values() for case in own))
        chosen = set(self._filter.select(base, cases, self._expected(base)))
        return {
            config: [case for case in own if case in chosen or self._incumbents[case] == config]
            for config, own in untried.items()
        }

    def allowance(self) -> int:
        """How many configs in all the evidence so far calls for."""
        stops_itself = self._is_on and self._plan.experiment.search.max_configs is None
        return self._rule.allowance() if stops_itself else self._plan.budget

    def ending(self, tried: int, is_out_of_time: bool) -> Ending | None:
        if not self._is_on:
            return None
        recent, gain = self._rule.recent_gain()
        if is_out_of_time:
            cause = "seconds"
        elif tried < min(self._plan.budget, self.allowance()):
            cause = "exhausted"
        elif self._plan.experiment.search.max_configs:
            cause = "configs"
        else:
            cause = "converged" if self._rule.allowance() <= tried else "cap"
        return Ending(cause, recent, round(gain, 5), cause != "exhausted" and self._rule.allowance() > tried)
