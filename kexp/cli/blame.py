"""Where in a user's YAML an error lies. A message names its key, and the file is read again to find that key's line."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import yaml

from kexp.core.errors import InputError
from kexp.core.files import read_text

WORD = re.compile(r"[\w./\[\]-]+")  # a key, such as profiles[2].tp; or a path, which must not pass for its parts


@contextmanager
def blaming(*files: Path | None, groups: Mapping[Path, str] = {}, overridden: Collection[str] = ()) -> Iterator[None]:
    """Puts the place before an InputError: the first of `files`, unless a line of any of them sets the key named.

    `groups` has files that each hold one block, with that block's key. No file is to blame for an `overridden` key.
    """
    given = [file for file in files if file]
    try:
        yield
    except InputError as error:
        prefixes = {**dict.fromkeys(given, ""), **{file: f"{key}." for file, key in groups.items()}}
        place = _place(str(error), prefixes, overridden) or next(iter(given), None)
        if place is None or any(str(error).startswith(f"{file}, line") for file in prefixes):
            raise
        raise InputError(f"{place}: {error}") from None


def _place(message: str, prefixes: Mapping[Path, str], overridden: Collection[str]) -> str | None:
    texts = {file: read_text(file) for file in prefixes}
    roots = {file: yaml.compose(text, yaml.BaseLoader) for file, text in texts.items()}
    if quoted := re.match(r"constraint '(.+?)' ", message):
        for file, text in texts.items():
            if (place := text.find(quoted[1])) >= 0:
                return f"{file}, line {len(text[: place + 1].splitlines())}"
    for word in WORD.findall(message.split(". ")[0]):  # later sentences give advice, and name other keys
        key = word.rstrip(".")
        if key in overridden:
            return None
        for file, prefix in prefixes.items():
            steps = key.removeprefix(prefix).replace("[", ".").replace("]", "").split(".")
            if key.startswith(prefix) and (line := _line(roots[file], steps)):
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
