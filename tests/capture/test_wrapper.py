"""A wrapped program behaves as it would alone."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from capturing import INTERPRETED, launches
from helpers import COMMAND, DATA, environment, write_json

from kexp.tables import native
from kexp.tables.table import Table


@pytest.fixture(params=[["capture", "--to", "captured"], ["pin", "tuned"]], ids=["capture", "pin"])
def wrapped(request):
    write_json("tuned/table.json", **native.encode(Table("any", {}, [], provenance={"pins": "some:kernel"})))

    def start(code, **extra):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        words = [*COMMAND, *request.param, "--", sys.executable, "-c", code, "--", "--help"]
        return subprocess.Popen(words, text=True, env=environment(**extra), start_new_session=True, **pipes)

    return start


def test_input_output_and_status(wrapped):
    code = "import sys; print(input(), sys.argv[1:], 'torch' in sys.modules); sys.stderr.write('mine'); sys.exit(7)"
    program = wrapped(code)
    out, errors = program.communicate("typed\n")
    assert (out, errors[:4], program.returncode) == ("typed ['--', '--help'] False\n", "mine", 7)


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_reaches_the_program(wrapped, sent):
    program = wrapped(f"import os, signal; signal.signal({sent:d}, lambda *_: os._exit(9)); print(flush=True); input()")
    program.stdout.readline()
    program.send_signal(sent)
    assert program.wait(60) == 9
    program.communicate()


def test_a_death_by_signal_is_passed_on(wrapped):
    program = wrapped("import os; os.kill(os.getpid(), 15)")
    program.communicate()
    assert program.returncode == -signal.SIGTERM


def test_the_users_own_sitecustomize_runs_and_nothing_to_do_is_said(wrapped):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MARK = 'own'")
    program = wrapped("import sitecustomize; print(sitecustomize.MARK)", PYTHONPATH=f"{DATA.parents[1]}:site")
    out, errors = program.communicate()
    assert (out, program.returncode) == ("own\n", 0)
    assert "No Triton kernel was launched" in errors or "no kernel that has a table" in errors


def test_a_strict_pin_that_reaches_no_kernel_fails(cli):
    write_json("tuned/table.json", **native.encode(Table("any", {}, [], provenance={"pins": "some:kernel"})))
    assert "no kernel that has a table" in cli("pin", "tuned", "--strict", "--", "true", expect=1).stderr


def test_a_signal_to_the_whole_group_arrives_once(wrapped):
    code = (
        "import signal; wanted = [signal.SIGTERM, signal.SIGUSR1]; signal.pthread_sigmask(signal.SIG_BLOCK, wanted)\n"
        "print(flush=True)\n"
        "for _ in range(2): print(signal.sigwait(wanted).name, flush=True)\n"
        "print(signal.sigtimedwait(wanted, 0.5))"
    )
    program = wrapped(code)
    program.stdout.readline()
    os.killpg(program.pid, signal.SIGTERM)
    assert program.stdout.readline() == "SIGTERM\n"
    program.send_signal(signal.SIGUSR1)
    assert program.communicate()[0] == "SIGUSR1\nNone\n"


SERVER = """
import os, signal, sys, torch, triton, triton.language as tl

@triton.jit
def step(state, n):
    tl.store(state, tl.load(state) + n)

def compile_or_warm_up_model():
    step[(1,)](torch.ones(1), 1)

if engine := os.fork():
    for sent in signal.SIGINT, signal.SIGTERM:  # by default, vLLM kills its engine at once
        signal.signal(sent, lambda *_: os.kill(engine, signal.SIGKILL))
    os.write(1, b"listening\\n")
    os.waitpid(engine, 0)
else:
    compile_or_warm_up_model()
    for _ in range(3 * ("--enforce-eager" in sys.argv)):  # or else it would only replay graphs
        step[(1,)](torch.ones(1), 100)
    os.write(1, b"served\\n")
    signal.pause()
"""


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT])
def test_a_server_gives_its_real_launches_and_ends_at_a_signal(sent):
    Path("vllm").write_text(SERVER)
    words = [*COMMAND, "capture", "--to", "captured", "--", sys.executable, "vllm", "serve", "model"]
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    server = subprocess.Popen(words, text=True, env=environment(**INTERPRETED), start_new_session=True, **pipes)
    assert {server.stdout.readline(), server.stdout.readline()} == {"listening\n", "served\n"}
    server.send_signal(sent)
    assert "To tune them" in server.communicate()[1] and server.returncode == 0
    assert [(launch["key"]["n"], launch["count"]) for launch in launches("step")] == [(100, 3)]
