"""A run as the fused-MoE file of vLLM or SGLang."""

from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from kexp.core.errors import InputError
from kexp.core.point import Point, stated
from kexp.results.run import Run
from kexp.tables import engines, moe


def moe_file(run: Run, engine: str, device: str) -> tuple[Path, str]:
    facts = run.provenance
    if set(run.manifest.knobs) - {engines.TMA} != set(moe.KNOBS) or list(run.manifest.axes) != ["M"]:
        raise InputError(f"{run.folder} is no fused MoE run: {engine} needs the axis M and {', '.join(moe.KNOBS)}")
    if "E" not in facts["shapes"]:
        raise InputError(f"{run.folder} has no MoE shape to name the file by. Run it with kernel= and model=.")
    if engine not in facts.get("serves", [engine]):
        own = facts["serves"][0] if facts["serves"] else "vllm"
        raise InputError(
            f"{run.folder} was tuned for {own}, and {engine} asks for another shape or has another kernel. "
            f"Export it with --format {own}, or tune with kernel={engine}_moe."
        )
    down = bool(facts.get("down"))
    name = engines.name_for(engine, stated(facts["settings"]) | facts["shapes"], device)._replace(down=down)
    # Left out where it is the engine's default: releases that do not know the key would fail on it.
    implied = (engines.TMA, engines.tma_by_default(engine, down))
    configs = {
        row.key["M"]: Point(item for item in config.items() if item != implied) for row, config in run.entries.items()
    }
    triton = (facts.get("triton") or "").partition("+")[0]
    # A recording does not say which Triton made it. SGLang needs some version's folder, and searches them all.
    path = moe.relative_path(name, engine, triton or version("triton").partition("+")[0])
    return path, moe.body(configs, engine, triton)


def moe_caveats(run: Run, engine: str) -> Iterator[str]:
    facts = run.provenance
    if "engine_hash" not in facts and not run.label:
        yield f"It was timed on kexp's kernel, and not on {engine}'s own: kernel={engine}_moe does that."
    if engine == "sglang" and not facts.get("down"):
        yield from (f"Its folder hides SGLang's {path}" for path in facts.get("packaged", ()))
        if not run.second_gemm:
            yield "It has no _down file, so the second GEMM loses any packaged one, and that file's TMA."
