"""Rows of cells as Markdown or CSV. Users' text stays text in both."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

from kexp.core.cells import csv_cell


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Padded, so that it reads as well on a terminal as it renders."""
    cells = [[escape(cell) for cell in row] for row in (header, *rows)]
    widths = [max(2, *map(len, column)) for column in zip(*cells, strict=True)]
    lines = [[cell.rjust(width) for cell, width in zip(row, widths, strict=True)] for row in cells]
    lines.insert(1, [":".rjust(width, "-") for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def escape(text: str) -> str:
    return re.sub(r"([\\|<`*]|(?<=\])\()", r"\\\1", " ".join(text.split()))


def as_csv(records: Sequence[Mapping[str, object]], columns: Sequence[str]) -> str:
    rows = ([csv_cell(record[name]) if record.get(name, "") != "" else None for name in columns] for record in records)
    return csv_text(columns, rows)


def csv_text(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    """The rows' cells have been through `csv_cell`, or are None for an empty one."""
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(rows)
    return buffer.getvalue()
