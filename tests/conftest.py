import heapq
import os
import signal
import subprocess
import sys
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch
from zipfile import ZipFile

import pytest
from filelock import FileLock

from kexp.backends import jit_backends
from kexp.cli.main import main
from kexp.core.processes import HelperProcess
from kexp.engines.moe.release import INTERFACES
from kexp.hardware.detect import visible_gpus

ENGINES = Path(os.environ.get("KEXP_ENGINES", "")).absolute()
HAS_GPU = bool(visible_gpus())
# Triton reads this when it is imported, so it is settled before any test is collected.
os.environ["TRITON_INTERPRET"] = "0" if HAS_GPU else "1"
# The tests' tensors are small and the cores are shared, so the threads of torch and NumPy would mostly spin.
os.environ["OMP_NUM_THREADS"] = "1"
# A shell's background job ignores Ctrl-C, and its children would inherit that from the tests that send them one.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    """Deselects the opt-in releases, so that a skip always means that this machine lacks something."""
    if not os.environ.get("KEXP_ALL_RELEASES"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("all_releases")])
        items[:] = [item for item in items if not item.get_closest_marker("all_releases")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.fixture(autouse=True)
def in_any_order():
    """No test sees the random numbers that others have drawn, or the variables in which kexp has kept their secrets."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
    with patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True, scope="session")
def shared_supervisor(tmp_path_factory):
    """Tests share a supervisor, so it gets neither the folder nor the variables of the one that happens to start it."""
    folder, variables = tmp_path_factory.mktemp("supervisor"), dict(os.environ)

    def start(*arguments):
        with chdir(folder), patch.dict(os.environ, variables, clear=True):
            return HelperProcess(*arguments)

    with patch("kexp.bench.kernel.client.HelperProcess", start):
        yield


@pytest.fixture
def due_times():
    """Returns when each of a reply's tokens was due, in seconds. A file that tests another server overrides it."""
    return lambda reply: map(float, reply.text.split())


@pytest.fixture
def stated_times(monkeypatch, due_times):
    """The paced server answers at once and says when each token was due, and kexp in this process takes those times.

    So every round has exactly the server's pace, on any host. Unless a concurrency is given, it serves four requests at
    a time, so that it has a highest rate. The host has memory for any number of servers.
    """
    from kexp.bench.serving.load import LoadGenerator, LoadResult  # NumPy must not load before its threads are set
    from kexp.runner.isolated import run_isolated

    send = LoadGenerator.send

    async def send_and_retime(self, requests, concurrency, schedule):
        free_at, replies = [0.0] * (concurrency or 4), []
        asking = replace(self, fields={**self.fields, "state_times": True})
        for number, reply in enumerate((await send(asking, requests, concurrency, None)).replies):
            arrival = schedule[number] if schedule else free_at[0]
            times = [max(0, free_at[0] - arrival) + due_s for due_s in due_times(reply)]
            heapq.heapreplace(free_at, arrival + times[-1])
            replies.append(reply._replace(arrival=arrival, chunk_times=times))
        return LoadResult(replies, max(free_at), False)

    def run_stage(work):
        """Of the stages of `kexp tune`, only that of the kernels keeps its own process, and so its own environment."""
        return run_isolated(work) if work.args[0].stage == "tables" else work()

    monkeypatch.setattr("kexp.tuning.stages.run_isolated", run_stage)
    monkeypatch.setattr(LoadGenerator, "send", send_and_retime)
    monkeypatch.setattr("kexp.bench.serving.fleet._free_host_bytes", lambda: 2**50)


@pytest.fixture
def device(monkeypatch):
    """Kernel tests run on the GPU where there is one, and otherwise in the interpreter, as a worker sets it up."""
    if HAS_GPU:
        return "cuda"
    from triton.runtime import Autotuner

    monkeypatch.setattr(Autotuner, "do_bench", Autotuner.do_bench)  # later tests give their autotuners their own
    for backend in jit_backends().values():
        backend.prepare_interpreter()
    return "cpu"


@pytest.fixture
def samples():
    if "KEXP_SAMPLES" not in os.environ:
        pytest.skip("KEXP_SAMPLES does not name a folder of public sample files")
    return Path(os.environ["KEXP_SAMPLES"])


@pytest.fixture(scope="session")
def engine_source():
    """The folder of an engine's release, by default the newest, fetched into KEXP_ENGINES if it is not there yet."""
    if "KEXP_ENGINES" not in os.environ:
        pytest.skip("KEXP_ENGINES does not name a folder to keep the engines' source in")

    def fetch(engine, version=None):
        version = version or INTERFACES[engine].known_version
        folder = ENGINES / f"{engine}-{version}"
        ENGINES.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                with TemporaryDirectory(dir=ENGINES) as scratch:
                    download = ("download", "--no-deps", "--only-binary=:all:", f"{engine}=={version}", "-d", scratch)
                    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
                    with ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                        wanted = [name for name in wheel.namelist() if name.endswith((".py", ".json", "METADATA"))]
                        wheel.extractall(Path(scratch, "source"), wanted)
                    Path(scratch, "source").rename(folder)
        return folder / engine

    return fetch


class Done(NamedTuple):
    stdout: str
    stderr: str


@pytest.fixture
def cli(capsys):
    """The command line in this process, which saves its imports, and lets jobs share one supervisor."""

    def call(*words, expect=0):
        status = main([str(word) for word in words])
        done = Done(*capsys.readouterr())
        assert expect in (None, status), done.stdout + done.stderr
        return done

    handler = signal.getsignal(signal.SIGTERM)
    yield call
    signal.signal(signal.SIGTERM, handler)
