"""Jobs on an engine's own kernel: the tables that the engine would load, and the job for its second GEMM.

The pair is tuned one table at a time, with the other held. First comes the main table, beside the `_down` table in use;
then `_down`, beside the new main one. Each step keeps its incumbent unless it wins, so the pair is never slower.
"""

from dataclasses import replace
from importlib.metadata import version
from itertools import groupby, pairwise
from pathlib import Path

from kexp.cli.main import warn
from kexp.cli.run.jobs import Job
from kexp.core.constraints import Constraint
from kexp.core.errors import InputError
from kexp.core.experiment import Experiment
from kexp.core.point import Config, Point, point
from kexp.kernels.engines.package import Package
from kexp.results.run import Run
from kexp.tables import engines
from kexp.tables.loader import read_table
from kexp.tables.moe import KNOBS, MoeName
from kexp.tables.table import Entry, Rule, Table

ROW_TILE = "BLOCK_SIZE_M"


def with_engines_tables(job: Job) -> tuple[Job, list[str]]:
    """The job against what the engine would load now, and lines that say what that is."""
    experiment, kernel = job.experiment, job.experiment.kernel
    if not kernel or not kernel.engine or job.recording:
        return job, []
    package = Package(kernel.engine, kernel.settings.get("package"))
    name = engines.name_for(kernel.engine, experiment.values, experiment.hardware.device_name or "interpreter")
    triton = version("triton").partition("+")[0]
    main, down = (
        engines.loaded_file(kernel.engine, one, package.tables, triton) for one in (name, name._replace(down=True))
    )
    labels = Point(experiment.labels, **_hidden(package, name))
    if job.in_use and MoeName.parse((given := Path(job.in_use.name)).name):
        down = beside if (beside := given.with_stem(f"{given.stem}_down")).is_file() else down
    table = job.in_use or (read_table(main) if main else None)
    said = [f"Incumbent: {table.name if table else f'the default of {kernel.engine}, which has no table for this'}"]
    keys = {key for entry in (table.entries if table else ()) for key in entry.config}
    if dropped := sorted(keys - {*KNOBS, engines.TMA, "SPLIT_K"}):
        warn(f"the incumbent is raced without its {', '.join(dropped)}, so the engine's own use of it may be faster")
    if down and _reads_down(experiment):
        said.append(f"Incumbent for the second GEMM: {down}")
        kernel = replace(kernel, given=Point(down_table=_entries(read_table(down), experiment, down=True)))
    experiment = replace(experiment, kernel=kernel, labels=labels)
    in_use, seeds, retimed = (
        one and _as_table(one.name, _entries(one, experiment, False)) for one in (table, job.seed_table, job.retimed)
    )
    job = replace(job, seed_table=seeds, retimed=retimed)
    return replace(
        job, experiment=experiment, in_use=in_use, is_followed=job.tunes_down and _reads_down(experiment)
    ), said


def second_gemm(job: Job, main: Run) -> Job:
    experiment, kernel = job.experiment, job.experiment.kernel
    assert kernel is not None
    winners = tuple((row.key["M"], config) for row, config in main.entries.items())
    in_use = kernel.given.get("down_table", ())

    def incumbent(M: int, first: Config) -> Config:
        if in_use:
            return Point({**first, **engines.nearest_entry(in_use, M), ROW_TILE: first[ROW_TILE]})
        return Point(first, USE_TMA=first[engines.TMA] and kernel.engine == "sglang")

    space = experiment.space
    # Without TMA, and at the sizes that it does not sort, vLLM takes the main entry: only that is tried.
    hints = (
        (*space.hints, Constraint("USE_TMA and K % BLOCK_SIZE_N == 0 and 4 * M * topk > E"))
        if kernel.engine == "vllm"
        else space.hints
    )
    experiment = replace(
        experiment,
        kernel=replace(kernel, given=Point(main_table=winners)),
        space=replace(space, constraints=(*space.constraints, _same_row_tile(winners)), hints=hints, default=None),
        cases=tuple(row.case for row in main.entries),
        search=replace(experiment.search, between_keys=False),
        labels=Point(experiment.labels, down=True),
    )
    table = _as_table("the second GEMM's", tuple((M, incumbent(M, first)) for M, first in winners))
    return replace(job, experiment=experiment, in_use=table, seed_table=None, is_followed=False)


def _hidden(package: Package, name: MoeName) -> dict[str, tuple[str, ...]]:
    """SGLang's packaged files for this GPU and shape, which a folder of one's own would hide."""
    names = [one.filename("sglang") for one in (name, name._replace(down=True))] if package.engine == "sglang" else []
    paths = [
        path for folder in sorted(package.tables.glob("configs/*")) for one in names if (path := folder / one).exists()
    ]
    return {"packaged": tuple(str(path.relative_to(package.tables)) for path in paths)} if paths else {}


def _reads_down(experiment: Experiment) -> bool:
    hardware = experiment.hardware
    if experiment.kernel and experiment.kernel.engine == "sglang":
        return True
    return not hardware.is_interpreter and engines.vllm_reads_down(experiment.values, hardware.capability)


def _entries(table: Table, experiment: Experiment, down: bool) -> tuple[tuple[int, Config], ...]:
    assert experiment.kernel is not None and experiment.kernel.engine is not None
    engine, blocks = experiment.kernel.engine, experiment.values.get("block_shape")
    if list(table.axes) != ["M"] or not all(ROW_TILE in e.config or engines.TMA in e.config for e in table.entries):
        raise InputError(f"{table.name} is no fused MoE table")
    return tuple(
        (case["M"], point(engines.as_launched(config, engine, blocks, down)) if ROW_TILE in config else config)
        for case, config in table.entries
    )


def _as_table(name: str, entries: tuple[tuple[int, Config], ...]) -> Table:
    return Table(name, {"M": Rule.FIRST_NEAREST}, [Entry(Point(M=M), config) for M, config in entries])


def _same_row_tile(winners: tuple[tuple[int, Config], ...]) -> Constraint:
    """Both GEMMs share one grouping, so the engine forces the main entry's row tile on the second."""
    runs = [[M for M, _ in run] for _, run in groupby(winners, key=lambda entry: entry[1][ROW_TILE])]
    tiles = {M: config[ROW_TILE] for M, config in winners}
    steps = "".join(f"{tiles[low[0]]} if M <= {(low[-1] + high[0]) // 2} else " for low, high in pairwise(runs))
    return Constraint(f"{ROW_TILE} == ({steps}{tiles[runs[-1][0]]})")
