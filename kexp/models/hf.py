"""A Hugging Face config.json as a `model:` block. It goes by fields, so an architecture need not be known."""

from collections.abc import Mapping
from typing import Any

from kexp.core.dtypes import short_name
from kexp.core.errors import InputError
from kexp.models.hf_fields import SPELLINGS, TextConfig
from kexp.models.hf_precision import precision_keys
from kexp.models.hf_size import size_block
from kexp.models.hub import fetch

# A config with one of these has dense layers too, and `intermediate_size` is theirs.
HAS_DENSE_LAYERS = (
    *("n_routed_experts", "first_k_dense_replace", "moe_layer_freq", "decoder_sparse_step", "mlp_only_layers"),
    *("enable_moe_block", "moe_layer_start_index", "shared_expert_intermediate_size"),
)
UNGATED = ("relu2",)


def read_model(source: str) -> dict[str, Any]:
    """`source` is a config.json, its folder, or a Hugging Face id."""
    name, content = fetch(source)
    try:
        return {"name": name, **model_block(content)}
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def model_block(content: Mapping[str, Any]) -> dict[str, Any]:
    config = TextConfig(content)
    dtype = config.inherited("dtype", "torch_dtype")
    block: dict[str, Any] = {
        "type": config.inherited("model_type"),
        "dtype": dtype and short_name(dtype),  # kept as null, so that no kernel takes its default in its place
        **precision_keys(config.inherited("quantization_config")),
        "hidden_size": config.required("hidden size"),
        "heads": config.size("head count"),
        "moe": _moe(config),
        "mla": _mla(config),
    }
    return block | {"size": size_block(config, block)}


def _moe(config: TextConfig) -> dict[str, Any] | None:
    if config.get("enable_moe_block") is False or config.size("expert count") == 1:
        return None
    if not any(config.size(what) for what in ("expert count", "experts a token")):
        return None
    if any(config.get(name) == 0 for name in SPELLINGS["expert count"]) and not config.size("expert count"):
        return None
    experts = config.required("expert count", ", though the config routes tokens to experts")
    topk = config.required("experts a token", f", though the config has {experts} experts")
    width, shared_width = _expert_width(config), config.size("shared expert width")
    shared = int(shared_width == width) if shared_width else config.size("n_shared_experts") or 0
    return {
        "experts": experts,
        "topk": topk,
        "intermediate_size": width,
        "latent_size": config.size("latent size"),
        "shared_experts": 0 if config.size("latent size") else shared,
        "gated": config.get("mlp_hidden_act") not in UNGATED,
    }


def _expert_width(config: TextConfig) -> int:
    signs = [name for name in HAS_DENSE_LAYERS if config.get(name) is not None]
    if signs and not config.size("intermediate_size_mlp"):
        return config.required("expert width", f". With {signs[0]}, intermediate_size is the dense layers' width.")
    return config.size("expert width") or config.required("intermediate_size", ", and so is moe_intermediate_size")


def _mla(config: TextConfig) -> dict[str, int] | None:
    if not (rank := config.size("kv_lora_rank")):
        return None
    config.required("head count", ", though the config has latent attention")
    return {
        "kv_lora_rank": rank,
        "qk_rope_head_dim": config.required("qk_rope_head_dim", ", though kv_lora_rank is set"),
    }
