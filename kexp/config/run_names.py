"""Readable names for run folders, the same for the same experiment."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kexp.config.overrides import is_path_key
from kexp.config.request import key_of, value_of

MAX_NAME = 100
IN_BASE = ("kernel.package", "experiment", "kernel", "kernel.source", "model", "model.config", "model.tp", "model.ep")
# Another value of any other key extends a run, or replaces it, so only a sweep over that key needs it in the name.
DISTINCTIVE = (
    "kernel",
    "model",
    "space",
    "strategy",
    "seed",
    "timing",
    "replay",
    "retime",
    "engine",
    "profile",
    "workload",
    "objective",
)
BARE = ("strategy", "hardware", "space", "engine", "profile")
DEFAULTS = ("strategy=guided", "seed=0", "profile=auto")


def job_name(composed: Mapping[str, Any], file: Path | None, overrides: Sequence[str], swept: Collection[str]) -> str:
    """Returns a name such as `fused_moe-mixtral_8x7b-tp4-random`, or a file's name with what the command changed."""
    keys = set(map(key_of, overrides))
    kernel, model = composed.get("kernel") or {}, composed.get("model") or {}
    source = Path(str(kernel.get("source", ""))).stem
    kernel_name = source if "kernel.source" in keys else kernel.get("name") or source
    parts = [
        _stem(file) if file else "",
        kernel_name if not file or keys & {"kernel", "kernel.source"} else "",
        model.get("name", "") if not file or keys & {"model", "model.config"} else "",
        *(f"{d}{model[d]}" for d in ("tp", "ep") if model.get(d, 1) != 1 and (not file or f"model.{d}" in keys)),
    ]
    for override in sorted(overrides, key=key_of):
        key = key_of(override)
        distinctive = key.partition(".")[0] in DISTINCTIVE and override.lstrip("+") not in DEFAULTS
        if key not in IN_BASE and (distinctive or key in swept):
            parts.append(_part(key, value_of(override)))
    return _safe(parts)


def told_apart(names: Sequence[str], paths: Sequence[Iterable[Path]]) -> list[str]:
    """Makes the names unique by adding their files' folders, so that the order of the jobs plays no part."""
    counts, seen, unique = Counter(names), Counter[str](), []
    for name, own in zip(names, paths, strict=True):
        if counts[name] > 1:
            rivals = [set(other) for other_name, other in zip(names, paths, strict=True) if other_name == name]
            name = _safe([name, *sorted(_place(path) for path in set(own) - set.intersection(*rivals))])
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name}-{seen[name]}")
    return unique


def sweep_name(job_names: Sequence[str], swept: Iterable[str]) -> str:
    """Names a sweep by what its jobs share and by the keys swept, so that more values extend the same sweep."""
    first, *others = (name.split("-") for name in job_names)
    common = [part for part in first if all(part in other for other in others)]
    keys = sorted(key.rpartition(".")[2] for key in swept)
    return _safe(["sweep", *common, "by" if keys else "", *keys])


def list_name(job_names: Sequence[str]) -> str:
    """Returns the name of a suite of loose files. Another list of files gets another name."""
    return _safe(["suite", min(job_names), _digest("/".join(sorted(job_names)))])


def suite_name(folder: Path, overrides: Sequence[str], swept: Collection[str]) -> str:
    """Returns the folder's name, and then what the command line changed for all its files."""
    return job_name(
        {}, folder.resolve() / f"{folder.resolve().name}.yaml", [o for o in overrides if key_of(o) not in swept], ()
    )


def _stem(file: Path) -> str:
    """Names the run of `a.py` apart from that of `a.yaml`, whose tuned table it would otherwise replace."""
    has_twin = file.suffix == ".py" and any(file.with_suffix(suffix).exists() for suffix in (".yaml", ".yml"))
    return f"{file.stem}_py" if has_twin else file.stem


def _place(path: Path) -> str:
    return f"{path.absolute().parent.name}_{_digest(str(path))}"


def _part(key: str, value: str) -> str:
    value = value.strip("'\"")
    if is_path_key(key):
        return f"{key.rpartition('.')[2]}-{Path(value).name.partition('.')[0]}"
    return value if key in BARE else f"{key.rpartition('.')[2]}_{value}"


def _safe(parts: Iterable[object]) -> str:
    """Joins the parts into a folder's name. It has no `=`, so that it can be given back to kexp as an argument."""
    name = "-".join(re.sub(r"[^\w.-]+", "_", str(part)).strip("_.") for part in parts if part) or "run"
    return name if len(name) <= MAX_NAME else f"{name[: MAX_NAME - 7]}-{_digest(name)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:6]
