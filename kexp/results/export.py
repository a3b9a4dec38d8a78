"""Runs as the files that other programs load. A format is a module whose `files(table)` gives those files."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType

from kexp.core import layout
from kexp.core.errors import InputError, suggest
from kexp.core.files import write_text
from kexp.core.plugins import is_file, load_source, running_code_of
from kexp.core.point import format_pairs
from kexp.engines import registry
from kexp.results.run import Run
from kexp.results.sheets import recording_csv

RECORDING = "csv"  # it holds every trial, so it is the one format that needs more than the table
FORMATS = (*registry.FORMATS, RECORDING)


def export(runs: Sequence[Run], name: str, folder: Path) -> Iterator[str]:
    """Write the files, and yield what the user should know. If any run cannot be exported, nothing is written."""
    module = None if name == RECORDING else _load_format(name)
    planned: dict[str, tuple[Run, str]] = {}
    for run in runs:
        if _is_outdated(run):
            yield f"Left out {run.folder}: the main table has changed since. Run the same command again."
            continue
        for path, text in (_files(module, name, run) if module else {f"{run.name}.csv": recording_csv(run)}).items():
            if path in planned:
                raise InputError(
                    f"{planned[path][0].folder} and {run.folder} would both be written to {folder / path}. "
                    "Export them to separate folders."
                )
            planned[path] = run, text
    is_shipped = name in registry.FORMATS
    for path, (run, text) in planned.items():
        write_text(folder / path, text)
        yield f"Wrote {folder / path}"
        notes = module.notes(run.table, planned) if module and is_shipped and hasattr(module, "notes") else ()
        yield from (f"  {note}" for note in (*_caveats(run), *notes))
    if module and is_shipped:
        yield module.ADVICE.format(folder=shlex.quote(str(folder.resolve())))


def _load_format(name: str) -> ModuleType:
    if name not in registry.FORMATS and not is_file(name):
        raise InputError(f"--format must be a Python file or a shipped format; got '{name}'. {suggest(name, FORMATS)}")
    source = registry.FORMATS.get(name) or str(Path(name).expanduser())
    if is_file(source) and not Path(source).is_file():
        raise InputError(f"--format: there is no file {source}")
    with running_code_of(name):
        module = load_source(source, "kexp_format")
    if not callable(getattr(module, "files", None)):
        raise InputError(f"{name} must define files(table), which returns {{relative name: text}}")
    return module


def _files(module: ModuleType, name: str, run: Run) -> dict[str, str]:
    table = run.table
    with running_code_of(name):
        files = module.files(table)
    if not isinstance(files, Mapping) or not all(
        isinstance(path, str | Path) and isinstance(text, str) for path, text in files.items()
    ):
        raise InputError(f"files() in {name} must return {{relative name: text}}; it returned {files!r:.80}")
    for path in map(Path, files):
        if path.is_absolute() or ".." in path.parts or not path.name:
            raise InputError(
                f"{run.folder} would be written to '{path}', which is not a file inside the folder of --to"
            )
    return {str(Path(path)): text for path, text in files.items()}


def _is_outdated(run: Run) -> bool:
    """A follow-up run is outdated once the main table that it was tuned beside has changed."""
    folder = run.folder.resolve()
    if not run.is_follow_up or not (folder.parent / layout.MANIFEST).exists():
        return False
    main, tunings = Run.read(folder.parent).table, map(registry.tuning_module, registry.families("tuning"))
    return not any(one.follows(run.manifest.identity, main) for one in tunings if folder.name == one.FOLLOW_UP)


def _caveats(run: Run) -> Iterator[str]:
    if run.label:
        yield f"{run.label}."
    if unconfirmed := sum(result.winner.verdict is None for result in run.results):
        yield f"{unconfirmed} entries are the best so far, not yet confirmed in the finals."
    if run.held:
        yield f"{len(run.held)} entries are incumbents that were never timed."
    if run.unsolved:
        yield f"No entry for {'; '.join(format_pairs(row.case) for row in run.unsolved)}."
