"""An engine's source: where it is, and the private functions that kexp calls in it. This imports no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kexp.core.errors import InputError
from kexp.kernels.engines.picking import Picker

_QUANTISATION = (
    "use_fp8_w8a8",
    "use_int8_w8a8",
    "use_int8_w8a16",
    "use_int4_w4a16",
    "per_channel_quant",
    "block_shape",
)
_LAUNCH = (
    *("A", "B", "C", "A_scale", "B_scale", "topk_weights", "sorted_token_ids", "expert_ids"),
    *("num_tokens_post_padded", "mul_routed_weight", "top_k", "config", "compute_type", *_QUANTISATION),
)
_DEFAULT = ("M", "E", "N", "K", "topk", "dtype", "block_shape")


@dataclass(frozen=True)
class Interface:
    known_version: str
    tables: str
    """The folder that holds `configs`."""
    calls: Mapping[str, Mapping[str, tuple[str, ...]]]
    """By module, each function with the arguments that kexp gives it."""
    helpers: tuple[str, ...] = ()
    """Modules whose functions those may import."""


INTERFACES = {
    "vllm": Interface(
        "0.35.0",
        "model_executor/layers/fused_moe",
        {
            "model_executor.layers.fused_moe.fused_moe": {
                "invoke_fused_moe_triton_kernel": (*_LAUNCH, "A_is_sorted", "C_is_sorted"),
                "get_default_config": _DEFAULT,
            }
        },
        ("model_executor.layers.fused_moe.utils",),
    ),
    "sglang": Interface(
        "1.0.1",
        "srt/layers/moe/moe_runner/triton_utils",
        {
            "kernels.ops.moe.fused_moe_triton_kernels": {
                "invoke_fused_moe_kernel": (*_LAUNCH, "bias", "B_zp", "topk_ids", "a_use_tma", "b_use_tma", "c_sorted")
            },
            "srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config": {
                "get_default_config": (*_DEFAULT, "is_marlin")
            },
        },
    ),
}


class Package:
    """`folder` is the package, a folder that holds it, or its checkout. By default it is the installed one."""

    def __init__(self, engine: str, folder: str | Path | None) -> None:
        self.engine, self._interface = engine, INTERFACES[engine]
        self.root = _installed(engine) if folder is None else _under(Path(folder).expanduser(), engine)
        self.version = _version(self.root, engine)
        self._advice = (
            f"This is {engine} {self.version}, and kexp is known to work with {self._interface.known_version}."
        )
        self.picker = Picker(self.root, engine, self._interface.helpers, self._advice)

    @property
    def tables(self) -> Path:
        return self.root / self._interface.tables

    def verify(self) -> None:
        for module, functions in self._interface.calls.items():
            for name, given in functions.items():
                takes = self.picker.function(module, name).args
                names = [parameter.arg for parameter in (*takes.args, *takes.kwonlyargs)]
                required = names[: len(takes.args) - len(takes.defaults)]
                required += [
                    p.arg for p, default in zip(takes.kwonlyargs, takes.kw_defaults, strict=True) if not default
                ]
                changes = [f"no longer takes {one}" for one in given if one not in names and not takes.kwarg]
                if changes := changes + [f"now needs {one}" for one in required if one not in given]:
                    raise InputError(f"{self.engine}'s {name} {' and '.join(changes)}. {self._advice}")

    def load(self, into: object, stand_ins: Mapping[str, Any]) -> dict[str, str]:
        """Set each function as an attribute of `into`. Returns what a table should record of them."""
        self.verify()
        for module, functions in self._interface.calls.items():
            picked = self.picker.pick(module, functions, stand_ins)
            vars(into).update({name: getattr(picked, name) for name in functions})
        return {"engine_version": self.version, "engine_hash": self.picker.digest}


def _installed(engine: str) -> Path:
    if not (spec := find_spec(engine)) or not spec.origin:
        raise InputError(
            f"{engine} is not installed. Its source is enough: unzip its wheel, and name the folder as kernel.package."
        )
    return Path(spec.origin).parent


def _under(folder: Path, engine: str) -> Path:
    first = INTERFACES[engine].tables.partition("/")[0]
    for root in (folder, folder / engine, folder / "python" / engine):
        if (root / first).is_dir():
            return root.resolve()
    raise InputError(f"{folder} is not the source of {engine}: it has no {first}/, nor {engine}/{first}/")


def _version(root: Path, engine: str) -> str:
    files = [root / "_version.py", root / "version.py"]
    stated = (
        re.search(r"^__version__ = (?:version = )?['\"](\d[^'\"]*)", f.read_text(), re.M) for f in files if f.is_file()
    )
    beside = (re.search(r"-(.*)\.dist-info", path.name) for path in root.parent.glob(f"{engine}-*.dist-info"))
    return next((found[1] for found in (*stated, *beside) if found), "of unknown version")
