"""Reads a server's command line as the engine's own parser does, and changes single flags of it.

kexp has no list of an engine's flags. It is asked about one flag at a time, and knows each way in which that flag can
be spelt. Every other word passes through untouched, so a changed line is still the user's own.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import yaml

from kexp.core import secrets
from kexp.core.errors import InputError
from kexp.core.fields import as_number
from kexp.core.files import read_text
from kexp.core.point import flatten, nest

CONFIG = "--config"
FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(=.*)?", re.DOTALL)
SIZE_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
OFF = ("0", "false", "off", "disabled")


@dataclass(frozen=True)
class Syntax:
    """How one engine's parser spells its flags. The default suits a server that kexp does not know."""

    engine: str | None = None
    launcher: str = "(?!)"
    """A pattern for the words that start the server, joined by spaces and without their folders."""
    aliases: tuple[tuple[str, ...], ...] = ()
    abbreviates: bool = False
    """Whether the start of a flag stands for the flag, as in argparse."""
    whole_flags: tuple[str, ...] = ()
    """The flags that are also the start of another, and so are no abbreviation."""
    lists: tuple[str, ...] = ()
    """The flags that take several values."""
    reads_config: bool = False
    """Whether --config names a YAML file of flags, which the command line overrides."""
    has_negation: Callable[[str], bool] = lambda flag: False
    """Whether a flag has a `--no-` form, for which `false` stands in that file."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """The environment variable that gives a flag its default."""

    def names(self, spelling: str, flag: str) -> bool:
        """Returns whether the engine takes this spelling for the flag."""
        spelling, flag = spelling.replace("_", "-"), flag.replace("_", "-")
        known = next((names for names in self.aliases if flag in names), (flag,))
        may_be_short = self.abbreviates and spelling.startswith("--") and spelling not in self.whole_flags
        return spelling in known or (may_be_short and any(name.startswith(spelling) for name in known))


class Argument(NamedTuple):
    """A flag as it is spelt, with all the words up to the next flag. The last of those may be a positional."""

    spelling: str
    values: tuple[str, ...]
    position: int = 0
    is_joined: bool = False
    """Whether it is written `--flag=value`."""


def parse_size(text: str) -> int | None:
    """Reads a count such as 4096, 32k or 32K, as vLLM does. Returns None for any other text."""
    size = re.fullmatch(r"(\d+)|(\d+(?:\.\d+)?)([kmgKMG])", text)
    return size and (int(size[1]) if size[1] else int(float(size[2]) * SIZE_SUFFIXES[size[3]]))


def quantity(text: str | None) -> object:
    """Returns the number that a flag's value spells, so that 16K equals 16384. Any other text stays as it is."""
    return parse_size(text or "") or as_number(text)


def split_flags(words: Sequence[str]) -> list[Argument]:
    """Groups words by flag. Any words before the first flag are left out."""
    found: list[Argument] = []
    for index, word in enumerate(words):
        if FLAG.fullmatch(word):
            spelling, is_joined, value = word.partition("=")
            found.append(Argument(spelling, (value,) if is_joined else (), index, bool(is_joined)))
        elif found:
            found[-1] = found[-1]._replace(values=(*found[-1].values, word))
    return found


@dataclass(frozen=True)
class CommandLine:
    syntax: Syntax
    launcher: tuple[str, ...]
    """The words that start the server, such as `vllm serve`, after those of any wrapper."""
    flags: tuple[str, ...]
    variables: Mapping[str, str] = field(default_factory=dict)
    """The variables that the line sets. The server also inherits kexp's own."""

    def __str__(self) -> str:
        variables = (f"{name}={secrets.shell_word(value)}" for name, value in self.variables.items())
        return " ".join([*variables, *map(secrets.shell_word, self.argv)])

    @property
    def argv(self) -> list[str]:
        return [*self.launcher, *self.flags]

    def variable(self, name: str) -> str | None:
        return self.variables.get(name, os.environ.get(name))

    def values(self, flag: str) -> tuple[str, ...] | None:
        """Returns the values that the server gets for a flag, or None if it is not given. The last mention wins."""
        if given := self._mentions(flag):
            return given[-1].values if flag in self.syntax.lists else given[-1].values[:1]
        inherited = self.variable(self.syntax.variables.get(flag, ""))
        return None if inherited is None else (inherited,)

    def value(self, flag: str) -> str | None:
        """Returns a flag's first value. `--flag.key` is one key of a flag that takes JSON."""
        head, is_dotted, key = flag.partition(".")
        if not is_dotted:
            return next(iter(self.values(flag) or ()), None)
        found = flatten(self.mapping(head)).get(key)
        return found if found is None or isinstance(found, str) else json.dumps(found)

    def integer(self, flag: str) -> int | None:
        text = self.value(flag)
        if text is not None and (type(number := as_number(text)) is not int or number < 1):
            raise InputError(f"the server's {flag} must be a whole number of at least 1; got '{text}'")
        return None if text is None else int(text)

    def mapping(self, flag: str) -> dict[str, Any]:
        """Returns a flag's JSON. As in vLLM, keys that are given as `--flag.key` replace all of the JSON."""
        if dotted := self._dotted(flag):
            return nest({one.spelling.partition(".")[2]: _from_json(one.values[0]) for one in dotted if one.values})
        content = _from_json(text := self.value(flag) or "{}")
        if not isinstance(content, dict):
            raise InputError(f"the server's {flag} must be a JSON object; got '{text}'")
        return content

    def switch(self, flag: str) -> bool | None:
        """Returns whether a flag with no value is in force, or None if neither it nor its opposite is given."""
        if given := self._switches(flag):
            return _polarity(given[-1].spelling)[1] == _polarity(flag)[1]
        positive, is_on = _polarity(flag)
        inherited = self.variable(self.syntax.variables.get(positive, ""))
        return None if inherited is None else (inherited.lower() not in OFF) == is_on

    def has(self, *words: str) -> bool:
        """Returns whether all these flags are in force, with these values."""
        return all(map(self._is_in_force, split_flags(words)))

    def with_flags(self, *words: str) -> Self:
        """Returns the line with these flags in force. Each takes the place of the user's own, or else goes last."""
        arguments = split_flags(words)
        is_repeated = len({one.spelling for one in arguments}) < len(arguments)
        if self.syntax.engine is None or is_repeated:  # such flags may add up, so none can replace another
            return replace(self, flags=(*self.flags, *words))
        line = self
        for argument in arguments:
            if not line._is_in_force(argument):
                line = line._with(argument)
        return line

    def without(self, flag: str, is_switch: bool = False) -> Self:
        """Returns the line without a flag. If the config file has it, the file's other entries become flags."""
        mentions = self._switches if is_switch else self._mentions
        if any(one in self._from_file for one in mentions(flag)):
            has_model = not FLAG.fullmatch(self.flags[0])  # it overrides the file's, and would clash with a flag
            kept = (one for one in self._from_file if not (has_model and one.spelling in ("--model", "--model-path")))
            entries = (word for one in kept for word in (one.spelling, *one.values))
            rest = self._edited([one for one in self._own if one.spelling == CONFIG], (), takes=1)
            first = next((one.position for one in rest._own), len(rest.flags))
            return replace(rest, flags=(*rest.flags[:first], *entries, *rest.flags[first:])).without(flag, is_switch)
        variables = {name: value for name, value in self.variables.items() if name != self.syntax.variables.get(flag)}
        return replace(self._edited(mentions(flag), (), 0 if is_switch else self._arity(flag)), variables=variables)

    def with_variables(self, variables: Mapping[str, str]) -> Self:
        return replace(self, variables={**self.variables, **variables})

    def _is_in_force(self, argument: Argument) -> bool:
        flag, wanted = argument.spelling, argument.values
        if not wanted:
            return bool(self.switch(flag))
        given = (self.value(flag),) if "." in flag else self.values(flag) or ()
        return list(map(quantity, given)) == list(map(quantity, wanted))

    def _with(self, argument: Argument) -> Self:
        flag, values = argument.spelling, argument.values
        if not values:
            return self._edited([one for one in self._switches(flag) if one in self._own], (flag,), takes=0)
        head, is_dotted, key = flag.partition(".")
        if is_dotted and (dotted := self._dotted(head)):  # vLLM would keep only one of two spellings of the head
            spelling = f"{dotted[-1].spelling.partition('.')[0]}.{key}"
            return self._edited([one for one in dotted if one.spelling == spelling], (spelling, *values), takes=1)
        if is_dotted and (content := self.mapping(head)):  # a dotted key would replace all of the user's JSON
            merged = nest(flatten(content) | {key: _from_json(values[0])})
            return self._with(Argument(head, (json.dumps(merged),)))
        own = [one for one in self._mentions(flag) if one in self._own]
        return self._edited(
            own, (own[-1].spelling if own else flag, *values), None if values[1:] else self._arity(flag)
        )

    def _edited(self, old: Sequence[Argument], new: Sequence[str], takes: int | None) -> Self:
        """Removes arguments, each with at most `takes` values, and puts the new words where the last one was."""
        words = list(self.flags) if old else [*self.flags, *new]
        for one in reversed(old):
            count = 1 if one.is_joined else 1 + len(one.values[:takes])
            words[one.position : one.position + count] = new if one is old[-1] else ()
        return replace(self, flags=tuple(words))

    def _arity(self, flag: str) -> int | None:
        return None if flag in self.syntax.lists else 1

    def _mentions(self, flag: str) -> list[Argument]:
        return [one for one in (*self._from_file, *self._own) if self.syntax.names(one.spelling, flag)]

    def _switches(self, flag: str) -> list[Argument]:
        positive = _polarity(flag)[0]
        return [
            one for one in (*self._from_file, *self._own) if self.syntax.names(_polarity(one.spelling)[0], positive)
        ]

    def _dotted(self, flag: str) -> list[Argument]:
        return [one for one in self._own if "." in one.spelling and self.syntax.names(one.spelling.split(".")[0], flag)]

    @cached_property
    def _own(self) -> list[Argument]:
        return split_flags(self.flags)

    @cached_property
    def _from_file(self) -> list[Argument]:
        # The engines look for the bare word, and so ignore `--config=FILE`.
        named = [one.values for one in self._own if one.spelling == CONFIG and not one.is_joined]
        if not self.syntax.reads_config or not named:
            return []
        if len(named) > 1 or not named[0]:
            raise InputError(f"the server's {CONFIG} takes one file, and can be given once")
        return list(_file_arguments(Path(named[0][0]), self.syntax))


def _file_arguments(path: Path, syntax: Syntax) -> Iterator[Argument]:
    text = read_text(path)
    try:
        content = yaml.safe_load(text) or {}
    except yaml.MarkedYAMLError as error:
        where = f"{path}, line {error.problem_mark.line + 1}" if error.problem_mark else path
        raise InputError(f"{where}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:  # a control character, or a date that does not exist
        raise InputError(f"{path} is not valid YAML: {str(error).splitlines()[0]}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must map the server's flags to their values, as in `max-model-len: 4096`")
    secrets.conceal_file({"engine": content})
    for key, value in content.items():
        if value is False and syntax.has_negation(f"--{key}".replace("_", "-")):
            yield Argument(f"--no-{key}", (), -1)
        elif value is not False and value != []:
            listed = [] if value is True else value if isinstance(value, list) else [value]
            words = (json.dumps(item) if isinstance(item, dict) else str(item) for item in listed)
            yield Argument(f"--{key}", tuple(words), -1)


def _polarity(switch: str) -> tuple[str, bool]:
    """Returns a switch's positive form, and whether this form turns it on: `--disable-x` turns `--enable-x` off."""
    switch = switch.replace("_", "-")
    affirmed = re.sub("^--no-", "--", switch)
    positive = re.sub("^--disable-", "--enable-", affirmed)
    return positive, (affirmed == switch) == (positive == affirmed)


def _from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
