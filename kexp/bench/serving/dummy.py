"""Serving a model of which there is only a config: random weights, and a tokenizer that knows every id as a word."""

from pathlib import Path

from kexp.core.files import write_json

WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")
TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "tekken.json")
UNKNOWN, END = "t0", "t1"


def lacks(model: str | None, patterns: tuple[str, ...]) -> bool:
    """Whether the model is a folder with no such file."""
    return bool(model and Path(model).is_dir() and not any(any(Path(model).glob(pattern)) for pattern in patterns))


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Text is split at spaces, so that each word of a prompt is one token."""
    words = {"type": "WordLevel", "unk_token": UNKNOWN, "vocab": {f"t{index}": index for index in range(vocab_size)}}
    stages = {"normalizer": None, "pre_tokenizer": {"type": "WhitespaceSplit"}, "post_processor": None, "decoder": None}
    write_json(folder / "tokenizer.json", {"version": "1.0", "added_tokens": [], **stages, "model": words})
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "unk_token": UNKNOWN, "eos_token": END}
    write_json(folder / "tokenizer_config.json", settings)
