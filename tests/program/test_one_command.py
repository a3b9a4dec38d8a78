"""`kexp tune -- PROGRAM` from end to end, in Triton's interpreter."""

import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from capturing import INTERPRETED
from helpers import COMMAND, DATA, QUIET, environment, table, wait_for_no_process_in

import kexp
from kexp.config.request import Overrides
from kexp.core.errors import KexpError
from kexp.probe.record import RUNNING, ProbeRecord, ProbeSettings, TracedStep
from kexp.results.batch import BatchKind, BatchResult, JobOutcome
from kexp.tuning.program import pipeline, starts
from kexp.tuning.program.request import ProgramRequest
from kexp.tuning.program.starts import ProgramError, Start


def test_two_ranks_that_would_train_for_ever(cli, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    shutil.copy(DATA / "regression.py", "train.py")
    keys = ["hardware=cpu", "out=work", "timing.max_rounds=4", "budget.configs=3", "budget.seconds=3000", QUIET]
    said = cli("tune", "--to", "pinned", *keys, "--", sys.executable, "train.py", 10**9).stdout

    assert said.startswith("## Where the time goes") and "in each of 2 processes" in said
    assert said.index("## The kernels") < said.index("## The race") < said.index("Start-up saved")
    assert said.endswith(f"TRITON_INTERPRET=1 kexp pin pinned -- {sys.executable} train.py 1000000000\n")
    assert "No gain is claimed, since the interpreter" in said
    assert "at its cap" not in Path("work/summary.md").read_text()
    assert not Path("checkpoint").exists()

    folders = sorted(path for path in Path("work/starts").iterdir() if path.is_dir())
    assert [folder.name for folder in folders] == ["capture", "pinned_1", "unpinned_1", "unpinned_2"]
    _, pinned, *unpinned = map(Start.read, folders)
    assert [[record.autotuned_configs for record in one.records] for one in (pinned, *unpinned)] == [
        [0, 0],
        [2, 2],
        [2, 2],
    ]
    for record in pinned.records:
        assert [step.number for step in record.steps] == [3, 4, 5, 6, 7]
        assert all(set(step.kernels) == {"cube", "cube_backward"} for step in record.steps)
    results = [{record.rank: record.results for record in one.records} for one in (pinned, *unpinned)]
    assert results[0] == results[1] == results[2], "the script has no seed of its own"
    assert [list(own) for own in results[0].values()] == [["losses", "gradient 0", "gradient 1"]] * 2

    assert table("pinned/cube") == table("work/runs/cube")
    assert "Where the time goes" in Path("work/summary.md").read_text()
    assert kexp.open_run("work").ok
    assert "Give its --to" in cli("pin", "work", "--", sys.executable, "-c", "", expect=2).stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-- nowhere/python train.py", "there is no program nowhere/python"),
        ("hydra/launcher=submitit_local -- python train.py", "unknown key 'hydra/launcher'"),
        ("--lossy -- python train.py", "--lossy is for a server's command, and 'python' starts no server"),
        ("workload.samples=3 -- vllm serv m", "workload.samples is for a server's command"),
        ("budget.secnds=3 -- python train.py", "secnds"),
        ("timing.max_rounds=0 -- python train.py", "timing.max_rounds"),
        ("--to . -- python train.py", "reads all of --to"),
    ],
)
def test_bad_input_is_refused_before_any_start(cli, words, message):
    assert message in cli("tune", *words.split(), expect=2).stderr
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo 'ValueError: no data'; echo bye; exit 3", "exited with status 3 (ValueError: no data)"),
        ("true", "ran no training step and launched no Triton kernel"),
    ],
)
def test_a_program_that_gives_nothing_to_tune(cli, script, message):
    assert message in cli("tune", "--", "sh", "-c", script, expect=1).stderr
    assert not Path("tuned").exists()


def test_a_program_that_never_takes_a_step_is_ended(cli):
    said = cli("tune", "timeout.start_s=0.5", "--", "sleep", 1000, expect=1).stderr
    assert "neither ended nor finished its steps in 0.5 s" in said


def test_the_log_says_where_a_program_hangs(cli):
    Path("stuck.py").write_text("import time\ndef waits_for_a_rank(): time.sleep(1000)\nwaits_for_a_rank()")
    cli("tune", "timeout.start_s=5", "out=work", "--", "sh", "-c", f"{sys.executable} stuck.py | cat", expect=1)
    assert "in waits_for_a_rank" in Path("work/starts/capture/output.log").read_text()


def test_a_secret_reaches_the_program_and_no_file(cli):
    script = 'echo "$1"; test "${#1}" = 22 && exit 7'
    done = cli("tune", "--", "sh", "-c", script, "--token", "hf_SECRETSECRETSECRET1", expect=1)
    assert "status 7" in done.stderr
    texts = [done.stderr, *(path.read_text() for path in Path().rglob("*") if path.is_file())]
    assert not any("SECRETSECRET" in text for text in texts)


def test_the_same_from_python():
    with pytest.raises(KexpError, match="exited with status 3"):
        kexp.tune("--", "A=3", "sh", "-c", "exit $A")


def test_ctrl_c_leaves_no_process_of_the_program():
    words = ["tune", "--", "sh", "-c", "setsid sleep 1000 & touch begun; sleep 1000"]
    with subprocess.Popen([*COMMAND, *words], env=environment(), stderr=subprocess.PIPE, text=True) as command:
        while not Path("begun").exists():
            assert command.poll() is None
            time.sleep(0.05)
        command.send_signal(signal.SIGINT)
        assert "Run the same command to resume" in command.communicate()[1] and command.returncode == 130
    assert wait_for_no_process_in(Path.cwd()) == []


@pytest.mark.parametrize(
    ("inner", "wrapper"),
    [
        ("train()", "{} | grep -v noise"),
        ("train()", '{} | {{ while read line; do echo "$line"; done; touch piped; }}'),
        ("train()", '{} & trap "kill $!" TERM; wait'),
        ("step(); rank = multiprocessing.Process(target=train); rank.start(); rank.join()", "{}"),
    ],
    ids=[
        "a filter that buffers",
        "a script that reads it",
        "a script that forwards signals",
        "a parent that tries a step",
    ],
)
def test_nothing_goes_on_with_a_run_that_was_cut_short(inner, wrapper):
    Path("train.py").write_text(
        "import multiprocessing, signal, torch\n"
        "signal.signal(signal.SIGTERM, lambda *_: open('checkpoint', 'w'))\n"
        "def step():\n"
        "    torch.ones(1, requires_grad=True).sum().backward()\n"
        "def train():\n"
        "    try:\n"
        "        while True:\n"
        "            step()\n"
        "    finally:\n"
        "        print('cleaned')\n"
        f"{inner}\n"
        "open('evaluated', 'w')\n"
    )
    script = wrapper.format(f"{sys.executable} train.py") + "; touch uploaded"
    request = ProgramRequest(("sh", "-c", script), Overrides(), Path("tuned"), None, "", print)
    done = starts.start(request, "capture", ProbeSettings({"backward pass": 20}, 0), {})
    assert (done.count("backward pass"), done.output) == (20, "cleaned\n")
    assert not list(done.folder.glob(RUNNING))  # kexp would have waited for that process in vain
    assert {path.name for path in Path().iterdir()} == {"train.py", "outputs"}


def test_a_script_that_ends_by_itself_names_its_kernels_as_its_capture_does(monkeypatch):
    for name, value in INTERPRETED.items():
        monkeypatch.setenv(name, value)
    Path("once.py").write_text(
        "import torch, triton, triton.language as tl\n"
        "def fill(out): tl.store(out, 1.0)\n"
        "alias = triton.jit(fill)\n"
        "alias[(1,)](torch.zeros(1))\n"
    )
    request = ProgramRequest((sys.executable, "once.py"), Overrides(), Path("tuned"), None, "", print)
    (record,) = pipeline.ProgramTuning(request)._capture().records
    assert (record.functions, record.counts.keys()) == ({"once:alias": "fill"}, {"launch"})
    assert (request.folder / "captured" / "alias.yaml").exists()


@pytest.fixture
def staged(monkeypatch):
    """Stands in for the program's starts and the kernels' runs. Each start is a gradient, or what it raises."""
    outcomes, started = {}, []

    def start(request, name, probe, wrapper):
        started.append(name)
        if isinstance(gradient := outcomes.get(name, 1.0), BaseException):
            raise gradient
        (folder := starts.start_folder(request, name)).mkdir(parents=True, exist_ok=True)
        (folder / starts.LOG).touch()
        steps = [TracedStep(number, 10, {"gemm": 9}) for number in range(5)]
        record = ProbeRecord(counts={"backward pass": 9}, steps=steps, results={"gradient 0": [gradient]})
        record.write(folder / "1.record")
        return Start.read(folder)

    def run_kernels(request, *_):
        shutil.copytree(DATA / "format_1" / "run", request.folder / "runs" / "scale", dirs_exist_ok=True)
        return BatchResult(request.folder.absolute() / "runs", BatchKind.SUITE, {"scale": JobOutcome()})

    monkeypatch.setattr(starts, "start", start)
    monkeypatch.setattr(pipeline, "run_kernels", run_kernels)
    return outcomes, started


@pytest.mark.parametrize(
    ("pinned", "cause"), [(2.0, "it changes the program's results"), (ProgramError("it died"), "program failed")]
)
def test_a_pin_that_breaks_the_program_is_not_handed_over(cli, staged, pinned, cause):
    staged[0]["pinned_1"] = pinned
    said = cli("tune", "out=work", QUIET, "--", "true", expect=1).stdout
    assert cause in said and "To run it pinned" not in said
    assert Path("work/raced/scale/table.json").exists() and not Path("tuned").exists()


def test_only_an_interrupted_command_keeps_its_capture(cli, staged):
    outcomes, started = staged

    def starts_of(*words, expect=0):
        started.clear()
        cli("tune", "out=work", QUIET, *words, expect=expect)
        return list(started)

    outcomes["pinned_1"] = KeyboardInterrupt()
    assert starts_of("--", "true", expect=130) == ["capture", "unpinned_1", "pinned_1"]
    assert starts_of("fresh=true", "--", "true", expect=130)[0] == "capture"
    assert starts_of("--", "true", "--other", expect=130)[0] == "capture"
    outcomes.clear()
    assert starts_of("--", "true", "--other") == ["unpinned_1", "pinned_1", "unpinned_2"]
    outcomes["unpinned_2"] = ProgramError("it has a bug")
    assert starts_of("--", "true", "--other", expect=1)[0] == "capture"
    assert starts_of("--", "true", "--other", expect=1)[0] == "capture"
