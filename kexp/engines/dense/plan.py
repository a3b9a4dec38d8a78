"""Which kernel a server runs for its linear layers, and the files that it reads if that is Triton's."""

from collections.abc import Iterator, Sequence

from kexp.engines.dense import file
from kexp.engines.dense.interface import INTERFACES
from kexp.engines.moe.release import release_for
from kexp.engines.moe.shapes import served_shapes
from kexp.engines.plan import (
    ADA,
    BLACKWELL,
    GEFORCE_BLACKWELL,
    HOPPER,
    Installed,
    Need,
    Served,
    Usage,
    Used,
    nothing_to_tune,
)
from kexp.engines.source import Package
from kexp.models.layers import Linear, Part, Projection, launches

LAYERS = "linear layers"
SIXTEEN_BIT = ("bf16", "fp16", "fp32", None)
_LINEAR_KERNELS = "model_executor/kernels/linear"


def needs(served: Served) -> Iterator[Need]:
    model, layers = served.model, served.layers
    precision, blocks = model.dense_precision or model.precision, layers.block_shape if layers else model.block_shape
    if precision in SIXTEEN_BIT:
        library = "hipBLASLt" if served.hardware.vendor == "amd" else "cuBLAS"
        yield nothing_to_tune("dense", LAYERS, library, f"{library} runs 16-bit linear layers, and reads no table")
    elif precision != "fp8" or not blocks:
        reason = f"kexp tunes linear layers in block FP8 alone, and these are {precision}" + ", with no blocks" * (
            not blocks
        )
        yield nothing_to_tune("dense", LAYERS, "that precision's own", reason)
    elif not layers:
        yield nothing_to_tune("dense", LAYERS, "not known", "their shapes need the model's config.json")
    else:
        yield from _block_fp8(served, [one for one in layers.linears if one.is_quantised], blocks)
        if unknown := " and ".join(layers.unknown):
            reason = (
                "kexp cannot tell their shapes. Any file that the server's log asks for can be tuned by cases.layer"
            )
            yield nothing_to_tune("dense", f"the projections of its {unknown}", "not known", reason)


def _block_fp8(served: Served, linears: Sequence[Linear], blocks: tuple[int, int]) -> Iterator[Need]:
    package = served.package(INTERFACES[served.engine])
    moe = served_shapes(served.model, release_for(served.engine, served.source), served.hardware.vendor).get("moe")
    by_usage: dict[Usage, list[tuple[Projection, Linear]]] = {}
    for linear in linears:
        if linear.part is not Part.SHARED_EXPERT or not (moe and moe.get("fused_experts")):
            shape = Projection(linear.shape.K, (linear.shape.N,))
            by_usage.setdefault(usage(served, package, shape, blocks), []).append((shape, linear))
    for found, pairs in by_usage.items():
        names = [file.filename(served.engine, shape.N, shape.K, blocks, served.device) for shape, _ in pairs]
        counts, kernel = launches(pairs), {"name": f"{served.engine}_dense", "block_shape": list(blocks)}
        is_tuned = found.used is Used.YES and served.hardware.vendor != "amd"
        yield Need(
            "dense",
            ", ".join(dict.fromkeys(linear.name for _, linear in pairs)),
            found,
            {}
            if found.used is Used.NO
            else {name: file.loaded_file(name, package.tables if package else None) for name in names},
            {"kernel": kernel, "cases": {"layer": list(counts)}} if is_tuned else None,
            dict(counts.items()),
            installed_in=Installed.of(package, "launch") if package else None,
        )


def usage(served: Served, package: Package | None, shape: Projection, blocks: tuple[int, int]) -> Usage:
    capability, card = served.hardware.capability or HOPPER, served.hardware.device_name or served.hardware.name
    where = f"block FP8 on {card}"
    if served.hardware.vendor == "amd":
        reason = f"Triton is the default of {served.release} for {where}, unless AITER is on. kexp has no FP8 for AMD"
        return Usage(Used.YES, "Triton", reason)
    if capability < ADA:
        return Usage(Used.NO, "Marlin", f"{card} has no FP8 units, so {served.release} runs Marlin, which has no table")
    rival, flag = (_vllm_rival if served.engine == "vllm" else _sglang_rival)(package, capability, shape, blocks)
    if not rival:
        return Usage(Used.YES, "Triton", f"Triton is the default of {served.release} for these shapes in {where}")
    if not flag:
        return Usage(Used.NO, rival, f"{served.release} runs {rival} for {where}, and has no flag that forces Triton")
    reason = f"{served.release} runs {rival} for {where}, and reads these tables only if Triton is forced: {flag}"
    return Usage(Used.IF_FORCED, rival, reason, flag)


def _vllm_rival(
    package: Package | None, capability: int, shape: Projection, blocks: tuple[int, int]
) -> tuple[str | None, str | None]:
    flag = (
        "--linear-backend triton" if not package or package.search("engine/arg_utils.py", "--linear-backend") else None
    )
    if capability >= HOPPER and blocks == (128, 128):
        return "DeepGEMM or CUTLASS" if capability < GEFORCE_BLACKWELL else "CUTLASS", flag
    # Older releases keep Marlin for the cards that have no FP8 units.
    marlin = f"{_LINEAR_KERNELS}/scaled_mm/marlin.py"
    has_marlin = not package or (package.search(marlin, "class ") and not package.search(marlin, "FORCE_FP8_MARLIN"))
    return "Marlin" if has_marlin else None, flag


def _sglang_rival(
    package: Package | None, capability: int, shape: Projection, blocks: tuple[int, int]
) -> tuple[str | None, str | None]:
    flag = "--fp8-gemm-backend triton"
    if (
        blocks == (32, 32)
        and capability == HOPPER
        and (not package or package.search("srt/layers/quantization/fp8_utils.py", r"\[32, 32\]"))
    ):
        return "DeepGEMM", None
    if capability < HOPPER or blocks[1] != 128:
        return None, flag
    if capability >= GEFORCE_BLACKWELL:
        return "FlashInfer or CUTLASS", flag
    is_left_to_triton = capability < BLACKWELL and (shape.N % 64 or shape.K % 128)
    return None if is_left_to_triton else "DeepGEMM", flag
