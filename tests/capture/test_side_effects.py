"""Tuning a capture runs the program's own code, as the program found it, and none of its side effects."""

from pathlib import Path

from capturing import OWN_ONLY, capture, statuses
from helpers import ON_CPU, ROOT, kexp, trials

KERNEL = """
@triton.autotune([triton.Config({{"BLOCK": block}}) for block in {blocks}], [], {options})
@triton.jit
def {name}(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, 8), tl.load(x + tl.arange(0, 8)) + 1)
"""
HEAD = """
import os, pathlib, torch, triton, triton.language as tl
def save(name):
    pathlib.Path(name).write_text(os.environ.get("LR", "0.001"))
"""
SCRIPT = """
import shadowed, saves_on_import
class Settings:
    largest = 16
    def save(self):
        save("settings.txt")
settings, blocks = Settings(), []
settings.save()
def register(block):
    blocks.append(block)
register(8)
register(settings.largest)
def prune(configs, *_, **__):
    save("pruned.txt")
    return configs
"""


def kernel(name, blocks=(8, 16), options=""):
    return KERNEL.format(name=name, blocks=blocks, options=options)


def test_no_file_of_the_users_is_overwritten():
    Path("installed").mkdir()
    Path("installed/shadowed.py").write_text("raise SystemExit('the installed copy was imported')")
    Path("shadowed.py").write_text(HEAD + kernel("in_checkout"))
    Path("saves_on_import.py").write_text(HEAD + "save('imported.txt')" + kernel("in_module"))
    pruned = kernel("with_pruner", options='prune_configs_by={"early_config_prune": prune}')
    launches = "for one in in_script, with_pruner, shadowed.in_checkout, saves_on_import.in_module:\n"
    launches += "    one[(1,)](torch.ones(8))"
    Path("train.py").write_text(HEAD + SCRIPT + kernel("in_script", "blocks") + pruned + launches)
    capture("train.py", LR="0.5", PYTHONPATH=f"{ROOT}:{Path('installed').absolute()}")

    done = kexp("run", "captured", "out=tuned", *ON_CPU, OWN_ONLY, expect=2, PYTHONPATH=f"{ROOT}:installed")
    assert {Path(name).read_text() for name in ("settings.txt", "pruned.txt", "imported.txt")} == {"0.5"}
    assert statuses("in_script") == statuses("in_checkout") == {8: "ok", 16: "ok"}
    for name in ("imported.txt", "pruned.txt"):
        assert f"would write {name}. Move the kernel" in done.stderr


def test_neither_a_standard_modules_name_nor_tempfile_excuses_an_effect():
    Path("runs").mkdir()
    Path("trace.py").write_text(HEAD + "save('log.txt')" + kernel("named_alike"))
    Path("logged.py").write_text(HEAD + "import tempfile; tempfile.mkdtemp(dir='runs')" + kernel("with_folder"))
    Path("scratch.py").write_text(HEAD + "import tempfile; tempfile.TemporaryDirectory()" + kernel("with_scratch"))
    launches = "for one in trace.named_alike, logged.with_folder, scratch.with_scratch: one[(1,)](torch.ones(8))"
    Path("train.py").write_text(f"import logged, scratch, torch, trace\n{launches}")
    capture("train.py", LR="0.5")

    kexp("run", "captured", "out=tuned", *ON_CPU, OWN_ONLY, expect=2)
    assert Path("log.txt").read_text() == "0.5" and len(list(Path("runs").iterdir())) == 1
    assert statuses("with_scratch") == {8: "ok", 16: "ok"}


WITH_INPUTS = """
import argparse, os, torch, triton, triton.language as tl
os.environ["SHIFT"] = "5"
parser = argparse.ArgumentParser()
parser.add_argument("--scale", type=int, default=1)
parser.add_argument("--api-key")
args = parser.parse_args()
SCALE = tl.constexpr(args.scale * int(os.environ.get("FACTOR", "1")) + int(os.getenv("SHIFT", "0")))
print(os.environ["UNRELATED"])
@triton.autotune([triton.Config({"BLOCK": block}) for block in (8, 16)], [])
@triton.jit
def scaled(x, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, 8), tl.load(x + tl.arange(0, 8)) * SCALE)
scaled[(1,)](torch.ones(8))
"""


def test_a_scripts_constants_come_from_the_arguments_and_variables_that_it_had():
    Path("train.py").write_text(WITH_INPUTS)
    capture("train.py", "--scale", 3, "--api-key", "SECRET_argument", FACTOR="7", UNRELATED="SECRET_variable")
    kexp("run", "captured", "out=tuned", *ON_CPU, "timing.rounds=1")
    assert {trial["status"] for trial in trials("tuned/scaled")} == {"ok"}
    assert not [path for path in Path().rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]
