"""Whether the MLA reader asks for a file and can read it, and what to compile to see that it fits."""

from collections.abc import Iterator

from kexp.core.point import Config, Point
from kexp.engines.findings import CheckedTable, CompileTarget, Finding, Level, check_device
from kexp.engines.mla import file


def check(checked: CheckedTable) -> Iterator[Finding]:
    yield from check_device(checked)
    if not file.is_named(checked.path.name):
        yield Finding(Level.FAIL, "name", f"the MLA reader asks only for names like {file.DEFAULT_FILE}")
    elif (keys := [tuple(entry.case.values()) for entry in checked.table.entries]) != sorted(keys):
        yield Finding(Level.WARN, "body", "its keys do not ascend, which kexp forgives and vLLM's fork does not")
    else:
        yield Finding(Level.OK, "body", f"{len(keys)} entries, in order")


def compile_target(checked: CheckedTable) -> CompileTarget | str:
    if not (name := file.MlaName.parse(checked.path.name)):
        return "its name does not say which kernel and shape it is for"
    shape = Point(QH=name.QH, KVH=name.KVH, QKD=name.QKD, VD=name.VD, cache_dtype=name.cache_dtype)
    return CompileTarget("kexp.kernels.mla_decode", shape)


def compiled_part(config: Config, target: CompileTarget) -> Config:
    return Point(config, stage1=Point(config["stage1"], NUM_KV_SPLITS=2))
