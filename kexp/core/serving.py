"""A serving experiment's own parts: the server, what is sent to it, and what counts as best."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kexp.core.constraints import Constraint
from kexp.core.point import Config, Point

LOADS = ("concurrency", "rate")
LATENCIES = ("ttft", "itl", "latency")
PERCENTILES = (50, 90, 99)
METRICS = (
    *("requests_per_s", "tokens_per_s"),
    *(f"{latency}_{part}_ms" for latency in LATENCIES for part in ("mean", *(f"p{p}" for p in PERCENTILES))),
    *("host_memory_gib", "gpu_memory_gib"),
)


@dataclass(frozen=True)
class KnobRule:
    """How one knob reaches the server."""

    flag: str | None = None
    flags: Point = field(default_factory=Point)
    """The words for each value, by its text in lower case."""
    env: str | None = None
    option: str | None = None
    """A dotted key of the options file."""
    values: Point = field(default_factory=Point)
    """The engine's own spelling of some values."""
    loaded: str | None = None
    """The value is a path, and the log must hold this text to show that the server read it."""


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
    takes_tokens: bool = True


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


@dataclass(frozen=True)
class Objective:
    metric: str
    limits: tuple[Constraint, ...] = ()

    def cost_us(self, metrics: Mapping[str, float]) -> float:
        """The objective as a time, which the search makes small: a latency, or what one token or request takes."""
        value = max(metrics[self.metric], 1e-9)
        return round(1e6 / value if self.metric.endswith("_per_s") else 1e3 * value, 6)

    def unmet(self, metrics: Mapping[str, float]) -> tuple[str, ...]:
        return tuple(limit.text for limit in self.limits if not limit.holds(metrics))


@dataclass(frozen=True)
class Serving:
    engine: Engine
    model: str | None
    """A folder, a config.json or a Hugging Face id."""
    workload: Workload
    objective: Objective


def config_id(config: Config) -> str:
    """The name of a config's folder under `servers`."""
    return digest(sorted(config.items()))[:8]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=vars).encode()).hexdigest()[:16]
