"""Whether vLLM asks for a Mamba file, and what to compile to see that it fits."""

from collections.abc import Iterator

from kexp.core.point import Config, Point
from kexp.engines import vllm
from kexp.engines.common_checks import check_asked_for, check_named_file, target_in
from kexp.engines.findings import CheckedTable, CompileTarget, Finding, Level
from kexp.engines.mamba import file
from kexp.engines.mamba.interface import INTERFACE
from kexp.engines.mamba.plan import needs


def check(checked: CheckedTable) -> Iterator[Finding]:
    yield from check_named_file(checked, vllm.NAME, vllm.exact_device_word)
    if checked.path.name.endswith("=bfloat16.json"):
        yield Finding(Level.FAIL, "name", "for a state in bf16, vllm asks for cache_dtype=float16")
    yield from check_asked_for(checked, vllm.NAME, needs)


def compile_target(checked: CheckedTable) -> CompileTarget | str:
    cache_dtype = "fp32" if checked.path.name.endswith("=float32.json") else "bf16"
    shapes = checked.table.provenance["shapes"]
    return target_in(checked, INTERFACE, "kexp.kernels.vllm_mamba", **shapes, cache_dtype=cache_dtype)


def compiled_part(config: Config, target: CompileTarget) -> Config:
    return Point({knob: config[knob] for knob in file.KNOBS})
