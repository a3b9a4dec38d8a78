"""What every export for an engine asks of a tuned table."""

from kexp.core.errors import InputError, KexpError
from kexp.core.point import flatten
from kexp.core.trial import Timer
from kexp.tables.table import Table


def tuned_device(table: Table, reader: str) -> str:
    """The GPU that names the file. A table that has no time from a named GPU is refused."""
    if table.provenance.get("timer") == Timer.INTERPRETER:
        raise InputError(f"{table.name} was timed in Triton's interpreter, and such times must not steer {reader}")
    if not table.provenance.get("device"):
        raise InputError(f"{table.name} is a replay with no device to name the file by. Run it with hardware=.")
    if not any("time_us" in figures for figures in table.figures.values()):
        raise KexpError(f"{table.name} has no valid config for any case")
    return str(table.provenance["device"])


def knobs_of(table: Table) -> set[str]:
    return {knob for entry in table.entries for knob in flatten(entry.config)}
