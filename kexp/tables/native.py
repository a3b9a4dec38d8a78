"""table.json: kexp's own format, the only one that carries constraints and provenance."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kexp.core.constraints import Constraint
from kexp.core.errors import InputError
from kexp.core.files import check_format
from kexp.core.point import point
from kexp.tables.table import Entry, Rule, Table

FORMAT = 1


def is_native(content: Mapping[str, Any]) -> bool:
    return "format" in content or "entries" in content


def encode(table: Table, notes: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """`notes` has what is known of each entry besides its config: its time and its gain."""
    named = {name for constraint in table.constraints for name in constraint.names}
    return {
        "format": FORMAT,
        "provenance": table.provenance,
        "axes": [{"name": name, "rule": rule} for name, rule in table.axes.items()],
        "constraints": [constraint.text for constraint in table.constraints],
        "context": {name: value for name, value in table.context.items() if name in named},
        "default": table.default,
        "failures": [{"case": case, "configs": configs} for case, configs in table.failures.items()],
        "entries": [{**entry._asdict(), **note} for entry, note in zip(table.entries, notes, strict=True)],
    }


def decode(content: Mapping[str, Any], path: Path) -> Table:
    check_format(content.get("format"), FORMAT, path)
    try:
        axes = {axis["name"]: Rule(axis["rule"]) for axis in content["axes"]}
        entries = [
            Entry(point({axis: entry["case"][axis] for axis in axes}), point(entry["config"]))
            for entry in content["entries"]
        ]
        return Table(
            str(path),
            axes,
            entries,
            constraints=[Constraint(text) for text in content["constraints"]],
            context=point(content["context"]),
            default=None if content["default"] is None else point(content["default"]),
            failures={point(at["case"]): list(map(point, at["configs"])) for at in content.get("failures", ())},
            provenance=content["provenance"],
        )
    except KeyError as error:
        raise InputError(f"{path} is not a whole kexp table: {error} is missing") from None
    except (TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{path} is not a valid kexp table: {error}") from None
