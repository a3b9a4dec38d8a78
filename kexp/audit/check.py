"""All that is found of one table."""

from collections.abc import Iterator
from pathlib import Path

from kexp.audit.fit import Fitter
from kexp.engines.findings import CheckedTable, Deployment, Finding, Level, check_device
from kexp.engines.registry import checks_module
from kexp.tables.table import Table


def check_table(path: Path, table: Table, deployment: Deployment, fitter: Fitter) -> Iterator[Finding]:
    checked = CheckedTable(**vars(deployment), path=path, table=table)
    if table.family:
        yield from checks_module(table.family).check(checked)
    else:
        yield from check_device(checked)
        yield Finding(Level.NOTE, "name", "kexp.load_table reads it. For an engine, export it.")
    yield from _check_triton(checked)
    yield from fitter.check(checked)


def _check_triton(checked: CheckedTable) -> Iterator[Finding]:
    tuned_with = str(checked.table.provenance.get("triton") or "").partition("+")[0]
    if not tuned_with:
        yield Finding(Level.NOTE, "triton", "it does not say which Triton it was tuned with")
    elif tuned_with == checked.triton:
        yield Finding(Level.OK, "triton", f"it was tuned with this Triton, {tuned_with}")
    else:
        yield Finding(Level.WARN, "triton", f"it was tuned with Triton {tuned_with}, and this is {checked.triton}")
