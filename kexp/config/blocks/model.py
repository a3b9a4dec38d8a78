"""The shapes that a job's kernel takes from its model, as the engine serves it."""

from dataclasses import replace
from pathlib import Path

from kexp.config.blocks.serving import ENGINE_KEYS
from kexp.core import events
from kexp.core.errors import InputError, NotApplicableError
from kexp.core.experiment import Hardware, Kernel
from kexp.core.fields import Fields
from kexp.core.point import Point, without_none
from kexp.engines.moe.release import release_for
from kexp.engines.moe.shapes import objection, served_shapes, sharding_doubt
from kexp.engines.registry import ENGINES
from kexp.kernels._moe.routing_file import read_expert_ids
from kexp.models.model import Model, parse_block_shape


def kernel_shapes(
    root: Fields, model: Model | None, kernel: Kernel | None, hardware: Hardware, required: bool
) -> tuple[Point, Point]:
    """The shapes, and labels that say whose they are."""
    engine, needs = root.section("engine", ENGINE_KEYS).text("name"), root.section("kernel").text("needs")
    labels = without_none({"engine": engine, "profile": root.text("profile")})
    if kernel and kernel.engine not in (None, engine):
        raise NotApplicableError(f"kernel={kernel.name} is {kernel.engine}'s own, and the engine is {engine}")
    if model is None:
        if kernel and needs not in (None, "nothing") and required:
            raise InputError(
                f"kernel={kernel.name} takes its shapes from a model. Add one, such as model=mixtral_8x7b."
            )
        return Point(), Point(labels)
    settings = without_none(kernel.settings) if kernel else {}
    release = release_for(engine, settings.get("package") if kernel and kernel.engine and required else None)
    if needs == "moe":  # blocks belong to 8-bit weights, and the user may have chosen others
        blocks = parse_block_shape(root.section("kernel"), "block_shape") or model.block_shape
        model = replace(model.converted(settings.get("dtype", model.precision)), block_shape=blocks)
        settings.pop("block_shape", None)  # the engine may refine it, so it comes back as a shape
        if refusal := objection(model, release):
            raise NotApplicableError(f"{refusal}. Shard the experts another way, with model.tp and model.ep.")
        if not root.get("profile") and (doubt := sharding_doubt(model, "model.expert_parallel=true")):
            events.warning(doubt)
        if model.moe and (file := settings.get("routing_file")):
            read_expert_ids(Path(file), model.moe.experts, model.moe.topk)
    parts = served_shapes(model, release, hardware.vendor)
    if "moe" in parts and needs in (None, "moe"):
        alike = (
            name for name in ENGINES if served_shapes(model, release_for(name), hardware.vendor)["moe"] == parts["moe"]
        )
        labels["serves"] = (kernel.engine,) if kernel and kernel.engine else tuple(alike)
    shapes = {name: size for part, sizes in parts.items() if needs in (None, part) for name, size in sizes.items()}
    return Point({name: size for name, size in shapes.items() if name not in settings}), Point(labels)
