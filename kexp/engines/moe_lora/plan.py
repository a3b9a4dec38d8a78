"""The LoRA files that a server reads for its expert layers."""

from collections.abc import Iterator

from kexp.engines import vllm
from kexp.engines.lora import file
from kexp.engines.plan import Need, Served, Usage, Used, nothing_to_tune

LAYERS = "LoRA on the experts"


def needs(served: Served) -> Iterator[Need]:
    if not served.lora or not served.model.moe:
        return
    if served.engine != vllm.NAME:
        yield nothing_to_tune(
            "lora", LAYERS, "Triton", f"the default MoE LoRA kernels of {served.release} read no table"
        )
        return
    names = [file.filename(op, served.device) for op in file.MOE_OPS]
    reason = f"{served.release} runs MoE LoRA on Triton, and with any folder of tables it looks for these four files"
    yield Need(
        "lora",
        LAYERS,
        Usage(Used.YES, "Triton", reason),
        {name: vllm.own_file(name) for name in names},
        {"kernel": {"name": "vllm_moe_lora", "rank": served.lora.rank, "max_loras": served.lora.adapters}},
        {None: len(served.layers.expert_layers) if served.layers else 0},
        adapts_experts=True,
        variable=vllm.FOLDER_VARIABLE,
    )
