"""Jobs on an engine's own kernel: the tables that the engine would load, and the job for its second GEMM.

The pair is tuned one table at a time, with the other held. First comes the main table, beside the `_down` table in use;
then `_down`, beside the new main one. Each step keeps its incumbent unless it wins, so the pair is never slower.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from kexp.core import events
from kexp.core.constraints import Constraint
from kexp.core.errors import InputError
from kexp.core.experiment import Experiment, Kernel
from kexp.core.point import Config, Point, point
from kexp.engines.family import Tuning
from kexp.engines.incumbents import package_of, require_fp8, servers_triton
from kexp.engines.loader import read_table
from kexp.engines.moe import launch
from kexp.engines.moe.backends import FP8
from kexp.engines.moe.file import KNOBS, SCHEMES, MoeName
from kexp.engines.moe.interface import INTERFACES
from kexp.engines.moe.release import Feature, Release
from kexp.engines.moe.spaces import narrowed
from kexp.engines.plan import INTERPRETER
from kexp.engines.source import Package
from kexp.models.model import IN_BLOCKS
from kexp.tables.table import Entry, GivenTables, Rule, Table

FOLLOW_UP = "down"
ROW_TILE = "BLOCK_SIZE_M"


def validate(experiment: Experiment) -> None:
    _package(experiment).verify()
    hardware, values = experiment.hardware, experiment.values
    if values["block_shape"] and values["dtype"] not in IN_BLOCKS:
        message = f"kernel.block_shape is for fp8 and int8, and kernel.dtype is {values['dtype']}"
        raise InputError(message, key="kernel.block_shape")
    if hardware.is_interpreter and values["dtype"] in SCHEMES and values["activation_dtype"] == "bf16":
        raise InputError(
            "hardware=cpu refuses bf16, which Triton's interpreter computes wrongly. Use model.dtype=fp16."
        )
    if values["dtype"] in FP8:
        require_fp8(hardware)


def prepare(tuning: Tuning) -> Tuning:
    experiment, given = tuning
    (kernel, engine), package = _kernel_and_engine(experiment), _package(experiment)
    release, name = Release.of(package), _name(experiment, experiment.hardware.device_name)
    where = package.tables, servers_triton(package, experiment), release.other_tritons
    main, down = (launch.loaded_file(engine, one, *where) for one in (name, name._replace(down=True)))
    if given.incumbent and MoeName.parse((path := Path(given.incumbent.name)).name):
        down = beside if (beside := path.with_stem(f"{path.stem}_down")).is_file() else down
    table = given.incumbent or (read_table(main) if main else None)
    events.result(f"Incumbent: {table.name if table else f'the default of {engine}, which has no table for this'}")
    keys = {key for entry in (table.entries if table else ()) for key in entry.config}
    if dropped := ", ".join(sorted(keys - {*KNOBS, launch.TMA, "SPLIT_K"})):
        events.warning(f"the incumbent is raced without its {dropped}, so the engine's own use of it may be faster")
    if down and has_follow_up(experiment):
        events.result(f"Incumbent for the second GEMM: {down}")
        kernel = replace(kernel, given=Point(down_table=_entries(read_table(down), experiment, down=True)))
    experiment = replace(
        experiment, kernel=kernel, labels=Point(experiment.labels, **_hidden(package, name), **release.labels)
    )
    tables = (one and _as_table(one.name, _entries(one, experiment, False)) for one in given._replace(incumbent=table))
    return Tuning(experiment, GivenTables(*tables))


def main_job(tuning: Tuning) -> Tuning:
    return tuning._replace(experiment=narrowed(tuning.experiment, _release(tuning.experiment), down=False))


def file_names(experiment: Experiment, device: str) -> list[str]:
    return [_name(experiment, device).filename(_kernel_and_engine(experiment)[1])]


def has_follow_up(experiment: Experiment) -> bool:
    """Whether the engine reads a `_down` table for this shape and card."""
    hardware = experiment.hardware
    if _kernel_and_engine(experiment)[1] == "sglang":
        return True
    reads_any = not hardware.is_interpreter and _release(experiment).has(Feature.DOWN_TABLE)
    return reads_any and launch.vllm_reads_down(experiment.values, hardware.capability)


def follow_up(tuning: Tuning, main: Table) -> Tuning:
    """The job for the second GEMM, which runs beside the main table's new entries."""
    experiment, (kernel, engine) = tuning.experiment, _kernel_and_engine(tuning.experiment)
    winners, in_use, release = _winners(main), kernel.given.get("down_table", ()), _release(experiment)

    def incumbent(M: int, first: Config) -> Config:
        if in_use:
            return Point({**first, **launch.nearest_entry(in_use, M), ROW_TILE: first[ROW_TILE]})
        inherits = engine == "sglang" and release.has(Feature.INHERITED_TMA)
        return Point(first, USE_TMA=inherits and first.get(launch.TMA, False))

    space, hints = experiment.space, experiment.space.hints
    if engine == "vllm":  # without TMA, and at the sizes that it does not sort, vLLM takes the main entry anyway
        hints += (Constraint("USE_TMA and K % BLOCK_SIZE_N == 0 and 4 * M * topk > E"),)
    experiment = replace(
        experiment,
        kernel=replace(kernel, given=Point(main_table=winners)),
        space=replace(space, constraints=(*space.constraints, _same_row_tile(winners)), hints=hints, default=None),
        cases=tuple(entry.case for entry in main.entries),
        search=replace(experiment.search, between_keys=False),
        labels=Point(experiment.labels, down=True),
    )
    table = _as_table("the second GEMM's table", tuple((M, incumbent(M, first)) for M, first in winners))
    return Tuning(narrowed(experiment, release, down=True), GivenTables(table))


def follows(identity: Mapping[str, Any], main: Table) -> bool:
    return bool(identity.get("main_table") == _winners(main))


def _winners(table: Table) -> tuple[tuple[int, Config], ...]:
    return tuple((case["M"], config) for case, config in table.entries)


def _kernel_and_engine(experiment: Experiment) -> tuple[Kernel, str]:
    assert experiment.kernel is not None and experiment.kernel.engine is not None
    return experiment.kernel, experiment.kernel.engine


def _package(experiment: Experiment) -> Package:
    return package_of(experiment, INTERFACES[_kernel_and_engine(experiment)[1]])


def _release(experiment: Experiment) -> Release:
    return Release.of(_package(experiment))


def _name(experiment: Experiment, device: str | None) -> MoeName:
    return launch.name_for(_kernel_and_engine(experiment)[1], experiment.values, device or INTERPRETER)


def _hidden(package: Package, name: MoeName) -> dict[str, tuple[str, ...]]:
    """SGLang's packaged files for this GPU and shape, which a folder of one's own would hide."""
    names = [one.filename("sglang") for one in (name, name._replace(down=True))] if package.engine == "sglang" else []
    paths = [
        path for folder in sorted(package.tables.glob("configs/*")) for one in names if (path := folder / one).exists()
    ]
    return {"packaged": tuple(str(path.relative_to(package.tables)) for path in paths)} if paths else {}


def _entries(table: Table, experiment: Experiment, down: bool) -> tuple[tuple[int, Config], ...]:
    engine, blocks = _kernel_and_engine(experiment)[1], experiment.values.get("block_shape")
    has_tiles = all(ROW_TILE in entry.config or launch.TMA in entry.config for entry in table.entries)
    if table.family not in (None, "moe") or list(table.axes) != ["M"] or not has_tiles:
        raise InputError(f"{table.name} is no fused MoE table")
    return tuple(
        (case["M"], point(launch.as_launched(config, engine, blocks, down)) if ROW_TILE in config else config)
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
