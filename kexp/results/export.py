"""Runs as the files that other programs load. A format is a module whose `files(table)` gives those files."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType

from kexp.core import layout
from kexp.core.errors import InputError, suggest
from kexp.core.files import read_text, write_text
from kexp.core.plugins import is_file, load_source, running_code_of
from kexp.core.point import format_pairs
from kexp.engines import registry
from kexp.results.run import Run
from kexp.results.sheets import recording_csv

RECORDING = "csv"  # it holds every trial, so it is the one format that needs more than the table
FORMATS = (*registry.FORMATS, RECORDING)


def export(runs: Sequence[Run], name: str, folder: Path, with_advice: bool = True) -> Iterator[str]:
    """Write the files, and yield what the user should know. If any run cannot be exported, nothing is written."""
    module = None if name == RECORDING else _load_format(name)
    texts, authors = dict[str, str](), dict[str, list[Run]]()
    for run in runs:
        if _is_outdated(run):
            yield f"Left out {run.folder}: the main table has changed since. Run the same command again."
            continue
        for path, text in (_files(module, name, run) if module else {f"{run.name}.csv": recording_csv(run)}).items():
            merged = getattr(registry.exporter(run.table, name), "merged", None) if name in registry.ENGINES else None
            if merged and (path in texts or (folder / path).exists()):
                text = merged(folder / path, texts.get(path) or read_text(folder / path), text)
            elif path in texts:
                raise InputError(
                    f"{authors[path][0].folder} and {run.folder} would both be written to {folder / path}. "
                    "Export them to separate folders."
                )
            texts[path], authors[path] = text, [*authors.get(path, ()), run]
    last_files = {id(run): path for path, own in authors.items() for run in own}
    for path, text in texts.items():
        write_text(folder / path, text)
        yield f"Wrote {folder / path}"
        for run in (run for run in authors[path] if last_files[id(run)] == path):
            notes = module.notes(run.table, texts) if module and name in registry.ENGINES else ()
            yield from (f"  {note}" for note in (*_caveats(run), *notes))
    if module and name in registry.FORMATS and with_advice:
        advice = (
            registry.exporter(run.table, name).advice(run.table, name) if name in registry.ENGINES else module.ADVICE
            for own in authors.values()
            for run in own
        )
        yield from (text.format(folder=shlex.quote(str(folder.resolve()))) for text in dict.fromkeys(advice))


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
