"""A model as kernels see it, and one rank's share of it."""

from dataclasses import dataclass
from typing import Any

from kexp.core.dtypes import short_name
from kexp.core.errors import InputError
from kexp.core.fields import Fields
from kexp.core.point import Point

KEYS = (
    "name",
    "config",
    "type",
    "dtype",
    "precision",
    "block_shape",
    "kv_dtype",
    "hidden_size",
    "heads",
    "moe",
    "mla",
    "size",
)
DEGREES = ("tp", "ep")


@dataclass(frozen=True)
class Moe:
    experts: int
    topk: int
    intermediate_size: int
    latent_size: int | None = None
    """The experts' input width, where it is not the hidden size."""
    shared_experts: int = 0
    """Those that every token visits, and that have a routed expert's shape."""
    gated: bool = True


@dataclass(frozen=True)
class Mla:
    kv_lora_rank: int
    qk_rope_head_dim: int


@dataclass(frozen=True)
class Size:
    """What says whether the model fits a GPU."""

    billions: float
    """The parameter count, in billions."""
    cached_layers: int
    kv_heads: int | None = None
    head_dim: int | None = None


@dataclass(frozen=True)
class Model:
    name: str
    hidden_size: int
    heads: int | None = None
    moe: Moe | None = None
    mla: Mla | None = None
    precision: str | None = None
    """The precision of the weights."""
    block_shape: tuple[int, int] | None = None
    size: Size | None = None
    tp: int = 1
    ep: int = 1
    type: str | None = None
    """Hugging Face's `model_type`, for what an engine decides by name."""

    @classmethod
    def parse(cls, content: object) -> "Model | None":
        fields = Fields(content, "model", (*KEYS, *DEGREES))
        if fields.get("name") is None and fields.get("hidden_size") is None:
            if stated := [key for key, value in fields.values.items() if value is not None]:
                raise InputError(
                    f"model.{stated[0]} is set, but no model is. Add one, such as model=mixtral_8x7b.",
                    key=f"model.{stated[0]}",
                )
            return None
        fields.require("hidden_size", *(["heads"] if fields.get("mla") else []))
        precision = fields.text("precision") or fields.text("dtype")
        return cls(
            name=fields.text("name") or "model",
            hidden_size=fields.integer("hidden_size") or 0,
            heads=fields.integer("heads"),
            moe=_moe(fields),
            mla=_mla(fields),
            precision=precision and short_name(precision),
            block_shape=parse_block_shape(fields, "block_shape"),
            size=_size(fields),
            tp=fields.integer("tp") or 1,
            ep=fields.integer("ep") or 1,
            type=fields.text("type"),
        )

    def shapes(self) -> dict[str, Point]:
        """One rank's shapes, for each part that the model has, before an engine changes them."""
        parts = {"moe": self._moe_shapes(self.moe)} if self.moe else {}
        heads = self.heads and self._share(self.heads, "attention heads", "tp")
        if mla := self.mla:  # all heads share one latent vector, which is the value and the start of the key
            parts["mla"] = Point(QH=heads, KVH=1, QKD=mla.kv_lora_rank + mla.qk_rope_head_dim, VD=mla.kv_lora_rank)
        return parts

    def _moe_shapes(self, moe: Moe) -> Point:
        if moe.topk > moe.experts:
            raise InputError(f"{self.name} routes to {moe.topk} experts and has only {moe.experts}")
        E, N = self._share(moe.experts, "experts", "ep"), self._share(moe.intermediate_size, "intermediate size", "tp")
        unusual: dict[str, Any] = {} if moe.gated else {"gated": False}
        if self.block_shape and self.precision == "fp8":
            unusual["block_shape"] = self.block_shape
        return Point(E=E, N=N, K=moe.latent_size or self.hidden_size, topk=moe.topk, ep=self.ep, **unusual)

    def _share(self, total: int, what: str, degree: str) -> int:
        ranks: int = getattr(self, degree)
        if total % ranks:
            raise InputError(
                f"model.{degree}={ranks} does not divide the {what} of {self.name} ({total})", key=f"model.{degree}"
            )
        return total // ranks


def parse_block_shape(fields: Fields, key: str) -> tuple[int, int] | None:
    if not (sizes := fields.sequence(key)):
        return None
    if len(sizes) != 2:
        raise fields.refuse(key, "two sizes, such as [128, 128]")
    rows, columns = (Fields({key: size}, fields.path).integer(key) or 0 for size in sizes)
    return rows, columns


def _moe(model: Fields) -> Moe | None:
    if model.get("moe") is None:
        return None
    moe = model.section("moe", Moe.__annotations__)
    experts, topk, width = _required(moe, "experts", "topk", "intermediate_size")
    shared = moe.integer("shared_experts", least=0) or 0
    return Moe(experts, topk, width, moe.integer("latent_size"), shared, moe.flag("gated", True))


def _mla(model: Fields) -> Mla | None:
    names = Mla.__annotations__
    return None if model.get("mla") is None else Mla(*_required(model.section("mla", names), *names))


def _size(model: Fields) -> Size | None:
    if model.get("size") is None:
        return None
    size = model.section("size", Size.__annotations__)
    size.require("billions", "cached_layers", *([] if model.get("mla") else ["kv_heads", "head_dim"]))
    layers = size.integer("cached_layers", least=0) or 0
    return Size(size.number("billions") or 0, layers, size.integer("kv_heads"), size.integer("head_dim"))


def _required(fields: Fields, *names: str) -> list[int]:
    fields.require(*names)
    return [fields.integer(name) or 0 for name in names]
