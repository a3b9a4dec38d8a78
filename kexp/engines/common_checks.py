"""The checks that are alike for every family whose file is named after its GPU and announced in the log."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from kexp.core.errors import InputError
from kexp.core.point import Point, flatten
from kexp.engines.findings import CheckedTable, CompileTarget, Finding, Level
from kexp.engines.plan import Lora, Need, Served, Used
from kexp.engines.source import Interface, Package

LEVELS = {Used.YES: Level.OK, Used.IF_FORCED: Level.WARN, Used.NO: Level.FAIL}
# A file that is missing is logged after "found in" or "found at".
LOADED = re.compile(r"(?:configs?|configuration) from (.+?\.json)|Falling back to (.+?\.json)")
POWERS_OF_TWO = re.compile(r"block_|num_warps", re.I)


def loaded_files(log: str) -> list[str]:
    """The tables that a server's log says it loaded."""
    return list(dict.fromkeys(direct or fallback for direct, fallback in LOADED.findall(log)))


def check_named_file(checked: CheckedTable, engine: str, device_word: Callable[[str], str]) -> Iterator[Finding]:
    if checked.engine not in (None, engine):
        yield Finding(Level.FAIL, "name", f"{checked.engine} asks for no such file: it is {engine}'s")
    if checked.hardware and checked.hardware.device_name:
        own, wanted = checked.table.provenance["device"], device_word(checked.hardware.device_name)
        if own == wanted:
            yield Finding(Level.OK, "device", f"its name has {wanted}, as {engine} writes this GPU")
        else:
            yield Finding(Level.FAIL, "device", f"its name has {own}, and on this GPU {engine} asks for {wanted}")
    yield from _check_tiles(checked)
    if checked.log is not None:
        yield _check_log(checked.path.name, checked.log)


def check_asked_for(
    checked: CheckedTable, engine: str, needs: Callable[[Served], Iterable[Need]], lora: Lora | None = None
) -> Iterator[Finding]:
    """Whether the plan of the given model has this file."""
    if not (checked.model and checked.hardware and checked.layers):
        if checked.model:
            yield Finding(Level.NOTE, "model", "not checked: that needs the model's config.json, and a GPU")
        return
    where = checked.triton, checked.hardware, checked.model, checked.layers, lora, checked.package
    planned = list(needs(Served(engine, engine, *where)))
    if own := next((need for need in planned if checked.path.name in need.files), None):
        yield Finding(LEVELS[own.usage.used], "model", f"{checked.model.name} has such layers. {own.usage.reason}")
    else:
        names = [name for need in planned for name in need.files]
        asked = f"asks for {', '.join(names)}" if names else "asks for no file of this family"
        yield Finding(Level.FAIL, "model", f"with this sharding, the server of {checked.model.name} {asked}")


def target_in(checked: CheckedTable, interface: Interface, kernel: str, **values: object) -> CompileTarget | str:
    """An installed engine that kexp cannot drive is passed over. One that the user named is not."""
    with suppress(*([] if checked.package else [InputError])):
        (package := Package(interface, checked.package)).verify()
        return CompileTarget(kernel, Point(values), interface.engine, Path(package.root))
    return f"kexp compiles {interface.engine}'s own kernel for that. Give its source as --package."


def _check_tiles(checked: CheckedTable) -> Iterator[Finding]:
    entries = checked.table.entries
    odd = {
        f"{knob}={value}"
        for entry in entries
        for knob, value in flatten(entry.config).items()
        if POWERS_OF_TWO.match(knob) and (type(value) is not int or value.bit_count() != 1)
    }
    if odd:
        yield Finding(Level.FAIL, "body", f"Triton needs powers of two, and it has {', '.join(sorted(odd))}")
    else:
        yield Finding(Level.OK, "body", f"{len(entries)} entries, each with the knobs that the launcher reads")


def _check_log(filename: str, log: str) -> Finding:
    if loaded := [path for path in loaded_files(log) if PurePosixPath(path).name == filename]:
        return Finding(Level.OK, "log", f"the server loaded {loaded[0]}")
    if filename in log:
        return Finding(Level.FAIL, "log", "the server asked for this name and did not find it")
    return Finding(Level.FAIL, "log", "the server did not load it: it has no such folder, or runs no such layer")
