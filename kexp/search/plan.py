"""What a job will do, settled before its first trial: the space, each case's incumbent, and where to start."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kexp.core.errors import InputError, NoConfigError, suggest
from kexp.core.experiment import Experiment
from kexp.core.manifest import Row
from kexp.core.point import Case, Config, Point
from kexp.core.problem import Problem
from kexp.core.roles import Bench, CaseFacts
from kexp.core.space import Space
from kexp.tables.table import Table


class Plan:
    """`in_use` is a table to race against, and `seed_table` one whose winners are tried early."""

    def __init__(self, experiment: Experiment, bench: Bench, in_use: Table | None, seed_table: Table | None) -> None:
        self.experiment, self._in_use = experiment, in_use
        facts = {case: bench.survey(case) for case in experiment.cases}
        space, own = experiment.space, bench.own_space
        if borrows := own is not None and (not space.knobs or experiment.search.strategy == "autotune"):
            assert own is not None
            space = replace(own, constraints=space.constraints, default=space.default)
        self.problem = Problem(space, experiment.cases, experiment.context, _limits(facts) if borrows else None)
        self.problem.validate()
        self.default = None if space.default is None else space.complete(space.default, "space.default")
        self.rows = _told_apart([self.row(case, known) for case, known in facts.items()], space)
        for axis in experiment.lookup:
            if axis not in self.rows[0].key:
                raise InputError(f"lookup.{axis} is no axis of the table. {suggest(axis, self.rows[0].key)}")
        self.incumbents = list(dict.fromkeys(row.incumbent for row in self.rows if row.incumbent is not None))
        self.seeds = self._seeds(seed_table) if seed_table else []

    def row(self, case: Case, facts: CaseFacts) -> Row:
        key = case if facts.key is None else facts.key
        floor_us = self.experiment.hardware.floor_us(facts.flops, facts.bytes)
        return Row(case, key, self._incumbent(case, key, facts), floor_us)

    def _incumbent(self, case: Case, key: Point, facts: CaseFacts) -> Config | None:
        knobs = self.problem.space.knobs
        if not knobs:
            return Point()
        own = None if facts.default is None else self._narrow(facts.default)
        defaults = [own] if self.experiment.search.strategy == "autotune" else [self.default, own]
        default = next((config for config in defaults if config is not None), Point())
        in_use = self._entry_in_use({**case, **key}, default)
        choices = [config for config in (in_use, *defaults) if config is not None]
        return next(
            (config for config in choices if self._is_whole(config) and self.problem.allows(config, case)), None
        )

    def _entry_in_use(self, values: Mapping[str, object], default: Config) -> Config | None:
        if self._in_use is None:
            return None
        name, knobs = self._in_use.name, self.problem.space.knobs
        if strange := [axis for axis in self._in_use.axes if axis not in values]:
            raise InputError(f"incumbent={name} is keyed by {', '.join(strange)}, and the cases by {', '.join(values)}")
        try:
            entry = self._in_use.find({axis: values[axis] for axis in self._in_use.axes}).config
        except NoConfigError:
            return None
        config = (
            self._narrow(entry) if self._narrow(entry) in self.problem.space else self._narrow({**default, **entry})
        )
        if not entry.keys() & knobs.keys() or not self._is_whole(config):
            raise InputError(f"incumbent={name} sets {', '.join(entry)}, and the knobs are {', '.join(knobs)}")
        return config

    def _seeds(self, table: Table) -> list[Config]:
        configs = dict.fromkeys(self._narrow(entry.config) for entry in table.entries)
        if table.entries and not any(map(self._is_whole, configs)):
            raise InputError(f"warm_start={table.name} was tuned with other knobs than this space has")
        return [config for config in configs if config in self.problem.space and self.problem.is_usable(config)]

    def _narrow(self, config: Mapping[str, object]) -> Config:
        """An engine's entry may hold more than knobs, such as a SPLIT_K that it ignores."""
        return Point({name: config[name] for name in self.problem.space.knobs if name in config})

    def _is_whole(self, config: Config) -> bool:
        return config in self.problem.space or len(config) == len(self.problem.space.knobs)


def _limits(facts: Mapping[Case, CaseFacts]) -> dict[Config, set[Case]]:
    limits: dict[Config, set[Case]] = {}
    for case, known in facts.items():
        for config in known.allowed or ():
            limits.setdefault(config, set()).add(case)
    return limits


def _told_apart(rows: Sequence[Row], space: Space) -> list[Row]:
    """A kernel's own key may not tell two cases apart, or may lack an axis that a constraint needs. Add those axes."""
    needed = {name for constraint in space.constraints for name in constraint.names}
    first_with_key: dict[Point, Row] = {}
    for row in rows:
        twin = first_with_key.setdefault(row.key, row)
        needed.update(axis for axis in row.case if row.case[axis] != twin.case[axis])
    return [
        row._replace(key=Point({**row.key, **{axis: row.case[axis] for axis in row.case if axis in needed}}))
        for row in rows
    ]
