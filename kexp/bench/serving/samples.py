"""A file of samples: TensorRT-LLM's JSON or JSON lines, a CSV with a `prompt` column, or text with a prompt a line."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from kexp.core.errors import InputError
from kexp.core.fields import Fields, parse_number
from kexp.core.files import parse_json, read_text, without_top_comments

Sample: TypeAlias = tuple[list[int] | str, int | None]  # the prompt, and the length of its answer if that is given

LENGTH_KEYS = ("output_len", "output_tokens", "output_length", "max_tokens", "max_new_tokens")


def read_samples(path: Path) -> Iterator[Sample]:
    text, suffix = without_top_comments(read_text(path)), path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        records = _rows(path, text)
    elif suffix in (".json", ".jsonl") or (suffix != ".txt" and text.lstrip().startswith(("{", "["))):
        records = _objects(path, text)
    else:
        records = (("", line.strip()) for line in text.split("\n") if line.strip())
    for where, record in records:
        try:
            yield _sample(record)
        except InputError as error:
            raise InputError(f"{path}, {where}: {error}") from None


def _rows(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    header = text.lstrip("\n").partition("\n")[0]
    reader = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=header.count))
    rows = (row for row in reader if any(row))
    try:
        names = [name.strip().lower() for name in next(rows, [])]
        for row in rows:
            if any(row[len(names) :]):
                raise csv.Error(f"it has {len(row)} cells, and the header has {len(names)}")
            yield f"line {reader.line_num}", {name: cell for name, cell in zip(names, row, strict=False) if cell}
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None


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


def _sample(record: object) -> Sample:
    fields = Fields({"prompt": record} if isinstance(record, str) else record, "sample")
    length = next(filter(None, map(fields.integer, LENGTH_KEYS)), None)
    if ids := list(map(parse_number, fields.sequence("input_ids"))):
        if not all(type(token) is int and token >= 0 for token in ids):
            raise InputError("input_ids must be whole numbers of at least 0")
        return ids, length
    if not (prompt := fields.text("prompt") or fields.text("text")):
        raise InputError("a sample needs input_ids or a prompt")
    return prompt, length
