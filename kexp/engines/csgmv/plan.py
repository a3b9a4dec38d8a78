"""The LoRA files that an SGLang server reads for its linear layers."""

from collections.abc import Iterator

from kexp.engines import sglang
from kexp.engines.csgmv import file
from kexp.engines.csgmv.interface import INTERFACE
from kexp.engines.plan import Need, Served, Usage, Used, nothing_to_tune
from kexp.models.layers import Part, Projection, launches

TARGETS = (Part.ATTENTION, Part.MLP)


def needs(served: Served) -> Iterator[Need]:
    if served.engine != sglang.NAME or not served.lora or not served.layers:
        return
    if (package := served.package(INTERFACE)) and not package.has(INTERFACE.tables_beside):
        yield nothing_to_tune("lora", "LoRA", "Triton", f"{served.release} has no tables for its LoRA kernels")
        return
    linears = [one for one in served.layers.linears if one.part in TARGETS]
    reason = f"csgmv is the default of {served.release}, which reads a file for each layer that an adapter targets"
    for op in ("shrink", "expand") if linears else ():
        first: dict[str, Projection] = {}
        names = [file.filename(op, *one.shape, served.lora.rank, served.device) for one in linears]
        counts = launches((first.setdefault(name, one.shape), one) for name, one in zip(names, linears, strict=True))
        yield Need(
            "lora",
            f"LoRA {op}",
            Usage(Used.YES, "Triton", reason),
            {name: file.loaded_file(name, package.tables if package else None, served.triton) for name in first},
            {
                "kernel": {"name": f"sglang_lora_{op}", "rank": served.lora.rank, "max_loras": served.lora.adapters},
                "cases": {"layer": list(counts)},
            },
            dict(counts.items()),
            variable=file.FOLDER_VARIABLE,
        )
    others = [one.name for one in served.layers.linears if one.part not in (*TARGETS, Part.ROUTER)]
    if others := list(dict.fromkeys([*others, *served.layers.unknown])):
        reason = "kexp does not know how SGLang adapts these. If its log names their shapes, add those to cases.layer"
        yield nothing_to_tune("lora", f"LoRA on {', '.join(others)}", "Triton", reason)
