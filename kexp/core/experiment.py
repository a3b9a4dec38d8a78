"""An experiment: one composed and validated YAML, as plain frozen data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from kexp.core.point import Case, Config, Point
from kexp.core.serving import Serving
from kexp.core.space import DerivedSpace, Space
from kexp.core.trial import TimeLimit

FILE_SUFFIX = "_file"  # a kernel setting whose name ends in this is a path


@dataclass(frozen=True)
class Hardware:
    name: str
    device_name: str | None = None
    pci_id: str | None = None
    vendor: str = "nvidia"
    capability: int | None = None
    """The compute capability, with major and minor together: 90 for Hopper."""
    shared_memory: int | None = None
    """The bytes of shared memory that one block may use."""
    sms: int | None = None
    memory_gb: float | None = None
    bandwidth_tb_s: float | None = None
    tflops: float | None = None
    """The rate of dense 16-bit matrix products."""
    slurm: Point = field(default_factory=Point)
    """The settings with which Hydra's Slurm launcher asks for this GPU."""
    uuid: str | None = None
    """The GPU of this machine that was chosen, or None before that."""

    @property
    def is_interpreter(self) -> bool:
        return self.name == "cpu"

    def figures(self) -> dict[str, Any]:
        """Returns the figures that constraints may name."""
        names = ("name", "vendor", "capability", "shared_memory", "sms", "memory_gb")
        return {f"hardware.{name}": getattr(self, name) for name in names}

    def roofline_us(self, flops: float | None, moved_bytes: float | None) -> float | None:
        """Returns the roofline: the least time that this much work can take on this GPU."""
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
    family: str | None = None
    """The family of tables that the engine loads for it."""
    wants_follow_up: bool = False
    """Whether to run the family's follow-up job too, where the engine reads that job's table."""
    given: Point = field(default_factory=Point)
    """Values that kexp worked out. The kernel's functions ask for them as for settings, and no report shows them."""
    file_hashes: Point = field(default_factory=Point)
    """The hash of each file that a setting names."""
    is_capture: bool = False
    """Whether its file replays a program's launches, and so serves any target."""
    baseline_name: str | None = None

    @property
    def folder(self) -> Path:
        """The folder of the kernel's file, or the working directory if the kernel is a module."""
        return Path(self.source).parent if self.source.endswith(".py") else Path.cwd()


StageEnd = Literal["own configs", "seeds"]


@dataclass(frozen=True)
class Search:
    strategy: str = "guided"
    configs: tuple[Config, ...] = ()
    """The configs that `strategy=list` tries."""
    max_configs: int | None = None
    max_seconds: float | None = None
    between_keys: bool = False
    source: str | None = None
    """The Python file or module of a strategy that is not shipped."""
    settings: Point = field(default_factory=Point)
    """The keyword arguments of that strategy."""
    ends_after: StageEnd | None = None
    """How far one stage of a captured kernel's search goes. The next stage resumes from there."""

    @property
    def is_guided(self) -> bool:
        return self.strategy == "guided" and not self.source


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
    """The rounds of the finals. By default there are as many as the kernel's speed allows."""
    repeats: int = 1
    """The launches in each of those rounds, whose mean is the round's time."""
    takes_mean: bool = False
    """Whether a time is the mean of the rounds, and not their median."""
    start_s: float = 600.0
    compare: str | None = None
    """The name of the kernel file's own function that judges a result."""
    stress: str | None = None
    """The name of the kernel file's function that builds harsher inputs, on which winners are checked too."""
    max_rounds: int = 16
    """The most rounds that a server's finals grow to."""
    max_starts: int = 4
    """The most starts of today's server by which to measure how its starts differ."""
    clear_gain: float = 1.5
    """A server's gain that is proved past this ratio needs no second start."""
    derived_compile_s: float = 10.0
    """The limit on compiling a config of a derived space, which nobody is waiting for."""

    @property
    def sampling(self) -> str:
        """How the sampling differs from the default, in words."""
        counts = {
            "warm-up rounds": self.warmup_rounds,
            "rounds": self.rounds,
            "repeats": self.repeats > 1 and self.repeats,
        }
        text = "".join(f", {count} {what}" for what, count in counts.items() if count)
        return f"{text}, mean" if self.takes_mean else text

    @property
    def time_limits(self) -> tuple[TimeLimit, TimeLimit, TimeLimit]:
        """The limits on compiling, on running and on starting a server."""
        return (
            TimeLimit("compiling", self.compile_s),
            TimeLimit("running", self.run_s),
            TimeLimit("starting", self.start_s),
        )


@dataclass(frozen=True)
class Experiment:
    hardware: Hardware
    kernel: Kernel | None
    """A serving sweep has no kernel, and a replay needs none."""
    space: Space
    cases: tuple[Case, ...]
    model: str | None = None
    sharding: Point = field(default_factory=Point)
    shapes: Point = field(default_factory=Point)
    labels: Point = field(default_factory=Point)
    """Facts that go only into the provenance: the engine, the profile, the file that it came from, and the like."""
    search: Search = Search()
    method: Method = Method()
    seed: int = 0
    lookup: Mapping[str, str] = field(default_factory=dict)
    """The table's rule for each axis that is not looked up by nearest."""
    serving: Serving | None = None
    derived_space: DerivedSpace | None = None
    """What is searched beside a captured kernel's own configs, if the user has given it no space."""

    @property
    def values(self) -> dict[str, Any]:
        """The values that the kernel's functions may ask for by name, besides the case."""
        settings = self.kernel.settings if self.kernel else {}
        return {**self.shapes, **{name: value for name, value in settings.items() if name not in self.shapes}}

    @property
    def context(self) -> dict[str, Any]:
        """The values that constraints may name, besides the case and the knobs."""
        return {**self.hardware.figures(), **self.values}
