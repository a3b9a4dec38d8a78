"""Capture, tune and pin, on programs that have no line for kexp."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from capturing import OWN_ONLY, capture, launches, pin, statuses
from helpers import DATA, ON_CPU, kexp, mlflow_client, table, trials

from kexp.report.pages import batch_page
from kexp.results.batch import BatchResult


def give_space(kernel, **space):
    with Path(f"captured/{kernel}.yaml").open("a") as file:
        yaml.safe_dump({"space": space}, file)


def test_a_training_program_with_two_ranks(cli):
    shutil.copy(DATA / "training.py", "train.py")
    done = capture("train.py", 32)
    assert list(map(json.loads, done.stdout.splitlines())) == [{"scaled_square": 2, "multiply_in_place": 2}] * 2
    assert {path.stem for path in Path("captured").glob("*.yaml")} == {"scaled_square", "multiply_in_place", "descend"}
    (forward,) = launches("scaled_square")
    assert (forward["count"], forward["arguments"]["x"]["strides"]) == (6, [1, 2])
    assert len(forward["blocks"]) == 2

    space = {"knobs": {"BLOCK": [64]}, "constraints": ["BLOCK >= 2"]}  # the user's word that it suits any size
    give_space("descend", **space)
    summary = cli("run", "captured/", "out=tuned/", *ON_CPU, OWN_ONLY).stdout
    assert statuses("scaled_square") == statuses("multiply_in_place") == {2: "ok", 8: "ok", 32: "ok"}
    assert statuses("descend") == {2: "ok", 64: "ok"}
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in summary.splitlines() if line.startswith("|")][
        2:
    ]
    shares = [int(row[1].rstrip("%")) for row in rows]
    assert shares == sorted(shares, reverse=True)
    assert sorted(row[-1] for row in rows) == ["2 of 2", "3 of 3", "3 of 3"]
    assert not list(Path("tuned").rglob("memory-pages"))
    page = batch_page(BatchResult.read(Path("tuned")))
    together = float(summary.partition("Together these kernels are ")[2].partition("x")[0])
    assert page.metrics["gain"] == pytest.approx(together, abs=0.006) and list(page.plots) == ["jobs"]
    assert page.files["deploy/pin/descend/table.json"] == Path("tuned/descend/table.json").read_text()

    winners = {
        name: table(f"tuned/{name}")["entries"][0]["config"]["BLOCK"] for name in json.loads(done.stdout.split("\n")[0])
    }
    done = pin("train.py", 48, flags=["--strict", "--list-missed"])
    assert list(map(json.loads, done.stdout.splitlines())) == [winners] * 2
    assert done.stderr.count("train:scaled_square: cols=48 dtypes=fp32,fp32") == 1

    capture("train.py", 64)
    descend = yaml.safe_load(Path("captured/descend.yaml").read_text())
    assert (descend["cases"], descend["space"]) == ({"launch": [0, 1]}, space)


def test_a_programs_secrets_reach_neither_its_capture_nor_its_tuning(monkeypatch):
    monkeypatch.setenv("TEST_HF_TOKEN", "SECRET_inherited")
    Path("kernels.py").write_text(
        "import os, triton, triton.language as tl\n"
        "print('logged in with', os.environ['TEST_HF_TOKEN'])\n"
        "@triton.jit\n"
        "def fill(out): tl.store(out, 1.0)\n"
    )
    Path("train.py").write_text("import torch, kernels\nkernels.fill[(1,)](torch.zeros(1))\n")
    said = capture("train.py", "--api-key", "SECRET_argument").stderr
    done = kexp("run", "captured", "hardware=cpu", "timing.rounds=1", OWN_ONLY, "out=tuned")
    assert "logged in with ***" in Path("tuned/fill/worker.log").read_text() and Path("outputs/mlflow.db").exists()
    assert "SECRET" not in said + done.stdout + done.stderr
    assert not [path for path in Path().rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]


def test_launches_that_are_hard_to_replay(cli):
    for name in ("odd_launches.py", "autotuners.py"):
        shutil.copy(DATA / name, ".")
    listed = capture("odd_launches.py", 4, flags=["--max-keys", 2]).stderr
    assert "addresses holds raw pointers" in listed
    assert "unnamed, at n=1 dtypes=fp32: no module's file has the kernel by name" in listed
    assert "at rows=16 dtypes=fp32,fp32: the kernel has more keys than --max-keys 2" in listed
    assert len(launches("counting")) == 1, "a launch inside torch.compile"
    assert len(launches("aliased")[0]["blocks"]) == 1

    give_space("row_sum", knobs={"BLOCK": [4, 16]})
    summary = cli("run", "captured", "out=tuned", *ON_CPU, OWN_ONLY, "timing.rounds=2").stdout
    assert statuses("one_block") == {16: "ok", 8: "wrong", 32: "ok"}
    assert statuses("past_its_view") == {16: "ok", 8: "wrong"}
    (by_mode,) = table("tuned/by_mode")["entries"]
    assert by_mode["case"] == {"SIGN": 200, "ROUNDING": "Rounding.UP", "FLAGS": 10, "dtypes": "fp32"}
    assert statuses("aliased") == {8: "ok", 16: "ok"}
    assert statuses("with_scratch") == {4: "ok", 8: "ok", 16: "wrong", 32: "wrong"}
    errors = " ".join(trial.get("error", "") for trial in trials("tuned/with_scratch"))
    assert "the argument x, which" in errors
    assert "it changes the argument y" in errors
    assert statuses("times_one") == {8: "ok"}, "no other could be checked"
    assert {trial["status"] for kernel in ("described", "shrinking") for trial in trials(f"tuned/{kernel}")} == {"ok"}
    assert "outvoted: **Most other configs disagree with the captured one** at n=4 dtypes=fp32 (2 of 2)" in summary
    assert summary.count("disagree") == 3, "the others are past_its_view and with_scratch"

    cli("run", "captured/with_scratch.yaml", "kernel.scratch=[]", "out=tuned/with_scratch", *ON_CPU, OWN_ONLY)
    assert statuses("with_scratch")[8] == "wrong"

    # A block of 4 is right for the row that was captured, and would drop most of a longer one.
    narrow = table("tuned/row_sum")
    narrow["entries"][0]["config"] = {"BLOCK": 4}
    Path("tuned/row_sum/table.json").write_text(json.dumps(narrow))
    warnings = pin("odd_launches.py", 4, 100).stderr
    assert "using what its launcher passes" in warnings
    assert "has no table for odd_launches:through_pointers, so it autotunes" in warnings


def test_pin_all_reaches_kernels_from_before_and_after(cli):
    shutil.copy(DATA / "autotuners.py", ".")
    Path("program.py").write_text(
        "import sys, torch, autotuners\n"
        "if sys.argv[1] != 'plain':\n"
        "    import kexp; kexp.pin_all('tuned', strict=True, list_missed=True)\n"
        "import later\n"
        "for module in (autotuners, later):\n"
        "    module.launch('pruning', torch.ones(int(sys.argv[2]), 32))\n"
        "    print(module.pruning.best_config.kwargs['ROWS'])\n"
    )
    shutil.copy("autotuners.py", "later.py")
    assert "past --max-gib" in capture("program.py", "plain", 16, flags=["--max-gib", 1e-6]).stderr
    assert "Left out" not in capture("program.py", "pinned", 16).stderr
    cli("run", "captured", "out=tuned", *ON_CPU, OWN_ONLY, "timing.rounds=2")
    done = pin("program.py", "pinned", 8)
    assert done.stdout.split() == ["16", "16"]
    assert "autotuners:pruning: rows=8" in done.stderr
    assert "later:pruning: rows=8" in done.stderr

    Path("captured/memory-pages", launches("pruning")[0]["blocks"]["0"]["before"][0]).write_bytes(
        b"version https://git-lfs"
    )
    assert "cannot read the tensors" in cli("run", "captured/pruning.yaml", *ON_CPU, expect=2).stderr
    assert "from 0 to 0" in cli("run", "captured/pruning.yaml", "cases.launch=[3]", *ON_CPU, expect=2).stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["capture", "--to", ".", "--", "true"], "holds other files"),
        (["capture", "--to", "new", "--", "no-such-program"], "cannot run no-such-program"),
        (["pin", "nowhere", "--", "true"], "is not a folder"),
        (["pin", ".", "--", "true"], "names a Triton kernel"),
    ],
)
def test_bad_input(cli, words, message):
    Path("mine.txt").touch()
    assert message in cli(*words, expect=2).stderr


def test_jobs_that_are_logged_as_they_end_come_under_the_captures_one_page(cli):
    shutil.copy(DATA / "training.py", "train.py")
    capture("train.py", 32)
    cli("run", "captured/", "out=tuned/", "hardware=cpu", "budget.configs=1")
    pages = mlflow_client("outputs/mlflow.db").search_runs(["1"], "tags.kexp.run != ''")
    (top,) = (page for page in pages if "mlflow.parentRunId" not in page.data.tags)
    assert [page.data.tags["mlflow.parentRunId"] for page in pages if page is not top] == [top.info.run_id] * 3


PACKED = """
import torch, triton, triton.language as tl
def double(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)
configs = [triton.Config({"BLOCK": block}) for block in (128, 256)]
by_length = triton.autotune(configs, ["n"])(triton.jit(double))
any_length = triton.autotune(configs, [])(triton.jit(double))
for n in [*range(5, 25), *[256] * 50]:
    for kernel in by_length, any_length:
        kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](torch.rand(n), torch.empty(n), n)
"""


def test_a_busy_key_is_tuned_and_a_keys_sizes_share_one_entry(cli):
    Path("packed.py").write_text(PACKED)
    capture("packed.py", flags=["--max-keys", 2])
    cli("run", "captured", "out=tuned", *ON_CPU, "timing.rounds=2", "budget.configs=2")
    assert (256, 50) in [(launch["key"]["n"], launch["count"]) for launch in launches("by_length")]
    assert {"n": 256, "dtypes": "fp32,fp32"} in [entry["case"] for entry in table("tuned/by_length")["entries"]]
    (entry,) = table("tuned/any_length")["entries"]
    sizes = {launch["sizes"]["n"] for launch in (entry["launch"], *entry["other_launches"])}
    assert entry["confirmed"] and sizes == {launch["arguments"]["n"] for launch in launches("any_length")} > {256}
