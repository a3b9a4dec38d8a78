"""Runs as the files that other programs load."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kexp.core.errors import InputError, KexpError
from kexp.core.files import write_text
from kexp.core.point import nest, spell
from kexp.core.trial import Timer
from kexp.results.export_moe import moe_caveats, moe_file
from kexp.results.run import Run
from kexp.results.sheets import recording_csv
from kexp.tables import mla


class File(NamedTuple):
    path: Path
    text: str


class Format(NamedTuple):
    files: Callable[[Run], list[File]]
    advice: str = ""
    """How to make the engine use the files in `{folder}`."""
    caveats: Callable[[Run], Iterable[str]] = lambda _: ()


def export(runs: Sequence[Run], name: str, folder: Path) -> Iterator[str]:
    """Write the files, and yield what the user should know. If any run cannot be exported, nothing is written."""
    chosen = FORMATS[name]
    planned: dict[Path, tuple[Run, str]] = {}
    for run in runs:
        if run.is_outdated:
            yield f"Left out {run.folder}: the main table has changed since. Run the same command again."
            continue
        for path, text in chosen.files(run):
            if path in planned:
                raise InputError(
                    f"{planned[path][0].folder} and {run.folder} would both be written to {folder / path}. "
                    "Export them to separate folders."
                )
            planned[path] = run, text
    for path, (run, text) in planned.items():
        write_text(folder / path, text)
        yield f"Wrote {folder / path}"
        yield from (f"  {caveat}" for caveat in (*_caveats(run), *chosen.caveats(run)))
    if chosen.advice:
        yield chosen.advice.format(folder=shlex.quote(str(folder.resolve())))


def _caveats(run: Run) -> Iterator[str]:
    if run.label:
        yield f"{run.label}."
    if unconfirmed := sum(result.winner.verdict is None for result in run.results):
        yield f"{unconfirmed} entries are the best so far, not yet confirmed in the finals."
    if run.held:
        yield f"{len(run.held)} entries are incumbents that were never timed."
    if run.unsolved:
        yield f"No entry for {'; '.join(spell(row.case) for row in run.unsolved)}."


def _csv(run: Run) -> list[File]:
    return [File(Path(f"{run.name}.csv"), recording_csv(run))]


def _moe(engine: str, advice: str) -> Format:
    return Format(
        lambda run: [File(*moe_file(run, engine, _device(run, engine)))], advice, partial(moe_caveats, engine=engine)
    )


def _mla(run: Run) -> list[File]:
    device, shapes = _device(run, "an engine"), run.provenance["shapes"]
    if mla.KIND not in run.manifest.knobs or tuple(run.manifest.axes) != mla.AXES or "QH" not in shapes:
        raise InputError(f"{run.folder} is no MLA run: it needs batch by kv_len, a {mla.KIND}, and a model with MLA")
    times = {result.row: result.winner.time for result in run.results}
    rows = {
        (row.key["batch"], row.key["kv_len"]): (nest(config), times.get(row)) for row, config in run.entries.items()
    }
    settings = run.provenance["settings"]
    cache_dtype = settings.get("cache_dtype") or settings.get("dtype")
    name = mla.MlaName(shapes["QH"], shapes["KVH"], shapes["QKD"], shapes["VD"], cache_dtype, mla.device_word(device))
    return [File(Path(name.filename()), mla.body(rows))]


def _device(run: Run, engine: str) -> str:
    if run.manifest.timer is Timer.INTERPRETER:
        raise InputError(f"{run.folder} was timed in Triton's interpreter, and such times must not steer {engine}")
    if not run.provenance.get("device"):
        raise InputError(f"{run.folder} is a replay with no device to name the file by. Run it with hardware=.")
    if not run.results:
        raise KexpError(f"{run.folder} has no valid config for any case")
    return str(run.provenance["device"])


FORMATS = {
    "vllm": _moe(
        "vllm",
        "To use it: VLLM_TUNED_CONFIG_FOLDER={folder} vllm serve MODEL --moe-backend triton\n"
        "vLLM's log then says 'Using configuration from ... for MoE layer'.",
    ),
    "sglang": _moe(
        "sglang",
        "To use it: SGLANG_MOE_CONFIG_DIR={folder} python -m sglang.launch_server --moe-runner-backend triton ...\n"
        "That folder replaces all of SGLang's packaged tables, so copy into it any others that the model needs.",
    ),
    "mla": Format(
        _mla,
        "To use it: pass table=kexp.load_table(FOLDER, QH=...) to kexp.kernels.mla_decode.decode.\n"
        "The vLLM fork's reader ignores the split count: for it, tune with kernel.fixed_splits=4.",
    ),
    "csv": Format(_csv),
}
