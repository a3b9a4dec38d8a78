"""From an experiment's `strategy:` block to its strategy. Each is a module that defines `Strategy`."""

from collections.abc import Callable
from functools import partial

from kexp.core.errors import InputError
from kexp.core.experiment import Search
from kexp.core.plugins import load_source, running_code_of
from kexp.core.problem import Problem
from kexp.core.protocols import Strategy
from kexp.search.guard import GuardedStrategy
from kexp.search.search_space import SearchSpace

DEFAULT_BUDGET = 96  # six rounds of 16 cores, and enough to come within 1% on the recordings
SERVING_BUDGET = 8  # each config costs the start of a server
# With `autotune` the list is empty: Triton has chosen already, and its choices are the incumbents.
MODULES = {"guided": "guided", "random": "shuffled", "grid": "shuffled", "list": "listed", "autotune": "listed"}
STRATEGY_MODULE = "kexp_strategy"  # the name under which a user's file runs
EXHAUSTIVE = ("grid", "list", "autotune")  # these have no default budget


def strategy_maker(search: Search) -> Callable[[Problem, int], Strategy]:
    """Load the strategy's code, and return what makes the strategy from the problem and the seed."""
    source = search.source or f"kexp.search.{MODULES[search.strategy]}"
    with running_code_of(source):
        module = load_source(source, STRATEGY_MODULE)
    if not callable(getattr(module, "Strategy", None)):
        raise InputError(f"{source} must define a class named Strategy, with the methods ask and tell")
    make = partial(module.Strategy, **search.settings, **({"configs": search.configs} if search.configs else {}))
    if search.source:
        return partial(GuardedStrategy, source, make)
    return lambda problem, seed: make(SearchSpace(problem), seed)
