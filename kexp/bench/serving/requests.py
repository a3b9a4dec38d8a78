"""Builds the requests of a workload, from a file's samples or synthetic ones, and their times of arrival."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, cycle
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from kexp.bench.serving.samples import Prompt, Sample, estimate_tokens, read_samples
from kexp.core import events
from kexp.core.errors import InputError
from kexp.core.point import Point
from kexp.core.serving import Workload

TRACE_SAMPLES = 500  # a trace may hold days of requests, and every round replays all that are taken
# A trace does not say how many tokens one hash stands for. Mooncake's size comes first, and then Bailian's.
BLOCK_SIZES = (512, 16, 32, 64, 128, 256)
DEFAULT_SAMPLES = 128
FIRST_ID = 10  # the ids below are often special
SALT = 2  # the tokens with which each round opens its prompts
ALIGNED = 16  # Triton compiles a kernel once for the multiples of this, and once for all other sizes
SIZE_STEP = 4 / 3  # each of a table's entries for long prompts serves a range of sizes that is wider than this
# Each is one token in the common vocabularies, so that a length in words is near one in tokens.
WORDS = ("time", "year", "people", "way", "day", "man", "thing", "life", "child", "world", "school", "state", "hand")


class FollowUp(NamedTuple):
    """A conversation's later turn, which is sent as soon as the reply before it has ended."""

    text: str
    output_len: int


class Request(NamedTuple):
    prompt: Prompt
    output_len: int
    arrival_s: float | None = None
    """In a trace, the time since its first request."""
    model: str | None = None
    is_exact: bool = True
    """Whether the reply must have `output_len` tokens. Otherwise it may stop earlier."""
    settings: Point = Point()
    """Further fields of its body."""
    follow_ups: tuple[FollowUp, ...] = ()
    is_real: bool = False
    """Whether its prompt is a file's text."""


def make_requests(workload: Workload, as_tokens: bool, seed: int) -> list[Request]:
    as_chat = workload.endpoint == "chat"
    requests = (_from_file if workload.file else _synthetic)(workload, as_tokens and not as_chat, random.Random(seed))
    return [
        one._replace(
            prompt=({"role": "user", "content": one.prompt},)
            if as_chat and isinstance(one.prompt, str)
            else one.prompt,
            model=name,
            settings=Point(one.settings | workload.sampling),
        )
        for one, name in zip(requests, cycle(workload.models or [None]))
    ]


def rising_prompts(workload: Workload, as_tokens: bool, base_model: str) -> Iterator[Request]:
    """Yields prompts that, sent one at a time, make an engine compile the kernels for every size of batch."""
    adapter = next((name for name in workload.models if name != base_model), None)  # only those run LoRA's kernels
    rng, size = random.Random(0), ALIGNED
    while size < workload.warmup_len:
        for length in (size, size + 1):
            ids = rng.choices(range(FIRST_ID, workload.vocab_size), k=length)
            yield Request(_prompt(ids, as_tokens), 1, model=adapter)
        size = ALIGNED * math.ceil(SIZE_STEP * size / ALIGNED)


def arrivals(requests: Sequence[Request], rate: float | None, speed: float | None, seed: int) -> list[float] | None:
    """Returns when each request arrives: at a multiple of a trace's pace, by a Poisson process, or None for at once."""
    if speed:
        return [(request.arrival_s or 0) / speed for request in requests]
    if not rate:
        return None
    rng = random.Random(seed)
    times = list(accumulate((rng.expovariate(1) for _ in requests[1:]), initial=0.0))
    # The rate counts every turn. It is made exact, since a hundred samples alone would miss it by 10%.
    span = (len(requests) - 1) * fmean(1 + len(request.follow_ups) for request in requests) / rate
    return [time * span / (times[-1] or 1) for time in times]


def salted(request: Request, number: int, vocab_size: int, salt_field: str | None) -> Request:
    """Makes a request one of round `number`, by the engine's own field for that, or else by opening its prompt.

    A prefix cache then holds nothing of use from earlier rounds, while this round's prompts still share their prefixes.
    """
    prompt = request.prompt
    if request.is_real and salt_field:
        return request._replace(settings=Point({salt_field: f"round-{number}"} | request.settings))
    if isinstance(prompt, str):
        return request._replace(prompt=f"{number} {prompt}")
    if isinstance(prompt, tuple):
        return request._replace(prompt=(prompt[0] | {"content": f"{number} {prompt[0]['content']}"}, *prompt[1:]))
    base = vocab_size - FIRST_ID
    return request._replace(prompt=[FIRST_ID + number // base**place % base for place in range(SALT)] + prompt)


def _synthetic(workload: Workload, as_tokens: bool, rng: random.Random) -> list[Request]:
    def tokens(count: int) -> list[int]:
        return [rng.randrange(FIRST_ID, workload.vocab_size) for _ in range(count)]

    prefix, requests = tokens(workload.shared_prefix), []
    for _ in range(workload.samples or DEFAULT_SAMPLES):
        ids = prefix + tokens(rng.randint(*workload.input_len) - len(prefix))
        output_len = rng.randint(*workload.output_len)
        requests.append(Request(_prompt(ids, as_tokens), output_len, is_exact=workload.ignore_eos is not False))
    return requests


def _from_file(workload: Workload, as_tokens: bool, rng: random.Random) -> list[Request]:
    samples, ids = _samples(workload), range(FIRST_ID, workload.vocab_size)
    if not as_tokens and any(isinstance(sample.prompt, list) for sample in samples):
        taker = "the chat endpoint" if workload.endpoint == "chat" else "this engine"
        raise InputError(f"{workload.file} has token ids, and {taker} takes only text")
    times = [sample.arrival_s for sample in samples if sample.arrival_s is not None]
    if 0 < len(times) < len(samples):
        raise InputError(f"{workload.file}: {len(samples) - len(times)} of its rows have no timestamp, and the rest do")
    block_size = _block_size(samples, str(workload.file))
    block = cache(lambda _: rng.choices(ids, k=block_size))

    def request(sample: Sample) -> Request:
        shared = [token for one in sample.blocks for token in block(one)][: sample.input_len]
        prompt = sample.prompt or _prompt(shared + rng.choices(ids, k=sample.input_len - len(shared)), as_tokens)
        arrival_s = None if sample.arrival_s is None else sample.arrival_s - earliest
        first, *later = (length or rng.randint(*workload.output_len) for length in _output_lens(sample, workload))
        follow_ups = tuple(map(FollowUp, sample.follow_ups, later))
        is_exact = _is_exact(sample, workload)
        return Request(prompt, first, arrival_s, None, is_exact, sample.settings, follow_ups, _is_text(sample))

    earliest = min(times, default=0)
    return sorted(map(request, samples), key=lambda one: one.arrival_s or 0)


def _is_text(sample: Sample) -> bool:
    return isinstance(sample.prompt, str | tuple)


def _is_exact(sample: Sample, workload: Workload) -> bool:
    return not _is_text(sample) if workload.ignore_eos is None else workload.ignore_eos


def _output_lens(sample: Sample, workload: Workload) -> list[int | None]:
    """Returns the length that the row gives for each turn that is sent, or None where it gives none.

    A conversation ends before the turn that could pass `workload.max_len`. A recorded reply is another model's,
    so it is no limit on a reply that can stop by itself.
    """
    recorded = (length if _is_exact(sample, workload) else None for length in sample.reply_lens)
    lengths = [sample.output_len or length for length in recorded][: workload.turns]
    questions = [sample.input_len, *map(estimate_tokens, sample.follow_ups)]
    totals = accumulate(
        asked + (length or workload.output_len[1]) for asked, length in zip(questions, lengths, strict=False)
    )
    return lengths[: sum(total <= (workload.max_len or total) for total in totals)]


def _block_size(samples: Sequence[Sample], file: str) -> int:
    """Infers how many tokens a hash stands for. A prompt's last block may be partial, and may then have no hash."""
    counts = [(len(sample.blocks), sample.input_len) for sample in samples if sample.blocks]
    misfits = {
        size: sum(not length // size <= count <= -(-length // size) for count, length in counts) for size in BLOCK_SIZES
    }
    best = min(BLOCK_SIZES, key=misfits.__getitem__)
    if misfits[best]:
        events.note(f"a hash in {file} is taken to stand for {best} tokens, which {misfits[best]:,} rows do not fit")
    return best


def _samples(workload: Workload) -> list[Sample]:
    samples, left_out = list[Sample](), Counter[str]()
    for sample in read_samples(Path(str(workload.file)), left_out):
        if not _output_lens(sample, workload):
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
        raise InputError(f"{workload.file} has no samples" + (f" but these: {causes}" if causes else ""))
    if causes:
        events.note(f"of the rows of {workload.file}, these are left out: {causes}")
    return samples


def _prompt(ids: list[int], as_tokens: bool) -> list[int] | str:
    """Returns a synthetic prompt, less the tokens with which each round will open it."""
    return ids[SALT:] if as_tokens else " ".join(WORDS[token % len(WORDS)] for token in ids[SALT:])
