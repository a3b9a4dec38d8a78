import json
import random
from pathlib import Path

import pytest

from kexp.core.errors import InputError
from kexp.core.journal import Journal, read_journal
from kexp.core.point import Point
from kexp.core.trial import Gain, Phase, Status, Timer, Trial, Verdict


def random_trial(rng):
    case = Point(n=rng.randrange(9), shape=(1, rng.randrange(3)))
    config = Point(B=rng.choice([1, 2.5, "é\n", None, True]))
    if (status := rng.choice(list(Status))) is not Status.OK and rng.random() < 0.5:
        return Trial(case, config, status, error='a "reason"\u2028')
    verdict = rng.choice([None, Verdict((config,)), Verdict((config,), config, 3.0, Gain(1.5, 1.25, 2.0))])
    return Trial(case, config, Status.OK, rng.random(), None, rng.choice(list(Phase)), (1.0, 2.0), 4.0, verdict)


def write(path, trials):
    with Journal(path, Timer.GPU) as journal:
        journal.append(trials)


@pytest.mark.parametrize("seed", range(3))
def test_cut_at_any_byte_it_keeps_the_whole_lines_and_goes_on(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "trials.jsonl"
    trials = [random_trial(rng) for _ in range(12)]
    write(path, trials)
    data = path.read_bytes()
    for cut in [0, len(data) - 1, len(data), *rng.sample(range(len(data)), 30)]:
        path.write_bytes(data[:cut])
        kept = trials[: data[: cut + 1].count(b"\n")]
        assert read_journal(path) == kept
        write(path, trials[:1])
        assert read_journal(path) == [*kept, trials[0]]


def test_damage_in_the_middle_is_named_and_left_alone(tmp_path):
    path = tmp_path / "trials.jsonl"
    write(path, [random_trial(random.Random(0))])
    path.write_bytes(damaged := path.read_bytes() + b"{oops\n" + path.read_bytes())
    with pytest.raises(InputError, match="line 2"):
        Journal(path, Timer.GPU)
    assert path.read_bytes() == damaged


def test_a_newer_format_is_refused(tmp_path):
    (path := tmp_path / "trials.jsonl").write_text('{"format": 99}\n')
    with pytest.raises(InputError, match="Upgrade kexp"):
        read_journal(path)


def test_only_ok_carries_a_time():
    with pytest.raises(ValueError, match="wrong"):
        Trial(Point(), Point(), Status.WRONG, 1.0)


def test_the_first_releases_timeouts_get_their_limit_from_the_error():
    line = {"case": {}, "config": {}, "status": "timeout", "phase": "search", "timer": "gpu", "format": 1}
    Path("old.jsonl").write_text(json.dumps(line | {"error": "not run: at n=2, running took longer than 0.5 s"}))
    assert read_journal(Path("old.jsonl"))[0].time_limit == ("running", 0.5)
