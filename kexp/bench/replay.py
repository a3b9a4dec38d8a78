"""The replay bench: it answers from a recording, so that any strategy can be run and judged with no GPU."""

import csv
import hashlib
import io
import json
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from kexp.core.errors import InputError
from kexp.core.fields import unquote, whole
from kexp.core.files import read_text
from kexp.core.point import Case, Config, Point, freeze, is_number, spell
from kexp.core.roles import CaseFacts
from kexp.core.space import Space
from kexp.core.trial import Phase, Status, Timer, Trial

WINDOW = 18  # configs under way at once, as on a host with 16 cores
WORDS = {"true": True, "false": False, "none": None, "null": None}


class Recording:
    """A CSV with the columns `case.NAME`, `config.NAME`, `status`, `time_us` and `incumbent`."""

    def __init__(self, path: Path) -> None:
        self.trials: dict[Case, dict[Config, Trial]] = {}
        self.incumbents: dict[Case, Config] = {}
        self.timer = Timer.REPLAY
        self._parse(path, text := read_text(path))
        if not self.trials:
            raise InputError(f"{path} has no trials")
        self.digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        self.cases = tuple(self.trials)
        self.space = Space.listing(config for trials in self.trials.values() for config in trials)

    def _parse(self, path: Path, text: str) -> None:
        lines = text.split("\n")
        top = next((number for number, line in enumerate(lines) if "time_us" in line.lower()), 0)
        delimiter = max(",;\t", key=lines[top].count)  # a spreadsheet saves whichever its locale prefers
        reader = csv.reader(io.StringIO("\n".join(lines[top:])), delimiter=delimiter, skipinitialspace=True)
        try:
            header = _header(next(reader, []))
            for cells in reader:
                if "".join(cells).strip():
                    if "".join(cells[len(header) :]).strip() or len(cells) < len(header):
                        raise ValueError(f"it has {len(cells)} cells, and the header has {len(header)}")
                    self._add(dict(zip(header, map(str.strip, cells), strict=False)), delimiter)
        except (ValueError, csv.Error) as error:
            raise InputError(f"{path}, line {top + max(reader.line_num, 1)}: {error}") from None

    def _add(self, row: Mapping[str, str], delimiter: str) -> None:
        case, config = _columns(row, "case."), _columns(row, "config.")
        if row["status"].lower() not in list(Status):
            raise ValueError(f"the status must be one of {', '.join(Status)}; got '{row['status']}'")
        status = Status(row["status"].lower())
        trial = Trial(case, config, status, _time(row["time_us"], delimiter) if status is Status.OK else None)
        if self.trials.setdefault(case, {}).setdefault(config, trial) != trial:
            raise ValueError(f"{spell(config)} at {spell(case)} is recorded twice, with different results")
        if _cell(row.get("incumbent", "")) in (1, "yes"):
            self.incumbents[case] = config
        if row.get("timer") == Timer.INTERPRETER:
            self.timer = Timer.INTERPRETER


def _header(cells: list[str]) -> list[str]:
    header = []
    for cell in cells:
        kind, dot, name = cell.strip().partition(".")
        header.append(kind.lower() + dot + name)
    if missing := [name for name in ("status", "time_us") if name not in header]:
        raise ValueError(f"a recording needs the column {' and '.join(missing)}")
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise ValueError(f"the column {repeated[0]} appears twice")
    return header


def _columns(row: Mapping[str, str], prefix: str) -> Point:
    """An empty cell is a knob that this config does not have."""
    return Point({name[len(prefix) :]: _cell(text) for name, text in row.items() if text and name.startswith(prefix)})


@cache
def _cell(text: str) -> Any:
    if text.startswith("["):
        return freeze(json.loads(text))
    if text.startswith("'"):  # how a spreadsheet is told that a cell is text
        return text[1:]
    return WORDS.get(text.lower(), whole(text))


def _time(text: str, delimiter: str) -> float:
    value = unquote(text if delimiter == "," else text.replace(",", "."))
    if not is_number(value) or not 0 < value < math.inf:
        raise ValueError(f"time_us must be a number above 0 where the status is ok; got '{text}'")
    return float(value)


class ReplayBench:
    capacity = WINDOW

    def __init__(self, recording: Recording, device_name: str | None) -> None:
        self._recording = recording
        self._under_way: deque[list[Trial]] = deque()
        self.timer = recording.timer
        self.own_space = recording.space
        self.provenance = {"device": device_name, "timing": "replay", "recording_hash": recording.digest}

    def survey(self, case: Case) -> CaseFacts:
        return CaseFacts(self._recording.incumbents.get(case), allowed=tuple(self._recording.trials[case]))

    def submit(self, config: Config, cases: Sequence[Case]) -> None:
        self._under_way.append([self._recording.trials[case][config] for case in cases])

    def collect(self, timeout_s: float | None) -> list[Trial]:
        return self._under_way.popleft()

    def cancel(self) -> None:
        self._under_way.clear()

    def race(self, case: Case, configs: Sequence[Config], rounds: int, phase: Phase) -> list[Trial]:
        trials = [self._recording.trials[case][config] for config in configs]
        return [replace(trial, samples_us=(trial.time,) * rounds) for trial in trials]
