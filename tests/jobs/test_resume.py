"""Nothing is lost: not to Ctrl-C, `kill -9`, a full disk, a second command or a changed experiment."""

import json
import random
import re
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest
from helpers import (
    COMMAND,
    MIXTRAL,
    ON_CPU,
    QUIET,
    environment,
    table,
    trials,
    wait_for_no_process_in,
    write_kernel,
    write_yaml,
)

KERNEL = """
import subprocess, torch
import neighbour
from steady import pause
def inputs(n): return (torch.ones(n),)
def reference(x): return x
def run(x, k):
    if k < 0:
        subprocess.run(["sleep", "600"])
    pause(0.002 if k == 5 else 0.006)
    return x.clone()
"""
RUN = ("run", "own.yaml", *ON_CPU, "out=run")
JOURNAL = Path("run/trials.jsonl")


@pytest.fixture(autouse=True)
def experiment(in_empty_folder):
    write_kernel(KERNEL)
    Path("neighbour.py").write_text("")
    space = {"knobs": {"k": list(range(12))}, "default": {"k": 0}}
    write_yaml("own.yaml", kernel={"source": "own.py"}, cases={"n": [1, 2]}, space=space, strategy="grid")


def start(*words, **options):
    return subprocess.Popen([*COMMAND, *words], env=environment(), stdout=subprocess.DEVNULL, **options)


def whole_lines():
    data = JOURNAL.read_bytes() if JOURNAL.exists() else b""
    return data[: data.rfind(b"\n") + 1]


def wait_for_lines(count, process):
    while whole_lines().count(b"\n") < count and process.poll() is None:
        time.sleep(0.002)


def pairs():
    return [json.dumps([trial["case"], trial["config"]]) for trial in trials("run")]


def test_killed_at_20_random_moments_it_loses_nothing_and_ends_whole(cli):
    words = (*RUN, "cases.n=[1,2,3,4,5,6]")
    rng, recorded = random.Random(0), b""
    # The search writes 72 lines, and the finals at least two a case.
    for lines in sorted(rng.sample(range(80), 20)):
        process = start(*words)
        wait_for_lines(max(lines, recorded.count(b"\n") + (lines > 3)), process)
        time.sleep(rng.uniform(0, 0.01 if lines > 3 else 3))
        process.kill()
        process.wait()
        assert whole_lines().startswith(recorded)
        recorded = whole_lines()
    cli(*words)
    assert whole_lines().startswith(recorded)
    assert len(pairs()) == len(set(pairs())) == 72
    assert [(entry["config"], entry["confirmed"]) for entry in table("run")["entries"]] == [({"k": 5}, True)] * 6
    assert not list(Path().glob("run.*"))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_no_process_outlives_kexp_and_no_second_command_shares_its_folder(cli, how):
    words = ("run", "own.yaml", "hardware=cpu", "out=run", "space.knobs.k=[0,-1]")
    process = start(*words)
    wait_for_lines(2, process)
    assert "another kexp is running" in cli(*words, QUIET, expect=2).stderr
    process.send_signal(how)
    assert process.wait() == (-how if how == signal.SIGKILL else 130)
    assert wait_for_no_process_in(Path.cwd()) == []
    assert how == signal.SIGKILL or len(table("run")["entries"]) == 2


def test_a_resumed_run_does_not_claim_all_its_configs_for_the_last_commands_time(cli):
    words = ("run", f"replay={MIXTRAL}", "strategy=random", "budget.configs=30", QUIET, "out=run")
    assert "30 configs in " in cli(*words).stdout
    assert re.search(r"30 configs, with [\d.]+ s since the run was last resumed", cli(*words).stdout)
    assert "30 configs in " in cli(*words, "fresh=true").stdout


def test_a_full_disk_is_an_error_and_the_same_command_goes_on(cli):
    words = ("run", f"replay={MIXTRAL}", "strategy=random", "budget.configs=30", QUIET, "out=run")
    limit = (50_000, 50_000)
    process = start(*words, stderr=subprocess.PIPE, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    error = process.communicate()[1].decode()
    assert process.returncode == 1
    assert "Traceback" not in error
    assert not JOURNAL.read_bytes().endswith(b"\n")
    recorded = whole_lines()
    cli(*words)
    assert whole_lines().startswith(recorded)
    assert len(pairs()) == len(set(pairs())) == 30 * 18


def test_a_larger_budget_and_more_cases_extend_the_run(cli):
    cli(*RUN, "budget.configs=3")
    first = whole_lines()
    cli(*RUN, "budget.configs=3")
    assert whole_lines() == first
    cli(*RUN, "budget.configs=5", "cases.n=[1,2,3]")
    assert whole_lines().startswith(first)
    assert len(pairs()) == len(set(pairs())) == 15
    assert len(table("run")["entries"]) == 3


@pytest.mark.parametrize("change", ["own.py", "neighbour.py", "seed=1", "check.rtol=0.5", "fresh=true"])
def test_another_identity_sets_the_old_run_aside(cli, change):
    cli(*RUN, "budget.configs=2")
    first = whole_lines()
    Path("run/notes.txt").write_text("mine")
    if is_edit := change.endswith(".py"):
        Path(change).write_text(Path(change).read_text() + "EDITED = 1\n")
    done = cli(*RUN, "budget.configs=1", *([] if is_edit else [change]))
    (sibling,) = Path().glob("run.20*")
    assert sibling.name in done.stderr
    assert (sibling / "trials.jsonl").read_bytes() == first
    assert len(pairs()) == 2
    assert Path("run/notes.txt").exists()
    cli("export", sibling, "--format", "csv", "--to", "old")


def test_a_finished_benchmark_is_measured_anew(cli):
    for _ in range(2):
        cli(*RUN, "space.knobs.k=[0]")
    assert len(list(Path().glob("run.20*"))) == 1
