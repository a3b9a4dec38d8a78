"""An experiment: one composed and validated YAML, as plain frozen data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kexp.core.point import Case, Config, Point
from kexp.core.serving import Serving
from kexp.core.space import Space


@dataclass(frozen=True)
class Hardware:
    name: str
    device_name: str | None = None
    pci_id: str | None = None
    vendor: str = "nvidia"
    capability: int | None = None
    """Major and minor together: 90 for Hopper."""
    shared_memory: int | None = None
    """Bytes that one block may use."""
    sms: int | None = None
    memory_gb: float | None = None
    bandwidth_tb_s: float | None = None
    tflops: float | None = None
    """Dense 16-bit matrix rate."""
    slurm: Point = field(default_factory=Point)
    """Settings of Hydra's Slurm launcher that get this card."""
    uuid: str | None = None
    """Set once a card of this machine is chosen."""

    @property
    def is_interpreter(self) -> bool:
        return self.name == "cpu"

    def figures(self) -> dict[str, Any]:
        """What constraints may name."""
        names = ("name", "vendor", "capability", "shared_memory", "sms", "memory_gb")
        return {f"hardware.{name}": getattr(self, name) for name in names}

    def floor_us(self, flops: float | None, moved_bytes: float | None) -> float | None:
        """The least time that this much work can take here."""
        if flops is None or moved_bytes is None or not self.tflops or not self.bandwidth_tb_s:
            return None
        return max(flops / self.tflops, moved_bytes / self.bandwidth_tb_s) / 1e6


@dataclass(frozen=True)
class Kernel:
    name: str
    source: str
    """The absolute path of a Python file, or the name of a module."""
    settings: Point = field(default_factory=Point)
    target: str | None = None
    """A Triton kernel that `run` launches without passing a config, as `module:name`."""
    draws: int = 1
    engine: str | None = None
    """The engine whose own kernel it is."""
    given: Point = field(default_factory=Point)
    """What kexp worked out for it. Its functions may ask for these, as for settings, but no report shows them."""
    file_hashes: Point = field(default_factory=Point)
    """Of the files that its settings name."""


@dataclass(frozen=True)
class Search:
    strategy: str = "guided"
    configs: tuple[Config, ...] = ()
    """What `strategy=list` tries."""
    max_configs: int | None = None
    max_seconds: float | None = None
    between_keys: bool = False


@dataclass(frozen=True)
class Method:
    """How a config is compiled, checked and timed."""

    cold_cache: bool = True
    rtol: float | None = None
    atol: float | None = None
    compile_s: float = 120.0
    run_s: float = 30.0
    compile_workers: int | None = None
    warmup_rounds: int = 0
    rounds: int | None = None
    """Of the finals. By default, as many as the kernel's speed allows."""
    repeats: int = 1
    """Launches that each of those rounds takes the mean of."""
    takes_mean: bool = False
    """Over the rounds, in the median's place."""
    start_s: float = 600.0

    @property
    def sampling(self) -> str:
        """What differs from the default, in words."""
        counts = {
            "warm-up rounds": self.warmup_rounds,
            "rounds": self.rounds,
            "repeats": self.repeats > 1 and self.repeats,
        }
        return "".join(f", {count} {what}" for what, count in counts.items() if count) + ", mean" * self.takes_mean

    @property
    def timeout_reasons(self) -> tuple[str, ...]:
        """What a trial says when it passes each limit."""
        limits_s = {"compiling": self.compile_s, "running": self.run_s, "starting": self.start_s}
        return tuple(f"{stage} took longer than {limit_s:g} s" for stage, limit_s in limits_s.items())


@dataclass(frozen=True)
class Experiment:
    hardware: Hardware
    kernel: Kernel | None
    """A server and a replay go without."""
    space: Space
    cases: tuple[Case, ...]
    model: str | None = None
    sharding: Point = field(default_factory=Point)
    shapes: Point = field(default_factory=Point)
    labels: Point = field(default_factory=Point)
    """For the provenance alone: the engine, the profile, the file that it came from, and the like."""
    search: Search = Search()
    method: Method = Method()
    seed: int = 0
    lookup: Mapping[str, str] = field(default_factory=dict)
    """The table's rule for each axis that is not looked up by nearest."""
    serving: Serving | None = None

    @property
    def values(self) -> dict[str, Any]:
        """What goes by name to the kernel's functions, besides the case."""
        settings = self.kernel.settings if self.kernel else {}
        return {**self.shapes, **{name: value for name, value in settings.items() if name not in self.shapes}}

    @property
    def context(self) -> dict[str, Any]:
        """What constraints may name, besides the case and the knobs."""
        return {**self.hardware.figures(), **self.values}
