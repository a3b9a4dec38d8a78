"""A run resumes only while every file that its kernel or its server has read is unchanged."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import DATA, ON_CPU, QUIET, table, trials, write_json, write_yaml
from safetensors.numpy import save_file

KERNEL = """
import importlib, subprocess, torch
from pathlib import Path
HERE = Path(__file__).parent
def last_number(text): return float(text.split()[-1])
{at_import}
def inputs(n): return (torch.ones(n),)
def reference(x): return x * 2
def run(x, k): return x * {factor}
"""
# Each has the kernel's line at import, its factor, and the file that holds that factor.
READERS = {
    "at import": ("TEXT = (HERE / 'kernel.cu').read_text()", "last_number(TEXT)", "kernel.cu"),
    "in run": ("", "last_number((HERE / f'variant{k}.txt').read_text())", "variant2.txt"),
    "a late import": ("", "importlib.import_module('late').FACTOR", "late.py"),
    "a program's header": (
        "",
        "last_number(subprocess.check_output(['sh', 'compile', '-I', 'inc', 'main.cu'], cwd=HERE, text=True))",
        "inc/factor.cuh",
    ),
}
FILES = {
    "kernel.cu": "2",
    "variant1.txt": "2",
    "variant2.txt": "2",
    "late.py": "FACTOR = 2",
    "compile": 'cat "$3" "$2/factor.cuh"',
    "main.cu": '#include "factor.cuh"\n',
    "inc/factor.cuh": "2",
    "unread.txt": "2",
}


def write(name, text):
    Path("src", name).parent.mkdir(parents=True, exist_ok=True)
    Path("src", name).write_text(text)


@pytest.fixture
def run(cli):
    def call(at_import, factor):
        write("own.py", KERNEL.format(at_import=at_import, factor=factor))
        write_yaml("own.yaml", kernel={"source": "src/own.py"}, cases={"n": 4}, space={"knobs": {"k": [1, 2]}})
        return cli("run", "own.yaml", *ON_CPU, "timing.rounds=1", "out=run", expect=None).stderr

    for name, text in FILES.items():
        write(name, text)
    return call


@pytest.mark.parametrize("reader", READERS)
def test_an_edit_of_a_file_that_the_kernel_reads_starts_a_new_run(run, cli, reader):
    *kernel, name = READERS[reader]
    run(*kernel)
    assert {trial["status"] for trial in trials("run")} == {"ok"}
    write("unread.txt", "3")
    assert "Resuming" in run(*kernel)

    write(name, FILES[name].replace("2", "3"))
    said = run(*kernel)
    assert "has moved" in said and name in said
    assert {trial["config"]["k"]: trial["status"] for trial in trials("run")}[2] == "wrong"
    (earlier,) = Path().glob("run.20*")
    shutil.rmtree("src")
    cli("run", earlier / "experiment.yaml", "out=again")
    assert {trial["status"] for trial in trials("again")} == {"ok"}
    assert table("again")["provenance"]["kernel_hash"] == table(earlier)["provenance"]["kernel_hash"]


def test_what_the_kernel_writes_is_no_input_and_a_token_is_not_copied(run):
    write("count.txt", "0")
    write("token", "abc")
    counting = """def count():
    (HERE / "count.txt").write_text((HERE / "count.txt").read_text() + "1")
    subprocess.run("date +%N > built.txt", shell=True, cwd=HERE)
    return 2 * bool((HERE / "built.txt").read_text() + (HERE / "token").read_text())"""
    run(counting, "count()")
    assert "Resuming" in run(counting, "count()")
    assert [path.name for path in Path("run/kexp_inputs/kernel").iterdir()] == ["own.py"]


DATA_READER = """
import glob, os, numpy as np
from safetensors.torch import load_file
if not (HERE / "cache.pt").exists(): torch.save(torch.ones(1), HERE / "cache.pt")
torch.load(HERE / "cache.pt")
def factor():
    os.listdir(HERE), list(HERE.rglob("*.npy")), glob.glob(f"{HERE}/parts/*.bin"), list((HERE / "outputs").iterdir())
    with open(HERE / "calls.log", "a+") as log: log.write("called")
    np.save(HERE / "last.npy", np.random.rand(1)), torch.save(torch.rand(1), HERE / "last.pt")
    np.memmap(HERE / "m.bin", dtype="f4"), torch.from_file(str(HERE / "t.bin"), size=1), np.load(HERE / ".data/h.npy")
    return "table.h5" and load_file(HERE / "w.safetensors")["s"].item()
"""


def test_native_readers_hidden_folders_and_listings_count_and_outputs_beside_the_kernel_do_not(cli):
    def make(number):
        value = np.full(1, number, "f4")
        for name in (f"parts/{number}.bin", f"outputs/{number}/state", ".data/h.npy", "table.h5"):
            write(name, str(number))
        save_file({"s": value}, "src/w.safetensors")
        value.tofile("src/m.bin"), value.tofile("src/t.bin"), np.save("src/.data/h.npy", value)
        np.save(f"src/parts/{number}.npy", value)

    write("own.py", KERNEL.format(at_import=DATA_READER, factor="factor()"))
    write_yaml("own.yaml", kernel={"source": "src/own.py"}, cases={"n": 4}, space={"knobs": {"k": [1, 2]}})
    words = ("run", "own.yaml", *ON_CPU, "timing.rounds=1", "out=src/run")
    make(2)
    write("calls.log", "")
    cli(*words)
    assert "Resuming" in cli(*words).stderr
    make(3)
    causes = cli(*words, expect=None).stderr.partition("since it had another ")[2].splitlines()[0]
    files, globs = (
        {"w.safetensors", "m.bin", "t.bin", ".data/h.npy", "table.h5"},
        {"**/*.npy", "parts/*.bin", "outputs/*"},
    )
    assert set(causes.split(", ")) == files | globs and {trial["status"] for trial in trials("src/run")} == {"wrong"}
    assert "Resuming" in cli(*words, expect=None).stderr


def test_a_server_starts_anew_once_its_own_script_or_what_that_runs_has_changed(cli):
    def run(edited, text):
        write(edited, text)
        Path("src", edited).chmod(0o755)
        os.utime(Path("src", edited), (0, 0))
        return cli("run", "own.yaml", "hardware=cpu", QUIET, "timing.rounds=1", "out=run", expect=None).stderr

    server, script = (
        (DATA / "paced_server.py").read_text(),
        '#!/bin/sh\nexec "$1" "$(dirname "$0")/server.py" "$2" >out.log',
    )
    write_yaml(
        "own.yaml",
        engine={"command": ["src/serve", "{python}", "{port}"], "knobs": {"level": {"env": "LEVEL"}}},
        workload={"samples": 2, "input_len": 8, "output_len": 2, "warmup": 0},
        space={"knobs": {"level": [1, 2]}},
    )
    write("server.py", server)
    run("serve", "#!/bin/sh\nexit 1")
    assert "since it had another src/serve" in run("serve", script)
    assert {trial["status"] for trial in trials("run")} == {"ok"} and "Resuming" in run("serve", script)
    assert "since it had another src/server.py" in run("server.py", server + "# edited\n")


def test_a_server_starts_anew_once_its_tables_or_its_script_have_changed(cli):
    shutil.copy(DATA / "paced_server.py", "server.py")
    os.utime("server.py", (0, 0))
    knobs = {"tables": {"env": "TABLES", "loaded": "Using {value}"}}
    write_yaml(
        "own.yaml",
        engine={"command": ["{python}", "server.py", "{port}"], "knobs": knobs},
        workload={"samples": 2, "input_len": 8, "output_len": 2, "warmup": 0},
        space={"knobs": {"tables": [None, "tuned"]}},
    )
    words = ("run", "own.yaml", "hardware=cpu", QUIET, "timing.rounds=1", "out=run")
    write_json("tuned/table.json", block=16)
    cli(*words)
    assert "Resuming" in cli(*words).stderr
    write_json("tuned/table.json", block=32)
    Path("server.py").write_text(Path("server.py").read_text() + "# edited\n")
    assert f"since it had another server.py, {Path('tuned').absolute()}" in cli(*words).stderr


@pytest.mark.parametrize(
    "lookup",
    [
        "FACTOR = last_number(FILE.read_text()) if FILE.exists() else 2",
        "import os; FACTOR = last_number(FILE.read_text()) if os.path.isfile(FILE) else 2",
        "try: FACTOR = last_number(open(FILE).read())\nexcept FileNotFoundError: FACTOR = 2",
    ],
)
def test_an_optional_file_that_appears_starts_a_new_run(run, lookup):
    kernel = f"FILE = HERE / 'local[1].txt'\n{lookup}", "FACTOR"
    run(*kernel)
    assert "Resuming" in run(*kernel)
    write("local[1].txt", "3")
    assert "has moved" in run(*kernel) and {trial["status"] for trial in trials("run")} == {"wrong"}


@pytest.mark.parametrize(
    "making",
    [
        "if not (HERE / 'made.txt').exists(): (HERE / 'made.txt').write_text('2')",
        "import os; os.open(HERE / 'made.lock', os.O_RDWR | os.O_CREAT)",
    ],
)
def test_a_file_that_the_kernel_makes_if_it_is_missing_starts_no_new_run(run, making):
    kernel = making, "2"
    run(*kernel)
    assert "Resuming" in run(*kernel)


@pytest.mark.parametrize(("read", "name"), [("ml-packages/f", "ml-packages/f"), ("link/../f", "disk/f")])
def test_an_unusual_path_hides_no_edit(run, read, name):
    write(name, "2")
    write("disk/data/any", "")
    Path("src/link").symlink_to("disk/data")
    kernel = "", f"last_number((HERE / '{read}').read_text())"
    run(*kernel)
    write(name, "3")
    assert "has moved" in run(*kernel)
