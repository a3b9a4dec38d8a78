"""Tune and benchmark GPU kernels from YAML, and look up the results.

These names are kexp's whole Python interface. Importing them loads only the standard library.
"""

from kexp.api import load_table, pin
from kexp.core.errors import InputError, KexpError, NoConfigError, TableWarning
from kexp.core.version import __version__
from kexp.tables.table import Match, Table

__all__ = [
    "InputError",
    "KexpError",
    "Match",
    "NoConfigError",
    "Table",
    "TableWarning",
    "__version__",
    "load_table",
    "pin",
]
