"""The fields of a config.json's language model, under whichever name they go by."""

from collections.abc import Mapping
from typing import Any

from kexp.core.errors import InputError
from kexp.core.fields import Fields

NESTINGS = ("thinker_config", "text_config", "llm_config", "language_config")
SIDE_BLOCKS = ("ffn_config", "attn_config", "linear_attn_config")
SPELLINGS = {
    "hidden size": ("hidden_size", "d_model", "n_embd"),
    "head count": ("num_attention_heads", "n_heads", "n_head"),
    "KV head count": ("num_key_value_heads", "kv_n_heads", "num_kv_heads"),
    "layer count": ("num_hidden_layers", "n_layers", "n_layer"),
    "expert count": ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts", "n_experts"),
    "experts a token": (
        *("num_experts_per_tok", "num_experts_per_token", "experts_per_token"),
        *("top_k_experts", "moe_k", "moe_top_k", "moe_topk", "moe_router_topk", "moe_experts_per_token"),
    ),
    "expert width": ("moe_intermediate_size", "expert_intermediate_size", "ffn_hidden_size"),
    "expert FFN width": ("expert_ffn_hidden_size", "expert_hidden_dim", "moe_expert_inner_dim"),
    "latent size": ("routed_expert_hidden_size", "moe_latent_size", "moe_hidden_size"),
    "shared expert count": ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert"),
    "shared expert width": (
        *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size"),
        *("shared_experts_intermediate_size", "share_expert_dim", "share_expert_dims"),
    ),
}


class TextConfig:
    def __init__(self, content: Mapping[str, Any]) -> None:
        self.levels = [Fields(content, "")]
        """The nested blocks, outermost first. Sizes come from the last: the others may be a vision tower's."""
        while nested := [name for name in NESTINGS if self.levels[-1].get(name)]:
            if len(nested) > 1:
                raise InputError(f"either {' or '.join(nested)} could be the language model")
            self.levels.append(self.levels[-1].section(nested[0]))
        self.own = self.levels[-1]
        self._blocks = [self.own, *(self.own.section(name) for name in SIDE_BLOCKS)]

    def get(self, name: str) -> Any:
        return next((block.get(name) for block in self._blocks if block.get(name) is not None), None)

    def fields(self) -> dict[str, Any]:
        return {name: value for block in self._blocks for name, value in block.values.items()}

    def has_lists(self, length: int) -> bool:
        return any(_is_list(self.get(name), length) for name in SPELLINGS["expert width"])

    def with_items(self, index: int) -> "TextConfig":
        """The config with one item of each of the experts' pairs of sizes."""
        names = (*SPELLINGS["expert width"], *SPELLINGS["expert count"])
        items = {name: self.get(name)[index] for name in names if _is_list(self.get(name), 2)}
        return TextConfig({**self.own.values, **items})

    def inherited(self, *names: str) -> Any:
        """A setting that may stand at any level. The innermost wins."""
        return next((level.get(name) for level in self.levels[::-1] for name in names if level.get(name)), None)

    def size(self, what: str) -> int | None:
        """`what` is a key of SPELLINGS, or a field's one name. Zero counts as absent, as null does."""
        found = {
            block.name(name): _one_size(block, name)
            for name in SPELLINGS.get(what, (what,))
            for block in self._blocks[: 1 if what in ("hidden size", "head_dim") else None]
            if block.get(name)
        }
        if len(set(found.values())) > 1:
            stated = ", and ".join(f"{name} is {size}" for name, size in found.items())
            raise InputError(f"the {what} is ambiguous: {stated}")
        return next(iter(found.values()), None)

    def required(self, what: str, because: str = "") -> int:
        if (size := self.size(what)) is None:
            first, *others = (self.own.name(name) for name in SPELLINGS.get(what, (what,)))
            alternatives = f" (or {', '.join(name.rpartition('.')[2] for name in others)})" if others else ""
            raise InputError(f"{first}{alternatives} is missing{because}")
        return size


def _is_list(value: object, length: int) -> bool:
    return isinstance(value, list) and len(value) == length


def _one_size(block: Fields, name: str) -> int:
    """Some configs list a size for each layer."""
    sizes = {Fields({name: value}, block.path).integer(name) or 0 for value in block.sequence(name)}
    if len(sizes) > 1:
        raise InputError(f"{block.name(name)} is ambiguous: its layers have {', '.join(map(str, sorted(sizes)))}")
    return sizes.pop()
