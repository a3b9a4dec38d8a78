"""What `kexp tune` was asked for, where its command starts no server."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from kexp.config.job import refuse_unknown_keys
from kexp.config.overrides import as_values
from kexp.config.request import Overrides
from kexp.core import events
from kexp.core.errors import InputError
from kexp.core.fields import Fields
from kexp.core.layout import DEFAULT_FOLDER
from kexp.engines.command_line import CommandLine
from kexp.engines.servers import read_command

STEPS, STARTS, START_S = 32, 4, 600
FOR_THE_STARTS = ("out", "fresh", "budget.seconds", "timing.max_rounds", "timing.max_starts", "timeout.start_s")
FOR_SERVERS = ("engine", "workload", "objective", "model", "cases", "experiment", "dry_run")


@dataclass(frozen=True)
class ProgramRequest:
    words: tuple[str, ...]
    """The program's command, with any `NAME=value` before it."""
    overrides: Overrides
    to: Path
    config_dir: Path | None
    command: str
    """All of `kexp tune`, as it was typed."""
    remote_listener: events.Listener

    def __post_init__(self) -> None:
        """Refuses what it can now, since a start of the program may take minutes."""
        for override in self.overrides.within(*FOR_SERVERS).given:
            self.refuse(override.key)
        refuse_unknown_keys(self.overrides)
        _ = self.steps, self.max_starts, self.start_s, self.budget_s, self.seed
        if self.to.exists() and not self.to.is_dir():
            raise InputError(f"--to {self.to} is a file. Give it a folder.")
        if self.folder.resolve().is_relative_to(self.to.resolve()):
            raise InputError(
                f"`kexp pin` reads all of --to {self.to}, and the runs go to {self.folder}. Choose another."
            )

    def refuse(self, setting: str) -> NoReturn:
        raise InputError(
            f"{setting} is for a server's command, and '{self.line.launcher[0]}' starts no server that kexp knows. "
            "Those are `vllm serve`, `sglang serve`, `python -m sglang.launch_server` and `llama-server`."
        )

    @property
    def line(self) -> CommandLine:
        return read_command(self.words)

    @property
    def is_tracked(self) -> bool:
        return not self.overrides.is_set_to("tracking.enabled", False)

    @property
    def folder(self) -> Path:
        """Where its capture, its runs and its logs go. Other arguments give other launches, and so another folder."""
        if out := self.overrides.value("out"):
            return Path(out).expanduser()
        script = next((word for word in self.line.argv if word.endswith((".py", ".sh"))), self.line.argv[0])
        digest = hashlib.sha256(str(self.line).encode(errors="replace")).hexdigest()[:6]
        return DEFAULT_FOLDER / re.sub(r"[^\w.-]", "_", f"tune-{Path(script).stem}-{digest}")

    @property
    def steps(self) -> int:
        """How many steps of each start are timed, at most."""
        return self._own.section("timing").integer("max_rounds") or STEPS

    @property
    def max_starts(self) -> int:
        return self._own.section("timing").integer("max_starts") or STARTS

    @property
    def start_s(self) -> float:
        return self._own.section("timeout").number("start_s") or START_S

    @property
    def budget_s(self) -> float | None:
        return self._own.section("budget").number("seconds")

    @property
    def seed(self) -> int:
        return self._own.integer("seed", least=0) or 0

    @cached_property
    def _own(self) -> Fields:
        return Fields(as_values(self.overrides.within("seed", *FOR_THE_STARTS)), "")
