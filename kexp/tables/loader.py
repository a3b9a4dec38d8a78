"""Reading a table of any kind, and picking one from a folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kexp.core.dtypes import short_name
from kexp.core.errors import InputError
from kexp.core.files import read_json
from kexp.core.layout import TABLE, is_set_aside
from kexp.core.point import freeze, spell
from kexp.tables import mla, moe, native
from kexp.tables.table import Table

DEFAULT_SHAPE = {"down": False}  # a second GEMM's table is picked only when asked for


def read_table(path: Path) -> Table:
    """A table file, or a run folder's."""
    path = path / TABLE if path.is_dir() else path
    content = read_json(path)
    if native.is_native(content):
        return native.decode(content, path)
    return mla.decode(content, path) if mla.is_mla(content, path) else moe.decode(content, path)


def read_or_fall_back(path: Path, strict: bool) -> Table:
    """As the MLA reader does, a missing file of its kind gives the default file beside it."""
    default = path.with_name(mla.DEFAULT_FILE)
    if path.exists() or not mla.MlaName.parse(path.name) or not default.exists():
        return read_table(path)
    return _fallback(default, f"there is no {path}", strict)


def _fallback(default: Path, cause: str, strict: bool) -> Table:
    table = read_table(default)
    table.strict = strict
    table.complain("file", f"{cause}, which leaves only {default}")
    return table


def pick_table(
    folder: Path, shape: Mapping[str, Any], device: str | None, triton: str | None, strict: bool = False
) -> Table:
    """The table for this shape: of this device if there is one, and then of this Triton."""
    tables = [read_table(path) for path in table_files(folder) if path.name != mla.DEFAULT_FILE]
    fitting = [table for table in tables if has_shape(table, shape)]
    is_tuned_here = any(is_for_device(table, device) for table in fitting)
    if not is_tuned_here and (default := folder / mla.DEFAULT_FILE).exists() and ("QH" in shape or not tables):
        return _fallback(
            default, f"{folder} has no table for {spell(shape) or 'any shape'} on {device or 'this machine'}", strict
        )
    if not tables:
        raise InputError(f"{folder} holds no table")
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
    ignored = () if "kernel" in table.provenance else ("K", "topk", "ep", "dtype")
    wanted = DEFAULT_SHAPE | dict(shape)
    return all(
        _agrees(name, known[name], value) if name in known else name in ignored for name, value in wanted.items()
    )


def is_for_device(table: Table, device: str | None) -> bool:
    tuned_on = table.provenance.get("device")
    if not device or not tuned_on:
        return False
    return tuned_on == mla.device_word(device) or moe.device_word(tuned_on, "vllm") == moe.device_word(device, "vllm")


def _agrees(name: str, known: Any, wanted: Any) -> bool:
    if name.endswith("dtype"):
        return short_name(wanted) in map(short_name, known if isinstance(known, list) else [known])
    return bool(freeze(known) == freeze(wanted))


def _shape_of(table: Table) -> dict[str, Any]:
    labels = {name: table.provenance[name] for name in ("kernel", "model", "down") if table.provenance.get(name)}
    return {**labels, **table.provenance.get("settings", {}), **table.provenance.get("shapes", {})}


def table_files(folder: Path) -> list[Path]:
    """Without the runs that were set aside, and the files of another back end's schema."""
    return [
        path for path in sorted(folder.rglob("*.json")) if not is_set_aside(path.parent, folder) and _is_table(path)
    ]


def _is_table(path: Path) -> bool:
    if name := moe.MoeName.parse(path.name):
        return not name.backend
    return path.name == TABLE or bool(mla.MlaName.parse(path.name)) or _looks_native(path)


def _looks_native(path: Path) -> bool:
    try:
        return {"format", "axes", "entries"} <= read_json(path).keys()
    except InputError:
        return False
