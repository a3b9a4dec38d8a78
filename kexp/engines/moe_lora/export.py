"""A tuned table as vLLM's four MoE LoRA files."""

from collections.abc import Collection, Iterator

from kexp.engines.exporting import is_of_family, safe_entries, tuned_device_for
from kexp.engines.lora import file
from kexp.engines.lora.export import advice
from kexp.engines.lora.merge import merged
from kexp.engines.moe_lora.knobs import entry_for
from kexp.tables.table import Table

__all__ = ["accepts", "advice", "engine_files", "engine_notes", "merged"]


def accepts(table: Table, engine: str) -> bool:
    return is_of_family(table, "moe_lora")


def engine_files(table: Table, engine: str) -> dict[str, str]:
    """All four get the same keys, for gated experts and for others, so that any lookup finds one `block_m` in all."""
    device, values = tuned_device_for(table, engine), table.provenance["settings"] | table.provenance["shapes"]
    configs = {
        (values["max_loras"], slices, case["M"], values["rank"], values["K"], values["N"]): config
        for case, config in safe_entries(table)
        for slices in (1, 2)
    }
    return {
        file.filename(op, device): file.encode(
            {key: entry_for(one, op.rpartition("_")[2]) for key, one in configs.items()}
        )
        for op in file.MOE_OPS
    }


def engine_notes(table: Table, engine: str, written: Collection[str]) -> Iterator[str]:
    yield "Keep the four MoE LoRA files together: their kernels must agree on block_m."
