"""A tuned table as the fused-MoE file of vLLM or SGLang."""

from collections.abc import Collection, Iterator
from importlib.metadata import version

from kexp.core.errors import InputError
from kexp.core.point import Point, without_none
from kexp.core.trial import Timer
from kexp.engines.exporting import knobs_of, require_sizes, safe_entries, tuned_device
from kexp.engines.moe import file, launch
from kexp.engines.registry import DEFAULT_ENGINE, engine_module
from kexp.tables.table import Table


def accepts(table: Table, engine: str) -> bool:
    return knobs_of(table) - {launch.TMA} == set(file.KNOBS) and list(table.axes) == ["M"]


def engine_files(table: Table, engine: str) -> dict[str, str]:
    facts, device = table.provenance, tuned_device(table, engine)
    if not accepts(table, engine):
        raise InputError(f"{table.name} is no fused MoE run: {engine} needs the axis M and {', '.join(file.KNOBS)}")
    if "E" not in facts["shapes"]:
        raise InputError(f"{table.name} has no MoE shape to name the file by. Run it with kernel= and model=.")
    if engine not in facts.get("serves", [engine]):
        own = next(iter(facts["serves"]), DEFAULT_ENGINE)
        raise InputError(
            f"{table.name} was tuned for {own}, and {engine} asks for another shape or has another kernel. "
            f"Export it with --format {own}, or tune with kernel={engine}_moe."
        )
    require_sizes(table, ("E", "N"), file.KNOBS)
    down = bool(facts.get("down"))
    name = launch.name_for(engine, without_none(facts["settings"]) | facts["shapes"], device)._replace(down=down)
    # The key is left out where it has the engine's default, since releases that do not know it would fail on it.
    implied = (launch.TMA, launch.tma_by_default(engine, down))
    configs = {
        case["M"]: Point(item for item in config.items() if item != implied) for case, config in safe_entries(table)
    }
    triton = (facts.get("triton") or "").partition("+")[0]
    # A recording does not say which Triton made it. SGLang needs some version's folder, and searches them all.
    folder = engine_module(engine).table_folder(triton or version("triton").partition("+")[0])
    return {str(folder / name.filename(engine)): file.encode(configs, engine, triton)}


def engine_notes(table: Table, engine: str, written: Collection[str]) -> Iterator[str]:
    facts = table.provenance
    if "engine_hash" not in facts and facts.get("timer") == Timer.GPU:
        yield f"It was timed on kexp's kernel, and not on {engine}'s own: kernel={engine}_moe does that."
    if engine == "sglang" and not facts.get("down"):
        yield from (f"Its folder hides SGLang's {path}" for path in facts.get("packaged", ()))
        (name,) = engine_files(table, engine)
        if f"{name.removesuffix('.json')}_down.json" not in written:
            yield "It has no _down file, so the second GEMM loses any packaged one, and that file's TMA."
