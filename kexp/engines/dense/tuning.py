"""Jobs on an engine's dense block-FP8 kernel. A job stands for one file for each of its layers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from kexp.core.experiment import Experiment
from kexp.core.fields import Fields
from kexp.core.point import Point
from kexp.engines.dense import file
from kexp.engines.dense.interface import INTERFACES
from kexp.engines.family import Tuning
from kexp.engines.incumbents import engine_of, layers_of, package_of, require_fp8, servers_triton, with_engines_tables
from kexp.models.model import parse_block_shape
from kexp.tables.table import Entry, Table

FOLLOW_UP = None


def validate(experiment: Experiment) -> None:
    package_of(experiment, INTERFACES[engine_of(experiment)]).verify()
    layers_of(experiment)
    (settings := Fields({"block_shape": list(experiment.values["block_shape"] or ()) or None}, "kernel")).require(
        "block_shape"
    )
    parse_block_shape(settings, "block_shape")
    require_fp8(experiment.hardware)


def prepare(tuning: Tuning) -> Tuning:
    experiment = tuning.experiment
    servers_triton(package := package_of(experiment, INTERFACES[engine_of(experiment)]), experiment)
    labels = Point(experiment.labels, installed_in=str(package.tables.relative_to(package.root.parent) / "configs"))
    tuning = tuning._replace(experiment=replace(experiment, labels=labels))
    return with_engines_tables(tuning, file_names, lambda name: file.loaded_file(name, package.tables), _entries)


def file_names(experiment: Experiment, device: str) -> list[str]:
    engine, blocks = engine_of(experiment), experiment.values["block_shape"]
    return [file.filename(engine, layer.N, layer.K, blocks, device) for layer in layers_of(experiment)]


def _entries(experiment: Experiment, tables: Sequence[Table | None]) -> Iterator[Entry]:
    for layer, table in zip(layers_of(experiment), tables, strict=True):
        for case, config in table.entries if table else ():
            yield Entry(Point(layer=str(layer), **case), Point({"num_warps": 4, "num_stages": 3} | config))
