"""A tuned table as vLLM's file for the shrink or the expand of linear layers."""

from collections.abc import Collection, Iterator

from kexp.core.point import Config, Point
from kexp.engines import vllm
from kexp.engines.exporting import is_of_family, safe_entries, tuned_device_for
from kexp.engines.lora import file
from kexp.engines.lora.merge import UNTUNED, complete, merged
from kexp.models.layers import Projection
from kexp.tables.table import Table

__all__ = ["accepts", "advice", "engine_files", "engine_notes", "merged"]

MOST_SLICES = 8  # vLLM raises on a number that the file lacks. Mamba's input projection has five.
SMALL_BATCH = 127  # up to here, vLLM's default shrink splits K further


def accepts(table: Table, engine: str) -> bool:
    return is_of_family(table, "lora")


def engine_files(table: Table, engine: str) -> dict[str, str]:
    device, settings = tuned_device_for(table, engine), table.provenance["settings"]
    op, loras = settings["op"], settings["max_loras"] + 1  # its launchers count the tokens with no adapter too
    configs: dict[file.Key, Config] = {}
    for case, config in safe_entries(table):
        K, slices = Projection.parse(case["layer"])
        key = (loras, len(slices), case["M"], *file.shape_keys(op, K, slices, settings["rank"]))
        configs.setdefault(key, Point(config, num_ctas=1))
    for count in set(range(1, MOST_SLICES + 1)) - {key[1] for key in configs}:
        configs |= {(loras, count, m, UNTUNED, UNTUNED): config for m, config in defaults(op, count).items()}
    return {file.filename(op, device): file.encode(complete(configs))}


def defaults(op: str, slices: int) -> dict[int, Config]:
    """What vLLM launches with no file, by the batch size."""
    rest = {"num_warps": 4, "num_stages": 2, "num_ctas": 1}
    if op == "expand":
        return {1: Point(block_m=64, block_n=64 if slices > 1 else 128, block_k=32, **rest)}
    return {
        SMALL_BATCH: Point(block_m=32, block_n=16, block_k=256, split_k=64, **rest),
        SMALL_BATCH + 1: Point(block_m=32, block_n=16, block_k=32, split_k=8, **rest),
    }


def engine_notes(table: Table, engine: str, written: Collection[str]) -> Iterator[str]:
    if table.provenance["settings"]["op"] == "shrink":
        yield "With a shrink file, vLLM sums with atomics even in batch-invariant mode."
        if file.filename(file.MOE_OPS[0], table.provenance["device"]) not in written:
            yield "If the model has experts, tune kernel=vllm_moe_lora too: any folder changes their LoRA's tiles."


def advice(table: Table, engine: str) -> str:
    return f"{vllm.FOLDER_ADVICE} --enable-lora ...\nvLLM's log then says 'Using tuned LoRA kernel configs from ...'."
