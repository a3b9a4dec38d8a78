"""The records of a file of samples: JSON, JSON lines, a CSV, or text with a prompt a line."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from kexp.core import events
from kexp.core.errors import InputError
from kexp.core.files import parse_json, read_text, without_top_comments


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record, after the words that say where in the file it is."""
    whole, suffix = read_text(path), path.suffix.lower()
    text = without_top_comments(whole)
    if suffix in (".csv", ".tsv"):
        return _rows(path, text)
    if suffix in (".json", ".jsonl") or (suffix != ".txt" and text.lstrip().startswith(("{", "["))):
        return _objects(path, text)
    if text.strip() != whole.strip():  # a prompt may well begin with # or //
        fate = "are sent as prompts" if suffix == ".txt" else "are left out. To send them, name the file .txt"
        events.note(f"{path} begins with lines that look like comments, which {fate}.")
    lines = (whole if suffix == ".txt" else text).split("\n")
    return ((f"line {number}", line.strip()) for number, line in enumerate(lines, 1) if line.strip())


def _rows(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    header, begins = text.lstrip("\n").partition("\n")[0], 1
    # Unless it is strict, the reader makes one cell of all that follows a quote that is never closed.
    reader = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=header.count), strict=True)
    names: list[str] = []
    try:
        for row in reader:
            if not names:
                names = [re.sub(r"\W+", "_", name.strip().lower()) for name in row] if any(row) else []
            elif any(row[len(names) :]):
                raise csv.Error(f"it has {len(row)} cells, and the header has {len(names)}")
            elif any(row):
                yield f"line {begins}", {name: cell for name, cell in zip(names, row, strict=False) if cell}
            begins = reader.line_num + 1
    except csv.Error as error:
        cause = "a quote is never closed" if "end of data" in str(error) else error
        raise InputError(f"{path}, line {begins}: {cause}") from None


def _objects(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines or (len(lines) > 1 and _stands_alone(lines[0][1], path)):
        yield from ((f"line {number}", parse_json(line, path, number)) for number, line in lines)
        return
    content = parse_json(text, path)
    samples = content.get("samples", [content]) if isinstance(content, dict) else content
    yield from ((f"sample {n}", one) for n, one in enumerate(samples if isinstance(samples, list) else [samples], 1))


def _stands_alone(line: str, path: Path) -> bool:
    with suppress(InputError):
        parse_json(line, path)
        return True
    return False
