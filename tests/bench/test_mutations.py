"""Planted bugs in five Triton kernels, through the whole of `kexp run`."""

import runpy

import pytest
from helpers import ROOT

mutations = runpy.run_path(str(ROOT / "benchmarks" / "mutations.py"))


@pytest.mark.parametrize("dtype", [pytest.param("bf16", marks=pytest.mark.gpu), "fp16", "fp32", "fp64"])
def test_every_bug_is_caught_and_no_right_kernel_is_refused(dtype, device):
    bugs = (*mutations["BUGS"], mutations["SCALES"][dtype][0])
    found = mutations["verdicts"](dtype, bugs, 1, *["hardware=cpu"] * (device == "cpu"))
    assert len(found) == 5 * 7
    if dtype == "bf16":  # one term in two hundred moves a softmax by about one rounding of this type
        del found["softmax", 0, "off_by_one"]
    assert found == {key: "ok" if key[2] == "none" else "wrong" for key in found}
