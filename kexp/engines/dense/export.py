"""A tuned table as an engine's dense block-FP8 files, one for each layer."""

from collections.abc import Collection, Iterator

from kexp.engines import keyed
from kexp.engines.dense import file
from kexp.engines.exporting import by_layer, is_of_family, tuned_device_for
from kexp.tables.table import Table


def accepts(table: Table, engine: str) -> bool:
    return is_of_family(table, "dense")


def engine_files(table: Table, engine: str) -> dict[str, str]:
    device, blocks = tuned_device_for(table, engine), table.provenance["settings"]["block_shape"]
    return {
        f"{file.FOLDER}/{file.filename(engine, layer.N, layer.K, blocks, device)}": keyed.encode(configs)
        for layer, configs in by_layer(table, "M").items()
    }


def engine_notes(table: Table, engine: str, written: Collection[str]) -> Iterator[str]:
    yield "It was raced against Triton's other configs, and not against another back end."


def advice(table: Table, engine: str) -> str:
    where = table.provenance["installed_in"]
    return f"No variable names a folder for dense tables. Copy {{folder}}/{file.FOLDER}/* into the server's {where}/."
