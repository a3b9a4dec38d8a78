"""Replays a recording, so that any strategy can be run and judged with no GPU.

A recording is a CSV of trials, as kexp writes it or as a spreadsheet saves it; or one of Kernel Tuner's JSON files.
"""

import csv
import hashlib
import io
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from statistics import median
from typing import TypeAlias

from kexp.bench.kernel_tuner import is_json, parse_results
from kexp.core.cells import ABSENT, THOUSANDS, misread_cell, parse_cell, unexplained_gap
from kexp.core.errors import InputError, near_miss
from kexp.core.files import read_text
from kexp.core.point import Case, Config, Point, format_pairs
from kexp.core.protocols import CaseFacts, Description
from kexp.core.space import Space
from kexp.core.trial import Phase, Status, Timer, Trial

NOT_RUN = "not run"  # the status of a suite's row that has no trial
SUITE_AXES = ("source", "parameters", "sample")
CAPACITY = 18  # configs in flight at once, as on a host with 16 cores


TimeOrFailure: TypeAlias = float | Status
Row: TypeAlias = tuple[int, list[str]]  # its line, and its cells


class Recording:
    """A CSV with the columns `case.NAME`, `config.NAME`, `status`, `time_us` and `incumbent`; or any results.csv."""

    def __init__(self, path: Path) -> None:
        self.outcomes: dict[Case, dict[Config, TimeOrFailure]] = defaultdict(dict)
        self.incumbents: dict[Case, Config] = {}
        self.timer = Timer.REPLAY
        self._path, self._line = path, 1
        self._rounds: dict[tuple[Case, Config], list[float]] = defaultdict(list)
        self.device_name: str | None = None
        if is_json(text := read_text(path)):
            case, self.device_name, outcomes = parse_results(text, path)
            self.outcomes[case] = outcomes
        else:
            with self._naming_the_line():
                self._parse(text)
        if not any(self.outcomes.values()):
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

    @contextmanager
    def _naming_the_line(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (ValueError, csv.Error) as error:
            raise InputError(f"{self._path}, line {self._line}: {error}") from None

    def _parse(self, text: str) -> None:
        lines = text.split("\n")
        top = next((number for number, line in enumerate(lines) if "time_us" in line.lower()), 0)
        self._delimiter = max(",;\t", key=lines[top].count)  # a spreadsheet saves whichever its locale prefers
        reader = csv.reader(io.StringIO("\n".join(lines[top:])), delimiter=self._delimiter, skipinitialspace=True)
        self._line = top + 1
        header, rows = _header(next(reader, [])), list[Row]()
        for cells in reader:
            self._line = top + reader.line_num
            if "".join(cells).strip():
                if len(cells) != len(header) and (len(cells) < len(header) or "".join(cells[len(header) :]).strip()):
                    raise ValueError(f"it has {len(cells)} cells, and the header has {len(header)}")
                rows.append((self._line, cells))
        self._places = {name: place for place, name in enumerate(header)}
        self._add_rows([row for row in rows if self._text(row[1], "status") != NOT_RUN])

    def _add_rows(self, rows: list[Row]) -> None:
        is_sweep = len({self._text(cells, "run") for _, cells in rows}) > 1  # its jobs differ in their axes and knobs
        axes, knobs = self._columns("case."), self._columns("config.")
        if not axes and not knobs and "config" in self._places:  # a suite's results.csv of 0.1.0
            axes = {name: self._places[name] for name in SUITE_AXES if name in self._places}
        elif is_sweep:
            axes = {"run": self._places["run"], **axes}
        may_lack_axes = is_sweep or "source" in axes
        cases, configs = (self._points(rows, columns, not may_lack_axes) for columns in (axes, knobs))
        for (self._line, cells), case, config in zip(rows, cases, configs, strict=True):
            if len(case) < len(axes) and not may_lack_axes:
                raise ValueError(f"case.{next(axis for axis in axes if axis not in case)} is empty")
            self._add(Point({axis: case.get(axis) for axis in axes}) if len(case) < len(axes) else case, config, cells)
        is_marked = any(cells[place].strip() == ABSENT for _, cells in rows for place in knobs.values())
        if not is_sweep and not is_marked and (gap := unexplained_gap(configs)):
            self._line = rows[configs.index(gap[0])][0]
            raise ValueError(f"config.{gap[1]} is empty. If this config has no such knob, write {ABSENT} there.")
        self._check_times(rows)

    def _add(self, case: Case, config: Config, cells: list[str]) -> None:
        outcome = _failure(self._text(cells, "status")) or _time(self._text(cells, "time_us"), self._delimiter)
        if self._text(cells, "sample") and "sample" not in case and isinstance(outcome, float):
            self._rounds[case, config].append(outcome)  # timing.average=none gives a winner a row for each round
            self.outcomes[case][config] = median(self._rounds[case, config])
        elif self.outcomes[case].setdefault(config, outcome) != outcome:
            raise ValueError(
                f"{format_pairs(config)} at {format_pairs(case)} is recorded twice, with different results"
            )
        if parse_cell(self._text(cells, "incumbent")) in (1, "yes"):
            self.incumbents[case] = config
        if self._text(cells, "timer") == "interpreter":
            self.timer = Timer.INTERPRETER

    def _points(self, rows: list[Row], columns: dict[str, int], is_checked: bool) -> list[Point]:
        """Returns each row's point. A point recurs many times, and is parsed once."""
        texts = [tuple(cells[place] for place in columns.values()) for _, cells in rows]
        lines = dict(zip(reversed(texts), (line for line, _ in reversed(rows)), strict=True))
        for number, name in enumerate(columns if is_checked else ()):
            column = {own[number].strip(): line for own, line in lines.items()}
            if misread := misread_cell(column, self._delimiter):
                self._line = column[misread[0]]
                raise ValueError(f"{name} is '{misread[0]}', {misread[1]}")
        points = {}
        for own, self._line in lines.items():
            present = (
                (name, text) for name, text in zip(columns, own, strict=True) if text.strip() not in ("", ABSENT)
            )
            points[own] = Point({name: parse_cell(text, self._delimiter) for name, text in present})
        return list(map(points.__getitem__, texts))

    def _check_times(self, rows: list[Row]) -> None:
        """Refuses times such as 1.424 where a comma is the decimal mark, since that may well be 1424."""
        times = {self._text(cells, "time_us"): line for line, cells in rows if self._delimiter != ","}
        dotted = [time for time in times if "." in time]
        if dotted and all(map(THOUSANDS.fullmatch, dotted)) and len(dotted) < len(list(filter(None, times))):
            self._line = times[dotted[0]]
            raise ValueError(f"the dot in the time {dotted[0]} may mark thousands. Save the times without it.")

    def _columns(self, prefix: str) -> dict[str, int]:
        return {name.removeprefix(prefix): place for name, place in self._places.items() if name.startswith(prefix)}

    def _text(self, cells: list[str], name: str) -> str:
        return cells[self._places[name]].strip() if name in self._places else ""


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


@cache
def _failure(status: str) -> Status | None:
    if status.lower() not in list(Status):
        raise ValueError(f"the status must be one of {', '.join(Status)}; got '{status}'")
    return None if status.lower() == Status.OK else Status(status.lower())


def _time(text: str, delimiter: str) -> float:
    try:
        value = float(text if delimiter == "," else text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ValueError(f"time_us must be a number above 0 where the status is ok; got '{text}'")
    return value


class ReplayBench:
    """Answers each trial from a recording."""

    capacity = CAPACITY

    def __init__(self, recording: Recording, device_name: str | None) -> None:
        self._recording = recording
        self._in_flight: deque[list[Trial]] = deque()
        self.timer = recording.timer
        provenance = {
            "device": device_name or recording.device_name,
            "timing": "replay",
            "recording_hash": recording.digest,
        }
        self.description = Description(provenance, recording.space)

    def survey(self, case: Case) -> CaseFacts:
        return CaseFacts(self._recording.incumbents.get(case), allowed=tuple(self._recording.outcomes[case]))

    def submit(self, config: Config, cases: Sequence[Case]) -> None:
        self._in_flight.append([self._recording.trial(case, config) for case in cases])

    def collect(self, timeout_s: float | None) -> list[Trial]:
        return self._in_flight.popleft()

    def cancel(self) -> None:
        self._in_flight.clear()

    def prepare(self, case: Case, configs: Sequence[Config]) -> None:
        """A replay compiles nothing."""

    def race(self, case: Case, configs: Sequence[Config], rounds: int, phase: Phase) -> list[Trial]:
        trials = [self._recording.trial(case, config) for config in configs]
        return [replace(trial, samples_us=(trial.time,) * rounds) for trial in trials]

    def confirm(self, case: Case, config: Config) -> None:
        """A recording has no further check for a winner."""
