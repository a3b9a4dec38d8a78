"""`kexp run`, the Hydra application.

command.py     all the jobs of a command, each validated before the first starts
overrides.py   the command line, made safe for Hydra's parser
files.py       users' experiment files, as Hydra options (with benchgnn.py); own_groups.py, their groups
composer.py    Hydra: from overrides to one config a job
settle.py      that config as plain data, with its model read and its profile applied (deployment.py)
experiment.py  that data, validated (with kernel_block.py, serving_block.py, method.py and shapes.py)
jobs.py        an experiment as a job, with its name (names.py) and what an engine's kernel adds (engine_jobs.py)
task.py        one job, planned (dry_run.py) or run (execute.py, identity.py, progress.py)
sweep.py       several under one folder, and where they run (launching.py, side_by_side.py, submitted.py)
"""

from kexp.cli.groups import add_config_dir
from kexp.cli.main import command_parser


def main(argv: list[str]) -> int:
    parser = command_parser(
        "run",
        "kexp run experiment=quickstart",
        "kexp run kernel=fused_moe model=mixtral_8x7b model.tp=4",
        "kexp run -m kernel=fused_moe model=mixtral_8x7b,qwen3_30b_a3b model.tp=2,4",
        "kexp run my_kernel.yaml budget.seconds=60",
        "kexp run kernel=matmul --cfg job     # every key, with its value",
    )
    parser.add_argument("words", nargs="*", metavar="FILE | FOLDER | key=value")
    parser.add_argument("-m", "--multirun", action="store_true", help="run every combination of key=a,b,c")
    add_config_dir(parser)
    parser.add_argument("-c", "--cfg", choices=("job", "hydra", "all"), help="print the config, and run nothing")
    parser.add_argument("-p", "--package", help="with --cfg, only this part")
    parser.add_argument("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    parser.add_argument("-i", "--info", nargs="?", const="all", help="print Hydra's own information")
    options = parser.parse_intermixed_args(argv)

    if not options.cfg and not options.info:
        _start_early(options.words)
    from kexp.cli.run.command import run_command  # --help need not wait for Hydra

    return run_command(options)


def _start_early(words: list[str]) -> None:
    """Importing torch is the longest wait of a run, so where a GPU is likely to be used it starts before Hydra does."""
    from kexp.bench.kernel.client import start_supervisor
    from kexp.core.experiment import Hardware
    from kexp.hardware.detect import visible_gpus

    if not any(word.startswith(("dry_run=true", "replay=", "hardware=cpu")) for word in words):
        for gpu in visible_gpus()[:1]:
            start_supervisor(Hardware("auto", uuid=gpu.uuid))
