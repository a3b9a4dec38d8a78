"""Serving a model of which there is only a config: random weights, and a tokenizer that knows every id as a word."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from kexp.core.files import write_json

WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")
TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "tekken.json")
UNKNOWN, END = "t0", "t1"


def lacks(model: str | None, patterns: tuple[str, ...]) -> bool:
    """Whether the model is a folder with no such file."""
    return bool(model and Path(model).is_dir() and not any(any(Path(model).glob(pattern)) for pattern in patterns))


def write_tokenizer(folder: Path, vocab_size: int, texts: Iterable[str] = ()) -> None:
    """Text is split at spaces, so that each word of a prompt is one token.

    Prompts that differ must get tokens that differ, or a prefix cache would take them all for one. So up to half of
    the ids go to the commonest words of the texts, and the rest to numbers, with which each round opens its prompts.
    """
    common = Counter(word for text in texts for word in text.split()).most_common(vocab_size // 2)
    known = dict.fromkeys([UNKNOWN, END, *(word for word, _ in common), *map(str, range(vocab_size))])
    words = {"type": "WordLevel", "unk_token": UNKNOWN, "vocab": dict(zip(known, range(vocab_size), strict=False))}
    stages = {"normalizer": None, "pre_tokenizer": {"type": "WhitespaceSplit"}, "post_processor": None, "decoder": None}
    write_json(folder / "tokenizer.json", {"version": "1.0", "added_tokens": [], **stages, "model": words})
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "unk_token": UNKNOWN, "eos_token": END}
    write_json(folder / "tokenizer_config.json", settings)
