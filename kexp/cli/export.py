"""`kexp export`"""

from pathlib import Path

from kexp.cli.main import command_parser
from kexp.core.folder import find_runs
from kexp.results.export import FORMATS, export
from kexp.results.roster import missing_jobs
from kexp.results.run import Run


def main(argv: list[str]) -> int:
    parser = command_parser("export", "kexp export outputs/fused_moe-mixtral_8x7b-tp4 --format vllm --to tuned/")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, or a parent of several")
    parser.add_argument("--format", required=True, metavar="NAME | FILE.py", help=f"{', '.join(FORMATS)}, or your own")
    parser.add_argument("--to", required=True, type=Path, metavar="DIR")
    options = parser.parse_intermixed_args(argv)
    runs = [Run.read(folder) for folder in find_runs(options.runs)]
    missing = [
        f"Left out {path / name}: {job.reason}" for path in options.runs for name, job in missing_jobs(path).items()
    ]
    # Collected first, so that a closed pipe cannot stop the writing halfway.
    print(*export(runs, options.format, options.to.expanduser()), *missing, sep="\n")
    return 0
