"""A record of a benchmark's file as a sample: a prompt, a conversation, or a trace's lengths and time of arrival."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from kexp.bench.serving.sample_files import read_records
from kexp.core.errors import InputError
from kexp.core.fields import Fields, parse_number

OUTPUT_KEYS = (
    *("output_len", "output_tokens", "output_length", "max_tokens", "max_new_tokens", "max_completion_tokens"),
    *("generatedtokens", "response_tokens"),  # Azure's and BurstGPT's
)
INPUT_KEYS = ("input_len", "input_length", "input_tokens", "contexttokens", "request_tokens")
ASSISTANTS = ("assistant", "gpt", "chatgpt", "bard", "bing", "model")
CHARACTERS_A_TOKEN = 4  # for English, in the common vocabularies


class Sample(NamedTuple):
    prompt: list[int] | str | None
    """A trace has none, and gives only its length."""
    input_len: int
    """For text it is an estimate."""
    output_len: int | None
    arrival_s: float | None = None
    blocks: tuple[int, ...] = ()
    """Mooncake's hash of each block of the prompt. Prompts that begin with the same hashes share that prefix."""


class _UnusableError(Exception):
    """The record is well formed, and no request can be made of it. Public files have many such."""


def read_samples(path: Path, left_out: Counter[str]) -> Iterator[Sample]:
    """`left_out` counts the records that give no sample, by cause."""
    for where, record in read_records(path):
        try:
            yield _sample(Fields({"prompt": record} if isinstance(record, str) else record, "sample"))
        except _UnusableError as cause:
            left_out[str(cause)] += 1
        except InputError as error:
            raise InputError(f"{path}, {where}: {error}") from None


def _sample(fields: Fields) -> Sample:
    if fields.get("body"):  # a line of an OpenAI batch
        fields = fields.section("body")
    output_len = _length(fields, OUTPUT_KEYS)
    if output_len == 0:
        raise _UnusableError("with a reply of no tokens")
    if ids := list(map(parse_number, fields.sequence("input_ids"))):
        if not all(type(token) is int and token >= 0 for token in ids):
            raise InputError("input_ids must be whole numbers of at least 0")
        return Sample(ids, len(ids), output_len)
    if prompt := fields.text("prompt") or fields.text("text"):
        return Sample(prompt, _tokens_in(prompt), output_len)
    if "conversations" in fields.values or "messages" in fields.values:
        prompt, reply = _conversation(fields)
        return Sample(prompt, _tokens_in(prompt), output_len or (_tokens_in(reply) if reply else None))
    if (input_len := _length(fields, INPUT_KEYS)) is None:
        raise InputError("a sample needs input_ids, a prompt, messages, conversations or an input length")
    if not input_len:
        raise _UnusableError("with a prompt of no tokens")
    blocks = tuple(
        Fields({"hash_ids": one}, fields.path).integer("hash_ids", least=0) or 0 for one in fields.sequence("hash_ids")
    )
    return Sample(None, input_len, output_len, _arrival_s(fields), blocks)


def _conversation(fields: Fields) -> tuple[str, str | None]:
    """The prompt and any reply: ShareGPT's first exchange, or all of OpenAI's messages up to the last question."""
    key = "conversations" if "conversations" in fields.values else "messages"
    turns = [Fields(turn, f"each of {fields.name(key)}") for turn in fields.sequence(key)]
    texts, is_reply = list(map(_text_of, turns)), [(t.text("from") or t.text("role")) in ASSISTANTS for t in turns]
    if not (questions := [place for place, text in enumerate(texts) if text.strip() and not is_reply[place]]):
        raise _UnusableError("with no question")
    first, end = 0, questions[-1] + 1
    if key == "conversations":  # its long ones were cut into pieces, of which some begin with a reply
        first = questions[0]
        end = next((place for place in range(first, len(turns)) if is_reply[place]), end)
    return "\n".join(texts[first:end]), next(iter(texts[end:]), None)


def _text_of(turn: Fields) -> str:
    parts = turn.sequence("value") or turn.sequence("content")
    if not all(isinstance(part, str) or (isinstance(part, dict) and "text" in part) for part in parts):
        raise _UnusableError("with more than text")
    return "\n".join(part if isinstance(part, str) else str(part["text"]) for part in parts)


def _arrival_s(fields: Fields) -> float | None:
    """Azure's are dates, Mooncake's are in milliseconds, and BurstGPT's in seconds."""
    if (stamp := fields.text("timestamp")) is None:
        return None
    if isinstance(parse_number(stamp), int | float):
        is_mooncake = "input_length" in fields.values
        return (fields.number("timestamp", allow_zero=True) or 0) / (1e3 if is_mooncake else 1)
    try:
        return datetime.fromisoformat(stamp.strip()).timestamp()
    except ValueError:
        raise fields.refuse("timestamp", "a number, or a date such as 2024-01-31 12:00:00.5") from None


def _length(fields: Fields, keys: tuple[str, ...]) -> int | None:
    return next((length for key in keys if (length := fields.integer(key, least=0)) is not None), None)


def _tokens_in(text: str) -> int:
    return -(-len(text) // CHARACTERS_A_TOKEN)
