"""A model as kernels see it, and one rank's share of it."""

from dataclasses import dataclass

from kexp.core.errors import InputError
from kexp.core.fields import Fields
from kexp.core.point import Point

KEYS = ("name", "dtype", "hidden_size", "heads", "moe", "mla", "tp", "ep")


@dataclass(frozen=True)
class Moe:
    experts: int
    topk: int
    intermediate_size: int


@dataclass(frozen=True)
class Mla:
    kv_lora_rank: int
    qk_rope_head_dim: int


@dataclass(frozen=True)
class Model:
    name: str
    hidden_size: int
    heads: int | None
    moe: Moe | None
    mla: Mla | None
    tp: int = 1
    ep: int = 1

    @classmethod
    def parse(cls, content: object) -> "Model | None":
        fields = Fields(content, "model", KEYS)
        if fields.get("name") is None and fields.get("hidden_size") is None:
            if stated := [key for key, value in fields.values.items() if value is not None]:
                raise InputError(f"model.{stated[0]} is set, but no model is. Add one, such as model=mixtral_8x7b.")
            return None
        fields.require("hidden_size", *(["heads"] if fields.get("mla") else []))
        return cls(
            name=fields.text("name") or "model",
            hidden_size=fields.integer("hidden_size") or 0,
            heads=fields.integer("heads"),
            moe=None if fields.get("moe") is None else Moe(*_sizes(fields, "moe", *Moe.__annotations__)),
            mla=None if fields.get("mla") is None else Mla(*_sizes(fields, "mla", *Mla.__annotations__)),
            tp=fields.integer("tp") or 1,
            ep=fields.integer("ep") or 1,
        )

    def shapes(self) -> dict[str, Point]:
        """One rank's shapes, for each part that the model has."""
        parts = {"moe": self._moe_shapes(self.moe)} if self.moe else {}
        heads = self.heads and self._share(self.heads, "attention heads", "tp")
        if mla := self.mla:  # all heads share one latent vector, which is the value and the start of the key
            parts["mla"] = Point(QH=heads, KVH=1, QKD=mla.kv_lora_rank + mla.qk_rope_head_dim, VD=mla.kv_lora_rank)
        return parts

    def _moe_shapes(self, moe: Moe) -> Point:
        if moe.topk > moe.experts:
            raise InputError(f"{self.name} routes to {moe.topk} experts and has only {moe.experts}")
        E, N = self._share(moe.experts, "experts", "ep"), self._share(moe.intermediate_size, "intermediate size", "tp")
        return Point(E=E, N=N, K=self.hidden_size, topk=moe.topk, ep=self.ep)

    def _share(self, total: int, what: str, degree: str) -> int:
        ranks: int = getattr(self, degree)
        if total % ranks:
            raise InputError(f"model.{degree}={ranks} does not divide the {what} of {self.name} ({total})")
        return total // ranks


def _sizes(model: Fields, part: str, *names: str) -> list[int]:
    fields = model.section(part, names)
    fields.require(*names)
    return [fields.integer(name) or 0 for name in names]
