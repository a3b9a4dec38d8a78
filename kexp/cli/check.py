"""`kexp check`"""

import argparse
import json
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

from kexp.audit import content, naming
from kexp.audit.fit import Fitter
from kexp.audit.server_log import check_log
from kexp.audit.subject import Finding, Level, Subject
from kexp.cli.groups import Groups, add_config_dir
from kexp.cli.main import command_parser, report
from kexp.cli.model import load_model
from kexp.core.errors import InputError
from kexp.core.experiment import Hardware
from kexp.core.files import read_text
from kexp.core.layout import TABLE
from kexp.hardware.choose import describe
from kexp.hardware.detect import visible_gpus
from kexp.kernels.engines.package import Package
from kexp.models.engines import ENGINES
from kexp.tables.loader import read_table, table_files


def main(argv: list[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    _refuse_nonsense(options)
    groups = Groups.given(options)
    hardware = _hardware(options.hardware, groups)
    model = options.model and load_model(options.model, groups, tp=options.tp, ep=options.ep)
    log = options.log and read_text(options.log, lenient=True)
    found: dict[str, list[Finding]] = {}
    status = 0
    with closing(Fitter()) as fitter:
        for path in (file for given in options.tables for file in _files(given.expanduser())):
            try:
                table = read_table(path)
            except InputError as error:  # the other files are still worth checking
                status = report(error)
                continue
            is_moe = "kernel" not in table.provenance and list(table.axes) == ["M"]
            engine = (options.engine or naming.engine_of(path)) if is_moe else None
            subject = Subject(path, table, engine, hardware, model, _package(engine, options.package), options.triton)
            found[str(path)] = findings = list(_findings(subject, options, log, fitter))
            if not options.json:
                print(path, *(f"  {f.level:<5} {f.topic + ':':<10}{f.text}" for f in findings), sep="\n", flush=True)
    if options.json:
        print(json.dumps({path: [f._asdict() for f in findings] for path, findings in found.items()}, indent=2))
    return status or int(any(f.level is Level.FAIL for findings in found.values() for f in findings))


def _parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "check",
        "kexp check tuned/*.json --hardware l40s",
        "kexp check tuned/ --model config.json --tp 8 --log server.log",
    )
    parser.add_argument("tables", nargs="+", type=Path, metavar="TABLE", help="a file, or a folder of them")
    parser.add_argument("--hardware", default="auto", metavar="NAME", help="by default, this machine's GPU")
    parser.add_argument(
        "--engine", type=str.lower, choices=ENGINES, help="by default, the one that the file looks meant for"
    )
    parser.add_argument("--model", metavar="CONFIG", help="as for `kexp model`")
    parser.add_argument("--tp", type=int, default=1, metavar="N")
    parser.add_argument("--ep", type=int, default=1, metavar="N")
    parser.add_argument("--tokens", type=int, action="append", metavar="M", help="show the row for this batch size")
    parser.add_argument("--triton", default=version("triton").partition("+")[0], metavar="VERSION", help="the server's")
    parser.add_argument("--package", type=Path, metavar="DIR", help="the engine's source, if it is not installed")
    parser.add_argument("--log", type=Path, metavar="FILE", help="a server's log, to confirm the load")
    parser.add_argument("--json", action="store_true")
    add_config_dir(parser)
    return parser


def _refuse_nonsense(options: argparse.Namespace) -> None:
    if not options.model and (options.tp, options.ep) != (1, 1):
        raise InputError("--tp and --ep shard a model. Name it with --model.")
    if not re.fullmatch(r"\d+(\.\d+)+", options.triton):
        raise InputError(f"--triton must be a version, such as 3.6.0; got '{options.triton}'")
    if min(options.tokens or [1]) < 1:
        raise InputError(f"--tokens must be at least 1; got {min(options.tokens)}")


def _findings(subject: Subject, options: argparse.Namespace, log: str | None, fitter: Fitter) -> Iterator[Finding]:
    if engine := subject.engine:
        yield from naming.check_name(subject, engine)
        yield from content.check_body(subject, engine)
        yield from content.check_rows(subject, options.tokens)
        yield from () if log is None else check_log(subject, engine, log)
    else:
        yield from content.check_other_table(subject)
    yield from content.check_triton(subject)
    yield from fitter.check(subject)


def _hardware(name: str, groups: Groups) -> Hardware | None:
    if (hardware := groups.named_hardware(name)).name == "auto":
        return next((describe(gpu, groups.hardware()) for gpu in visible_gpus()), None)
    return None if hardware.is_interpreter else hardware


def _package(engine: str | None, folder: Path | None) -> Package | None:
    """An installed engine that kexp cannot drive is passed over. One that was named is not."""
    with suppress(*([] if folder else [InputError])):
        if engine:
            (package := Package(engine, folder)).verify()
            return package
    return None


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (files := [path / TABLE] if (path / TABLE).exists() else table_files(path)):
        raise InputError(f"{path} holds no table")
    return files
