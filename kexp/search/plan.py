"""What a job will do, settled before its first trial: the space, each case's incumbent, and where to start."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice, zip_longest

from kexp.core import events
from kexp.core.errors import InputError, NoConfigError, suggest
from kexp.core.experiment import Experiment
from kexp.core.manifest import Row
from kexp.core.point import Case, Config, Point, flatten
from kexp.core.protocols import Bench, CaseFacts
from kexp.core.space import Problem, Space
from kexp.search.geometry import Knobs
from kexp.tables.table import GivenTables, Table

GUIDED_CAP = 400  # configs, where a guided search has no budget and never sees its gains end
DERIVED_CAP = 32  # the same beyond a kernel's own, in a derived space: two rounds of 16 cores, for each of many kernels
FIRST_ROUND = 16  # configs from which a guided search starts; a kernel with fewer gets their nearest neighbours too
FEWEST_NEAREST = 4  # beside a winner, all of whose neighbours may be the kernel's own
IDLE_SAMPLE = 128


class Plan:
    def __init__(self, experiment: Experiment, bench: Bench, tables: GivenTables) -> None:
        self.experiment, self.tables = experiment, tables
        facts = {case: bench.survey(case) for case in experiment.cases}
        space, only = experiment.space, None
        own, is_widened = bench.description.own_space, bench.description.widens_space
        if own and (is_widened or not space.knobs or experiment.search.strategy == "autotune"):
            default = Point(own.at(0) | space.default) if is_widened and space.default else space.default
            space = replace(own, constraints=space.constraints, hints=space.hints, default=default)
            only = _limits(facts)
            space = replace(space, points=tuple(dict.fromkeys([*(own.points or ()), *only])))  # a pruner may make more
        self.problem = Problem(space, experiment.cases, experiment.context, only)
        self.problem.validate()
        self.problem = replace(self.problem, excluded={case: known.excluded for case, known in facts.items()})
        for reason in dict.fromkeys(reason for known in facts.values() for reason in known.excluded.values()):
            events.warning(reason)
        self.default = None if space.default is None else space.complete(space.default, "space.default")
        self.rows = _told_apart([self.row(case, known) for case, known in facts.items()], space)
        for axis in experiment.lookup:
            if axis not in self.rows[0].key:
                raise InputError(f"lookup.{axis} is no axis of the table. {suggest(axis, self.rows[0].key)}")
        self.incumbents = list(dict.fromkeys(row.incumbent for row in self.rows if row.incumbent is not None))
        self.own = list(dict.fromkeys(config for row in self.rows for config in row.own))
        """A captured kernel's own configs. All are timed before any other is proposed."""
        earlier_winners = self._seeds(tables.warm_start) if tables.warm_start else []
        self.is_guided = experiment.search.is_guided
        usable, ruled_out = self._space_seeds() if self.is_guided else ([], 0)
        nearest = self._nearest_derived(facts, earlier_winners) if self.is_guided else []
        self.seeds = list(dict.fromkeys([*self.own, *earlier_winners, *usable, *nearest]))
        self.trusted_seeds = self.seeds if earlier_winners or len(usable) >= ruled_out else []
        """A search that can hardly beat these stops early. A space's seeds cover the cases only together."""
        everything = self.problem.for_strategies.space.size + len(self.rows)  # incumbents may lie outside the space
        cap = DERIVED_CAP if experiment.derived_space else GUIDED_CAP
        self.budget = experiment.search.max_configs or len(self.own) + (cap if self.is_guided else everything)
        if end := experiment.search.ends_after:
            self.budget = min(self.budget, len({*self.incumbents, *(self.seeds if end == "seeds" else self.own)}))
        if tables.retimed:
            pairs = {
                row.case: CaseFacts(allowed=tuple(filter(None, (row.retimed, row.incumbent, *row.own))))
                for row in self.rows
            }
            self.problem = replace(self.problem, space=replace(space, hints=(), runtime=()), only=_limits(pairs))
            self.seeds = list(dict.fromkeys([*(row.retimed for row in self.rows if row.retimed), *self.own]))
            self.budget = len(self.seeds) + len(self.incumbents)

    @cached_property
    def most_configs(self) -> int:
        """How many there are to try, whatever the budget."""
        if listed := self.experiment.search.configs:
            return len(set(map(self.problem.compile_time, (*self.incumbents, *self.seeds, *listed))))
        return self.problem.space.size

    def row(self, case: Case, facts: CaseFacts) -> Row:
        key = case if facts.key is None else facts.key
        floor_us = self.experiment.hardware.roofline_us(facts.flops, facts.bytes)
        incumbent = self._incumbent(case, key, facts)
        retimed = self._entry(self.tables.retimed, {**case, **key}, incumbent or Point())
        row = Row(case, key, incumbent, floor_us, moved_bytes=facts.bytes, retimed=retimed, launch=facts.launch)
        return row._replace(weight=facts.weight, own=self._own(row, facts), authors_gaps=facts.authors_gaps)

    def trials_for(self, compiled: Config) -> dict[Config, list[Case]]:
        """Returns each run-time variant with the cases to time it on. No hint keeps an incumbent from its own case."""
        problem = self.problem
        is_outside = compiled in self.own and compiled not in problem.space  # it may not be valid on other launches
        wanted = {} if is_outside else {config: problem.cases_for(config) for config in problem.variants(compiled)}
        for row in self.rows:
            for config in (row.incumbent, *row.own):
                if config is not None and problem.compile_time(config) == compiled:
                    cases = wanted.setdefault(config, [])
                    cases += [] if row.case in cases else [row.case]
        return wanted

    def _own(self, row: Row, facts: CaseFacts) -> tuple[Config, ...]:
        """Returns what a captured launch could get with no pin, unless the user has named another incumbent."""
        kernel, problem = self.experiment.kernel, self.problem
        if not (kernel and kernel.is_capture) or self.tables.incumbent or self.default is not None:
            return ()
        configs = dict.fromkeys([row.incumbent, *map(problem.space.narrow, facts.own)])
        return tuple(
            config
            for config in configs
            if config and problem.space.is_whole(config) and problem.allows(config, row.case)
        )

    def _nearest_derived(self, facts: Mapping[Case, CaseFacts], winners: Sequence[Config]) -> list[Config]:
        """Returns the derived configs nearest to the winners, or while there are none, to any of the kernel's own."""
        by_distance = chain.from_iterable(zip_longest(*(known.derived for known in facts.values())))
        usable = (c for c in dict.fromkeys(by_distance) if c and c not in self.own and self.problem.is_usable(c))
        if not winners:
            return list(islice(usable, max(0, FIRST_ROUND - len(self.own))))
        beside = set(chain.from_iterable(map(Knobs(self.problem.space.knobs).neighbours, winners)))
        ranked = sorted(usable, key=lambda c: (c not in beside, min(len(c.items() - won.items()) for won in winners)))
        return ranked[: min(FIRST_ROUND, max(FEWEST_NEAREST, len(beside.intersection(ranked))))]

    def _incumbent(self, case: Case, key: Point, facts: CaseFacts) -> Config | None:
        space = self.problem.space
        if not space.knobs:
            return Point()
        own = None if facts.default is None else space.narrow(facts.default)
        defaults = [own] if self.experiment.search.strategy == "autotune" else [self.default, own]
        default = next((config for config in defaults if config is not None), Point())
        choices = [
            config
            for config in (self._entry(self.tables.incumbent, {**case, **key}, default), *defaults)
            if config is not None
        ]
        return next(
            (config for config in choices if space.is_whole(config) and self.problem.allows(config, case)), None
        )

    def _entry(self, table: Table | None, values: Mapping[str, object], default: Config) -> Config | None:
        if table is None:
            return None
        name, space = table.name, self.problem.space
        if strange := [axis for axis in table.axes if axis not in values]:
            raise InputError(f"{name} is keyed by {', '.join(strange)}, and the cases by {', '.join(values)}")
        try:
            entry = flatten(table.find({axis: values[axis] for axis in table.axes}).config)
        except NoConfigError:
            return None
        config = space.narrow(entry) if space.narrow(entry) in space else space.narrow({**default, **entry})
        if not entry.keys() & space.knobs.keys() or not space.is_whole(config):
            raise InputError(f"{name} sets {', '.join(entry)}, and the knobs are {', '.join(space.knobs)}")
        return config

    def _space_seeds(self) -> tuple[list[Config], int]:
        """Returns the usable seed configs, and how many the space or the GPU rules out. Run-time knobs are optional."""
        problem, groups = self.problem.for_strategies, self.experiment.space.seeds
        given = [seed for group in groups if group.when.holds(self.experiment.context) for seed in group.configs]
        seeds = [problem.space.narrow(seed) for seed in given]
        if (
            given
            and not any(map(problem.space.is_whole, seeds))
            and not self.experiment.space.selector
            and problem.space.points is None
        ):
            lacking = ", ".join(knob for knob in problem.space.knobs if knob not in seeds[0])
            events.note(f"space.seeds is not used, since a seed must set every knob. The first lacks {lacking}.")
        usable = [seed for seed in seeds if seed in problem.space and problem.is_usable(seed)]
        return usable, len(seeds) - len(usable)

    def idle_knobs(self) -> tuple[str, ...]:
        """Returns the knobs that the hints leave with one value, though several are valid."""
        if not self.problem.space.hints:
            return ()
        unhinted = replace(self.problem, space=replace(self.problem.space, hints=()))
        worth, valid = (list(islice(one.shuffled(random.Random(0)), IDLE_SAMPLE)) for one in (self.problem, unhinted))
        knobs = self.problem.space.knobs
        return tuple(
            knob for knob in knobs if len({c.get(knob) for c in worth}) == 1 < len({c.get(knob) for c in valid})
        )

    def _seeds(self, table: Table) -> list[Config]:
        space = self.problem.space
        configs = dict.fromkeys(space.narrow(flatten(entry.config)) for entry in table.entries)
        if table.entries and not any(map(space.is_whole, configs)):
            raise InputError(f"warm_start={table.name} was tuned with other knobs than this space has")
        return [config for config in configs if config in space and self.problem.is_usable(config)]


def _limits(facts: Mapping[Case, CaseFacts]) -> dict[Config, set[Case]]:
    limits: dict[Config, set[Case]] = {}
    for case, known in facts.items():
        for config in known.allowed or ():
            limits.setdefault(config, set()).add(case)
    return limits


def _told_apart(rows: Sequence[Row], space: Space) -> list[Row]:
    """Adds to a kernel's own key any axis that tells two unweighted cases apart, or that a constraint needs."""
    needed = {name for constraint in space.constraints for name in constraint.names}
    first_with_key: dict[Point, Row] = {}
    for row in (row for row in rows if row.weight is None):
        twin = first_with_key.setdefault(row.key, row)
        needed.update(axis for axis in row.case if row.case[axis] != twin.case[axis])
    return [
        row._replace(key=Point({**row.key, **{axis: row.case[axis] for axis in row.case if axis in needed}}))
        for row in rows
    ]
