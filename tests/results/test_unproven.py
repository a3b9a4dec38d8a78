"""Nothing unproven goes out."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import QUIET, trials, write_json

import kexp
from kexp.engines.moe.file import KNOBS

MOE = ("kernel=fused_moe", "model=mixtral_8x7b", "hardware=h100", "strategy=grid", QUIET)
HEADER = f"case.M,{','.join(f'config.{knob}' for knob in KNOBS)},status,time_us,incumbent"


def record(*rows, name="times.csv"):
    """Each row is the batch size, the row tile, and a time or None."""
    lines = [f"{M},{tile},64,64,1,4,3,{f'ok,{time}' if time else 'wrong,'},{int(tile == 16)}" for M, tile, time in rows]
    Path(name).write_text("\n".join([HEADER, *lines]))
    return f"replay={name}"


def exported_tiles():
    (file,) = Path("tuned").rglob("*.json")
    return {int(M): entry["BLOCK_SIZE_M"] for M, entry in json.loads(file.read_text()).items()}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_file_that_would_serve_a_failed_config_is_refused(cli, engine):
    cli("run", record((1, 16, 10), (64, 16, None)), *MOE, "out=run", expect=1)
    assert "at M=64 the file would serve" in cli("export", "run", "--format", engine, "--to", "tuned", expect=1).stderr
    assert not Path("tuned").exists()


def test_another_entry_takes_a_failed_configs_place(cli):
    cli("run", record((1, 16, 10), (4, 16, None), (64, 32, 10)), *MOE, "out=run", expect=1)
    cli("export", "run", "--format", "vllm", "--to", "tuned")
    assert exported_tiles() == {1: 16, 4: 32, 64: 32}


def test_a_failure_between_the_keys_counts_too(cli):
    cli("run", record((1, 16, 10), (64, 32, 10)), *MOE, "out=run")
    probe = trials("run")[0] | {"case": {"M": 32}, "phase": "probe", "status": "wrong", "time_us": None}
    with Path("run/trials.jsonl").open("a") as journal:
        print(json.dumps(probe), file=journal)
    cli("export", "run", "--format", "vllm", "--to", "tuned")
    assert exported_tiles() == {1: 16, 32: 32, 64: 32}


def test_a_run_that_measured_nothing_fails_and_has_no_exact_match(cli):
    cli("run", record((1, 16, 10)), *MOE, "budget.seconds=0.000001", "out=run", expect=1)
    done = cli("lookup", "run", "M=1")
    assert json.loads(done.stdout)["match"] == "default" and "has no time for M=1" in done.stderr
    cli("lookup", "run", "M=1", "--exact", expect=1)


@pytest.mark.parametrize(("after", "verdict"), [(1000, "slower"), (120, "slower"), (105, "unsure"), (10, "faster")])
def test_a_large_change_is_never_unsure(cli, after, verdict):
    for name, time in {"before": 100, "after": after}.items():
        cli("run", record((1, 16, time)), "timing.rounds=2", QUIET, f"out={name}")
    assert (
        json.loads(cli("compare", "before", "after", "--json", expect=int(verdict == "slower")).stdout)[0]["verdict"]
        == verdict
    )


def test_an_export_names_the_jobs_that_left_no_run(cli):
    words = ("-m", record((1, 16, 10)), *MOE, "engine=vllm,sglang", "kernel=vllm_moe", "out=sweep")
    cli("run", *words)
    said = cli("export", "sweep", "--format", "vllm", "--to", "tuned").stdout
    assert "Left out sweep/vllm_moe-mixtral_8x7b-sglang" in said and "is vllm's own, and the engine is sglang" in said
    assert kexp.open_run("sweep").ok


@pytest.mark.parametrize("first", [None, 0, False, np.False_, 0.0])
def test_a_lookup_does_not_depend_on_earlier_ones(first):
    entries = [{"case": {"causal": n}, "config": {"B": n}} for n in (0, 1)]
    parts = {"constraints": [], "context": {}, "default": None, "provenance": {}}
    write_json("t.json", format=1, axes=[{"name": "causal", "rule": "nearest"}], entries=entries, **parts)
    loaded = kexp.load_table("t.json")
    assert first is None or loaded.lookup(causal=first).config == {"B": 0}
    assert repr(loaded.lookup(causal=False)) == "Match(case={'causal': 0}, config={'B': 0}, match='exact')"
