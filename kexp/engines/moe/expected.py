"""The layer that a checked file is for, and the name under which the server asks for that layer's table."""

import re
from pathlib import Path
from typing import NamedTuple

from kexp.core.point import Point
from kexp.engines.findings import CheckedTable, Deployment
from kexp.engines.moe import launch
from kexp.engines.moe.file import DTYPE_WORDS, MoeName
from kexp.engines.moe.release import Release, release_for
from kexp.engines.moe.shapes import served_layers
from kexp.models.model import Model, Moe

USUAL_K = 4096


class ExpectedLayer(NamedTuple):
    model: Model
    values: Point
    """The layer's shapes as they are served, and its `dtype`."""
    name: MoeName


def release_of(path: Path, deployment: Deployment) -> Release:
    """Unless the user has named the engine, it is the one that the file looks meant for."""
    in_folder = path.absolute().parent.name.startswith("triton_")
    is_sglangs = in_folder or re.search(r"\d, \d|per_channel_quant", path.name)
    return release_for(deployment.engine or ("sglang" if is_sglangs else "vllm"), deployment.package)


def expected(checked: CheckedTable, release: Release, name: MoeName) -> ExpectedLayer:
    """All of it comes from the model. With none, it comes from a model that is as the file's name has it."""
    hardware = checked.hardware
    model = checked.model if checked.model and checked.model.moe else _model_of(name, release.engine)
    device = (hardware and hardware.device_name) or name.device or "DEVICE"
    layers = []
    for shapes in served_layers(model, release, hardware.vendor if hardware else "nvidia"):
        values = Point(shapes, dtype=model.precision or "bf16")
        if model is not checked.model:  # a made-up model says nothing of these
            values = Point(
                {key: value for key, value in values.items() if key != "topk"}, N=_width(name, release.engine)
            )
        layers.append(
            ExpectedLayer(model, values, launch.name_for(release.engine, values, device)._replace(down=name.down))
        )
    return next((layer for layer in layers if (layer.name.E, layer.name.N) == (name.E, name.N)), layers[0])


def _model_of(name: MoeName, engine: str) -> Model:
    fitting = (dtype for dtype in DTYPE_WORDS if name.dtype and launch.dtype_word(engine, dtype) == name.dtype)
    precision = next(fitting, "fp8_w8a16" if name.dtype == "fp8_w8a16" else "bf16")
    if precision == "fp8" and name.per_channel and engine == "sglang":
        precision = "fp8_per_channel"
    blocks = name.block_shape if name.block_shape and all(name.block_shape) else None
    moe = Moe(max(name.E, 1), 1, _width(name, engine))
    return Model("this file's model", USUAL_K, moe=moe, precision=precision, block_shape=blocks)


def _width(name: MoeName, engine: str) -> int:
    return name.N * 2 if engine == "sglang" and name.dtype == DTYPE_WORDS["int4"] else name.N
