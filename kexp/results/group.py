"""Jobs that one command ran: a sweep, a suite, a tuned capture, or the jobs of `kexp tune`."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kexp.core import layout
from kexp.core.errors import InputError
from kexp.core.files import check_format, read_json, write_json
from kexp.core.folder import is_inside, runs_under
from kexp.results.captured import is_capture
from kexp.results.folder import suite_summary
from kexp.results.roster import missing_jobs
from kexp.results.run import Run
from kexp.results.suite import Suite
from kexp.results.summary import summarise_sweep
from kexp.results.tabular import escape

FORMAT = 1


@dataclass(frozen=True)
class Group:
    folder: Path
    kind: str
    """`sweep`, `suite`, `capture` or `tune`."""
    runs: list[Run]
    summary: str
    """In Markdown."""
    suite: Suite | None = None

    @classmethod
    def read(cls, folder: Path) -> "Group":
        """Any other parent of run folders counts as a sweep."""
        for name in (layout.TUNE, layout.SUITE, layout.SWEEP):
            _refuse_link(folder / name, folder)
        if (folder / layout.TUNE).exists():
            jobs, lines = _read_tune(folder / layout.TUNE)
            runs = _runs([folder / job for job in jobs if (folder / job / layout.JOURNAL).exists()], folder)
            return cls(folder, "tune", runs, _as_markdown(folder.resolve().name, lines))
        if (folder / layout.SUITE).exists():
            suite = Suite.read(folder)
            main = _runs([folder / job for job in suite.jobs if (folder / job / layout.JOURNAL).exists()], folder)
            follow_ups = _runs([path for run in main for path in runs_under(run.folder) if path != run.folder], folder)
            kind = "capture" if is_capture(main) else "suite"
            return cls(folder, kind, main + follow_ups, suite_summary(suite, main), suite)
        runs, missing = _runs(runs_under(folder), folder), missing_jobs(folder)
        notes = [(name, job.reason) for name, job in missing.items()]
        return cls(folder, "sweep", runs, summarise_sweep(folder.resolve().name, runs, notes))


def is_group(folder: Path) -> bool:
    """The first release marked a sweep only by its summary and results."""
    marks = ([layout.TUNE], [layout.SUITE], [layout.SWEEP], [layout.SUMMARY, layout.RESULTS])
    is_marked = any(all((folder / name).exists() for name in names) for names in marks)
    return is_marked and not (folder / layout.MANIFEST).exists()


def group_of(run_folder: Path) -> Path | None:
    """The folder of the command that ran this job, if it ran several."""
    parent = (run_folder.parent if (run_folder.parent / layout.MANIFEST).exists() else run_folder).parent
    if parent != run_folder and (parent.parent / layout.TUNE).exists():
        return parent.parent
    return parent if parent != run_folder and is_group(parent) else None


def record_tune(folder: Path, jobs: Iterable[Path], lines: Iterable[str]) -> None:
    """tune.json names the latest command's jobs, since the folder may hold those of earlier ones too."""
    names = [str(job.absolute().relative_to(folder.absolute())) for job in jobs]
    write_json(folder / layout.TUNE, {"format": FORMAT, "jobs": names, "report": "\n".join(lines).splitlines()})


def read_folder(folder: Path) -> Run | Group:
    return _read_run(folder, folder) if (folder / layout.MANIFEST).exists() else Group.read(folder)


def _read_run(folder: Path, root: Path) -> Run:
    """A run folder may be a stranger's, and what is read here is sent on."""
    for name in (layout.MANIFEST, layout.JOURNAL):
        _refuse_link(folder / name, root)
    return Run.read(folder)


def _runs(folders: Iterable[Path], root: Path) -> list[Run]:
    return [_read_run(folder, root) for folder in folders]


def _refuse_link(path: Path, root: Path) -> None:
    if not is_inside(path, root):
        raise InputError(f"{path} leads out of {root}")


def _read_tune(path: Path) -> tuple[list[str], list[str]]:
    content = read_json(path)
    check_format(content.get("format"), FORMAT, path)
    for name in ("jobs", "report"):
        if not isinstance(content.get(name), list) or not all(isinstance(text, str) for text in content[name]):
            raise InputError(f"{path} is damaged: '{name}' must be a list of texts. Run the same kexp tune again.")
    return content["jobs"], content["report"]


def _as_markdown(title: str, lines: Iterable[str]) -> str:
    """Markdown would join the lines of a report for a terminal, so each that is not a table's is an item of a list."""
    items = (
        line if not line or line.startswith("|") else f"{'  ' * line.startswith(' ')}- {escape(line)}" for line in lines
    )
    return "\n".join([f"# {escape(title)}", "", *items, ""])
