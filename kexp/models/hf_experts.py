"""The `moe` block of a config.json. A field about the experts that kexp does not know is named, not guessed at."""

import re
from typing import Any

from kexp.core import events
from kexp.core.errors import InputError
from kexp.models.hf_fields import SPELLINGS, TextConfig

# A config with one of these has dense layers too, and `intermediate_size` is theirs.
HAS_DENSE_LAYERS = (
    *("n_routed_experts", "first_k_dense_replace", "moe_layer_freq", "decoder_sparse_step", "mlp_only_layers"),
    *("enable_moe_block", "moe_layer_start_index", "shared_expert_intermediate_size"),
)
DENSE_WIDTHS = ("intermediate_size_mlp", "dense_intermediate_size", "prefix_dense_intermediate_size")
SWITCHES = ("enable_moe_block", "is_moe", "use_moe")
UNGATED = ("relu2",)
TEXT_AND_VISION = re.compile(r"ernie4_5.*vl")  # these list a size for each of the two, where others list one a layer
TWO_MATRICES_WIDE = ("zaya",)  # their `ffn_hidden_size` counts the gate and the up projection

ABOUT_EXPERTS = re.compile(r"expert|(^|_)moe(_|$)")
A_SIZE = re.compile(r"(^|_)(size|dims?|width|hidden|intermediate|num|n|count|k|top_?k|experts)(_|$)")
# These look like sizes of the experts, and change no shape of their GEMMs.
HARMLESS = (
    *("num_expert_group", "num_expert_groups", "num_expert_groups_per_tok", "zero_expert_num", "shared_experts_size"),
    *("moe_num_layers", "num_moe_layers", "moe_every_n_layers", "moe_router_num_groups", "moe_router_group_topk"),
    *("dspark_n_routed_experts", "dspark_num_experts_per_tok", "mtp_n_routed_experts"),  # those of a draft model
)


def moe_block(config: TextConfig) -> dict[str, Any] | None:
    if any(config.get(name) is False for name in SWITCHES):
        return None
    if TEXT_AND_VISION.search(str(config.inherited("model_type"))) and config.has_lists(2):
        text, vision = (_experts(config.with_items(index)) for index in range(2))
        return text and vision and text | {"vision": {key: vision[key] for key in ("experts", "intermediate_size")}}
    return _experts(config)


def unknown_fields(config: TextConfig) -> list[str]:
    known = {*HARMLESS, *HAS_DENSE_LAYERS, *(name for names in SPELLINGS.values() for name in names)}
    return [
        name
        for name, value in config.fields().items()
        if name not in known and ABOUT_EXPERTS.search(name) and A_SIZE.search(name) and _is_size(value)
    ]


def _experts(config: TextConfig) -> dict[str, Any] | None:
    unknown = ", ".join(unknown_fields(config))
    is_routed = any(config.size(what) for what in ("expert count", "experts a token"))
    if unknown and not is_routed:
        raise _not_understood(unknown, "whether the model has experts")
    if not is_routed or config.size("expert count") == 1:
        return None
    if any(config.get(name) == 0 for name in SPELLINGS["expert count"]) and not config.size("expert count"):
        return None
    experts = config.required("expert count", ", though the config routes tokens to experts")
    topk = config.required("experts a token", f", though the config has {experts} experts")
    width, shared_width = _expert_width(config, unknown), config.size("shared expert width")
    shared = int(shared_width == width) if shared_width else config.size("shared expert count") or 0
    if unknown:
        events.warning(f"kexp does not know the config's {unknown}. Check the experts' shapes that `kexp model` gives.")
    return {
        "experts": experts,
        "topk": topk,
        "intermediate_size": width,
        "latent_size": config.size("latent size"),
        "shared_experts": 0 if config.size("latent size") else shared,
        "gated": config.get("mlp_hidden_act") not in UNGATED,
    }


def _expert_width(config: TextConfig, unknown: str) -> int:
    if config.inherited("model_type") in TWO_MATRICES_WIDE and (both := config.size("ffn_hidden_size")):
        return both // 2
    # Beside its own name for the experts' width, LongCat has `ffn_hidden_size` for the dense layers'.
    if width := config.size("expert FFN width"):
        return width
    if config.size("moe_intermediate_size") or config.size("expert_intermediate_size"):
        return config.required("expert width")
    if unknown:
        raise _not_understood(unknown, "the experts' width")
    signs = [name for name in HAS_DENSE_LAYERS if config.get(name) is not None]
    if signs and not any(map(config.size, DENSE_WIDTHS)):
        return config.required("expert width", f". With {signs[0]}, intermediate_size is the dense layers' width.")
    return config.size("expert width") or config.required("intermediate_size", ", and so is moe_intermediate_size")


def _is_size(value: object) -> bool:
    sizes = value if isinstance(value, list) else [value]
    return any(type(size) is int and size > 0 for size in sizes)


def _not_understood(fields: str, question: str) -> InputError:
    return InputError(
        f"kexp does not know the field {fields}, so it cannot tell {question}. "
        "State the shapes in a `model:` block of your own."
    )
