"""`kexp model`"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kexp.cli.groups import Groups, add_config_dir
from kexp.cli.main import command_parser, warn
from kexp.core.errors import InputError, suggest
from kexp.core.point import Point, spell
from kexp.models.engines import DEFAULT_ENGINE, ENGINES, objection, served_shapes, sharding_doubt
from kexp.models.hf import read_model
from kexp.models.model import Model

KEYS = {"moe": ("E", "N", "K", "topk", "block_shape"), "mla": ("QH", "KVH", "QKD", "VD")}


def main(argv: list[str]) -> int:
    parser = command_parser("model", "kexp model path/to/config.json --tp 4", "kexp model deepseek_v3 --engine sglang")
    parser.add_argument(
        "config", metavar="CONFIG", help="a config.json, its folder, a Hugging Face id or a model's name"
    )
    parser.add_argument("--tp", type=int, default=1, metavar="N", help="divides the experts' width and the heads")
    parser.add_argument("--ep", type=int, default=1, metavar="N", help="divides the experts")
    parser.add_argument("--engine", type=str.lower, choices=ENGINES, default=DEFAULT_ENGINE)
    parser.add_argument("--json", action="store_true")
    add_config_dir(parser)
    options = parser.parse_args(argv)
    model = load_model(options.config, Groups.given(options), tp=options.tp, ep=options.ep)
    parts = served_shapes(model, options.engine)
    if refusal := objection(model, options.engine):
        warn(f"{refusal}. Shard the experts with --ep instead.")
    if doubt := sharding_doubt(model):
        warn(doubt)
    if options.json:
        print(
            json.dumps({part: parts.get(part) and {key: parts[part].get(key) for key in KEYS[part]} for part in KEYS})
        )
    else:
        print(*_report(model, options.engine, parts), sep="\n")
    return 0


def load_model(source: str, groups: Groups, **sharding: Any) -> Model:
    if re.fullmatch(r"[\w-]+", source) and not Path(source).exists():
        named = set(groups.options("model")) - {"none"}
        if source not in named:
            raise InputError(f"there is no file, folder or model '{source}'. {suggest(source, named)}")
        block = groups.content("model", source)
    else:
        block = read_model(source)
    model = Model.parse(block | sharding)
    assert model is not None
    return model


def _report(model: Model, engine: str, parts: dict[str, Point]) -> Iterator[str]:
    size = f", about {model.size.billions:,g} billion parameters" if model.size else ""
    yield f"{model.name}: {model.precision or 'no dtype stated'}{size}"
    yield f"One rank of {engine} at tp={model.tp} ep={model.ep}:"
    if moe := parts.get("moe"):
        blocks = moe.get("block_shape")
        yield f"  moe: {spell({key: moe[key] for key in KEYS['moe'][:4]})}" + (
            f" block_shape={list(blocks)}" if blocks else ""
        )
        if blocks and blocks != model.block_shape:
            yield f"       {engine} refines the checkpoint's blocks, which N would cut"
        if moe.get("fused_experts"):
            yield f"       {engine} fuses the shared expert, which adds one to E and to topk"
        if moe.get("gated") is False:
            yield "       the experts have no gate, so the first GEMM is N wide"
    else:
        yield "  moe: none, for the model is dense"
    yield f"  mla: {spell(parts['mla'])}" if "mla" in parts else "  mla: none, for the model has no latent attention"
