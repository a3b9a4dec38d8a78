"""A tuned table as vLLM's Mamba file."""

from collections.abc import Collection, Iterator

from kexp.engines import keyed, vllm
from kexp.engines.exporting import is_of_family, safe_entries, tuned_device_for
from kexp.engines.mamba import file
from kexp.tables.table import Table


def accepts(table: Table, engine: str) -> bool:
    return is_of_family(table, "mamba")


def engine_files(table: Table, engine: str) -> dict[str, str]:
    device, settings = tuned_device_for(table, engine), table.provenance["settings"]
    configs = {case["batch"] * settings["heads"]: config for case, config in safe_entries(table)}
    return {file.filename(settings, device): keyed.encode(configs, table.provenance.get("triton"))}


def engine_notes(table: Table, engine: str, written: Collection[str]) -> Iterator[str]:
    yield f"It was tuned with {table.provenance['settings']['heads']} heads, which the file's name does not say."


def advice(table: Table, engine: str) -> str:
    return f"{vllm.FOLDER_ADVICE}\nvLLM's log then says 'Using SSM config from ...'."
