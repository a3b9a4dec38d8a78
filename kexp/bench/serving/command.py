"""A config as a server's command, environment and options file. No shell is involved, so text stays text."""

import json
import re
import shlex
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kexp.core.point import Config, nest
from kexp.core.serving import KnobRule, Serving

PLACEHOLDERS = ("port", "model", "options", "python")


class ServerCommand(NamedTuple):
    words: list[str]
    env: dict[str, str]
    options: dict[str, Any]
    proofs: list[str]
    """What the log must hold."""

    def __str__(self) -> str:
        return " ".join([*(f"{name}={shlex.quote(value)}" for name, value in self.env.items()), shlex.join(self.words)])


def command_for(serving: Serving, config: Config, port: int, options_file: Path) -> ServerCommand:
    engine = serving.engine
    known = {"port": str(port), "model": serving.model or "", "options": str(options_file), "python": sys.executable}
    env = {name: filled(_text(value), known) for name, value in engine.env.items()}
    launch = ServerCommand([filled(word, known) for word in engine.command], env, {}, [])
    for name, chosen in config.items():
        rule = engine.knobs[name]
        if (value := rule.values.get(_text(chosen).lower(), chosen)) is None:
            continue
        if rule.loaded:
            value = str(Path(value).expanduser().absolute())
            launch.proofs.append(filled(rule.loaded, {"value": value}))
        launch.words.extend(_words(rule, value))
        launch.env.update({rule.env: _text(value)} if rule.env else {})
        launch.options.update({rule.option: value} if rule.option else {})
    return launch._replace(options=nest(launch.options))


def filled(text: str, known: Mapping[str, str]) -> str:
    return re.sub(r"\{(\w+)\}", lambda found: known.get(found[1], found[0]), text)


def _words(rule: KnobRule, value: object) -> Iterable[str]:
    if rule.flag:
        return [rule.flag] * value if isinstance(value, bool) else [rule.flag, _text(value)]
    return map(_text, rule.flags.get(_text(value).lower(), ()))


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
