"""Whether each entry of a table fits a GPU, by compiling it for that GPU in processes that may die."""

import multiprocessing
import os
import signal
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from kexp.audit.subject import Finding, Level, Subject
from kexp.core.experiment import Hardware
from kexp.core.point import Config, Point, flatten, spell
from kexp.core.processes import end_with, usable_cores
from kexp.tables import engines, mla, moe

COMPILED_DTYPES = {None: "bf16", "fp8_w8a8": "fp8"}
USUAL_K = 4096


@dataclass(frozen=True)
class Launch:
    """All that decides what is compiled, besides the config."""

    hardware: Hardware
    kernel: str
    values: Point
    package: Path | None = None


class Fitter:
    """One pool serves all tables, since its processes must each import torch."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def close(self) -> None:
        if pool := self._pool:
            self._pool = None
            pool.shutdown(cancel_futures=True)

    def check(self, subject: Subject) -> Iterator[Finding]:
        if isinstance(launch := _launch(subject), str):
            yield Finding(Level.NOTE, "fit", f"not checked: {launch}")
            return
        cases: dict[Config, list[str]] = {}
        for entry in subject.table.entries:
            if config := _compiled_part(entry.config, subject, launch):
                cases.setdefault(config, []).append("/".join(map(str, entry.case.values())))
        limit, misfits = launch.hardware.shared_memory or 0, []
        for config, need in zip(cases, self._needs(launch, list(cases)), strict=True):
            if isinstance(need, str) or need > limit:
                cause = (
                    f"does not compile: {need}"
                    if isinstance(need, str)
                    else f"needs {need:,} bytes of shared memory, of {limit:,}"
                )
                misfits.append(f"row {', '.join(cases[config])} ({spell(flatten(config))}) {cause}")
        yield from (Finding(Level.FAIL, "fit", misfit) for misfit in misfits)
        how = f"{subject.engine}'s kernel" if launch.package else "kexp's kernel"
        if not misfits:
            yield Finding(Level.OK, "fit", f"every entry fits the {launch.hardware.name}, compiled with {how}")
        if subject.engine and not launch.package:
            yield Finding(
                Level.NOTE, "fit", f"{subject.engine}'s own kernel may differ: give --package to compile that"
            )

    def _needs(self, launch: Launch, configs: list[Config]) -> list[int | str]:
        spawn, tie = multiprocessing.get_context("spawn"), (os.getpid(), signal.SIGKILL)
        self._pool = self._pool or ProcessPoolExecutor(usable_cores(), spawn, end_with, tie)
        try:
            return list(self._pool.map(_shared_memory, [launch] * len(configs), configs))
        except BrokenExecutor:
            self.close()
            return ["the compiler died"] if len(configs) == 1 else [self._needs(launch, [one])[0] for one in configs]


def _shared_memory(launch: Launch, config: Config) -> int | str:
    need: int | str = import_module("kexp.audit.compiling").shared_memory(launch, config)
    return need


def _launch(subject: Subject) -> Launch | str:
    """Or why there is none."""
    if subject.hardware is None:
        return "there is no GPU here, and no --hardware"
    if heads := mla.MlaName.parse(subject.path.name):
        return Launch(subject.hardware, "mla_decode", Point(heads._asdict()))
    if not (name := moe.MoeName.parse(subject.path.name)) or not subject.engine:
        return "its name does not say which kernel and shape it is for"
    if name.dtype not in COMPILED_DTYPES or name.per_channel:
        return "kexp compiles for 16-bit, per-tensor FP8 and block FP8 weights only"
    moe_shapes = subject.model.shapes().get("moe") if subject.model else None
    values = Point(
        N=name.N,
        K=moe_shapes["K"] if moe_shapes else USUAL_K,
        block_shape=name.block_shape if all(name.block_shape or [0]) else None,
    )
    values = Point(values, dtype=COMPILED_DTYPES[name.dtype], down=name.down)
    if subject.package:
        return Launch(subject.hardware, f"{subject.engine}_moe", values, subject.package.root)
    return Launch(subject.hardware, "fused_moe", values)


def _compiled_part(config: Config, subject: Subject, launch: Launch) -> Config | None:
    """Without what cannot change the memory, so that entries share a compile."""
    if subject.engine is None:
        stage1: dict[str, Any] = {**config["stage1"], "NUM_KV_SPLITS": 2}
        return Point(config, stage1=Point(stage1))
    if "BLOCK_SIZE_M" not in config:
        return None
    launched = engines.as_launched(config, subject.engine, launch.values["block_shape"], launch.values["down"])
    return Point({knob: value for knob, value in launched.items() if knob != "GROUP_SIZE_M"})
