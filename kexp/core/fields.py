"""Typed reading of one YAML mapping, with errors that name the key."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from kexp.core.errors import InputError, suggest
from kexp.core.point import is_number


class Fields:
    """A mapping at `path` that may hold only the `known` keys. A null counts as absent."""

    def __init__(self, content: object, path: str, known: Collection[str] | None = None) -> None:
        if content is not None and not isinstance(content, Mapping):
            raise InputError(f"{path} must be a mapping of keys to values; got {content!r}", key=path)
        self.path = path
        self.values: dict[str, Any] = {str(key): value for key, value in (content or {}).items()}
        for key in self.values:
            if known is not None and key not in known:
                block, dot, inner = key.partition(".")
                nested = f"In a file, write {block}: {{{inner}: ...}}." if dot and block in known else None
                raise InputError(f"unknown key '{self.name(key)}'. {nested or suggest(key, known)}", key=self.name(key))

    def name(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def section(self, key: str, known: Collection[str] | None = None) -> "Fields":
        return Fields(self.get(key), self.name(key), known)

    def require(self, *keys: str) -> None:
        for key in keys:
            if self.get(key) is None:
                raise InputError(f"{self.name(key)} is missing", key=self.name(key))

    def refuse(self, key: str, rule: str) -> InputError:
        return InputError(f"{self.name(key)} must be {rule}; got {self.get(key)!r}", key=self.name(key))

    def integer(self, key: str, least: int = 1) -> int | None:
        value = self._unquoted(key)
        if value is None:
            return None
        if not is_number(value) or not math.isfinite(value) or value != int(value) or value < least:
            raise self.refuse(key, f"a whole number of at least {least}")
        return int(value)

    def number(self, key: str, allow_zero: bool = False) -> float | None:
        value = self._unquoted(key)
        if value is None:
            return None
        if not is_number(value) or not math.isfinite(value) or value < 0 or (value == 0 and not allow_zero):
            raise self.refuse(key, "a number of at least 0" if allow_zero else "a number above 0")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key)
        if not isinstance(value, bool | None):
            raise self.refuse(key, "true or false")
        return default if value is None else value

    def text(self, key: str) -> str | None:
        value = self.get(key)
        if value is not None and not isinstance(value, str) and not is_number(value):
            raise self.refuse(key, "text")
        return None if value is None else str(value)

    def choice(self, key: str, options: tuple[str, ...]) -> str:
        """One of the options; the first when the key is absent."""
        value = self.text(key) or options[0]
        if value not in options:
            raise self.refuse(key, f"one of {', '.join(options)}")
        return value

    def sequence(self, key: str) -> list[Any]:
        """A list, where a lone value stands for a list of one."""
        value = self.get(key)
        return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]

    def _unquoted(self, key: str) -> Any:
        return unquote(self.get(key))


def unquote(value: Any) -> Any:
    """A number that was written as text, as that number; anything else unchanged."""
    if isinstance(value, str) and "_" not in value:
        for kind in (int, float):
            try:
                number = kind(value)
            except ValueError:
                continue
            return number if kind is int or math.isfinite(number) else value
    return value


def parse_number(value: Any) -> Any:
    """Like `unquote`, but 12.0 becomes 12: spreadsheets and some JSON writers add the point, and Triton refuses it."""
    value = unquote(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value
