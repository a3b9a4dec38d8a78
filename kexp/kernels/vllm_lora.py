"""vLLM's own LoRA kernels and launchers for linear layers, read from its source.

A case's `layer` is the input width K and the width of each fused slice, as in 4096x4096+1024+1024.

    shrink    x [M, K], and for each slice A [max_loras, 1, rank, K]                 ->  [slices, M, rank], in float32
    expand    that, and for each slice B [max_loras, 1, width, rank]; y [M, widths]  ->  added to y, in place

Without `add_inputs`, the expand overwrites y, as it does on a stream of its own.

A file cannot tell how many adapters a batch uses. So one input sample uses all of them, the other uses one, and a
time is the mean of the two.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kexp.core.point import Case
from kexp.engines.lora.tuning import INTERFACE
from kexp.engines.source import Package
from kexp.kernels._common import random_weights, torch_dtype
from kexp.kernels._served.adapters import SCALING, adapter_of_each_token, for_each_adapter, padded
from kexp.kernels._served.stubs import VLLM, addresses_of
from kexp.models.layers import Projection

KEXP = {"family": "lora", "sizes": ["M"], "strict": True}
ADAPTERS = "token_lora_mapping"

Weights = tuple[Tensor, ...]
Batch = dict[str, Tensor]
vllm = SimpleNamespace()


def load(package: str | None) -> dict[str, str]:
    lookups = {
        "get_lora_op_configs": lambda *_, **__: vllm.entry,
        "load_lora_op_config": lambda *_: None,
        "use_lora_kernel_reduction": lambda *_: False,  # as with any shrink file
    }
    return Package(INTERFACE, package).load(vllm, VLLM | lookups)


def shared(cases: Sequence[Case], op: str, rank: int, max_loras: int, dtype: str, device: str) -> dict[str, Weights]:
    def weights(layer: Projection) -> Weights:
        shapes = [(rank, layer.K) if op == "shrink" else (width, rank) for width in layer.slices]
        return tuple(random_weights(max_loras, 1, *shape, dtype=dtype, device=device) for shape in shapes)

    return {layer: weights(Projection.parse(layer)) for layer in dict.fromkeys(case["layer"] for case in cases)}


def sorted_by_adapter(adapters: Tensor, max_loras: int) -> Batch:
    """Groups the tokens, as a server does once for all layers. One slot is for tokens with no adapter."""
    slots, (used, counts) = max_loras + 1, adapters.unique(return_counts=True)
    return {
        ADAPTERS: adapters,
        "token_indices_sorted_by_lora_ids": adapters.argsort(stable=True).int(),
        "num_tokens_per_lora": padded(counts, slots, 0),
        "lora_token_start_loc": padded(torch.cat([counts.new_zeros(1), counts.cumsum(0)]), slots + 1, 0),
        "lora_ids": padded(used, slots, -1),
        "no_lora_flag_cpu": torch.tensor([False]),
        "num_active_loras": torch.tensor([slots], dtype=torch.int32),
    }


def inputs(
    layer: str,
    M: int,
    op: str,
    rank: int,
    max_loras: int,
    dtype: str,
    device: str,
    shared: dict[str, Weights],
    draw: int = 0,
    add_inputs: bool = True,
) -> tuple[Tensor, Weights, Batch, Tensor | None, bool]:
    shape = Projection.parse(layer)
    batch = sorted_by_adapter(adapter_of_each_token(M, 1 if draw % 2 else max_loras, device), max_loras)
    if op == "shrink":
        return torch.randn(M, shape.K, dtype=torch_dtype(dtype), device=device), shared[layer], batch, None, False
    y = torch.randn(M, shape.N, dtype=torch_dtype(dtype), device=device)
    return torch.randn(len(shape.slices), M, rank, device=device), shared[layer], batch, y, add_inputs


def reference(x: Tensor, weights: Weights, batch: Batch, y: Tensor | None, add_inputs: bool) -> Tensor | None:
    adapters = batch[ADAPTERS]
    if y is None:
        return SCALING * torch.stack([for_each_adapter(x, a[:, 0], adapters) for a in weights])
    parts = [for_each_adapter(part, b[:, 0], adapters).to(y) for part, b in zip(x, weights, strict=True)]
    y.copy_(torch.cat(parts, 1) + (y if add_inputs else 0))
    return None


def run(x: Tensor, weights: Weights, batch: Batch, y: Tensor | None, add_inputs: bool, **config: int) -> Tensor | None:
    vllm.entry = config | {"num_ctas": 1}
    with addresses_of(weights[0]):
        if y is not None:
            vllm.expand(inputs=x, lora_b_weights=weights, output_tensor=y, add_inputs=add_inputs, **batch)
            return None
        shrunk = torch.empty(len(weights), len(x), weights[0].shape[-2], device=x.device)
        vllm.shrink(inputs=x, lora_a_weights=weights, output_tensor=shrunk, scaling=SCALING, **batch)
    return shrunk


def default(layer: str, M: int, op: str, rank: int, max_loras: int) -> dict[str, int]:
    K, slices = Projection.parse(layer)
    width = K if op == "shrink" else max(slices)
    asked = {"max_loras": max_loras + 1, "batch": M, "hidden_size": width, "rank": rank, "num_slices": len(slices)}
    return dict(vllm.default(op_type=op, **asked))


def cost(x: Tensor, weights: Weights, batch: Batch, y: Tensor | None, add_inputs: bool) -> tuple[float, float]:
    tokens = len(batch[ADAPTERS])
    used = min(tokens, len(weights[0]))
    moved = x.nbytes + used * sum(one[0].nbytes for one in weights) + (0 if y is None else (1 + add_inputs) * y.nbytes)
    return 2.0 * tokens * sum(one[0].numel() for one in weights), moved


def sample_launch(config: dict[str, Any], op: str, rank: int) -> None:
    """Launches a small layer, which `kexp check` compiles to see whether the config fits."""
    case: dict[str, Any] = {"op": op, "rank": rank, "max_loras": 1, "dtype": "bf16", "device": "cpu"}
    weights = shared([Case(layer=(layer := "4096x4096"))], **case)
    run(*inputs(layer, 16, shared=weights, **case), **config)
