"""Mistral's params.json, as the config.json that says the same."""

from collections.abc import Mapping
from typing import Any

from kexp.core.fields import Fields

RENAMED = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_kv_heads": "num_key_value_heads",
    "expert_hidden_dim": "moe_intermediate_size",
    "route_every_n": "decoder_sparse_step",
    "tied_embeddings": "tie_word_embeddings",
}
# The file states neither. The engines read the dtype from the weights, which Mistral publishes in bf16.
IMPLIED = {"model_type": "mistral_params", "dtype": "bf16"}


def is_mistral_params(content: Mapping[str, Any]) -> bool:
    return "dim" in content and "hidden_size" not in content and "model_type" not in content


def as_hf_config(content: Mapping[str, Any]) -> dict[str, Any]:
    fields = Fields(content, "")
    own = {name: value for name, value in content.items() if name not in ("moe", "quantization")}
    config = {RENAMED.get(name, name): value for name, value in {**own, **fields.section("moe").values}.items()}
    if "moe_intermediate_size" not in config:  # Mixtral's experts have the one width that its file states
        config["moe_intermediate_size"] = config.get("intermediate_size")
    if (quantization := fields.section("quantization")).values:
        config["quantization_config"] = _quantization(quantization)
    return IMPLIED | config


def _quantization(fields: Fields) -> Mapping[str, Any]:
    if fields.get("quant_method"):
        return fields.values
    fields.require("qformat_weight")
    in_blocks = fields.text("qscheme_weight") == "BLOCK"
    return {
        "quant_method": str(fields.text("qformat_weight")).removesuffix("_e4m3"),
        "activation_scheme": "static" if fields.text("qscheme_act") in (None, "TENSOR") else "dynamic",
        "weight_block_size": [fields.get("block_size_out"), fields.get("block_size_in")] if in_blocks else None,
    }
