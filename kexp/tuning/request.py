"""What `kexp tune` was asked for: a server's command, and the model that the command serves."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

from kexp.bench.serving.command import lacks_weights
from kexp.config.blocks.serving import WORKLOAD_KEYS, parse_objective
from kexp.config.groups import ConfigGroups, is_name, overlaid
from kexp.config.job import refuse_unknown_keys
from kexp.config.overrides import as_values
from kexp.config.request import Override, Overrides
from kexp.core import events, secrets
from kexp.core.errors import InputError, near_miss
from kexp.core.experiment import Hardware
from kexp.core.fields import Fields
from kexp.core.layout import DEFAULT_FOLDER
from kexp.core.point import is_number
from kexp.core.serving import LOADS
from kexp.engines import servers
from kexp.engines.command_line import CommandLine
from kexp.engines.moe.release import release_for
from kexp.engines.plan import Lora, ServedModel, TableRequirement, table_requirements
from kexp.engines.registry import DEFAULT_ENGINE, ENGINES, engine_module
from kexp.engines.servers import ServerSettings
from kexp.models.hub import ADAPTER_CONFIG, CONFIG, MISTRAL_CONFIG, is_adapter, read_adapter
from kexp.models.model import Model
from kexp.tuning.script import Edit, edited
from kexp.tuning.served import model_keys, served_config, served_layers

ASSUMED_GPU = "h100"
BUDGET_S = 1200
STREAMS, SAMPLES, LENGTHS = 16, 64, {"input_len": 512, "output_len": 64}  # the default load
WAVES = 4  # a round has at least so many requests for each stream, or its first and last would be most of it
# These keys would give one job another deployment than the plan's.
FLAGS = {
    "model": "MODEL",
    "model.config": "MODEL",
    "engine": "--engine",
    "engine.name": "--engine",
    "engine.command": "-- COMMAND",
    "model.tp": "--tp",
    "model.ep": "--expert-parallel",
    "model.expert_parallel": "--expert-parallel",
    "hardware": "--hardware",
    "kernel.package": "--package",
    "kernel.rank": "--lora-rank",
    "kernel.max_loras": "--max-loras",
    **dict.fromkeys(("kernel", "experiment"), "`kexp run`"),
}
# Blocks and keys. The tuning gets all the others.
FOR_THE_RACE: tuple[str, ...] = ("engine", "workload", "objective", "timeout.start_s", "timing.max_rounds")
FOR_THE_RACE += ("cases.concurrency", "cases.rate", "cases.speed", "timing.max_starts", "timing.clear_gain")
FOR_THE_RACE += ("check.prompts", "check.seconds", "check.max_len", "check.task")
FOR_BOTH = ("tracking", "seed", "dry_run")
# A server's variables that say which GPUs it has, where its model comes from, and which tables it reads today.
SHARED_VARIABLES = re.compile(r"\w+_VISIBLE_DEVICES|HF_\w+|\w+_CONFIG_(FOLDER|DIR)")


@dataclass(frozen=True)
class ShortForm:
    """`kexp tune MODEL`: a server that is described by a few flags of kexp's own."""

    model: str
    engine: str | None = None
    tp: int | None = None
    expert_parallel: bool = False
    lora_rank: int | None = None
    max_loras: int | None = None

    def __post_init__(self) -> None:
        for flag, count in {"--tp": self.tp, "--lora-rank": self.lora_rank, "--max-loras": self.max_loras}.items():
            if count is not None and count < 1:
                raise InputError(f"{flag} must be at least 1; got {count}")

    @cached_property
    def source(self) -> str:
        """The model to serve, which for an adapter is its base."""
        if not is_adapter(self.model):
            return self.model
        if not (base := read_adapter(self.model).base):
            raise InputError(f"the adapter {self.model} names no base model. Give that model, with --lora-rank.")
        return base

    @cached_property
    def words(self) -> list[str]:
        engine, adapter = engine_module(self.engine or DEFAULT_ENGINE), self.model.removesuffix(ADAPTER_CONFIG) or "."
        own_rank = engine.slot_rank(read_adapter(self.model).rank) if self.source != self.model else None
        rank, count = self.lora_rank or own_rank, self.max_loras
        lora = Lora(rank or engine.DEFAULT_LORA[0], count or engine.DEFAULT_LORA[1]) if rank or count else None
        flags = engine.server_flags(self.tp or 1, self.expert_parallel, lora)
        return [
            *engine.LAUNCH,
            self._served_path,
            *flags,
            *(engine.adapter_flags(["adapter"], adapter) if own_rank else ()),
        ]

    @property
    def _served_path(self) -> str:
        """The model as a server takes it, which is never a config file."""
        path = Path(self.source).expanduser()
        if path.is_file():
            return str(path.parent) if path.name in (CONFIG, MISTRAL_CONFIG) else "MODEL"
        return "MODEL" if is_name(self.source) else self.source


@dataclass(frozen=True)
class TuneRequest:
    server: ShortForm | tuple[str, ...]
    """The server, or the words of its own command."""
    package: Path | None
    hardware: str
    to: Path
    overrides: Overrides
    only_plan: bool
    as_json: bool
    verifies: bool
    config_dir: Path | None
    command: str
    remote_listener: events.Listener
    lossy: bool = False
    edits: Sequence[Edit] = ()
    """Changes to the server's command, for which the tables are planned."""

    def __post_init__(self) -> None:
        for key in (override.key for override in self.overrides.given if override.key in FLAGS):
            is_the_servers = self.is_own_command and FLAGS[key] not in ("--hardware", "--package", "`kexp run`")
            advice = "Change the server's command" if is_the_servers else f"Use {FLAGS[key]}"
            raise InputError(f"kexp tune sets {key} itself, for all its jobs. {advice}.")
        refuse_unknown_keys(Overrides(tuple(one for one in self.overrides.given if one not in self.launcher_keys)))
        Fields(self.race_values, "").section("workload", WORKLOAD_KEYS)
        if "${" not in str(self.race_values.get("objective")):  # only the race resolves an interpolation
            parse_objective(Fields(self.race_values, ""))
        for override in self.tuning_overrides.within("cases").given:  # any other axis is a table's
            if load := near_miss(override.key.removeprefix("cases."), LOADS):
                raise InputError(f"unknown key '{override.key}'. Did you mean '{load}'?")
        if (self.only_plan or self.as_json) and self.verifies:
            raise InputError("--plan and --json run nothing, so there is nothing to --verify")

    @property
    def is_own_command(self) -> bool:
        return not isinstance(self.server, ShortForm)

    @property
    def is_dry_run(self) -> bool:
        return self.overrides.is_set_to("dry_run", True)

    @property
    def races(self) -> bool:
        return self.verifies or self.is_own_command

    @cached_property
    def groups(self) -> ConfigGroups:
        return ConfigGroups.with_config_dir(self.config_dir)

    @cached_property
    def line(self) -> CommandLine:
        """The command that starts today's server, with `engine.args` and `engine.env`."""
        words = self.server.words if isinstance(self.server, ShortForm) else self.server
        own = Fields(as_values(self.overrides.within("engine")), "").section("engine")
        if isinstance(own.get("args"), str) and " " in own.get("args"):
            raise own.refuse("args", "a list of words, since no shell splits it")
        variables = {name: _word(value) for name, value in own.section("env").values.items()}
        line = servers.read_command([*words, *map(_word, own.sequence("args"))], variables)
        return edited(line, self.edits)

    def with_edits(self, edits: Sequence[Edit]) -> "TuneRequest":
        """Returns the request for the changed command. It keeps this one's folder."""
        return replace(self, edits=edits, overrides=Overrides((*self.overrides.given, Override(f"out={self.folder}"))))

    @property
    def engine(self) -> str:
        return str(self.line.syntax.engine)

    @cached_property
    def settings(self) -> ServerSettings:
        settings = servers.read_settings(self.line)
        return replace(settings, model=self.server.source) if isinstance(self.server, ShortForm) else settings

    @contextmanager
    def environment(self) -> Iterator[None]:
        """Gives kexp and its jobs those of the command's variables that decide what there is to tune."""
        shared = {name: value for name, value in self.line.variables.items() if SHARED_VARIABLES.fullmatch(name)}
        with patch.dict(os.environ, secrets.reveal(shared)):
            yield

    @cached_property
    def requirements(self) -> list[TableRequirement]:
        return table_requirements(self.served)

    @property
    def tunable(self) -> list[TableRequirement]:
        return [one for one in self.requirements if one.experiment]

    @cached_property
    def served(self) -> ServedModel:
        settings, engine, triton = self.settings, self.engine, version("triton").partition("+")[0]
        if engine not in ENGINES:
            return ServedModel(engine, engine, triton, self._gpu, Model(Path(settings.model).stem, 0), None)
        changes = as_values(self.overrides.within("model")).get("model", {})
        model = self.groups.model(settings.model, **overlaid(self._model_keys, changes))
        model.shapes()  # it refuses a sharding that does not divide the model
        layers = served_layers(self.config, model, settings) if self.config else None
        if settings.lora and not (layers and layers.linears):
            raise InputError(f"LoRA needs the shapes of the linear layers. Give the config.json of {model.name}.")
        engine_module(engine).server_flags(1, False, settings.lora)  # it refuses the ranks that the server would
        source = self._source()
        release = release_for(engine, source)
        triton = (release.package and release.package.triton) or triton
        return ServedModel(
            engine, release.name, triton, self._gpu, model, layers, settings.lora, source, self.line, settings.tp
        )

    @cached_property
    def config(self) -> dict[str, Any] | None:
        """The model's config.json as it is served, or None for a GGUF file and a model that kexp knows by name."""
        return None if self.engine not in ENGINES or is_name(self.settings.model) else served_config(self.settings)

    @property
    def has_random_weights(self) -> bool:
        return lacks_weights(self.settings.model) or self.line.value("--load-format") == "dummy"

    @property
    def engine_version(self) -> str | None:
        return self.served.release.partition(" ")[2] or None

    @property
    def model_block(self) -> dict[str, Any]:
        source = self.settings.model
        if self.engine not in ENGINES:  # the server's own flags name its model
            return {}
        if not self.config:
            return {"name": source, **self._model_keys}
        path = Path(source).expanduser()
        return {"config": str(path.absolute()) if path.exists() else source, **self._model_keys}

    @property
    def folder(self) -> Path:
        """Where its experiments and their runs go."""
        if out := self.overrides.value("out"):
            return Path(out).expanduser()
        lora, model = self.served.lora, self.served.model
        parts = ["tune", model.name, self.engine, f"ep{model.ep}" if model.ep > 1 else f"tp{model.tp}"]
        parts += [f"lora{lora.rank}x{lora.adapters}"] if lora else []
        parts += [self.hardware] if self.hardware != "auto" else []
        return DEFAULT_FOLDER / re.sub(r"[^\w.-]", "_", "-".join(parts))

    @property
    def launcher_keys(self) -> tuple[Override, ...]:
        return tuple(one for one in self.overrides.given if one.key.startswith("hydra"))

    @property
    def tuning_overrides(self) -> Overrides:
        return self.overrides.without("out", *FOR_THE_RACE)

    @property
    def race_overrides(self) -> Overrides:
        """The race's experiment has `engine.args` in its command already."""
        return self.overrides.within(*FOR_THE_RACE, *FOR_BOTH).without("engine.args")

    @cached_property
    def race_values(self) -> dict[str, Any]:
        return as_values(self.race_overrides)

    @cached_property
    def load(self) -> dict[str, dict[str, Any]]:
        """The `workload:` and `cases:` that every server is measured on: the user's, and defaults for the rest."""
        given = Fields(self.race_values, "")
        workload, cases = given.section("workload"), given.section("cases", LOADS)
        most = max(filter(is_number, cases.sequence("concurrency")), default=0)
        defaults = {"samples": max(SAMPLES, WAVES * most), **({} if workload.get("file") else LENGTHS)}
        return {"workload": defaults | workload.values, "cases": cases.values or {"concurrency": [STREAMS]}}

    @property
    def streams(self) -> int:
        """The most requests that may be under way at once."""
        given = filter(is_number, Fields(self.load["cases"], "cases").sequence("concurrency"))
        return max(given, default=Fields(self.load["workload"], "workload").integer("samples") or 0)

    @property
    def budget_s(self) -> float:
        """The time for the whole of a server's own command."""
        return Fields(as_values(self.overrides.within("budget")), "").section("budget").number("seconds") or BUDGET_S

    @cached_property
    def _model_keys(self) -> dict[str, Any]:
        stated = self.groups.model_block(self.settings.model)
        return model_keys(stated, self.config, self.settings, self.engine, self._gpu)

    def _source(self) -> Path | None:
        """Returns the source of the engine that would run, or None for the one that is installed beside kexp."""
        if self.package:
            return self.package.expanduser().absolute()
        if venv := self.overrides.value("engine.venv"):
            return servers.installed_source(self.line.with_variables({"PATH": str(Path(venv, "bin").expanduser())}))
        return servers.installed_source(self.line) if self.is_own_command else None

    @cached_property
    def _gpu(self) -> Hardware:
        if gpu := self.groups.gpu(self.hardware):
            return gpu
        if (named := self.groups.named_hardware(self.hardware)).is_interpreter:
            return named
        if self.engine not in ENGINES:  # llama.cpp is at home on a CPU
            return self.groups.named_hardware("cpu")
        events.warning(f"there is no GPU here, so the plan is for --hardware {ASSUMED_GPU}")
        return self.groups.named_hardware(ASSUMED_GPU)


def _word(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
