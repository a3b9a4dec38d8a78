import json
from pathlib import Path
from statistics import fmean, geometric_mean

import pytest
from helpers import MIXTRAL, QUIET, RECORDINGS, table, trials

from kexp.bench.recording import Recording
from kexp.core.errors import InputError
from kexp.core.standings import Standings

SMALL = "case.n,config.B,status,time_us,incumbent\n1,8,ok,2.5,1\n1,16,ok,2,0\n2,8,ok,4,1\n2,32,wrong,,0\n"


@pytest.mark.parametrize(
    ("name", "mean_limit", "worst_limit"),
    [("moe_mixtral_tp4", 1.006, 1.05), ("moe_qwen3_30b_tp2", 1.006, 1.05), ("mla_128_heads", 1.04, None)],
)
def test_the_default_search_comes_near_the_recorded_best(cli, name, mean_limit, worst_limit):
    recording = Recording(path := RECORDINGS / f"{name}.csv.gz")
    best = [standing.ranking()[0].time for standing in Standings(recording.trials).values()]
    slowdowns = []
    for seed in range(5):
        cli("run", f"replay={path}", f"seed={seed}", f"out={seed}", QUIET)
        assert len({json.dumps(trial["config"]) for trial in trials(str(seed))}) == 96
        slowdowns.append([entry["time_us"] / low for entry, low in zip(table(str(seed))["entries"], best, strict=True)])
    assert fmean(map(geometric_mean, slowdowns)) <= mean_limit
    assert worst_limit is None or fmean(map(max, slowdowns)) <= worst_limit


def test_a_replay_is_labelled_and_starts_from_the_incumbents(cli):
    done = cli("run", f"replay={MIXTRAL}", "budget.configs=7", "out=run", QUIET)
    assert "Replay" in done.stdout
    assert table("run")["provenance"]["timer"] == "replay"
    assert {trial["timer"] for trial in trials("run")} == {"replay"}
    assert {json.dumps(t["config"]) for t in trials("run")} == set(
        map(json.dumps, Recording(MIXTRAL).incumbents.values())
    )


def test_a_csv_export_is_a_recording_again(cli):
    Path("small.csv").write_text(SMALL)
    cli("run", "replay=small.csv", "strategy=grid", "out=run", QUIET)
    cli("export", "run", "--format", "csv", "--to", "csv")
    again, original = Recording(Path("csv/run.csv")), Recording(Path("small.csv"))
    assert (again.trials, again.incumbents) == (original.trials, original.incumbents)


def test_a_spreadsheets_copy_reads_the_same():
    Path("small.csv").write_text(SMALL)
    resaved = (
        "Timings\r\n"
        + SMALL.replace(",", ";").replace("2.5", "2,5").replace(";8;", ";8.0;").replace("\n", "\r\n")
        + ";;;;\r\n"
    )
    Path("resaved.csv").write_text(resaved, encoding="utf-8-sig", newline="")
    assert repr(Recording(Path("resaved.csv")).trials) == repr(Recording(Path("small.csv")).trials)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("time_us", "ms", "line 1: a recording needs the column time_us"),
        ("ok,2,", "ok,,", "line 3: time_us must be a number"),
        ("wrong", "bad", "line 5: the status must be"),
        ("1,16", "1,8", "line 3: B=8 at n=1 is recorded twice"),
        ("2.5", "2,5", "line 2: it has 6 cells"),
        ("config.B", "confg.B", "line 1: the column confg.B is unknown"),
        (SMALL, "case.n;config.B;status;time_us\n1;1;ok;78\n1;2;ok;1.424", "1.424 may mark thousands"),
    ],
)
def test_a_broken_recording_names_the_line(old, new, cause):
    Path("broken.csv").write_text(SMALL.replace(old, new))
    with pytest.raises(InputError, match=cause):
        Recording(Path("broken.csv"))
