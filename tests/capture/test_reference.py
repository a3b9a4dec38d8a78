"""A config is checked against what the program computed when it was captured."""

import shutil
from pathlib import Path

from capturing import OWN_ONLY, capture, launches, pin, statuses
from helpers import DATA, ON_CPU, trials

TUNE = (*ON_CPU, OWN_ONLY, "timing.rounds=2")


def test_partial_sums_zeros_and_an_edited_kernel(cli):
    shutil.copy(DATA / "library.py", ".")
    capture("library.py", 128)
    done = cli("run", "captured", "out=tuned", *TUNE)
    assert statuses("add") == statuses("into_zeros") == statuses("into_any_memory") == {16: "ok", 32: "ok", 64: "ok"}
    assert statuses("loses_a_share") == {16: "ok", 32: "ok", 64: "wrong"}

    assert launches("zeros_at_first")[0]["count"] == 2
    assert statuses("zeros_at_first") == {256: "ok", 16: "wrong"}, "its second launch has replaced its first"
    assert statuses("only_zeros") == {256: "ok"}
    assert "gives only zeros, which proves nothing" in done.stdout + done.stderr
    pin("library.py", 128, 200, flags=["--strict"])

    cli("run", "captured/add.yaml", "out=wider/add", "space.knobs.num_warps=[2,4]", *TUNE)
    tried = {(trial["config"]["BLOCK"], trial["config"]["num_warps"]) for trial in trials("wider/add")}
    assert tried == {(block, warps) for block in (16, 32, 64) for warps in (2, 4)}

    edits = {
        "add": ("at < n) + tl.load(y", "at < n) - tl.load(y"),
        "add_residual": ("tl.store(residual + at, total, at < n)", "pass"),  # it is no scratch that may be left alone
        "histogram": ("at % 16", "at % 8"),  # the total is the same, and yet these are no partial sums
    }
    for old, new in edits.values():
        Path("library.py").write_text(Path("library.py").read_text().replace(old, new))
    cli("run", "captured", "out=edited", *TUNE, expect=1)
    assert {name: set(statuses(name, "edited").values()) for name in edits} == {name: {"wrong"} for name in edits}


FLAGS = """
import torch, triton, triton.language as tl

@triton.jit
def is_positive(x, flags, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(flags + at, tl.load(x + at, at < n) > 0, at < n)

if __name__ == "__main__":
    is_positive[lambda meta: (64 // meta["BLOCK"],)](torch.arange(64.0) - 9, torch.ones(64, dtype=torch.bool), 64, 64)
"""


def test_flags_that_were_all_set_before_are_no_output_of_only_zeros(cli):
    Path("flags.py").write_text(FLAGS)
    capture("flags.py")
    cli("run", "captured", "out=tuned", *ON_CPU, "derived_space.knobs.num_warps=[4]", "timing.rounds=2")
    assert statuses("is_positive") == {16: "ok", 32: "ok", 64: "ok"}
