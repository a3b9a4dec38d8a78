"""Whether an engine asks for a file of this name, in this place; and if not, how near it comes."""

from collections.abc import Iterator
from pathlib import Path

from kexp.engines import sglang
from kexp.engines.findings import CheckedTable, Finding, Level
from kexp.engines.moe.backends import has_table
from kexp.engines.moe.expected import ExpectedLayer
from kexp.engines.moe.file import SCHEMES, MoeName, device_word
from kexp.engines.moe.release import Release
from kexp.engines.moe.shapes import objection
from kexp.engines.registry import engine_module


def check_name(checked: CheckedTable, release: Release, name: MoeName, layer: ExpectedLayer) -> Iterator[Finding]:
    engine, asked = release.engine, layer.name
    problems = [*differences(name, asked, engine), *_spelling(checked.path, name, engine)]
    if not has_table(layer.model):
        yield Finding(Level.FAIL, "name", f"{release.name} asks for no file for {layer.model.precision} experts")
    elif checked.model and (refusal := objection(checked.model, release)):
        yield Finding(Level.FAIL, "name", f"{refusal}, so its server does not start")
    elif problems or asked.filename(engine) != checked.path.name:
        causes = "; ".join(problems or ["its name is spelt another way"])
        advice = f" It asks for {asked.filename(engine)}" if checked.model or name.dtype or not name.block_shape else ""
        yield Finding(Level.FAIL, "name", f"{release.name} will not load it: {causes}.{advice}")
    else:
        unchecked = [
            what for what, known in (("--hardware", checked.hardware), ("--model", checked.model)) if not known
        ]
        more = f" (give {' and '.join(unchecked)} to check all of it)" if unchecked else ""
        yield Finding(Level.OK, "name", f"{release.name} asks for this name{more}")
    yield from _place(checked, release, name)


def differences(name: MoeName, asked: MoeName, engine: str) -> Iterator[str]:
    if name.device != asked.device:
        is_alias = engine == "vllm" and device_word(name.device, engine) == asked.device
        yield (
            "vLLM calls every H200 NVIDIA_H200"
            if is_alias
            else f"it is for {name.device or 'no device'}, not {asked.device}"
        )
    is_off_by_one = abs(name.E - asked.E) == 1 and max(name.E, asked.E) % 2  # routed experts come in even numbers
    if is_off_by_one:
        yield f"E is off by a shared expert, which {'SGLang fuses' if asked.E > name.E else 'is not fused here'}"
    elif engine == "sglang" and asked.dtype == SCHEMES["int4"] and (name.E, name.N) == (asked.E, 2 * asked.N):
        yield "for INT4, SGLang's N is half of the experts' width"
    elif (name.E, name.N) != (asked.E, asked.N):
        yield f"it is for E={name.E} and N={name.N}, so for another model, TP or EP"
    if is_off_by_one and name.N != asked.N:
        yield f"it is for N={name.N}"
    if name.dtype != asked.dtype:
        unnamed = "16-bit weights, which have no dtype in the name"
        yield f"it is for {name.dtype or unnamed}, not {asked.dtype or unnamed}"
    if name.block_shape and not name.dtype:
        yield f"a block shape comes only after a dtype, such as dtype={SCHEMES['fp8']}"
    elif name.block_shape != asked.block_shape:
        is_finer = name.block_shape and asked.block_shape and asked.block_shape < name.block_shape
        yield f"{engine} refines blocks that N={asked.N} would cut" if is_finer else "it has another block shape"
    if name.per_channel != asked.per_channel:
        yield (
            "these weights have a scale for each channel, which SGLang's names say"
            if asked.per_channel
            else "per_channel_quant is in SGLang's names alone, and only for such weights"
        )
    if name.backend:
        yield f"it is for the {name.backend} back end"


def _spelling(path: Path, name: MoeName, engine: str) -> Iterator[str]:
    if name.block_shape and name.filename(engine) != path.name:
        yield f"{engine} writes the block shape with {'a' if engine == 'sglang' else 'no'} space after the comma"


def _place(checked: CheckedTable, release: Release, name: MoeName) -> Iterator[Finding]:
    engine, tritons = release.engine, (checked.triton, release.other_tritons)
    folder, variable = checked.path.absolute().parent, engine_module(engine).FOLDER_VARIABLE
    if engine == "vllm":
        yield Finding(Level.NOTE, "place", f"the server needs {variable}={folder}")
        return
    if folder.parent.name != "configs" or not sglang.VERSION_FOLDER.fullmatch(folder.name):
        wanted = f"configs/triton_{checked.triton.replace('.', '_')}/"
        yield Finding(Level.FAIL, "place", f"sglang looks only in folders such as {wanted}, under {variable}")
        return
    root = folder.parents[1]
    first = sglang.search(root, name.filename(engine), *tritons)
    if not first and release.other_tritons:
        versions = ", ".join((checked.triton, *release.other_tritons))
        yield Finding(Level.FAIL, "place", f"{release.name} looks only in the folders of Triton {versions}")
    elif first and first.parent != folder:
        yield Finding(Level.FAIL, "place", f"with Triton {checked.triton}, sglang finds {first} first")
    else:
        yield Finding(Level.NOTE, "place", f"the server needs {variable}={root}")
    if odd := [one.name for one in root.glob("configs/triton_*") if not sglang.VERSION_FOLDER.fullmatch(one.name)]:
        yield Finding(Level.FAIL, "place", f"sglang raises on the folder {odd[0]} whenever it misses a file")
    if not name.down and not sglang.search(root, name._replace(down=True).filename(engine), *tritons):
        yield Finding(Level.NOTE, "place", "there is no _down file here, and this folder hides any packaged one")
