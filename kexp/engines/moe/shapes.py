"""The shapes that an engine really asks for, which are not always the model's. As of vLLM 0.35 and SGLang 1.0."""

import math
from collections.abc import Callable

from kexp.core.point import Point
from kexp.engines.registry import DEFAULT_ENGINE
from kexp.models.model import Model

SMALLEST_BLOCK = 32  # vLLM refines no further
# SGLang decides this for each architecture, and for DeepSeek's also by the number of experts.
FUSING = {"glm4_moe", "glm4_moe_lite", "glm4v_moe_text", "qwen3_next"}
FUSING_WITH_256 = {"deepseek_v3", "deepseek_v32", "glm_moe_dsa"}


def _vllm(model: Model, moe: Point) -> Point:
    """Scales whose blocks the shard would cut are repeated over finer blocks."""
    if not _cuts_blocks(model, moe) or (side := math.gcd(*moe["block_shape"], moe["N"], moe["K"])) < SMALLEST_BLOCK:
        return moe
    return Point(moe, block_shape=(side, side))


def _sglang(model: Model, moe: Point) -> Point:
    """A lone shared expert joins the routed ones, as the last, and every token visits it."""
    if not model.moe or model.moe.shared_experts != 1 or model.ep > 1:
        return moe
    if model.type not in (None, *FUSING, *(FUSING_WITH_256 if model.moe.experts == 256 else ())):
        return moe
    return Point(moe, E=moe["E"] + 1, topk=moe["topk"] + 1, fused_experts=1)


_ADAPTERS: dict[str, Callable[[Model, Point], Point]] = {"vllm": _vllm, "sglang": _sglang}


def served_shapes(model: Model, engine: str | None) -> dict[str, Point]:
    """One rank's shapes, for each part that the model has. An engine that kexp has no rules for changes nothing."""
    parts = model.shapes()
    if "moe" in parts and (adapt := _ADAPTERS.get(engine or DEFAULT_ENGINE)):
        parts["moe"] = adapt(model, parts["moe"])
    return parts


def objection(model: Model, engine: str | None) -> str | None:
    """Why the engine will not load the model when it is sharded like this."""
    moe = served_shapes(model, engine).get("moe")
    if not moe or not _cuts_blocks(model, moe):
        return None
    blocks = "x".join(map(str, moe["block_shape"]))
    return f"{engine or DEFAULT_ENGINE} refuses N={moe['N']}, which cuts the weights' {blocks} blocks"


def sharding_doubt(model: Model) -> str | None:
    """Engines count expert parallelism within their TP size, and kexp's two degrees multiply."""
    if not model.moe or model.tp == 1 or model.ep == 1:
        return None
    own = f"tp={max(1, model.tp // model.ep)} ep={model.ep}"
    return (
        f"tp={model.tp} with ep={model.ep} spreads the experts over {model.tp * model.ep} GPUs. "
        f"For a server of {max(model.tp, model.ep)} with expert parallelism, give {own}."
    )


def _cuts_blocks(model: Model, moe: Point) -> bool:
    rows, columns = moe.get("block_shape") or (1, 1)
    return bool(moe["N"] % rows or (model.tp > 1 and moe["N"] % columns))
