"""An estimate of a model's parameters and its KV cache, from its config.json.

It counts the language model's matrices. Norms, vision towers, draft layers and a shared expert that no field mentions
are a few percent, which the room kept for activations covers.
"""

from collections.abc import Mapping
from typing import Any

from kexp.models.hf_experts import DENSE_WIDTHS
from kexp.models.hf_fields import TextConfig
from kexp.models.hf_kinds import layer_kinds


def size_block(config: TextConfig, model: Mapping[str, Any]) -> dict[str, Any] | None:
    """The model's `size` block, or None if the config does not say enough. Shapes need none of this."""
    # A layer of LongCat's, which has `num_layers`, holds two attentions and two dense MLPs around its experts.
    doubled = config.size("num_layers") if config.size("expert_ffn_hidden_size") else None
    layers, vocabulary, heads = doubled or config.size("layer count"), config.size("vocab_size"), model["heads"]
    widths = map(config.size, ("ffn_hidden_size",) if doubled else (*DENSE_WIDTHS, "intermediate_size"))
    dense_width = next(filter(None, widths), 0)
    if not layers or not vocabulary or not heads or not (dense_width or model["moe"]):
        return None
    hidden, kv_heads = model["hidden_size"], config.size("KV head count") or heads
    head_dim = config.size("head_dim") or hidden // heads
    mixer = _latent_attention(config, model) if model["mla"] else 2 * hidden * head_dim * (heads + kv_heads)
    mixers, cached, sparse, dense = _layer_counts(config, layers, has_experts=bool(model["moe"]))
    if doubled:
        mixers = cached = dense = 2 * layers
    routed, shared = (sparse * count for count in _experts(config, model["moe"], hidden)) if sparse else (0, 0)
    embeddings = vocabulary * hidden * (1 if config.inherited("tie_word_embeddings") else 2)
    rest = embeddings + mixers * mixer + dense * 3 * hidden * dense_width + shared
    return {
        "billions": _billions(routed + rest),
        **({"dense_billions": _billions(rest)} if model.get("dense_precision") else {}),
        "cached_layers": cached,
        **({} if model["mla"] else {"kv_heads": kv_heads, "head_dim": head_dim}),
    }


def _billions(parameters: int) -> float:
    return float(f"{parameters / 1e9:.4g}")


def _layer_counts(config: TextConfig, layers: int, has_experts: bool) -> tuple[int, int, int, int]:
    """Layers that mix tokens, those of them with a KV cache, expert layers, and dense ones."""
    kinds = layer_kinds(config, layers, has_experts)
    mixers = {*kinds.attention, *kinds.mamba, *kinds.linear_attention}
    return len(mixers), len(kinds.attention), len(kinds.experts), len(kinds.mlp)


def _latent_attention(config: TextConfig, model: Mapping[str, Any]) -> int:
    hidden, heads, (rank, rope) = model["hidden_size"], model["heads"], model["mla"].values()
    plain, value, query_rank = map(config.size, ("qk_nope_head_dim", "v_head_dim", "q_lora_rank"))
    plain, value = plain or 0, value or plain or 0
    queries = heads * (plain + rope)
    query = query_rank * (hidden + queries) if query_rank else hidden * queries
    return int(query + hidden * (rank + rope) + rank * heads * (plain + value) + heads * value * hidden)


def _experts(config: TextConfig, moe: Mapping[str, Any], hidden: int) -> tuple[int, int]:
    """One layer's parameters in routed experts, and in shared ones."""
    matrices, width = 3 if moe["gated"] else 2, moe["intermediate_size"]
    shared = config.size("shared expert width") or (config.size("shared expert count") or 0) * width
    widths = sum(part["experts"] * part["intermediate_size"] for part in (moe, moe.get("vision")) if part)
    return matrices * widths * (moe["latent_size"] or hidden), matrices * shared * hidden
