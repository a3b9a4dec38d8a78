"""The strategies `random` and `grid`, which differ only in their default budget.

A grid is shuffled too, since in knob order a clock that sags under load would look like the first knob's effect.
"""

from kexp.search.listed import Listed
from kexp.search.search_space import SearchSpace


def shuffled(space: SearchSpace, seed: int) -> Listed:
    return Listed(space.shuffled(seed))


Strategy = shuffled
