"""`kexp pin`"""

from pathlib import Path
from tempfile import NamedTemporaryFile

from kexp.capture.wrapper import end_like, run_program
from kexp.cli.main import command_parser, split_program
from kexp.core import events
from kexp.core.errors import KexpError
from kexp.pinning.folder import Misses, PinnedFolder


def main(argv: list[str]) -> int:
    parser = command_parser("pin", "kexp pin tuned/ -- torchrun --nproc-per-node 8 train.py")
    parser.usage = "kexp pin DIR [options] -- PROGRAM ..."
    parser.add_argument("folder", type=Path, metavar="DIR", help="the --to of `kexp tune`, or the out= of `kexp run`")
    parser.add_argument("--strict", action="store_true", help="raise in the program at a miss, instead of warning")
    parser.add_argument("--list-missed", action="store_true", help="at exit, list the keys that had no entry")
    options, program = split_program(parser, argv)
    folder = options.folder.expanduser()
    PinnedFolder(folder, options.strict)  # bad input is refused before the program starts
    with NamedTemporaryFile(prefix="kexp-pin-") as file:
        misses = Misses(Path(file.name))
        status = run_program(program, pin=folder.absolute(), strict=options.strict, misses=file.name)
        if not misses.has_pinned and not status:
            nothing = (
                f"no kernel that has a table in {folder} was launched, in any Python that kexp could reach. "
                "A script that sets PYTHONPATH must keep its old value."
            )
            if options.strict:
                raise KexpError(nothing)
            events.warning(nothing)
        if options.list_missed:
            events.status("\n".join(misses.lines()))
    return end_like(status)
