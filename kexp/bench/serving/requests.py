"""What is sent to a server: samples from a file, or synthetic ones."""

import random
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, cycle
from pathlib import Path
from typing import NamedTuple

from kexp.bench.serving.samples import Sample, read_samples
from kexp.core import events
from kexp.core.errors import InputError
from kexp.core.serving import Workload

TRACE_SAMPLES = 500  # a trace may hold days of requests, and every round replays all that are taken
BLOCK = 512  # the tokens that one of Mooncake's hashes stands for
DEFAULT_SAMPLES = 128
FIRST_ID = 10  # the ids below are often special
SALT = 2  # tokens
# Each is one token in the common vocabularies, so that a length in words is near one in tokens.
WORDS = ("time", "year", "people", "way", "day", "man", "thing", "life", "child", "world", "school", "state", "hand")


class Request(NamedTuple):
    prompt: list[int] | str
    output_len: int
    arrival_s: float | None = None
    """In a trace, the time since its first request."""
    model: str | None = None


def make_requests(workload: Workload, as_tokens: bool, seed: int) -> list[Request]:
    requests = (_from_file if workload.file else _made_up)(workload, as_tokens, random.Random(seed))
    return [request._replace(model=name) for request, name in zip(requests, cycle(workload.models or [None]))]


def arrivals(requests: Sequence[Request], rate: float | None, speed: float | None, seed: int) -> list[float] | None:
    """When each request arrives: at a multiple of a trace's own pace, or by a Poisson process. None is at once."""
    if speed:
        return [(request.arrival_s or 0) / speed for request in requests]
    if not rate:
        return None
    rng = random.Random(seed)
    moments = list(accumulate((rng.expovariate(1) for _ in requests[1:]), initial=0.0))
    # Scaled to the exact rate, since a hundred draws alone would miss it by 10%.
    return [moment * (len(requests) - 1) / rate / (moments[-1] or 1) for moment in moments]


def salted(requests: list[Request], number: int, vocab_size: int) -> list[Request]:
    """Every prompt behind an opening that no other measurement has.

    A prefix cache then holds nothing of use from before, on any server, while these prompts share what they did.
    """
    base = vocab_size - FIRST_ID
    opening = [FIRST_ID + number // base**place % base for place in range(SALT)]
    return [
        one._replace(prompt=f"{number} {one.prompt}" if isinstance(one.prompt, str) else opening + one.prompt)
        for one in requests
    ]


def _made_up(workload: Workload, as_tokens: bool, rng: random.Random) -> list[Request]:
    def tokens(count: int) -> list[int]:
        return [rng.randrange(FIRST_ID, workload.vocab_size) for _ in range(count)]

    prefix, requests = tokens(workload.shared_prefix), []
    for _ in range(workload.samples or DEFAULT_SAMPLES):
        ids = prefix + tokens(rng.randint(*workload.input_len) - len(prefix))
        requests.append(Request(_prompt(ids, as_tokens), rng.randint(*workload.output_len)))
    return requests


def _from_file(workload: Workload, as_tokens: bool, rng: random.Random) -> list[Request]:
    samples, ids = _samples(workload), range(FIRST_ID, workload.vocab_size)
    if not as_tokens and any(isinstance(sample.prompt, list) for sample in samples):
        raise InputError(f"{workload.file} has token ids, and this engine takes only text")
    moments = [sample.arrival_s for sample in samples if sample.arrival_s is not None]
    if 0 < len(moments) < len(samples):
        raise InputError(
            f"{workload.file}: {len(samples) - len(moments)} of its rows have no timestamp, and the rest do"
        )
    block = cache(lambda _: rng.choices(ids, k=BLOCK))

    def request(sample: Sample) -> Request:
        shared = [token for one in sample.blocks for token in block(one)][: sample.input_len]
        prompt = sample.prompt or _prompt(shared + rng.choices(ids, k=sample.input_len - len(shared)), as_tokens)
        arrival_s = None if sample.arrival_s is None else sample.arrival_s - earliest
        return Request(prompt, sample.output_len or rng.randint(*workload.output_len), arrival_s)

    earliest = min(moments, default=0)
    return sorted(map(request, samples), key=lambda one: one.arrival_s or 0)


def _samples(workload: Workload) -> list[Sample]:
    samples, left_out = list[Sample](), Counter[str]()
    for sample in read_samples(Path(str(workload.file)), left_out):
        if workload.max_len and sample.input_len + (sample.output_len or workload.output_len[1]) > workload.max_len:
            left_out["longer than workload.max_len"] += 1
        elif sample.prompt is None and not workload.samples and len(samples) == TRACE_SAMPLES:
            events.note(
                f"only the first {TRACE_SAMPLES} requests of {workload.file} are sent. Set workload.samples for more."
            )
            break
        else:
            samples.append(sample)
            if len(samples) == workload.samples:
                break
    causes = ", ".join(f"{count:,} {cause}" for cause, count in left_out.items())
    if not samples:
        raise InputError(f"{workload.file} has no samples" + f" but these: {causes}" * bool(causes))
    if causes:
        events.note(f"of the rows of {workload.file}, these are left out: {causes}")
    return samples


def _prompt(ids: list[int], as_tokens: bool) -> list[int] | str:
    """It is short of its length by the opening that each round gives it."""
    return ids[SALT:] if as_tokens else " ".join(WORDS[token % len(WORDS)] for token in ids[SALT:])
