"""What a server's log says: why it failed, and what it warned of."""

import re

TAIL_LINES, MOST_CHARACTERS, MOST_WARNINGS = 3, 500, 20
COLOUR = re.compile(r"\x1b\[[\d;]*m")
# A process's tag, a level, a time and a place in the source, in any order and number.
PREFIX = re.compile(r"^(?:\s*(?:\([\w :=]*pid=\d+\)|\[[^\]]*\]|INFO|WARNING|ERROR|[IWE](?= )|\d[\d:.,/-]{4,}):?)*\s*")
ERROR = re.compile(r"\b(?:\w+\.)*\w*(?:Error|Exception|Fault): \S.*|\berror: .*")
# These are raised by a parent process on finding that its worker has failed.
AFTERMATH = re.compile(
    r"root cause|stack trace above|EngineDead|scheduler is dead|initialization failed|EOFError", re.I
)
WARNING = re.compile(r"\bWARN(?:ING)?\b|\b[Ww]arning:|^[\d.]+ W |might be sub-optimal")
OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|MemoryError|can(no|')t allocate memory|failed to allocate|No available memory"
    r"|Not enough memory|available KV cache memory|less than desired GPU memory",
    re.I,
)


def root_cause(log: str) -> str | None:
    """The last error that is not the aftermath of another."""
    errors = (ERROR.search(line) for line in reversed(_lines(log)) if not WARNING.search(line))
    return next((error[0][:MOST_CHARACTERS] for error in errors if error and not AFTERMATH.search(error[0])), None)


def ending(log: str) -> str:
    return " | ".join(_lines(log)[-TAIL_LINES:])[-MOST_CHARACTERS:]


def warnings(log: str) -> list[str]:
    """Each once, however many times and ranks said it."""
    texts = (PREFIX.sub("", line)[:MOST_CHARACTERS] for line in _lines(log) if WARNING.search(line))
    return list({re.sub(r"\d+", "", text): text for text in texts if text}.values())[:MOST_WARNINGS]


def _lines(log: str) -> list[str]:
    return [line.strip() for line in COLOUR.sub("", log).splitlines() if line.strip()]
