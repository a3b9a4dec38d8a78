"""`kexp model`"""

import json
from collections.abc import Iterator

from kexp.cli.main import add_config_dir, command_parser
from kexp.config.groups import ConfigGroups
from kexp.core import events
from kexp.core.point import Point, format_pairs
from kexp.engines.moe.shapes import objection, served_shapes, sharding_doubt
from kexp.engines.registry import DEFAULT_ENGINE, ENGINES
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
    model = ConfigGroups.with_config_dir(options.config_dir).model(options.config, tp=options.tp, ep=options.ep)
    parts = served_shapes(model, options.engine)
    if refusal := objection(model, options.engine):
        events.warning(f"{refusal}. Shard the experts with --ep instead.")
    if doubt := sharding_doubt(model):
        events.warning(doubt)
    if options.json:
        print(
            json.dumps({part: parts.get(part) and {key: parts[part].get(key) for key in KEYS[part]} for part in KEYS})
        )
    else:
        print(*_report(model, options.engine, parts), sep="\n")
    return 0


def _report(model: Model, engine: str, parts: dict[str, Point]) -> Iterator[str]:
    size = f", about {model.size.billions:,g} billion parameters" if model.size else ""
    yield f"{model.name}: {model.precision or 'no dtype stated'}{size}"
    yield f"One rank of {engine} at tp={model.tp} ep={model.ep}:"
    if moe := parts.get("moe"):
        blocks = moe.get("block_shape")
        yield f"  moe: {format_pairs({key: moe[key] for key in KEYS['moe'][:4]})}" + (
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
    yield (
        f"  mla: {format_pairs(parts['mla'])}"
        if "mla" in parts
        else "  mla: none, for the model has no latent attention"
    )
