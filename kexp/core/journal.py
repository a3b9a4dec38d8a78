"""The journal: an append-only file with one trial a line. Everything else in a run folder is derived from it."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from kexp.core.errors import InputError
from kexp.core.files import check_format
from kexp.core.point import Point, point
from kexp.core.trial import Gain, Phase, Status, TimeLimit, Timer, Trial, Verdict

FORMAT = 1
STATUSES, PHASES = {str(one): one for one in Status}, {str(one): one for one in Phase}  # five times as fast as a call


class Journal:
    """Holds every trial of a run, and writes each new one through before `append` returns."""

    def __init__(self, path: Path, timer: Timer) -> None:
        self.trials, whole_bytes = _read(path)
        self._timer = timer
        self._file = path.open("a+b", buffering=0)
        self._mend(whole_bytes)

    def append(self, trials: Iterable[Trial]) -> None:
        trials = list(trials)
        data = memoryview("".join(json.dumps(_encode(trial, self._timer)) + "\n" for trial in trials).encode())
        while data:
            data = data[self._file.write(data) :]
        self.trials += trials

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def _mend(self, whole_bytes: int) -> None:
        """Drop a torn last line, and end a whole one, so that the next trial starts a line."""
        self._file.truncate(whole_bytes)
        if whole_bytes and os.pread(self._file.fileno(), 1, whole_bytes - 1) != b"\n":
            self._file.write(b"\n")


def read_journal(path: Path) -> list[Trial]:
    return _read(path)[0]


def _read(path: Path) -> tuple[list[Trial], int]:
    """The trials, and the length of the file without its torn last line."""
    trials: list[Trial] = []
    whole_bytes = 0
    if not path.exists():
        return trials, whole_bytes
    known: dict[object, Point] = {}
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    record = json.loads(line)
                    check_format(record["format"], FORMAT, path)
                    trials.append(_decode(record, known))
            except InputError:
                raise
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                if file.read().strip():
                    advice = "Delete that line, or start anew with fresh=true."
                    raise InputError(f"{path}, line {number} is not a trial ({error!r}). {advice}") from None
                break
            whole_bytes += len(line)
    return trials, whole_bytes


def _encode(trial: Trial, timer: Timer) -> dict[str, Any]:
    record = {
        "case": trial.case,
        "config": trial.config,
        "status": trial.status,
        "time_us": trial.time_us,
        "error": trial.error,
        "phase": trial.phase,
        "samples_us": trial.samples_us or None,
        "baseline_us": trial.baseline_us,
        "verdict": trial.verdict and _encode_verdict(trial.verdict),
        "metrics": trial.metrics,
        "unmet": trial.unmet or None,
        "time_limit": trial.time_limit and trial.time_limit._asdict(),
        "timer": timer,
        "format": FORMAT,
    }
    return {key: value for key, value in record.items() if value is not None}


def _encode_verdict(verdict: Verdict) -> dict[str, Any]:
    gain = verdict.gain
    return {
        "rivals": verdict.rivals,
        "incumbent": verdict.incumbent,
        "incumbent_us": verdict.incumbent_us,
        "gain": gain and {"ratio": gain.ratio, "low": gain.low, "high": gain.high},
    }


def _decode(record: dict[str, Any], known: dict[object, Point]) -> Trial:
    verdict = record.get("verdict")
    return Trial(
        _shared(record["case"], known),
        _shared(record["config"], known),
        STATUSES[record["status"]],
        record.get("time_us"),
        record.get("error"),
        PHASES[record["phase"]],
        tuple(record.get("samples_us", ())),
        record.get("baseline_us"),
        verdict and _decode_verdict(verdict),
        point(record["metrics"]) if "metrics" in record else None,
        tuple(record.get("unmet", ())),
        _decode_time_limit(record) if record["status"] == Status.TIMEOUT else None,
    )


def _decode_time_limit(record: dict[str, Any]) -> TimeLimit | None:
    if "time_limit" in record:
        return TimeLimit(**record["time_limit"])
    # The first release wrote the limit only into the error, always in these words.
    found = re.search(r"(\w+) took longer than ([\d.e+-]+) s", record.get("error") or "")
    return TimeLimit(found[1], float(found[2])) if found else None


def _shared(values: dict[str, Any], known: dict[object, Point]) -> Point:
    """A config recurs once a case, and a case once a config, so each is built once."""
    try:
        return known[tuple(values.items())]
    except KeyError:
        return known.setdefault(tuple(values.items()), point(values))
    except TypeError:  # it holds a list
        return point(values)


def _decode_verdict(record: dict[str, Any]) -> Verdict:
    incumbent, gain = record["incumbent"], record["gain"]
    return Verdict(
        tuple(map(point, record["rivals"])),
        None if incumbent is None else point(incumbent),
        record["incumbent_us"],
        gain and Gain(**gain),
    )
