"""Jobs on vLLM's Mamba state update."""

from collections.abc import Iterator, Sequence

from kexp.core.errors import InputError
from kexp.core.experiment import Experiment
from kexp.core.point import Point
from kexp.engines.family import Tuning
from kexp.engines.incumbents import package_of, servers_triton, with_engines_tables
from kexp.engines.mamba import file
from kexp.engines.mamba.interface import INTERFACE
from kexp.tables.table import Entry, Table

FOLLOW_UP = None


def validate(experiment: Experiment) -> None:
    package_of(experiment, INTERFACE).verify()
    if (values := experiment.values)["heads"] % values["groups"]:
        message = f"kernel.groups={values['groups']} must divide kernel.heads={values['heads']}"
        raise InputError(message, key="kernel.groups")


def prepare(tuning: Tuning) -> Tuning:
    servers_triton(package := package_of(tuning.experiment, INTERFACE), tuning.experiment)
    return with_engines_tables(tuning, file_names, lambda name: file.loaded_file(name, package.tables), _entries)


def file_names(experiment: Experiment, device: str) -> list[str]:
    return [file.filename(experiment.values, device)]


def _entries(experiment: Experiment, tables: Sequence[Table | None]) -> Iterator[Entry]:
    for case, config in tables[0].entries if tables[0] else ():
        batch = case[file.AXIS] / experiment.values["heads"]
        yield Entry(Point(batch=batch), Point({knob: config[knob] for knob in file.KNOBS}))
