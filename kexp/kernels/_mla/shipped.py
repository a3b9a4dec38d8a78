"""Which of kexp's own MLA tables serves a shape on a card."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kexp.core.point import format_pairs
from kexp.engines.loader import has_shape, is_for_device, pick_table, read_table, table_files
from kexp.tables.table import Table

SHIPPED_TABLES = Path(__file__).parents[1] / "mla_tables"
CAPABILITIES = {"H100": 90}  # of the cards in the tables' names


def nearest_table(shape: Mapping[str, Any], device: str | None, capability: int | None) -> Table:
    """The table of this architecture with the nearest head count, or else the default file.

    Cards of one architecture have the same shared memory. The widths of a key and a value decide how much of it a
    config needs; the head count does not, and no cache is wider than the tables' bf16.
    """
    widths = {name: shape[name] for name in ("KVH", "QKD", "VD")}
    fitting = [
        table
        for table in map(read_table, table_files(SHIPPED_TABLES))
        if has_shape(table, widths) and CAPABILITIES[table.provenance["device"]] == capability
    ]
    if not fitting or shape["cache_dtype"] not in ("bf16", "fp16", "fp8"):
        return pick_table(SHIPPED_TABLES, shape, device, None)

    def distance(table: Table) -> tuple[float, bool]:
        return abs(math.log(table.provenance["shapes"]["QH"] / shape["QH"])), not is_for_device(table, device)

    table = min(fitting, key=distance)
    if not (has_shape(table, shape) and is_for_device(table, device)):
        table.complain("file", f"kexp has no table for {format_pairs(shape)} on {device}, and uses {table.name}")
    return table
