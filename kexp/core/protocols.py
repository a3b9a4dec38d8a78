"""The two interfaces that the runner joins: a strategy proposes configs, and a bench measures them."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Protocol

from kexp.core.point import Case, Config, Point
from kexp.core.space import Space
from kexp.core.trial import Phase, Timer, Trial

ReportProgress = Callable[[str, float, float], None]
"""Takes the name of the step, how much of it is done, and how much there is."""


class SearchStrategy(Protocol):
    def ask(self, count: int, tried: Set[Config]) -> list[Config]:
        """Returns up to `count` usable configs outside `tried`, which includes those still being measured.

        An empty list ends the search, unless something is still being measured.
        """

    def tell(self, config: Config, times: Mapping[Case, float | None]) -> None:
        """Learns a config's time on each case that it was tried on. None is a failure."""


@dataclass(frozen=True)
class CaseFacts:
    """What a bench knows of a case before any trial."""

    default: Config | None = None
    flops: float | None = None
    bytes: float | None = None
    key: Point | None = None
    """The values by which a table finds this case, where they are not the case itself."""
    allowed: tuple[Config, ...] | None = None
    """The only configs that may run on this case, where the bench knows of a limit."""
    excluded: Mapping[Config, str] = field(default_factory=dict)
    """The configs that are not tried on this case, since none of them may win there, each with the reason."""
    launch: Point | None = None
    """What a pin must know of the launch that the case checks. It goes into the table's entry."""
    weight: int | None = None
    """How often a program runs this case. Cases with a weight may share a key, and then get one config."""
    own: tuple[Config, ...] = ()
    """The configs among which a captured kernel's autotuner chooses."""
    derived: tuple[Config, ...] = ()
    """The allowed configs that come from a derived space. Those nearest to the kernel's own are first."""
    authors_gaps: tuple[Config, ...] = ()
    """The configs that may be tried, on request, though the kernel's author has left them out of a product."""


@dataclass(frozen=True)
class Description:
    """What a bench knows of the thing that it measures."""

    provenance: Mapping[str, str | None] = field(default_factory=dict)
    """The device, software and source on which times depend."""
    own_space: Space | None = None
    """The configs that the bench supplies: a recording's, or an autotuner's."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """The user's kernel files by relative name, the kernel's own first."""
    labels: Mapping[str, object] = field(default_factory=dict)
    """Facts that go into the provenance, and are no part of a run's identity."""
    widens_space: bool = False
    """Whether `own_space` is the experiment's space combined with the autotuner's other knobs."""
    has_build: bool = False
    """Whether the kernel file compiles each config in a `build` of its own."""


class Bench(Protocol):
    @property
    def timer(self) -> Timer: ...

    @property
    def capacity(self) -> int:
        """How many configs must be under way to keep the bench busy."""

    @property
    def description(self) -> Description: ...

    def survey(self, case: Case) -> CaseFacts: ...

    def submit(self, config: Config, cases: Sequence[Case]) -> None:
        """Starts measuring. `collect` will return exactly one trial for each case."""

    def collect(self, timeout_s: float | None) -> list[Trial]:
        """Waits at most this long, and returns the finished trials. There are none if only the capacity has changed."""

    def cancel(self) -> None:
        """Drops everything that was submitted and not yet collected."""

    def prepare(self, case: Case, configs: Sequence[Config]) -> None:
        """Runs the case's reference and compiles these configs in the background, so that a race need not wait."""

    def race(self, case: Case, configs: Sequence[Config], rounds: int, phase: Phase) -> list[Trial]:
        """Checks the configs and times them in turns. Returns a trial for each, or only that of one that failed.

        No trials at all means that there is no time left for the race.
        """

    def confirm(self, case: Case, config: Config) -> Trial | None:
        """Gives a winner any further checks, and returns its trial if it fails one."""
