from pathlib import Path

import pytest

from kexp.core import processes


@pytest.mark.parametrize(
    ("slurm", "quota", "cores"), [("", "max 100000", 64), ("8", "max 100000", 8), ("8", "250000 100000", 3)]
)
def test_the_cores_are_those_granted(monkeypatch, slurm, quota, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", slurm)
    monkeypatch.setattr(processes, "CPU_QUOTA", Path("cpu.max"))
    Path("cpu.max").write_text(quota)
    assert processes.usable_cores() == cores
