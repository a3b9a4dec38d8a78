"""What is sent to a server: samples from a file, or synthetic ones."""

import json
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from kexp.core.errors import InputError
from kexp.core.fields import Fields, whole
from kexp.core.files import read_text, without_top_comments
from kexp.core.serving import Workload

DEFAULT_SAMPLES = 128
FIRST_ID = 10  # the ids below are often special
SALT = 2  # tokens
# Each is one token in the common vocabularies, so that a length in words is near one in tokens.
WORDS = ("time", "year", "people", "way", "day", "man", "thing", "life", "child", "world", "school", "state", "hand")


class Request(NamedTuple):
    prompt: list[int] | str
    output_len: int


def make_requests(workload: Workload, as_tokens: bool, seed: int) -> list[Request]:
    rng = random.Random(seed)
    if workload.file:
        requests = list(islice(_read(Path(workload.file), workload, rng), workload.samples))
        if not requests:
            raise InputError(f"{workload.file} has no samples")
        if not as_tokens and not all(isinstance(request.prompt, str) for request in requests):
            raise InputError(f"{workload.file} has token ids, and this engine takes only text")
        return requests

    def tokens(count: int) -> list[int]:
        return [rng.randrange(FIRST_ID, workload.vocab_size) for _ in range(count)]

    prefix, requests = tokens(workload.shared_prefix), []
    for _ in range(workload.samples or DEFAULT_SAMPLES):
        ids = (prefix + tokens(rng.randint(*workload.input_len) - len(prefix)))[SALT:]  # which takes their place
        text = " ".join(WORDS[token % len(WORDS)] for token in ids)
        requests.append(Request(ids if as_tokens else text, rng.randint(*workload.output_len)))
    return requests


def salted(requests: list[Request], number: int, vocab_size: int) -> list[Request]:
    """Every prompt behind an opening that no other measurement has.

    A prefix cache then holds nothing of use from before, on any server, while these prompts share what they did.
    """
    base = vocab_size - FIRST_ID
    opening = [FIRST_ID + number // base**place % base for place in range(SALT)]
    return [
        Request(f"{number} {prompt}" if isinstance(prompt, str) else opening + prompt, output_len)
        for prompt, output_len in requests
    ]


def _read(path: Path, workload: Workload, rng: random.Random) -> Iterator[Request]:
    data, suffix = without_top_comments(text := read_text(path)), path.suffix.lower()
    if suffix == ".txt" or not (suffix in (".json", ".jsonl") or data.lstrip().startswith(("{", "["))):
        yield from (Request(line.strip(), rng.randint(*workload.output_len)) for _, line in _lines(text))
        return
    for where, sample in _samples(path, data):
        try:
            yield _request(sample, rng.randint(*workload.output_len))
        except InputError as error:
            raise InputError(f"{path}, {where}: {error}") from None


def _lines(text: str) -> list[tuple[str, str]]:
    return [(f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _samples(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
        for where, line in _lines(text):
            try:
                yield where, json.loads(line)
            except json.JSONDecodeError as error:
                raise InputError(f"{path}, {where}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise InputError(f"{path}: the JSON is nested too deeply") from None
    else:
        samples = content.get("samples", [content]) if isinstance(content, dict) else content
        yield from (
            (f"sample {n}", sample) for n, sample in enumerate(samples if isinstance(samples, list) else [samples], 1)
        )


def _request(sample: object, default_len: int) -> Request:
    fields = Fields({"prompt": sample} if isinstance(sample, str) else sample, "sample")
    output_len = fields.integer("output_len") or fields.integer("output_tokens") or default_len
    if ids := list(map(whole, fields.sequence("input_ids"))):
        if not all(type(token) is int and token >= 0 for token in ids):
            raise InputError("input_ids must be whole numbers of at least 0")
        return Request(ids, output_len)
    if not (prompt := fields.text("prompt") or fields.text("text")):
        raise InputError("a sample needs input_ids or a prompt")
    return Request(prompt, output_len)
