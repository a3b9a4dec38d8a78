"""The LoRA files that a vLLM server reads for its linear layers."""

from collections.abc import Iterator

from kexp.engines import vllm
from kexp.engines.lora import file
from kexp.engines.plan import Need, Served, Usage, Used
from kexp.models.layers import Projection, launches


def needs(served: Served) -> Iterator[Need]:
    if served.engine != vllm.NAME or not served.lora or not served.layers or not (linears := served.layers.linears):
        return
    rank, adapters = served.lora
    reason = f"{served.release} runs all LoRA on Triton, and ships no table for it"
    if unknown := " and ".join(served.layers.unknown):
        reason += f". kexp cannot tell the shapes of its {unknown}, which get the nearest entries"
    for op in ("shrink", "expand"):
        # Layers that the file cannot tell apart are tuned as the first of them.
        first: dict[tuple[int, ...], Projection] = {}
        keys = [(len(one.shape.slices), *file.shape_keys(op, *one.shape, rank)) for one in linears]
        counts = launches((first.setdefault(key, one.shape), one) for key, one in zip(keys, linears, strict=True))
        name = file.filename(op, served.device)
        yield Need(
            "lora",
            f"LoRA {op}",
            Usage(Used.YES, "Triton", reason),
            {name: vllm.own_file(name)},
            {
                "kernel": {"name": f"vllm_lora_{op}", "rank": rank, "max_loras": adapters},
                "cases": {"layer": list(counts)},
            },
            dict(counts.items()),
            variable=vllm.FOLDER_VARIABLE,
        )
