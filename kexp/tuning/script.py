"""The command that starts the faster server: the user's own, with a few changes that each have a reason."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from kexp.core import events, secrets
from kexp.engines.command_line import CommandLine
from kexp.engines.dense.file import FOLDER as DENSE_FOLDER
from kexp.engines.plan import TableRequirement, Used
from kexp.results.export import replace_file

SCRIPT = "serve.sh"


class Edit(NamedTuple):
    """One change to a server's command."""

    reason: str
    flags: tuple[str, ...] = ()
    variables: Mapping[str, str] = MappingProxyType({})

    @property
    def words(self) -> str:
        return " ".join([*map("=".join, self.variables.items()), *self.flags])

    def __str__(self) -> str:
        return f"{self.words}: {self.reason}" if self.words else self.reason


def edited(line: CommandLine, edits: Iterable[Edit]) -> CommandLine:
    for edit in edits:
        line = line.with_flags(*edit.flags).with_variables(edit.variables)
    return line


def table_edits(requirements: Sequence[TableRequirement], to: Path) -> list[Edit]:
    """Returns the changes with which a server reads these tables from the folder."""
    variables = dict.fromkeys(one.variable for one in requirements if one.variable)
    edits = [Edit("the server reads the tuned tables from this folder", (), {name: str(to)}) for name in variables]
    for installed in {one.installed_in for one in requirements if one.installed_in}:
        edits.append(Edit(f"You must copy the tables of {to / DENSE_FOLDER} into {installed.configs} yourself."))
    return edits + forcing_edits(requirements)


def forcing_edits(requirements: Sequence[TableRequirement]) -> list[Edit]:
    """Returns the changes that force Triton for those layers that have another back end by default."""
    edits = {}
    for one in requirements:
        if one.usage.used is Used.IF_FORCED and (forcing := one.usage.forcing):
            reason = f"Triton takes the place of {one.usage.backend} for the {one.layers}, and reads their table"
            name, is_variable, value = forcing.partition("=")
            edits[forcing] = Edit(reason, (), {name: value}) if is_variable else Edit(reason, tuple(forcing.split()))
    return list(edits.values())


def write_script(folder: Path, today: CommandLine, edits: Sequence[Edit]) -> Path:
    """Writes serve.sh, which passes its own arguments on to the server. With no edits, it starts today's server."""
    line, path = edited(today, edits), folder / SCRIPT
    heading = "with these changes by `kexp tune`:" if edits else "unchanged, since `kexp tune` proved no gain."
    lines = [
        "#!/bin/sh",
        f"# Your server's command, {heading}",
        *(f"# - {' '.join(str(edit).split())}" for edit in edits),
        *(f"export {name}={secrets.shell_word(value)}" for name, value in line.variables.items()),
        f'exec {" ".join(map(secrets.shell_word, line.argv))} "$@"',
    ]
    if backup := replace_file(path, "".join(f"{one}\n" for one in lines).encode()):
        events.status(f"The earlier {SCRIPT} differed, and is kept as {backup.name}")
    path.chmod(0o755)
    return path
