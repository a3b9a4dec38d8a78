"""All that `kexp check` asks of an MoE table: its name, use, entries and rows, and how to see that it fits."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from kexp.core.errors import InputError
from kexp.core.point import Config, Point, format_pairs
from kexp.engines.common_checks import LEVELS
from kexp.engines.findings import CheckedTable, CompileTarget, Finding, Level
from kexp.engines.moe import backends, launch
from kexp.engines.moe.body_checks import check_body
from kexp.engines.moe.expected import ExpectedLayer, expected, release_of
from kexp.engines.moe.file import MoeName
from kexp.engines.moe.log_checks import check_log
from kexp.engines.moe.name_checks import check_name
from kexp.engines.moe.release import Feature, Release
from kexp.engines.plan import HOPPER
from kexp.engines.source import Package

PREFILL = 8192  # the tokens in a chunk, for both engines on an H100
SMALL = 1024  # a config tuned under this many tokens is bound by memory, and prefill is not
COMPILED_SHAPES = ("N", "K", "dtype", "down_block_shape", "group_size", "zero_points")


def check(checked: CheckedTable) -> Iterator[Finding]:
    release = release_of(checked.path, checked)
    _package(checked, release)  # a wrong --package is bad input, even where nothing will be compiled
    layer = None
    if (name := MoeName.parse(checked.path.name)) is None:
        text = f"{release.engine} asks only for names like E=8,N=3584,device_name=NVIDIA_H200.json"
        yield Finding(Level.FAIL, "name", text)
    elif checked.model and not checked.model.moe:
        yield Finding(Level.FAIL, "name", f"{checked.model.name} is dense, so its server asks for no MoE file")
    else:
        layer = expected(checked, release, name)
        yield from check_name(checked, release, name, layer)
        yield from check_back_end(checked, release, name, layer)
    yield from check_body(checked, release, layer.values if layer else {})
    yield from check_rows(checked, checked.tokens)
    if checked.log is not None:
        yield from check_log(checked, release.engine, checked.log)


def check_back_end(checked: CheckedTable, release: Release, name: MoeName, layer: ExpectedLayer) -> Iterator[Finding]:
    usage = backends.usage(layer.model, layer.values, release, checked.hardware)
    yield Finding(LEVELS[usage.used], "back end", usage.reason)
    if release.engine != "vllm" or not name.down:
        return
    if not release.has(Feature.DOWN_TABLE):
        yield Finding(Level.FAIL, "back end", f"{release.name} reads no _down file")
    elif not launch.vllm_reads_down(layer.values, checked.hardware.capability if checked.hardware else HOPPER):
        needs = "only for 128x128 block FP8, on Hopper, with a hidden size from 4,096 and no expert parallelism"
        yield Finding(Level.FAIL, "back end", f"vllm uses a _down file {needs}")
    else:
        yield Finding(Level.NOTE, "back end", "vllm uses a _down file only while DeepGEMM's E8M0 scales are on")


def check_rows(checked: CheckedTable, tokens: Sequence[int]) -> Iterator[Finding]:
    table = checked.table
    for M in tokens or (1, PREFILL):
        match = table.lookup(M=M)
        yield Finding(Level.NOTE, "row", f"{M} tokens get row {match.case['M']}: {format_pairs(match.config)}")
    if (largest := max(entry.case["M"] for entry in table.entries)) < SMALL:
        text = (
            f"it stops at {largest} tokens, so a prefill chunk of {PREFILL:,} gets a decode config. Tune larger sizes."
        )
        yield Finding(Level.WARN, "prefill", text)


def compile_target(checked: CheckedTable) -> CompileTarget | str:
    release = release_of(checked.path, checked)
    if not (name := MoeName.parse(checked.path.name)):
        return "its name does not say which kernel and shape it is for"
    layer, package = expected(checked, release, name), _package(checked, release)
    if layer.name != name:  # the file is still worth compiling for the layer that it names
        layer = expected(checked.without_model(), release, name)
    values = Point({key: layer.values[key] for key in COMPILED_SHAPES if key in layer.values})
    if values["dtype"] == "fp32" or not backends.has_table(layer.model):
        return f"kexp does not compile for {values['dtype']} weights"
    if not package and values["dtype"] not in ("bf16", "fp16", *backends.FP8):
        return f"kexp's own kernel has no {values['dtype']}. Give --package to compile {release.engine}'s"
    if not package and values["dtype"] in backends.FP8:
        values = Point(values, dtype="fp8")
    kernel = f"kexp.kernels.{release.engine if package else 'fused'}_moe"
    values = Point(values, block_shape=layer.values.get("block_shape"), down=name.down)
    return CompileTarget(kernel, values, release.engine, package.root if package else None)


def compiled_part(config: Config, target: CompileTarget) -> Config | None:
    if "BLOCK_SIZE_M" not in config:
        return None
    launched = launch.as_launched(config, str(target.engine), target.values["block_shape"], target.values["down"])
    return Point({knob: value for knob, value in launched.items() if knob != "GROUP_SIZE_M"})


def _package(checked: CheckedTable, release: Release) -> Package | None:
    """An installed engine that kexp cannot drive is passed over. One that the user named is not."""
    with suppress(*([] if checked.package else [InputError])):
        if release.package:
            release.package.verify()
        return release.package
    return None
