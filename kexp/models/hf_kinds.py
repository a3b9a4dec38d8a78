"""Which of a model's layers have attention, a state, experts or a dense MLP, as its config.json lists them."""

from typing import NamedTuple

from kexp.models.hf_fields import TextConfig

Indices = tuple[int, ...]
PATTERN = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}  # Nemotron-H's, whose layers each have one part
MAMBA_ONLY = ("mamba", "mamba2", "falcon_mamba")
BOTH_MIXERS = ("falcon_h1",)


class Kinds(NamedTuple):
    """Each field has the indices of the layers that have such a part."""

    attention: Indices
    mamba: Indices
    linear_attention: Indices
    experts: Indices
    mlp: Indices


def layer_kinds(config: TextConfig, count: int, has_experts: bool) -> Kinds:
    listed = config.own.sequence("layer_types") or config.own.sequence("layers_block_type")
    if isinstance(pattern := config.get("hybrid_override_pattern"), str):
        listed = [PATTERN.get(letter) for letter in pattern]
    if pattern or {"moe", "mlp"} & set(listed):
        mamba, experts, mlp = (_where(listed, kind) for kind in ("mamba", "moe", "mlp"))
        mamba = mamba or _where(listed, "linear_attention")
        return Kinds(_where(listed, "attention", "full_attention"), mamba, (), experts, mlp)
    every, model_type = tuple(range(count)), config.inherited("model_type")
    if model_type in MAMBA_ONLY:
        return Kinds((), every, (), (), ())
    stateless = _with_attention(config, every, listed)
    stateful = every if model_type in BOTH_MIXERS else tuple(index for index in every if index not in stateless)
    experts = _with_experts(config, every) if has_experts else ()
    mlp = every if config.get("enable_moe_block") else tuple(index for index in every if index not in experts)
    is_mamba = config.get("mamba_d_state") or "mamba" in listed
    return Kinds(stateless, stateful if is_mamba else (), () if is_mamba else stateful, experts, mlp)


def _where(listed: list[object], *kinds: object) -> Indices:
    return tuple(index for index, kind in enumerate(listed) if kind in kinds)


def _with_attention(config: TextConfig, every: Indices, listed: list[object]) -> Indices:
    if isinstance(numbers := config.get("full_attn_layers"), list):  # counted from 1
        return tuple(index for index in every if index + 1 in numbers)
    if isinstance(indices := config.get("attn_layer_indices"), list):
        return tuple(index for index in every if index in indices)
    if listed:
        return tuple(index for index in every if index not in _where(listed, "linear_attention", "mamba"))
    if period := config.size("attn_layer_period"):
        return every[config.size("attn_layer_offset") or 0 :: period]
    period = config.size("full_attention_interval") or config.size("layer_group_size") or 1
    return every[period - 1 :: period]


def _with_experts(config: TextConfig, every: Indices) -> Indices:
    if isinstance(flags := config.get("mlp_layer_types") or config.get("moe_layer_freq"), list):
        return _where(flags[: len(every)], "sparse", 1)
    steps = map(config.size, ("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period"))
    step, first = next(filter(None, steps), 1), config.size("first_k_dense_replace") or 0
    dense = config.own.sequence("mlp_only_layers")
    return tuple(index for index in every[first:][step - 1 :: step] if index not in dense)
