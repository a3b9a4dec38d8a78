"""kexp installed outside the checkout. Its dependencies are borrowed from this environment, to save the download."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import QUIET, ROOT, table

pytestmark = pytest.mark.skipif(not find_spec("hatchling"), reason="needs hatchling")
OFFLINE = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
QUICKSTART = ("run", "experiment=quickstart", "budget.configs=1", "cases.M=[1]", "out=outputs/quickstart")


def call(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source():
    for name in ("kexp", "conf", "experiments"):
        shutil.copytree(ROOT / name, Path("source", name), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, "source")
    return Path("source").absolute()


def installed(requirement):
    """A caller of the command, with a home and a working directory of its own."""
    venv.create(prefix := Path("env").absolute())
    (packages,) = prefix.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    call(prefix / "bin/python", "-m", "pip", "install", *OFFLINE, requirement)
    shutil.rmtree("source")
    for name in ("home", "work"):
        Path(name).mkdir()
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "XDG_"))}
    variables["HOME"] = str(Path("home").absolute())
    return lambda *words: call(prefix / "bin/kexp", *words, cwd="work", env=variables)


def files(folder):
    return {path for path in Path(folder).rglob("*") if path.is_file()}


def test_from_a_wheel_it_writes_only_here_and_in_caches(source):
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", "dist", source)
    kexp = installed(*Path("dist").glob("kexp-*.whl"))
    before = files("env")
    kexp(*QUICKSTART)
    assert table("work/outputs/quickstart")["entries"]
    assert Path("work/outputs/mlflow.db").exists()
    assert files("env") == before
    assert [path.name for path in Path("work").iterdir()] == ["outputs"]
    assert {path.name for path in Path("home").iterdir()} <= {".cache", ".triton", ".nv"}
    assert "fused_moe" in kexp("schema")
    for line in re.search(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1].splitlines():
        assert kexp(*shlex.split(line)[1:])
    assert Path("work/outputs/softmax_py/table.json").exists(), "outputs/softmax is for the YAML's table"
    assert "tiny_llama" in kexp("run", "experiment=serving_quickstart", "--cfg", "job")


def test_pip_has_no_cause_to_replace_any_servers_torch_or_triton():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = [*project["dependencies"], *project["optional-dependencies"]["serving"]]
    assert [text for text in listed if text.startswith(("torch", "triton"))] == ["torch", "triton"]


def test_an_old_triton_is_refused_only_where_a_kernel_would_run(cli, monkeypatch):
    monkeypatch.setattr("kexp.config.experiment.triton_version", lambda: "3.4.0")
    assert "this environment has 3.4.0" in cli(*QUICKSTART, expect=2).stderr
    assert cli("tune", ROOT / "experiments/models/llama_8b", "--lora-rank", 8, "--plan").stdout


def test_from_a_git_url(source):
    author = ("-c", "user.name=kexp", "-c", "user.email=kexp@example.invalid")
    for words in (["init"], ["add", "."], [*author, "commit", "--message", "All of it"]):
        call("git", *words, cwd=source)
    installed(f"git+{source.as_uri()}")(*QUICKSTART, QUIET)
    assert table("work/outputs/quickstart")["entries"]
