"""The MoE files that a server reads for its expert layers."""

from collections.abc import Iterator
from dataclasses import replace

from kexp.core.errors import InputError
from kexp.core.point import Point
from kexp.engines import vllm
from kexp.engines.moe import launch
from kexp.engines.moe.backends import FP8, usage
from kexp.engines.moe.release import Feature, Release, release_for
from kexp.engines.moe.shapes import objection, of_each_rank, served_shapes
from kexp.engines.plan import Need, Served, Used
from kexp.engines.registry import engine_module
from kexp.models.model import Model


def needs(served: Served) -> Iterator[Need]:
    if not (moe := served.model.moe):
        return
    release = release_for(served.engine, served.source)
    if refusal := objection(served.model, release):
        raise InputError(f"{refusal}. Shard the experts another way, with --tp or --expert-parallel.")
    yield _need(served, served.model, release)
    if vision := moe.vision:  # a text's tokens never reach these
        need = _need(served, replace(served.model, moe=vision), release)
        model = {"moe": {"experts": vision.experts, "intermediate_size": vision.intermediate_size}}
        experiment = need.experiment and {**need.experiment, "model": model}
        yield replace(need, layers="vision experts", experiment=experiment, launches={})


def _need(served: Served, model: Model, release: Release) -> Need:
    shapes = served_shapes(model, release, served.hardware.vendor)["moe"]
    found = usage(model, shapes, release, served.hardware, with_lora=bool(served.lora))
    if found.used is Used.NO:
        return Need("moe", "experts", found)
    values = Point(shapes, dtype=model.precision or "bf16")
    names = [launch.name_for(served.engine, rank, served.device) for rank in of_each_rank(values)]
    has_down = served.engine != vllm.NAME or (
        release.has(Feature.DOWN_TABLE)
        and not served.lora
        and launch.vllm_reads_down(values, served.hardware.capability)
    )
    names += [name._replace(down=True) for name in names if has_down]
    where = release.package and (release.package.tables, served.triton, release.other_tritons)
    is_tunable = model.precision != "fp32" and not (model.precision in FP8 and served.hardware.vendor == "amd")
    if not is_tunable:
        found = found._replace(reason=f"{found.reason}. kexp cannot tune {model.precision} on this card")
    can_be_read = found.used is Used.YES or found.forcing
    return Need(
        "moe",
        "experts",
        found,
        {
            name.filename(served.engine): launch.loaded_file(served.engine, name, *where) if where else None
            for name in names
        },
        {"kernel": {"name": f"{served.engine}_moe", "down": has_down}} if is_tunable and can_be_read else None,
        {None: len(served.layers.expert_layers) if served.layers else 0},
        variable=engine_module(served.engine).FOLDER_VARIABLE,
    )
