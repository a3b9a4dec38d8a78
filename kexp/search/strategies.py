"""From a strategy's name to the strategy."""

from collections.abc import Callable

from kexp.core.experiment import Search
from kexp.core.problem import Problem
from kexp.core.roles import Strategy
from kexp.search.simple import Listed, shuffled

# Each name with its default budget. 96 is six rounds of 16 cores, and enough to come within 1% on the recordings.
BUDGETS = {"guided": 96, "random": 96, "grid": None, "list": None, "autotune": None}
SERVING_BUDGET = 8  # each config costs the start of a server


def strategy_maker(search: Search) -> Callable[[Problem, int], Strategy]:
    """What makes the strategy, given the problem and the seed."""
    match search.strategy:
        case "guided":
            from kexp.search.guided import Guided  # SciPy is slow to import

            return Guided
        case "grid" | "random":
            return shuffled
        case _:  # with `autotune` the list is empty: Triton has chosen already, and its choices are the incumbents
            return lambda problem, _: Listed(dict.fromkeys(filter(problem.is_usable, search.configs)))
