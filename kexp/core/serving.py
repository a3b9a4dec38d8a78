"""A serving experiment's own parts: the server, what is sent to it, and what counts as best."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kexp.core.constraints import Constraint
from kexp.core.point import Case, Config, Point

LOADS = ("concurrency", "rate", "speed")
LATENCIES = ("ttft", "tpot", "token_gap", "latency")
PERCENTILES = (50, 90, 99)
METRICS = (
    *("requests_per_s", "tokens_per_s"),
    *(f"{latency}_{part}_ms" for latency in LATENCIES for part in ("mean", *(f"p{p}" for p in PERCENTILES))),
    *("host_memory_gib", "gpu_memory_gib", "joules_per_token"),
)
MAX_RATE = "max_rate_per_s"  # the objective where `cases.rate` is `max`
CHECK_METRICS = ("logprob_gap", "token_mismatch", "task_score")  # a limit may name these too
WHOLE = 0.9  # the share of the tokens asked for, or of the rate offered, that counts as all of it


@dataclass(frozen=True)
class KnobRule:
    """How one knob reaches the server."""

    flag: str | None = None
    flags: Point = field(default_factory=Point)
    """The arguments for each value, by its text in lower case."""
    env: str | None = None
    option: str | None = None
    """A dotted key of the options file."""
    values: Point = field(default_factory=Point)
    """The engine's own spelling of some values."""
    loaded: str | None = None
    """The value is a path, and the log must hold this text to show that the server read it."""
    implies: Point = field(default_factory=Point)
    """For some of its values, the values that other knobs then need, unless the user sets those."""
    default: Any = None
    """The value that the engine has when no flag says otherwise, so that a config with it adds no flag."""
    lossy: float | None = None
    """Set if another value than today's changes the answers: the `logprob_gap` that this may add to the noise."""


@dataclass(frozen=True)
class Dummy:
    """What the command needs for a model's folder that has only a config."""

    weights: tuple[str, ...] = ()
    env: Point = field(default_factory=Point)
    """The variables that go with random weights."""
    tokenizer: tuple[str, ...] = ()


@dataclass(frozen=True)
class Engine:
    name: str
    command: tuple[str, ...]
    ready: str
    """The path that answers 200 once the server can take requests."""
    knobs: Mapping[str, KnobRule]
    env: Point = field(default_factory=Point)
    request: Point = field(default_factory=Point)
    """Fields for the body of every request."""
    exact: Point = field(default_factory=Point)
    """Further fields, for a request whose reply must have exactly the length that it asks for."""
    salt: str | None = None
    """The field whose value keeps a request apart, in the prefix cache, from those with other values."""
    takes_tokens: bool = True
    has_chat: bool = False
    scoring: str | None = None
    """Whose interface it has for tokens and their log-probabilities, which the check needs."""
    args: tuple[str, ...] = ()
    """The user's own arguments, after the command's."""
    venv: str | None = None
    dummy: Dummy = Dummy()
    shares_gpu: bool = False
    """Whether it takes the same GPU memory beside another server as alone. Some size their cache by what is free."""
    starts_at_once: int = 1
    """How many of a search's servers start together. They must fit side by side."""
    spread: int = 1
    """Servers that start together are dealt out over so many equal sets of the GPUs."""
    live_options: bool = False
    """Whether it reads the options file again when it is idle. Configs that differ only there then share a start."""

    def lossy_bounds(self, config: Config, today: Config) -> dict[str, float]:
        """Returns the lossy knobs in which a config differs from today's, each with its bound."""
        changed = (name for name in {**today, **config} if config.get(name) != today.get(name))
        return {name: bound for name in changed if (bound := self.knobs[name].lossy)}


@dataclass(frozen=True)
class Workload:
    file: str | None
    samples: int | None
    input_len: tuple[int, int]
    output_len: tuple[int, int]
    """Each of the two lengths is given as its least and its most."""
    shared_prefix: int
    vocab_size: int
    warmup: int
    memory_interval_s: float
    models: tuple[str, ...] = ()
    """The names that requests give as their model, in turn, such as those of LoRA adapters."""
    max_len: int | None = None
    """A file's samples with more tokens than this, in and out, are left out."""
    endpoint: str = "auto"
    """`chat`, `completions`, or `auto`, which sends conversations to the first and prompts to the second."""
    ignore_eos: bool | None = None
    """Whether replies have exactly the length asked for. By default, those to a file's text may stop earlier."""
    sampling: Point = field(default_factory=Point)
    """Fields for every request, which override a row's own."""
    turns: int | None = None
    """The most turns to send of each conversation."""
    warmup_len: int = 0
    """A start is also sent batches of every size up to this many tokens."""


@dataclass(frozen=True)
class Objective:
    metric: str
    limits: tuple[Constraint, ...] = ()

    def cost_us(self, metrics: Mapping[str, float]) -> float:
        """Returns the objective as a time to minimise: a latency, or what one token or request takes."""
        value = max(metrics[self.metric], 1e-9)
        return round(1e6 / value if self.metric.endswith("_per_s") else 1e3 * value, 6)

    @property
    def latency_limits(self) -> list[Constraint]:
        """The limits that a lower rate helps to meet. One on throughput, say, is no reason to try a lower rate."""
        timed = (one for one in self.limits if any(name.endswith("_ms") for name in one.names))
        return [one for one in timed if one.names.isdisjoint(CHECK_METRICS)]

    def unmet(self, metrics: Mapping[str, float]) -> tuple[str, ...]:
        """A limit on answers that were not checked is not met."""
        return tuple(one.text for one in self.limits if not (one.names <= metrics.keys() and one.holds(metrics)))


@dataclass(frozen=True)
class CheckSettings:
    prompts: int = 96
    """The most that are answered, besides the long ones. With 0, answers are not checked."""
    seconds: float = 30.0
    """Today's server is given no further prompts once it has spent this long on them."""
    max_len: int | None = None
    """The length of the longest prompts, if less than the longest that the server takes."""
    task: tuple[str, ...] = ()
    """The user's own command, which prints a score."""


@dataclass(frozen=True)
class Serving:
    engine: Engine
    model: str | None
    """A folder, a config.json or a Hugging Face id."""
    workload: Workload
    objective: Objective
    has_random_weights: bool = False
    has_stub_tokenizer: bool = False
    vocab_size: int = 0
    """The model's vocabulary, which the stub tokenizer must have."""
    check: CheckSettings = CheckSettings()


def is_max_rate(case: Case) -> bool:
    """Whether this load is a search for the highest rate."""
    return bool(case.get("rate") == "max")


def config_id(config: Config) -> str:
    """Returns the name of a config's folder under `servers`."""
    return digest(sorted(config.items()))[:8]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=vars).encode()).hexdigest()[:16]
