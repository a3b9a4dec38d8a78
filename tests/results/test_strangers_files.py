"""Other people's files are data."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import COMMAND, DATA, QUIET, environment, mlflow_client

MANIFEST, JOURNAL = Path("run/run.json"), Path("run/trials.jsonl")


@pytest.fixture(autouse=True)
def run(in_empty_folder):
    shutil.copytree(DATA / "format_1" / "run", "run")


def replace_once(path, old, new, line=1):
    """Returns the line that was changed."""
    lines = path.read_text().split("\n")
    number = next(number for number in range(line, len(lines) + 1) if old in lines[number - 1])
    lines[number - 1] = lines[number - 1].replace(old, new, 1)
    path.write_text("\n".join(lines))
    return number


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("key", "value"), [("E", "x/../../y"), ("block_shape", ["/../../..", "/y"]), ("triton", "x/../../../y")]
)
def test_no_value_takes_an_export_outside_its_folder(cli, engine, key, value):
    manifest = json.loads(MANIFEST.read_text())
    facts = manifest["provenance"]
    facts["settings"]["dtype"] = "fp8"
    (facts if key == "triton" else facts["shapes"])[key] = value
    MANIFEST.write_text(json.dumps(manifest))
    before = set(Path().rglob("*"))
    cli("export", "run", "--format", engine, "--to", "a/b/c/d", expect=None)
    assert all(Path("a/b/c/d") in path.parents for path in set(Path().rglob("*")) - before if path.is_file())


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"time_us": ', '"time_us": -1, "was": ', "time_us must be a number above 0; got -1"),
        ('"time_us": ', '"time_us": "12.5", "was": ', "time_us must be a number above 0; got '12.5'"),
        ('"time_us"', '"time"', "it lacks 'time_us'"),
        ('"phase"', '"stage"', "it lacks 'phase'"),
        ('"ok"', '"fine"', "status must be one of ok"),
        ('"num_warps": ', '"num_warps": "16 M", "was": ', "num_warps must be a number; got '16 M'"),
        ('"num_warps": ', '"num_warps": "", "was": ', "num_warps must be a number; got ''"),
    ],
)
def test_a_damaged_journal_is_named_with_its_line(cli, old, new, cause, is_last):
    line = replace_once(JOURNAL, old, new, len(JOURNAL.read_text().splitlines()) if is_last else 3)
    error = cli("export", "run", "--format", "vllm", "--to", "tuned", expect=2).stderr
    assert f"trials.jsonl, line {line} " in error and cause in error


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"floor_us": ', '"floor_us": -1, "was": ', "rows[0].floor_us cannot be -1"),
        ('"wall_s": ', '"wall_s": "3", "was": ', "wall_s cannot be '3'"),
        ('"num_warps": ', '"num_warps": "16 M", "was": ', "rows[0].incumbent.num_warps must be a number"),
    ],
)
def test_a_damaged_manifest_is_named_with_its_line(cli, old, new, cause):
    rows = MANIFEST.read_text().split("\n").index('  "rows": [')
    line = replace_once(MANIFEST, old, new, rows)
    assert f"run.json, line {line}: {cause}" in cli("compare", "run", "run", expect=2).stderr


def test_a_manifest_that_lacks_any_key_gives_no_traceback(cli):
    whole = json.loads(MANIFEST.read_text())
    for block in (whole, whole["provenance"], whole["identity"], whole["rows"][0]):
        for key in list(block):
            value = block.pop(key)
            MANIFEST.write_text(json.dumps(whole))
            for words in (("export", "run", "--format", "vllm", "--to", "tuned"), ("compare", "run", "run")):
                error = cli(*words, expect=None).stderr
                assert not error or "run" in error
            block[key] = value


def test_logging_follows_no_link_out_of_the_folder(cli):
    Path("secret").write_text("secret")
    Path("run/experiment.yaml").unlink()
    Path("run/experiment.yaml").symlink_to("../secret")
    cli("ui", "--log-only", "run")
    artifacts = {path.name: path.read_bytes() for path in Path("outputs/mlartifacts").rglob("*") if path.is_file()}
    assert "summary.md" in artifacts and b"secret" not in artifacts.values()


def test_text_between_dollar_signs_is_logged_as_text(cli):
    Path("t.csv").write_text("case.M,config.mode,status,time_us\n1,$\\frac$,ok,5\n1,b,ok,6\n")
    assert cli("run", "replay=t.csv").stderr == ""
    assert "$\\frac$" in {run.data.params.get("mode") for run in mlflow_client("outputs/mlflow.db").search_runs(["1"])}


@pytest.mark.parametrize("command", [COMMAND, [str(Path(sys.executable).with_name("kexp"))]], ids=["module", "script"])
def test_no_python_file_of_the_working_directory_is_imported(command):
    if not os.access(command[0], os.X_OK):
        pytest.skip("kexp is not installed")
    for name in ("signal", "argparse", "json", "yaml", "torch", "multiprocessing"):
        Path(f"{name}.py").write_text("open('imported', 'w')")
    Path(name := "E=8,N=64,device_name=NVIDIA_H100_80GB_HBM3.json").write_text(
        json.dumps({"1": {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 32, "GROUP_SIZE_M": 1}})
    )
    run = ("run", "kernel=matmul", "model=tiny", "hardware=cpu", "cases.M=1", "budget.configs=1", QUIET)
    words = run if command is COMMAND else ("check", name, "--hardware", "h100")
    subprocess.run([*command, *words], env=environment(), check=True, capture_output=True)
    assert not Path("imported").exists()
