"""Keeps tokens, keys and passwords out of everything that kexp prints or stores.

A secret lives only in the environment. As a config is read, each secret in it is replaced by a reference,
`${oc.env:NAME}`, and one that was written out moves into a variable named `KEXP_...`. The rest of kexp sees only
references. `reveal` puts the values back for a server or a kernel, and `masker` takes them out of what those say.
"""

import json
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial, reduce
from itertools import count
from typing import Any
from urllib.parse import quote

from kexp.core.errors import InputError

MASK, PREFIX = "***", "KEXP_"
BLOCKS = ("engine", "check", "hardware", "hydra")  # these hold the commands and variables of other programs
REFERRING_BLOCKS = ("engine", "check", "hardware", "kernel", "space")  # in a resolved config, those with references
COMMAND_PARTS = {
    "engine": ("command", "args", "env", "request", "dummy", "knobs", "levers"),
    "check": ("task",),
    "hardware": ("slurm",),
}
API_KEY_VARIABLES = ("VLLM_API_KEY", "LLAMA_API_KEY")
DISTINCTIVE_LENGTH = 8  # a shorter secret may also be part of an innocent word
CODE_SUFFIXES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hip", ".hpp", ".inc", ".inl", ".py")

REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")
LOOKUP = re.compile(r"\$\{\s*oc\.env:\s*(\w+)")  # a reference as a user writes it, perhaps with a default
SECRET_NAME = re.compile(
    r"(token|secret|password|passwd|passphrase|credentials?|authorization|cookie|(^|[_-])pwd|^sig|[_-](auth|pass|pat|pw)"
    r"|(^-+|api|access|secret|private|license|auth|admin|master)[_-]?keys?)([_-]?\d+)?$",
    re.I,
)
SUSPECT_NAME = re.compile(r"(?i:key)$|(^|_)(TOKEN|SECRET|PASSWORD|HEADERS)(_|$)")  # its value counts if it is opaque
MODEL_TOKEN = re.compile(
    r"(^|[_.-])(per|eos|bos|pad|unk|mask|stop|start|end|first|next|last|max|image)[_-]?token$", re.I
)
NOT_A_SECRET = re.compile(r"\d{0,3}|true|false|none|null|\{\w+\}|.*\$\{.*|\$[A-Z_]\w*|\*\*\*", re.I | re.S)
# A word with a slash must look like base64, so that a path and a model's id stay readable.
OPAQUE = re.compile(r"(?![\d.]+$)[^\s/]{12,}|(?=.*[+=]|(?:[^A-Z]*[A-Z]){6})[A-Za-z\d+/]{22,}={0,2}")
# `--name value`, `name=value` or `name: value` inside a longer text, such as JSON, a shell's line or an override.
NAMED_VALUE = re.compile(
    r"""(?<![\w-])(?!(?:(?<=flag:)|(?<=flag:\ ))[\w-]+,)  # after a knob's `flag: --api-key,` comes another key
    (?P<name>(?P<flag>-)?[\w-]*(?:token|secret|pass\w*|pwd?|credentials?|auth\w*|cookie|sig|pat|keys?)
    (?:[_-]?\d+)?)["']?\s*(?(flag)[=,\s]|[=:])\s*\[?(?P<quote>["'])?
    (?:(?:Bearer|Basic|Token|(?:Api-?)?Key)(?:\ |%20))?+
    (?P<value>(?(quote)(?:(?!(?P=quote)).)+|(?!--)(?:(?!;(?:\w+=|["'\s]|$))[^\s,&"'\[\]{}])++(?![\[{])))""",
    re.I | re.X,
)
KNOWN_FORM = re.compile(
    r"(?<![\w.-])(?:hf_[A-Za-z0-9]{30,}|(?:sk-|nvapi-|gh[pousr]_|github_pat_|glpat-)[\w-]{20,})"
    r"|(?<=Bearer )[\w.+/=~-]{8,}"
)
# A wrapper script may set a secret that kexp never sees, and a server then logs it among its settings.
QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
UNQUOTED = r"(?=[^\s,]{0,64}\d)\w[^\s,()]{7,}"
LOGGED_SETTING = re.compile(
    rf"""((?i:api[_-]?keys?|secret|password|(?:hf|hub|access|auth)[_-]token)(?:["']?:\ ?|=|\ =\ |(?<=-key)\ ))
    (?!["'][$*])(?:\[{QUOTED}(?:,\ ?{QUOTED})*\]|{QUOTED}|(?<!:\ ){UNQUOTED}(?:\ {UNQUOTED})*)""",
    re.X,
)
KEYS_FLAG = re.compile(r"--api[_-]key|--[\w-]*keys")  # it takes several, as vLLM's does
SERVER_COMMAND = re.compile(r"(?<!\S)serve(?!\S)|\.api_server\b")
KEYS_SO_FAR = rf"""(?P<name>{KEYS_FLAG.pattern})(?:["',=\s]+{REFERENCE.pattern})+["',\s]+"""
FURTHER_KEY = re.compile(KEYS_SO_FAR + r"""(?P<value>(?=\w*[A-Za-z])\w[\w.+/~-]{11,}=*)(?![^"',\s\]])""")
FURTHER_WORD = re.compile(KEYS_SO_FAR + r"""(?P<value>\w[^\s"',;&|<>\]]*+)(?![<>])""")
URL_PASSWORD = re.compile(r"://[^\s/:@$]*:(?P<value>[^\s/]+)@")
URL_TOKEN = re.compile(r"://(?P<value>[^\s/:@$]{12,})(?=(?::[^\s/]*)?@)")

_revealed: set[str] = set()  # the variables whose values this process has handed out

Mask = Callable[[str], str]
Substitute = Callable[[str, str], str]  # from a secret's name and value to the text that takes its place


class Masker(tuple[Mask, ...]):
    """Masks that apply in turn. Each can be unpickled by a Python that has no kexp."""

    def __call__(self, text: str) -> str:
        return reduce(lambda masked, mask: mask(masked), self, text)


def is_secret(name: str, value: str) -> bool:
    """Returns whether this value of a flag, a variable or a key is a secret."""
    if NOT_A_SECRET.fullmatch(value) or MODEL_TOKEN.search(name) or ("/" in value and os.path.exists(value)):  # noqa: PTH110
        return False
    return bool(SECRET_NAME.search(name) or (SUSPECT_NAME.search(name) and OPAQUE.fullmatch(value)))


def may_hold_secret(filename: str, content: bytes) -> bool:
    """Returns whether a file is named like a key or `.env`, or has a secret by its value, its form or its name."""
    if filename.startswith(".") or filename.endswith((".pem", ".key")) or SECRET_NAME.search(filename.split(".")[0]):
        return True
    if mask(text := content.decode(errors="replace")) != text or "PRIVATE KEY-----" in text:
        return True
    if "\0" in text:  # a tensor's bytes name nothing, and would take seconds to search
        return False
    is_code = filename.endswith(CODE_SUFFIXES)  # there, `token = blockIdx.x` is an expression
    named = (found for found in NAMED_VALUE.finditer(text) if found["quote"] or not is_code)
    is_in_url = URL_PASSWORD.search(text) or URL_TOKEN.search(text)
    return bool(is_in_url) or any(is_secret(found["name"], found["value"]) for found in named)


def conceal_overrides(words: Iterable[str]) -> list[str]:
    """Returns a command line with a reference in the place of each secret."""

    def concealed(word: str) -> str:
        key, is_override, value = word.partition("=")
        steps = key.lstrip("+~").split(".")
        if not is_override or (steps[0] not in BLOCKS and not key.startswith("-")):
            return word
        if is_secret(steps[-1], bare := value.strip("'\"")) and not value.startswith(("[", "{")):
            return f"{key}={_store(steps[-1], bare)}"
        return f"{key}={_refer_to(_replace_in_text(value, _store), _in_environment())}"

    return _replace_after_flags(map(concealed, words), _store)


def conceal_command(words: Iterable[str]) -> list[str]:
    """Returns a server's command, with any `NAME=value` before it, with a reference in the place of each secret."""
    return list(_refer_to(_replace(list(words), _store), _in_environment()))


def conceal_file(content: Mapping[str, Any]) -> None:
    """Replaces each secret that a YAML file spells out by a reference, before Hydra can copy it anywhere."""
    for key, block in content.items():
        if str(key).partition(".")[0] in BLOCKS and isinstance(block, dict):
            block.update(_replace(block, _store))


def conceal_resolved(config: dict[str, Any], variables: Collection[str]) -> dict[str, Any]:
    """Returns a resolved config with references again. `variables` are those that it has read."""
    read = {name: os.environ[name] for name in variables if os.environ.get(name)}
    named = {name: value for name, value in read.items() if is_secret(name, value)}
    # Any long word from the environment may be a token, whatever the variable is called.
    suspected = _in_environment() | {name: value for name, value in read.items() if OPAQUE.fullmatch(value)}
    suspected |= {name: value for name, value in named.items() if not name.startswith(PREFIX)}

    def substitute(name: str, secret: str) -> str:
        source = next((variable for variable, value in read.items() if value == secret), None)
        return _reference(source) if source else _store(name, secret)

    concealed = dict(config)
    for key, parts in COMMAND_PARTS.items():
        if isinstance(block := config.get(key), dict):
            own = _replace({part: block[part] for part in parts if part in block}, substitute)
            concealed[key] = block | _refer_to(own, suspected)
    for key in ("kernel", *(["space"] if config.get("workload") is not None else [])):
        if key in config:
            concealed[key] = _refer_to(config[key], named)
    return concealed


def conceal_printed(text: str, concealed: object = None) -> str:
    """Returns a config as Hydra has printed it, without the secrets of its `concealed` form or of the environment."""
    own = {name: os.environ[name] for name in REFERENCE.findall(repr(concealed)) if os.environ.get(name)}
    return str(_refer_to(text, _in_environment() | own))


def prepare_variables(unresolved: str) -> list[str]:
    """Returns the variables that a config reads, having set any `KEXP_...` that the user need not set."""
    variables = LOOKUP.findall(unresolved)
    for variable in variables:
        if variable.startswith(PREFIX) and variable not in os.environ:
            original = variable.removeprefix(PREFIX).lstrip("0123456789_")
            if original in os.environ:
                os.environ[variable] = os.environ[original]
            elif original in ("API_KEY", *API_KEY_VARIABLES):  # it only guards a server that kexp itself starts
                os.environ[variable] = os.urandom(16).hex()
    return variables


def reveal(value: Any) -> Any:
    """Returns the value with each reference replaced by its secret."""

    def secret(reference: re.Match[str]) -> str:
        if reference[1] not in os.environ:
            raise InputError(f"the experiment needs the secret in {reference[1]}, and that variable is not set")
        _revealed.add(reference[1])
        return os.environ[reference[1]]

    return _map_text(value, lambda text: REFERENCE.sub(secret, text))


def for_identity(value: Any) -> Any:
    """Returns what to hash. A new token leaves it the same, and a new value that was only suspected does not."""

    def unless_secret(reference: re.Match[str]) -> str:
        value = os.environ.get(reference[1], "")
        return MASK if is_secret(reference[1], value) else value

    return _replace(_map_text(value, lambda text: REFERENCE.sub(unless_secret, text)), lambda *_: MASK)


def shell_word(text: str) -> str:
    """Quotes a word for a shell, which takes each secret from its variable, and stops if that is not set."""
    parts = REFERENCE.split(text)
    quoted = (f'"${{{part}:?}}"' if index % 2 else part and shlex.quote(part) for index, part in enumerate(parts))
    return "".join(quoted) or "''"


def shell_lines(lines: Iterable[str]) -> list[str]:
    """Returns the lines of a script, with the shell's own `$NAME` in the place of each secret and each reference."""
    referring = _refer_to(list(lines), _in_environment(min_length=1))
    single_quoted = re.compile(f"'({REFERENCE.pattern})'")
    unquoted = (single_quoted.sub(r'"\1"', line) for line in referring)
    # Hydra would resolve `${NAME}`, so where a letter follows, empty quotes end the name.
    return [REFERENCE.sub(r"$\1", re.sub(rf"({REFERENCE.pattern})(?=\w)", r'\1""', line)) for line in unquoted]


def masker(given: object, api_key: str | None = None) -> Masker:
    """Returns a function that masks a program's output: the secrets that it was `given`, and the environment's.

    A server may read its `api_key` from a file of its own, so that nothing else names it.
    """
    known = _known_secrets(given, api_key)  # these go first, since a value's end in a log is only a guess
    return Masker((partial(known.sub, MASK), partial(LOGGED_SETTING.sub, rf"\1{MASK}")))


def _known_secrets(given: object, api_key: str | None) -> re.Pattern[str]:
    variables = {*_in_environment(), *_revealed, *REFERENCE.findall(repr(given))}
    values = {api_key or "", *(os.environ.get(name, "") for name in variables)}
    lines = {line.strip() for value in values for line in value.splitlines()} - {""}
    lines |= {key for line in lines for key in re.split(r"[,\s]", line) if OPAQUE.fullmatch(key)}  # a list of keys
    # A log may have a secret inside Python's repr, JSON or a URL.
    forms = {form for line in lines for form in (line, repr(line)[1:-1], json.dumps(line)[1:-1], quote(line, safe=""))}
    patterns = [
        re.escape(form) if len(form) >= DISTINCTIVE_LENGTH else rf"(?<!\w){re.escape(form)}(?!\w)"
        for form in sorted(forms, key=len, reverse=True)
    ]
    return re.compile("|".join([*patterns, KNOWN_FORM.pattern]))


def mask(text: str) -> str:
    """Returns the text without the environment's secrets, and those that this process has revealed."""
    return _known_secrets(None, None).sub(MASK, text)


def mask_words(words: Iterable[str]) -> list[str]:
    """Returns a command's words, which may include `NAME=value`, with a mask in the place of each secret."""
    return list(map(mask, _replace(list(words), lambda *_: MASK)))


def _reference(variable: str) -> str:
    return f"${{oc.env:{variable}}}"


def _store(name: str, secret: str) -> str:
    """Moves a secret into the environment, from which every job inherits it, and returns its reference."""
    name = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_").upper()
    variables = (f"{PREFIX}{name}" if number == 1 else f"{PREFIX}{number}_{name}" for number in count(1))
    return _reference(next(variable for variable in variables if os.environ.setdefault(variable, secret) == secret))


def _in_environment(min_length: int = DISTINCTIVE_LENGTH) -> dict[str, str]:
    variables = (item for item in os.environ.items() if item[0] != "PWD")  # that one is the shell's working directory
    return {name: value for name, value in variables if len(value) >= min_length and is_secret(name, value)}


def _refer_to(value: Any, variables: Mapping[str, str]) -> Any:
    """Replaces the values of these variables by references, wherever they occur."""

    def referring(text: str) -> str:
        for name, secret in sorted(variables.items(), key=lambda item: -len(item[1])):
            edge = "" if len(secret) >= DISTINCTIVE_LENGTH else r"(?<![\w/.-])"
            text = re.sub(edge + re.escape(secret) + (edge and r"(?![\w/.-])"), _reference(name), text)
        return text

    return _map_text(value, referring)


def _replace(value: Any, substitute: Substitute, name: str = "") -> Any:
    """Replaces each secret that is known by its name or its form. `name` is the key that holds the value."""
    if isinstance(value, Mapping):
        # A knob's `flags` are keyed by its values, such as `fusion_pass`, which say nothing of the words under them.
        return {key: _replace(item, substitute, "" if name == "flags" else str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace(item, substitute, name) for item in _replace_after_flags(value, substitute, name)]
    if isinstance(value, str | int) and is_secret(name, str(value)):
        return substitute(name, str(value))
    return _replace_in_text(value, substitute) if isinstance(value, str) else value


def _replace_after_flags(words: Iterable[Any], substitute: Substitute, name: str = "") -> list[Any]:
    replaced, flag, is_first, has_no_positionals = [], "", False, name == "args"
    for word in words:
        text = str(word) if isinstance(word, str | int) else ""
        # A command such as `vllm serve MODEL` takes every word up to the next flag. In another, a second word may be
        # another argument.
        may_be_key = (flag.endswith("s") or OPAQUE.fullmatch(text)) and "=" not in text.rstrip("=")
        may_be_key = may_be_key or (has_no_positionals and not text.startswith("-"))
        is_value = is_first or (KEYS_FLAG.fullmatch(flag) and may_be_key)
        has_no_positionals |= bool(SERVER_COMMAND.search(text))
        if text.startswith("--") or re.fullmatch(r"-[A-Za-z][A-Za-z-]{0,10}", text):
            flag, is_first = text, "=" not in text
        elif text.startswith("-") and not is_value:  # such as -O3, whose own values are no keys either
            flag = ""
        else:
            word, is_first = substitute(flag, text) if is_value and is_secret(flag, text) else word, False
        replaced.append(word)
    return replaced


def _replace_in_text(text: str, substitute: Substitute) -> str:
    def named(found: re.Match[str]) -> str:
        name, value = found.groupdict().get("name", "password"), found["value"]
        if not is_secret(name, value):
            return found[0]
        before, _, after = found[0].rpartition(value)
        return before + substitute(name, value) + after

    for pattern in (URL_PASSWORD, URL_TOKEN, NAMED_VALUE):
        text = pattern.sub(named, text)
    further_key = FURTHER_WORD if SERVER_COMMAND.search(text) or text.startswith("[") else FURTHER_KEY
    while (further := further_key.sub(named, text)) != text:
        text = further
    return KNOWN_FORM.sub(lambda found: substitute("token", found[0]), text)


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
