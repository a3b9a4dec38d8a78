"""`kexp pin`"""

from pathlib import Path
from tempfile import NamedTemporaryFile

from kexp.capture.environment import ordering
from kexp.capture.pinned_folder import PinnedFolder, Report
from kexp.capture.wrapper import end_like, run_program
from kexp.cli.main import command_parser, split_program
from kexp.core import events


def main(argv: list[str]) -> int:
    parser = command_parser("pin", "kexp pin tuned/ -- torchrun --nproc-per-node 8 train.py")
    parser.usage = "kexp pin DIR [options] -- PROGRAM ..."
    parser.add_argument("folder", type=Path, metavar="DIR", help="the out= folder of `kexp run`")
    parser.add_argument("--strict", action="store_true", help="raise in the program where a pin would warn")
    parser.add_argument("--list-missed", action="store_true", help="at exit, list the keys that had no entry")
    options, program = split_program(parser, argv)
    folder = options.folder.expanduser()
    PinnedFolder(folder, options.strict)  # bad input is refused before the program starts
    with NamedTemporaryFile(prefix="kexp-pin-") as file:
        report = Report(Path(file.name))
        status = run_program(
            program, ordering("pin", folder=folder.absolute(), strict=options.strict, report=file.name)
        )
        if not report.has_pinned and not status:
            events.warning(f"no kernel that has a table in {folder} was launched, in any Python that kexp could reach")
        if options.list_missed:
            events.status("\n".join(report.missed()))
    return end_like(status)
