"""Where in a user's YAML an error lies. The error has its key, and the file is read again to find that key's line."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import yaml

from kexp.core.errors import InputError
from kexp.core.files import read_text


@contextmanager
def locating_errors(
    *files: Path | None, groups: Mapping[Path, str] = {}, overridden: Collection[str] = ()
) -> Iterator[None]:
    """Put the place before an InputError's message: the line that sets its key, or else the first of `files`.

    `groups` has files that each hold one block, with that block's key. An `overridden` key has no line.
    """
    given = [file for file in files if file]
    try:
        yield
    except InputError as error:
        prefixes = {**dict.fromkeys(given, ""), **{file: f"{key}." for file, key in groups.items()}}
        place = _place(error, prefixes, overridden) or next(iter(given), None)
        if place is None or error.file in prefixes:
            raise
        raise InputError(f"{place}: {error}") from None


def _place(error: InputError, prefixes: Mapping[Path, str], overridden: Collection[str]) -> str | None:
    for file, prefix in prefixes.items():
        if error.quote and (place := (text := read_text(file)).find(error.quote)) >= 0:
            return f"{file}, line {len(text[: place + 1].splitlines())}"
        if error.key and error.key not in overridden and error.key.startswith(prefix):
            steps = error.key.removeprefix(prefix).replace("[", ".").replace("]", "").split(".")
            if line := _line(yaml.compose(read_text(file), yaml.BaseLoader), steps):
                return f"{file}, line {line}"
    return None


def _line(node: yaml.Node | None, steps: list[str]) -> int | None:
    children: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    if isinstance(node, yaml.MappingNode):
        children = {str(key.value): (key, value) for key, value in node.value}
    elif isinstance(node, yaml.SequenceNode):
        children = {str(place): (item, item) for place, item in enumerate(node.value)}
    if whole := children.get(".".join(steps)):  # the last step, or a key with dots of its own
        return whole[0].start_mark.line + 1
    return _line(children[steps[0]][1], steps[1:]) if steps[0] in children else None
