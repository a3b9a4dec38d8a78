"""`kexp tune`"""

import argparse
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kexp.cli.console import Console
from kexp.cli.main import add_config_dir, command_parser
from kexp.config.request import OVERRIDE, Override, Overrides, exists
from kexp.core import secrets
from kexp.core.errors import InputError
from kexp.engines.registry import DEFAULT_ENGINE, ENGINES

if TYPE_CHECKING:
    from kexp.results.batch import BatchResult

SHORT_FORM = {
    name: f"--{name.replace('_', '-')}" for name in ("engine", "tp", "expert_parallel", "lora_rank", "max_loras")
}
FOR_SERVERS = {
    "lossy": "--lossy",
    "package": "--package",
    "only_plan": "--plan",
    "as_json": "--json",
    "verifies": "--verify",
}


def main(argv: list[str]) -> int:
    return prepare(argv, make_parser(), runs_here=True)().status


def prepare(argv: list[str], parser: argparse.ArgumentParser, runs_here: bool = False) -> Callable[[], "BatchResult"]:
    """Returns the work that these arguments ask for. Unless it `runs_here`, it may be sent to another process."""
    end = argv.index("--") if "--" in argv else len(argv)
    own, server = secrets.conceal_overrides(argv[:end]), secrets.conceal_command(argv[end + 1 :])
    flags = vars(parser.parse_intermixed_args(own))
    del flags["verbose"]
    paths, overrides = _split(flags.pop("words"))
    described = {name: flags.pop(name) for name in SHORT_FORM}
    if server and (extra := [*paths, *(SHORT_FORM[name] for name, value in described.items() if value)]):
        raise InputError(f"the command after -- describes the server, so leave out {extra[0]}")
    if flags["lossy"] and not server:
        raise InputError("--lossy changes a server's flags, so it needs the server's command after --")
    if not server and not paths:
        parser.error("give a server's or a program's command after --, or a MODEL")
    if paths[1:]:
        raise InputError(
            f"kexp tune takes one MODEL, and then words such as budget.seconds=60; got '{paths[1]}'. "
            "A command goes after --."
        )
    command = shlex.join(["kexp", "tune", *own, *(["--", *server] if server else [])])
    # --help need not wait for these imports.
    from kexp.runner.command import start_device_early

    only_tunes = not (server or flags["verifies"] or flags["only_plan"] or flags["as_json"])
    # The engine's variables may choose the GPU, and are not set yet.
    if runs_here and only_tunes and flags["hardware"] != "cpu" and not overrides.within("engine").given:
        start_device_early(overrides)
    from kexp.engines.servers import read_command

    if server and not read_command(server).syntax.engine:
        return _for_program(server, overrides, flags, command)
    from kexp.tuning.pipeline import tune
    from kexp.tuning.request import ShortForm, TuneRequest

    given = tuple(server) or ShortForm(paths[0], **described)
    return partial(tune, TuneRequest(given, overrides=overrides, **flags, command=command, remote_listener=Console()))


def _for_program(
    words: list[str], overrides: Overrides, flags: dict[str, Any], command: str
) -> Callable[[], "BatchResult"]:
    from kexp.tuning.program.pipeline import tune_program
    from kexp.tuning.program.request import ProgramRequest

    if flags["hardware"] != "auto":
        overrides = Overrides((*overrides.given, Override(f"hardware={flags['hardware']}")))
    request = ProgramRequest(tuple(words), overrides, flags["to"], flags["config_dir"], command, Console())
    for name, flag in FOR_SERVERS.items():
        if flags[name]:
            request.refuse(flag)
    return partial(tune_program, request)


def _split(words: list[str]) -> tuple[list[str], Overrides]:
    """Returns the words that name a model, and the overrides. A path that exists may contain `=`."""
    overrides = [word for word in words if OVERRIDE.fullmatch(word) and not exists(word)]
    return [word for word in words if word not in overrides], Overrides(tuple(map(Override, overrides)))


def make_parser() -> argparse.ArgumentParser:
    parser = command_parser(
        "tune",
        "kexp tune -- vllm serve Qwen/Qwen3-30B-A3B-FP8 -tp 2 --enable-lora --config prod.yaml",
        "kexp tune --lossy workload.file=prompts.jsonl -- vllm serve meta-llama/Llama-3.1-8B",
        "kexp tune -- torchrun --nproc-per-node 8 train.py --steps 20",
        "kexp tune --plan -- python -m sglang.launch_server --model-path Qwen/Qwen3-30B-A3B --tp 2",
        "kexp tune meta-llama/Llama-3.1-8B --lora-rank 16 --max-loras 4 --to tuned/ --verify",
    )
    parser.usage = "kexp tune [options] [key=value ...] (-- COMMAND ... | MODEL)"
    parser.add_argument(
        "words",
        nargs="*",
        metavar="MODEL | key=value",
        help="a config.json, its folder, a Hugging Face id, a LoRA adapter or a model's name; keys as for `kexp run`",
    )
    short = parser.add_argument_group("with a MODEL in place of a server's command")
    short.add_argument("--engine", type=str.lower, choices=ENGINES, help=f"by default {DEFAULT_ENGINE}")
    short.add_argument("--tp", type=int, metavar="N", help="the server's tensor-parallel size")
    short.add_argument("--expert-parallel", action="store_true", help="spread whole experts over the --tp ranks")
    short.add_argument("--lora-rank", type=int, metavar="R", help="the server's --max-lora-rank")
    short.add_argument("--max-loras", type=int, metavar="N", help="the adapters that one batch may use")
    parser.add_argument("--lossy", action="store_true", help="also try levers that change the answers, such as FP8")
    parser.add_argument("--package", type=Path, metavar="DIR", help="the engine's source, if it is not installed")
    parser.add_argument("--hardware", default="auto", metavar="NAME", help="by default, this machine's GPU")
    parser.add_argument(
        "--to",
        type=lambda text: Path(text).expanduser(),
        default="tuned",
        metavar="DIR",
        help="where the tables and a server's serve.sh go; by default tuned/",
    )
    parser.add_argument("--plan", dest="only_plan", action="store_true", help="only list the levers and the tables")
    parser.add_argument("--json", dest="as_json", action="store_true", help="only print the plan, as JSON")
    short.add_argument(
        "--verify", dest="verifies", action="store_true", help="race the real server with and without the tables"
    )
    add_config_dir(parser)
    return parser
