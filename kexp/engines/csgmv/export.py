"""A tuned table as SGLang's LoRA files, one for each layer."""

from collections.abc import Collection, Iterator

from kexp.engines import keyed
from kexp.engines.csgmv import file
from kexp.engines.exporting import by_layer, is_of_family, tuned_device_for
from kexp.tables.table import Table


def accepts(table: Table, engine: str) -> bool:
    return is_of_family(table, "csgmv")


def engine_files(table: Table, engine: str) -> dict[str, str]:
    device, settings = tuned_device_for(table, engine), table.provenance["settings"]
    folder = file.version_folder(table.provenance["triton"].partition("+")[0])
    return {
        str(folder / file.filename(settings["op"], *layer, settings["rank"], device)): keyed.encode(configs)
        for layer, configs in by_layer(table, "chunk").items()
    }


def engine_notes(table: Table, engine: str, written: Collection[str]) -> Iterator[str]:
    if {case["chunk"] for case, _ in table.entries} == {16}:
        yield "It was tuned for chunks of 16. With a larger --max-lora-chunk-size, tune cases.chunk=[16,32,128]."


def advice(table: Table, engine: str) -> str:
    return (
        f"To use it: {file.FOLDER_VARIABLE}={{folder}} python -m sglang.launch_server --enable-lora ...\n"
        "That folder replaces all of SGLang's packaged LoRA tables."
    )
