"""Reading a table of any kind, and picking one from a folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kexp.core.dtypes import short_name
from kexp.core.errors import InputError
from kexp.core.files import read_json
from kexp.core.layout import TABLE, is_set_aside
from kexp.core.point import freeze, spell
from kexp.tables import moe, native
from kexp.tables.table import Table

DEFAULT_SHAPE = {"down": False}  # a second GEMM's table is picked only when asked for


def read_table(path: Path) -> Table:
    """A table file, or a run folder's."""
    path = path / TABLE if path.is_dir() else path
    content = read_json(path)
    return native.decode(content, path) if native.is_native(content) else moe.decode(content, path)


def pick_table(folder: Path, shape: Mapping[str, Any], device: str | None, triton: str | None) -> Table:
    """The table for this shape: of this device if there is one, and then of this Triton."""
    tables = _tables_under(folder)
    if not tables:
        raise InputError(f"{folder} holds no table")
    fitting = [table for table in tables if has_shape(table, shape)]
    if not fitting:
        held = "".join(f"\n  {table.name}: {spell(_shape_of(table))}" for table in tables[:20])
        raise InputError(f"{folder} holds no table for {spell(shape)}. It holds:{held}")
    fitting = [table for table in fitting if is_for_device(table, device)] or fitting
    fitting = [table for table in fitting if table.provenance.get("triton") == triton] or fitting
    if len(fitting) > 1:
        held = "".join(f"\n  {table.name}: {spell(_shape_of(table))}" for table in fitting[:20])
        raise InputError(f"{len(fitting)} tables could serve {device or 'this machine'}. Name a shape or a file:{held}")
    return fitting[0]


def has_shape(table: Table, shape: Mapping[str, Any]) -> bool:
    known = DEFAULT_SHAPE | _shape_of(table)
    # An engine's file name leaves out part of the shape, and the engine loads it whatever that part is.
    lenient = "kernel" not in table.provenance
    wanted = DEFAULT_SHAPE | dict(shape)
    return all(_agrees(name, known[name], value) if name in known else lenient for name, value in wanted.items())


def is_for_device(table: Table, device: str | None) -> bool:
    tuned_on = table.provenance.get("device")
    return bool(device and tuned_on) and moe.device_word(str(tuned_on), "vllm") == moe.device_word(str(device), "vllm")


def _agrees(name: str, known: Any, wanted: Any) -> bool:
    if name == "dtype":
        return short_name(wanted) in map(short_name, known if isinstance(known, list) else [known])
    return bool(freeze(known) == freeze(wanted))


def _shape_of(table: Table) -> dict[str, Any]:
    labels = {name: table.provenance[name] for name in ("kernel", "model") if table.provenance.get(name)}
    return {**labels, **table.provenance.get("shapes", {}), **table.provenance.get("settings", {})}


def _tables_under(folder: Path) -> list[Table]:
    tables = []
    for path in sorted(folder.rglob("*.json")):
        if is_set_aside(path.parent, folder):
            continue
        if name := moe.MoeName.parse(path.name):
            if not name.backend:  # another back end's schema
                tables.append(read_table(path))
        elif path.name == TABLE or _looks_native(path):
            tables.append(read_table(path))
    return tables


def _looks_native(path: Path) -> bool:
    try:
        return {"format", "axes", "entries"} <= read_json(path).keys()
    except InputError:
        return False
