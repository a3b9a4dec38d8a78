"""The replay bench: it answers from a recording, so that any strategy can be run and judged with no GPU."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from kexp.bench.recording import Recording
from kexp.core.point import Case, Config
from kexp.core.protocols import CaseFacts, Description
from kexp.core.trial import Phase, Trial

WINDOW = 18  # configs under way at once, as on a host with 16 cores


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

    def foresee(self, case: Case, configs: Sequence[Config]) -> None:
        """A recording keeps no race waiting."""

    def race(self, case: Case, configs: Sequence[Config], rounds: int, phase: Phase) -> list[Trial]:
        trials = [self._recording.trial(case, config) for config in configs]
        return [replace(trial, samples_us=(trial.time,) * rounds) for trial in trials]

    def confirm(self, case: Case, config: Config) -> None:
        """A recording has nothing more to say of a winner."""
