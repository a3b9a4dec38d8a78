"""Finding a config.json: a file, a model's folder, or a Hugging Face id."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from kexp.core.errors import InputError
from kexp.core.files import read_json

CONFIG = "config.json"
SIDE_FILE = "hf_quant_config.json"  # NVIDIA's Model Optimizer states the precision here, and not in the config
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)")


def fetch(source: str) -> tuple[str, dict[str, Any]]:
    """A name for the model, and its config."""
    path = Path(source).expanduser()
    if is_hub_id(source) and not path.exists():
        name, file = path.name, _download(source, CONFIG)
        with suppress(InputError):  # few models have one; it lands beside the config
            _download(source, SIDE_FILE)
    else:
        file = path / CONFIG if path.is_dir() else path
        name = _name(file)
    content, side = read_json(file), file.with_name(file.name.removesuffix(CONFIG) + SIDE_FILE)
    if "quantization_config" not in content and side.exists():
        content["quantization_config"] = read_json(side).get("quantization")
    return name, content


def is_hub_id(source: str) -> bool:
    return bool(HUB_ID.fullmatch(source))


def _download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download  # a local file need not wait for this import

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:  # its errors share no base class across versions
        cause = " ".join(str(error).split("\n\n")[0].split())
        raise InputError(f"{repository} is no file or folder here, and Hugging Face did not give it: {cause}") from None


def _name(file: Path) -> str:
    if file.name != CONFIG:
        return re.sub(r"[_.-]config$", "", file.stem)
    folder = file.absolute().parent
    is_cached = folder.parent.name == "snapshots"  # models--OWNER--NAME/snapshots/COMMIT
    return folder.parents[1].name.rpartition("--")[2] if is_cached else folder.resolve().name
