"""Which servers are started and for how many rounds, against servers whose speeds are given and not timed."""

import json
from collections import Counter
from itertools import cycle, groupby
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import pytest
from helpers import QUIET, trials, write_yaml

from kexp.bench.serving import fleet
from kexp.bench.serving.server import Failure
from kexp.bench.serving.server_run import Footprint, ServerRun, choose_rounds
from kexp.core.experiment import Method
from kexp.core.point import Point
from kexp.core.serving import METRICS
from kexp.core.stats import paired_gain, server_noise
from kexp.core.trial import Status, Trial
from kexp.search.finals import race_servers
from kexp.tuning.report import verdict
from kexp.tuning.verify import Race, Verification

ENGINE = {"name": "given", "command": ["{python}"], "knobs": {"mode": {"flag": "--mode"}}}
STEADY, NOISY = (100, 100.2, 99.8, 100.1), (100, 108, 93, 104, 96, 107, 94)


@pytest.fixture
def sweep(cli, monkeypatch):
    """`speeds` has each mode's tokens a second, round by round. The host has memory for `room` servers.

    `starts` has a factor on the speed of each start of the mode `old`, and `drift` one on every server's.
    """

    def call(speeds, *words, room=9, true_room=9, starts=(1,), drift=lambda starts: 1):
        seen = SimpleNamespace(starts=Counter(), rounds=[], up=set())
        series = {mode: cycle(values) for mode, values in speeds.items()}

        async def start(self):
            seen.starts[self._config["mode"]] += 1
            if len(seen.up) >= true_room:
                raise Failure(Status.OUT_OF_RESOURCES, "out of memory", at_start=True)
            seen.up.add(self)
            self._server = SimpleNamespace(
                log=str, exit_description=str, host_bytes=lambda: 1, stop=lambda: seen.up.remove(self)
            )
            self.footprint = Footprint(1)
            self._report(starts=1)

        async def one_round(self, *_):
            seen.rounds.append(mode := self._config["mode"])
            luck = starts[(seen.starts[mode] - 1) % len(starts)] if mode == "old" else 1
            luck *= drift(seen.starts.total())
            metrics = Point(
                dict.fromkeys(METRICS, 1.0), tokens_per_s=luck * next(series[mode]), seconds=0, output_len_mean=1
            )
            return metrics, {"client_saturated": False}

        monkeypatch.setattr(ServerRun, "start", start)
        monkeypatch.setattr(ServerRun, "_round", one_round)
        monkeypatch.setattr(fleet, "MARGIN", 1)
        monkeypatch.setattr(fleet, "_free_host_bytes", lambda: room - len(seen.up))
        content = {"engine": ENGINE, "workload": {"samples": 2}, "space": {"knobs": {"mode": list(speeds)}}}
        path = write_yaml("sweep.yaml", **content, strategy="grid", hardware="cpu", out="run")
        seen.said = cli("run", path, QUIET, *words).stdout
        records = map(json.loads, Path("run/trials.jsonl").read_text().splitlines())
        seen.winners = [one for one in records if "verdict" in one]
        assert not seen.up
        return seen

    return call


def times(factor, values, shift=0):
    return [factor * value for value in (*values[shift:], *values[:shift])]


def test_rivals_that_fit_together_start_once_and_take_turns(sweep):
    seen = sweep({"old": STEADY, "new": times(1.6, STEADY)})
    assert seen.starts == {"old": 1, "new": 1} and "clear after 4 rounds, in turns" in seen.said
    assert seen.rounds[-8:] == ["old", "new", "new", "old"] * 2 and seen.winners[0]["config"] == {"mode": "new"}


@pytest.mark.parametrize(
    ("gain", "starts", "winner", "made", "said"),
    [
        (1.025, (1, 1.001), "new", 2, "2 starts of one server differed by 0.1%, so a gain must exceed 2%"),
        (1, (1 / 1.17, 1), "old", 2, "2 starts of one server differed by 17."),
        (1, (1 / 1.4, 1 / 1.2, 1), "old", 4, "no rival led by more than two starts of one server may differ"),
        (1.11, (1, 1.03, 1.01), "new", 3, "3 starts of one server differed by 3."),
        (1.11, (1, 1.08, 0.98, 1.06), "old", 4, "4 starts of one server differed by 10."),
    ],
)
def test_a_gain_must_exceed_how_the_starts_were_seen_to_differ(sweep, gain, starts, winner, made, said):
    seen = sweep({"old": (100,), "new": (100 * gain,)}, starts=starts)
    assert (seen.winners[0]["config"]["mode"], seen.starts) == (winner, {"old": made, "new": 1}) and said in seen.said


def test_with_no_second_start_only_a_gain_past_any_seen_between_starts_counts(sweep):
    for gain, winner in ((1.17, "old"), (1.3, "new")):
        seen = sweep({"old": STEADY, "new": times(gain, STEADY)}, "timing.max_starts=1", "fresh=true")
        assert seen.winners[0]["config"]["mode"] == winner and "No server was started twice" in seen.said


@pytest.mark.parametrize(("clear_gain", "gain", "made"), [(1.5, 1.3, 3), (1.2, 1.3, 1), (1.2, 1.17, 3)])
def test_a_gain_is_clear_at_once_or_gets_the_starts_that_prove_it(sweep, clear_gain, gain, made):
    # After two starts that differ by 5%, Student's t allows a third to differ by 36%.
    seen = sweep({"old": (100,), "new": (100 * gain,)}, f"timing.clear_gain={clear_gain}", starts=(1, 1.05, 1.02))
    assert (seen.winners[0]["config"]["mode"], seen.starts) == ("new", {"old": made, "new": 1})


def test_no_gain_is_clear_within_the_margin_of_one_start(cli):
    path = write_yaml("sweep.yaml", engine=ENGINE, workload={"samples": 2}, space={"knobs": {"mode": ["a"]}})
    assert "at least 1.2" in cli("run", path, "timing.clear_gain=1.1", expect=2).stderr


def test_with_no_time_for_another_start_the_searchs_rounds_give_the_verdict(sweep, monkeypatch):
    monkeypatch.setattr(fleet.Fleet, "start_s", property(lambda _: 10**6, lambda *_: None), raising=False)
    for gain, winner in ((1.17, "old"), (1.4, "new")):
        seen = sweep({"old": STEADY, "new": times(gain, STEADY)}, "budget.seconds=1000", "fresh=true", room=1)
        assert seen.winners[0]["config"]["mode"] == winner and seen.starts == {"old": 1, "new": 1}


def test_a_control_keeps_the_machines_drift_from_passing_for_a_changes_effect(sweep):
    speeds = {mode: [100.0] for mode in ("old", "b", "c", "d", "e")} | {"f": [105.0]}
    words = (
        "engine.starts_at_once=4",
        "strategy=list",
        "strategy.configs=[{mode:b},{mode:c},{mode:d},{mode:e},{mode:f}]",
    )
    seen = sweep(speeds, *words, "timing.max_starts=1", drift=lambda starts: 1 if starts <= 4 else 0.9)
    found = {trial["config"]["mode"]: trial for trial in trials("run")}
    assert {mode: round(1e6 / one["time_us"]) for mode, one in found.items()} == dict.fromkeys(speeds, 100) | {"f": 105}
    assert found["e"]["metrics"]["tokens_per_s"] == 90 and found["e"]["metrics"]["drift"] == pytest.approx(1.111, 1e-3)
    assert seen.starts["old"] == 1


def test_one_further_start_serves_every_load(sweep):
    seen = sweep({"old": STEADY, "new": times(1.11, STEADY)}, "cases.concurrency=[1,2,4]")
    assert [winner["config"]["mode"] for winner in seen.winners] == ["new"] * 3 and seen.starts == {"old": 2, "new": 1}


def test_rounds_are_added_until_a_gain_stands_out_of_the_noise(sweep):
    (winner,) = sweep({"old": NOISY, "new": times(1.11, NOISY, 1)}).winners
    assert winner["config"] == {"mode": "new"} and winner["verdict"]["ending"] == "clear"
    assert len(winner["samples_us"]) > 4


def test_finals_that_stay_unclear_say_which_budget_ended_them(sweep):
    seen = sweep({"old": NOISY, "new": times(1.02, NOISY, 3)}, "timing.max_rounds=8")
    assert seen.winners[0]["config"] == {"mode": "old"} and len(seen.winners[0]["samples_us"]) == 8
    assert "were not clear when timing.rounds or timing.max_rounds ended them" in seen.said


def test_a_config_raced_against_itself_shows_no_gain(sweep):
    seen = sweep({"old": STEADY, "same": times(1.015, STEADY)})
    assert "incumbent kept" in seen.said and seen.winners[0]["verdict"]["ending"] == "clear"


def test_two_real_starts_of_one_config_show_no_gain():
    """Microseconds a token, round by round, of two vLLM servers on one H100 that ran the same kernel configs."""
    first = (338.0, 323.7, 319.3, 333.6, 346.9, 339.0, 342.1, 315.5,
             329.4, 329.6, 326.0, 342.0, 337.3, 335.5, 338.0, 330.8)  # fmt: skip
    second = (332.7, 318.4, 311.5, 322.0, 314.3, 305.7, 328.9, 313.3,
              311.6, 316.8, 329.0, 326.7, 322.3, 326.7, 326.8, 327.5)  # fmt: skip
    old, new = (
        Trial(
            Point(), Point(start=number), Status.OK, median(rounds), samples_us=rounds, metrics=Point(start_margin=0.03)
        )
        for number, rounds in enumerate((first, second))
    )
    bench, gain = SimpleNamespace(race=lambda *_: [old, new]), paired_gain(first, second)
    assert gain.ratio > 1.03 and gain.low > 1.01
    assert race_servers(bench, Point(), [old.config, new.config], old.config, Method())[-1].config == old.config
    verification = Verification([Race("tuned", old, new, gain, server_noise(old))], [], [], [])
    assert "proves no gain" in " ".join(note.text for note in verdict(verification, has_flags=False))


def test_with_room_for_one_a_large_gain_needs_no_second_start(sweep):
    seen = sweep({"old": STEADY, "new": times(2, STEADY, 1)}, room=1)
    assert seen.starts == {"old": 1, "new": 1} and "clear after 3 rounds, from the search" in seen.said


def test_with_room_for_one_a_second_start_serves_every_load(sweep):
    speeds = {"old": (100, 102, 98), "new": (110, 108, 112)}
    seen = sweep(speeds, "cases.concurrency=[1,2,4]", room=1)
    assert [winner["config"]["mode"] for winner in seen.winners] == ["new"] * 3
    assert seen.starts == {"old": 2, "new": 1} and "one server after another" in seen.said
    assert [mode for mode, _ in groupby(seen.rounds)] == ["old", "new", "old"]


def test_a_hopeless_server_makes_way_and_the_finalists_stay(sweep):
    seen = sweep({"old": STEADY, "good": times(2, STEADY), "bad": times(0.5, STEADY), "fair": STEADY}, room=3)
    assert set(seen.starts.values()) == {1} and "in turns" in seen.said


def test_a_config_does_not_fail_for_the_memory_that_its_rivals_hold(sweep):
    seen = sweep({"old": STEADY, "new": times(2, STEADY)}, true_room=1)
    assert {trial["status"] for trial in trials("run")} == {"ok"} and seen.winners[0]["config"] == {"mode": "new"}


@pytest.mark.parametrize(
    ("paces", "first_new", "count", "choice"),
    [
        ([33, 10, 10], 0, 3, None),
        ([33, 10, 10, 10], 0, 3, ([1, 2, 3], [], True)),
        ([33, 17, 12, 10], 0, 3, None),
        ([33, 17, 10.2, 10, 10.1], 0, 3, ([2, 3, 4], [], True)),
        ([33, 10, 30, 10, 10], 0, 3, ([1, 3, 4], [2], True)),
        ([33, 10, 10, 30], 3, 1, None),
        ([33, 10, 10, 30, 10], 3, 1, ([4], [3], True)),
        ([0.9**n for n in range(8)], 0, 1, ([7], [], False)),
    ],
)
def test_which_rounds_count(paces, first_new, count, choice):
    assert choose_rounds(paces, first_new, count, 1) == choice
