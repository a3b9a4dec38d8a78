"""The errors that kexp raises on purpose. Anything else is a bug, and keeps its traceback."""

from collections.abc import Iterable


class KexpError(Exception):
    """The work ran and the answer is no."""

    exit_status = 1


class InputError(KexpError, ValueError):
    """A file, key or argument is wrong."""

    exit_status = 2


class NotApplicableError(InputError):
    """A valid job that cannot run here: bad input on its own, skipped in a sweep."""


class NoConfigError(KexpError, LookupError):
    """A table holds no config that is valid for the case asked."""


class TableWarning(UserWarning):
    """A table answered with a fallback, or was tuned on other hardware or software."""


def suggest(name: object, known: Iterable[str]) -> str:
    """The sentence that follows 'unknown name': the nearest known name, or else all of them."""
    known = sorted(known)
    if near := near_miss(str(name), known):
        return f"Did you mean '{near}'?"
    return f"Known: {', '.join(known)}." if known else "None is defined."


def near_miss(name: str, known: Iterable[str]) -> str | None:
    from difflib import get_close_matches  # only errors pay for this import

    by_lower = {candidate.lower(): candidate for candidate in known}
    matches = get_close_matches(name.lower(), by_lower, n=1, cutoff=0.7)
    return by_lower[matches[0]] if matches else None
