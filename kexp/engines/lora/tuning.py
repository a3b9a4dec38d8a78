"""Jobs on vLLM's LoRA kernels for linear layers."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from kexp.core.errors import NoConfigError
from kexp.core.experiment import Experiment
from kexp.core.point import Point
from kexp.engines import vllm
from kexp.engines.family import Tuning
from kexp.engines.incumbents import layers_of, package_of, servers_triton, with_engines_tables
from kexp.engines.lora import file
from kexp.engines.lora.interface import INTERFACE
from kexp.models.layers import Projection
from kexp.tables.table import Entry, Table

FOLLOW_UP = None
IDLE_KEYS = ("num_ctas", "max_nreg", "group_size_m")  # with one tile across the rank, the order of tiles is fixed


def validate(experiment: Experiment) -> None:
    package_of(experiment, INTERFACE).verify()
    layers_of(experiment)


def prepare(tuning: Tuning) -> Tuning:
    servers_triton(package_of(tuning.experiment, INTERFACE), tuning.experiment)
    return with_engines_tables(tuning, file_names, vllm.own_file, _entries)


def file_names(experiment: Experiment, device: str) -> list[str]:
    return [file.filename(experiment.values["op"], device)]


def _entries(experiment: Experiment, tables: Sequence[Table | None]) -> Iterator[Entry]:
    (table,), values = tables, experiment.values
    assert table is not None
    for case in experiment.cases:
        K, slices = Projection.parse(case["layer"])
        k, n = file.shape_keys(values["op"], K, slices, values["rank"])
        with suppress(NoConfigError):  # the file lacks this number of slices
            found = table.lookup(max_loras=values["max_loras"] + 1, slices=len(slices), m=case["M"], k=k, n=n).config
            yield Entry(case, Point({knob: value for knob, value in found.items() if knob not in IDLE_KEYS}))
