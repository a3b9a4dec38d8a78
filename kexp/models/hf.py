"""A Hugging Face config.json as a `model:` block. It goes by fields, so an architecture need not be known."""

from collections.abc import Mapping
from typing import Any

from kexp.core.dtypes import short_name
from kexp.core.errors import InputError
from kexp.models.hf_experts import moe_block
from kexp.models.hf_fields import TextConfig
from kexp.models.hf_precision import precision_keys
from kexp.models.hf_size import size_block
from kexp.models.hub import fetch
from kexp.models.mistral import as_hf_config, is_mistral_params


def read_model(source: str) -> dict[str, Any]:
    """`source` is a config.json, its folder, or a Hugging Face id."""
    name, content = fetch(source)
    try:
        return {"name": name, **model_block(content)}
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def model_block(content: Mapping[str, Any]) -> dict[str, Any]:
    config = TextConfig(as_hf_config(content) if is_mistral_params(content) else content)
    dtype = (stated := config.inherited("dtype", "torch_dtype")) and short_name(stated)
    block: dict[str, Any] = {
        "type": config.inherited("model_type"),
        "architecture": next(iter(config.levels[0].sequence("architectures")), None),
        "dtype": dtype,  # kept as null, so that no kernel takes its default in its place
        **precision_keys(config, dtype),
        "hidden_size": config.required("hidden size"),
        "heads": config.size("head count"),
        "moe": moe_block(config),
        "mla": _mla(config),
    }
    return block | {"size": size_block(config, block)}


def _mla(config: TextConfig) -> dict[str, int] | None:
    if not (rank := config.size("kv_lora_rank")):
        return None
    config.required("head count", ", though the config has latent attention")
    is_unrotated = config.get("qk_rope_head_dim") == 0
    rope = 0 if is_unrotated else config.required("qk_rope_head_dim", ", though kv_lora_rank is set")
    return {"kv_lora_rank": rank, "qk_rope_head_dim": rope}
