"""What is sent to a server: samples from a file, or synthetic ones."""

import random
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from kexp.bench.serving.samples import read_samples
from kexp.core.errors import InputError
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
        samples = islice(read_samples(Path(workload.file)), workload.samples)
        requests = [Request(prompt, length or rng.randint(*workload.output_len)) for prompt, length in samples]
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
