"""The replay bench: it answers from a recording, so that any strategy can be run and judged with no GPU."""

import csv
import hashlib
import io
import json
import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

from kexp.core.errors import InputError, near_miss
from kexp.core.fields import parse_number
from kexp.core.files import read_text
from kexp.core.point import Case, Config, Point, format_pairs, freeze
from kexp.core.protocols import CaseFacts, Description
from kexp.core.space import Space
from kexp.core.trial import Phase, Status, Timer, Trial

WINDOW = 18  # configs under way at once, as on a host with 16 cores
THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")
WORDS = {"true": True, "false": False, "none": None, "null": None}

TimeOrFailure: TypeAlias = float | Status  # the time, or how it failed


class Recording:
    """A CSV with the columns `case.NAME`, `config.NAME`, `status`, `time_us` and `incumbent`."""

    def __init__(self, path: Path) -> None:
        self.outcomes: dict[Case, dict[Config, TimeOrFailure]] = defaultdict(dict)
        self.incumbents: dict[Case, Config] = {}
        self.timer = Timer.REPLAY
        self._parse(path, text := read_text(path))
        if not self.outcomes:
            raise InputError(f"{path} has no trials")
        self.digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        self.cases = tuple(self.outcomes)
        self.space = Space.listing(chain.from_iterable(self.outcomes.values()))

    def trial(self, case: Case, config: Config) -> Trial:
        outcome = self.outcomes[case][config]
        return Trial(case, config, outcome) if isinstance(outcome, Status) else Trial(case, config, Status.OK, outcome)

    @property
    def trials(self) -> list[Trial]:
        return [self.trial(case, config) for case, configs in self.outcomes.items() for config in configs]

    def _parse(self, path: Path, text: str) -> None:
        lines = text.split("\n")
        top = next((number for number, line in enumerate(lines) if "time_us" in line.lower()), 0)
        delimiter = max(",;\t", key=lines[top].count)  # a spreadsheet saves whichever its locale prefers
        reader = csv.reader(io.StringIO("\n".join(lines[top:])), delimiter=delimiter, skipinitialspace=True)
        try:
            layout = _CsvColumns(_header(next(reader, [])), delimiter)
            for cells in reader:
                if "".join(cells).strip():
                    self._add(layout, cells)
            layout.check_dots()
        except (ValueError, csv.Error) as error:
            raise InputError(f"{path}, line {top + max(reader.line_num, 1)}: {error}") from None

    def _add(self, layout: "_CsvColumns", cells: list[str]) -> None:
        layout.check_width(cells)
        case, config, outcome = layout.case(cells), layout.config(cells), layout.outcome(cells)
        if self.outcomes[case].setdefault(config, outcome) != outcome:
            raise ValueError(
                f"{format_pairs(config)} at {format_pairs(case)} is recorded twice, with different results"
            )
        if _cell(layout.text(cells, "incumbent")) in (1, "yes"):
            self.incumbents[case] = config
        if layout.text(cells, "timer") == "interpreter":
            self.timer = Timer.INTERPRETER


class _CsvColumns:
    """Which column holds what. Each case and config recurs many times, and is parsed once."""

    def __init__(self, header: list[str], delimiter: str) -> None:
        self._width, self._delimiter = len(header), delimiter
        self._places = {name: place for place, name in enumerate(header)}
        self._times: list[str] = []
        self.case, self.config = (_point_reader(header, prefix) for prefix in ("case.", "config."))

    def check_width(self, cells: list[str]) -> None:
        if len(cells) != self._width and (len(cells) < self._width or "".join(cells[self._width :]).strip()):
            raise ValueError(f"it has {len(cells)} cells, and the header has {self._width}")

    def text(self, cells: list[str], name: str) -> str:
        return cells[self._places[name]].strip() if name in self._places else ""

    def outcome(self, cells: list[str]) -> TimeOrFailure:
        time = self.text(cells, "time_us")
        if self._delimiter != ",":
            self._times.append(time)
        return _failure(self.text(cells, "status")) or _time(time, self._delimiter)

    def check_dots(self) -> None:
        """Where a comma is the decimal mark, 1.424 may well be 1424."""
        dotted = [time for time in self._times if "." in time]
        if dotted and all(map(THOUSANDS.fullmatch, dotted)) and len(dotted) < len(list(filter(None, self._times))):
            raise ValueError(f"the dot in the time {dotted[0]} may mark thousands. Save the times without it.")


def _header(cells: list[str]) -> list[str]:
    header = []
    for cell in cells:
        kind, dot, name = cell.strip().partition(".")
        header.append(kind.lower() + dot + name)
    if missing := [name for name in ("status", "time_us") if name not in header]:
        raise ValueError(f"a recording needs the column {' and '.join(missing)}")
    for kind, name in ((name.partition(".")[0], name) for name in header if "." in name):
        if kind not in ("case", "config") and (meant := near_miss(kind, ("case", "config"))):
            raise ValueError(f"the column {name} is unknown. Did you mean {meant}{name[len(kind) :]}?")
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise ValueError(f"the column {repeated[0]} appears twice")
    return header


def _point_reader(header: list[str], prefix: str) -> Callable[[list[str]], Point]:
    places = {name.removeprefix(prefix): place for place, name in enumerate(header) if name.startswith(prefix)}

    @cache
    def parse(*texts: str) -> Point:
        """An empty cell is a knob that this config does not have."""
        return Point({name: _cell(text.strip()) for name, text in zip(places, texts, strict=True) if text.strip()})

    return lambda cells: parse(*map(cells.__getitem__, places.values()))


@cache
def _failure(status: str) -> Status | None:
    if status.lower() not in list(Status):
        raise ValueError(f"the status must be one of {', '.join(Status)}; got '{status}'")
    return None if status.lower() == Status.OK else Status(status.lower())


@cache
def _cell(text: str) -> Any:
    if text.startswith("["):
        return freeze(json.loads(text))
    if text.startswith("'"):  # how a spreadsheet is told that a cell is text
        return text[1:]
    return WORDS.get(text.lower(), parse_number(text))


def _time(text: str, delimiter: str) -> float:
    try:
        value = float(text if delimiter == "," else text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ValueError(f"time_us must be a number above 0 where the status is ok; got '{text}'")
    return value


class ReplayBench:
    capacity = WINDOW

    def __init__(self, recording: Recording, device_name: str | None) -> None:
        self._recording = recording
        self._under_way: deque[list[Trial]] = deque()
        self.timer = recording.timer
        provenance = {"device": device_name, "timing": "replay", "recording_hash": recording.digest}
        self.description = Description(provenance, recording.space)

    def survey(self, case: Case) -> CaseFacts:
        return CaseFacts(self._recording.incumbents.get(case), allowed=tuple(self._recording.outcomes[case]))

    def submit(self, config: Config, cases: Sequence[Case]) -> None:
        self._under_way.append([self._recording.trial(case, config) for case in cases])

    def collect(self, timeout_s: float | None) -> list[Trial]:
        return self._under_way.popleft()

    def cancel(self) -> None:
        self._under_way.clear()

    def race(self, case: Case, configs: Sequence[Config], rounds: int, phase: Phase) -> list[Trial]:
        trials = [self._recording.trial(case, config) for config in configs]
        return [replace(trial, samples_us=(trial.time,) * rounds) for trial in trials]
