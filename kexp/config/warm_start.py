"""`warm_start=FOLDER`: the winners of those earlier runs whose shapes are nearest to this job's."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kexp.core.errors import InputError
from kexp.core.point import flatten, freeze, is_number
from kexp.core.space import Space
from kexp.engines.loader import is_for_device, read_table, shape_of, table_files
from kexp.tables.table import Table

ENOUGH_CONFIGS = 12  # further tables are taken until there are this many, or the tables run out
OTHER_LABEL = math.log(8)  # another dtype or mode counts as a size that is eight times off
OTHER_GPU = math.log(2)


def nearest_winners(folder: Path, shape: Mapping[str, Any], device: str | None, space: Space) -> Table:
    """Returns one table with the entries of the nearest tables, nearest first, and with the nearest one's name."""
    tables = [table for table in map(read_table, table_files(folder)) if table.entries]
    if not (usable := [table for table in tables if _has_knobs(table, space)]):
        which = "table with this space's knobs" if tables else "table"
        raise InputError(f"warm_start={folder} holds no {which}")
    usable.sort(key=lambda table: _distance(shape_of(table), shape) + OTHER_GPU * (not is_for_device(table, device)))
    nearest, entries = usable[0], list(usable[0].entries)
    for table in usable[1:]:
        if table.axes.keys() == nearest.axes.keys() and len({entry.config for entry in entries}) < ENOUGH_CONFIGS:
            entries += table.entries
    return Table(
        nearest.name,
        nearest.axes,
        entries,
        constraints=nearest.constraints,
        provenance=nearest.provenance,
        family=nearest.family,
    )


def _has_knobs(table: Table, space: Space) -> bool:
    """Returns whether the table sets the space's knobs. An engine's file may leave out one that its family fills in."""
    given = flatten(table.entries[0].config)
    return not space.knobs or space.is_whole(space.narrow(given)) or len(space.knobs.keys() - given) == 1 < len(given)


def _distance(known: Mapping[str, Any], shape: Mapping[str, Any]) -> float:
    """Returns how far apart two shapes are. A follow-up job's table counts as one with another label."""
    wanted = {"down": False, **shape}
    return sum(_gap(known[name], value) for name, value in wanted.items() if name in known)


def _gap(known: Any, wanted: Any) -> float:
    if is_number(known) and is_number(wanted) and min(known, wanted) > 0:
        return abs(math.log(known / wanted))
    is_among = isinstance(known, list) and wanted in known  # an engine's file name may stand for several dtypes
    return 0.0 if is_among or freeze(known) == freeze(wanted) else OTHER_LABEL
