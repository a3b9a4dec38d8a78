"""Whether an engine asks for a dense file, finds it where it lies, and can launch its entries."""

from collections.abc import Iterator

from kexp.core.point import Config, Point
from kexp.engines.common_checks import check_asked_for, check_named_file, target_in
from kexp.engines.dense.interface import INTERFACES
from kexp.engines.dense.plan import needs
from kexp.engines.findings import CheckedTable, CompileTarget, Finding, Level
from kexp.engines.moe.file import KNOBS
from kexp.engines.registry import engine_module


def check(checked: CheckedTable) -> Iterator[Finding]:
    facts, engine = checked.table.provenance, checked.table.provenance["engine"]
    yield from check_named_file(checked, engine, engine_module(engine).exact_device_word)
    if facts["triton"]:
        yield Finding(Level.FAIL, "body", f"{engine} raises on the key triton_version in this kind of file")
    step = facts["shapes"]["block_shape"][1]
    if rows := [str(case["M"]) for case, config in checked.table.entries if step % config["BLOCK_SIZE_K"]]:
        text = f"in row {', '.join(rows)}, BLOCK_SIZE_K does not divide {step}, so the kernel takes the wrong scales"
        yield Finding(Level.FAIL, "body", text)
    if checked.path.absolute().parent.name != "configs":
        yield Finding(Level.NOTE, "folder", f"{engine} reads it only from a configs folder of its installed package")
    yield from check_asked_for(checked, engine, needs)


def compile_target(checked: CheckedTable) -> CompileTarget | str:
    engine, shapes = checked.table.provenance["engine"], checked.table.provenance["shapes"]
    return target_in(checked, INTERFACES[engine], f"kexp.kernels.{engine}_dense", **shapes)


def compiled_part(config: Config, target: CompileTarget) -> Config:
    return Point({knob: config[knob] for knob in KNOBS if knob in config}, GROUP_SIZE_M=1)
