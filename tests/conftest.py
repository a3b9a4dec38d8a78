import os
import signal
from pathlib import Path
from typing import NamedTuple

import pytest

from kexp.cli.main import main
from kexp.hardware.detect import visible_gpus

HAS_GPU = bool(visible_gpus())
# Triton reads this when it is imported, so it is settled before any test is collected.
os.environ["TRITON_INTERPRET"] = "0" if HAS_GPU else "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.fixture
def device():
    """Kernel tests run on the GPU where there is one, and otherwise in the interpreter."""
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def samples():
    if "KEXP_SAMPLES" not in os.environ:
        pytest.skip("KEXP_SAMPLES does not name a folder of public sample files")
    return Path(os.environ["KEXP_SAMPLES"])


class Done(NamedTuple):
    stdout: str
    stderr: str


@pytest.fixture
def cli(capsys):
    """The command line in this process, which saves its imports, and lets jobs share one supervisor."""

    def call(*words, expect=0):
        status = main([str(word) for word in words])
        done = Done(*capsys.readouterr())
        assert status == expect, done.stdout + done.stderr
        return done

    handler = signal.getsignal(signal.SIGTERM)
    yield call
    signal.signal(signal.SIGTERM, handler)
