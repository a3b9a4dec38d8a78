"""Jobs on SGLang's LoRA kernels. A job stands for one file for each of its layers."""

from collections.abc import Iterator, Sequence

from kexp.core.experiment import Experiment
from kexp.core.point import Point
from kexp.engines.csgmv import file
from kexp.engines.csgmv.interface import INTERFACE
from kexp.engines.family import Tuning
from kexp.engines.incumbents import layers_of, package_of, servers_triton, with_engines_tables
from kexp.tables.table import Entry, Table

FOLLOW_UP = None
SILENT = {"num_warps": 4, "num_stages": 3}  # Triton's own defaults


def validate(experiment: Experiment) -> None:
    package_of(experiment, INTERFACE).verify()
    layers_of(experiment)


def prepare(tuning: Tuning) -> Tuning:
    package = package_of(tuning.experiment, INTERFACE)
    triton = servers_triton(package, tuning.experiment)
    return with_engines_tables(
        tuning, file_names, lambda name: file.loaded_file(name, package.tables, triton), _entries
    )


def file_names(experiment: Experiment, device: str) -> list[str]:
    values = experiment.values
    return [file.filename(values["op"], *layer, values["rank"], device) for layer in layers_of(experiment)]


def _entries(experiment: Experiment, tables: Sequence[Table | None]) -> Iterator[Entry]:
    for layer, table in zip(layers_of(experiment), tables, strict=True):
        for case, config in table.entries if table else ():
            yield Entry(Point(layer=str(layer), **case), Point(SILENT | config))
