"""Whichever config wins, a pinned program computes what it would unpinned, at any size and after an upgrade."""

import copy
import random
import sys
import warnings
from pathlib import Path

import pytest
import torch
from helpers import DATA, ON_CPU, kexp, load, trials

from kexp import load_table, pin
from kexp.core.point import point

USERS_SPACE = ("space.knobs.BLOCK=[16,64,256]", "space.knobs.num_warps=[2]")


def with_winner(table, config, has_fallback):
    forced = copy.copy(table)
    forced.entries = [entry._replace(config=point(config)) for entry in table.entries]
    if not has_fallback:  # it would hide a miss
        forced.figures = {case: {**figures, "fallback": None} for case, figures in table.figures.items()}
    return forced


@pytest.mark.parametrize("seed", range(2))
def test_no_winner_changes_a_result_or_its_neighbours(cli, monkeypatch, seed):
    chance = random.Random(seed)
    small, large = chance.choice([(16, 32), (32, 64), (32, 128)])
    captured = [chance.randrange(5, 16), 64 * chance.randrange(1, 3)][seed % 2]  # within every block, or whole blocks
    sizes = [captured, captured + small, *chance.sample(range(1, 257), 2), 256]
    source = (DATA / "authors.py").read_text().replace("<SMALL>", str(small)).replace("<LARGE>", str(large))
    Path("authors.py").write_text(source)
    kexp(
        "capture",
        "--to",
        "captured",
        "--",
        sys.executable,
        "authors.py",
        captured,
        TRITON_INTERPRET="1",
        CUDA_VISIBLE_DEVICES="",
    )
    cli("run", "captured", "out=users", *ON_CPU, *USERS_SPACE, "timing.rounds=2")
    hits = force_every_winner("users", (16, 64, 256), sizes, monkeypatch)
    assert {("length_in_loop", 16), ("masked", 16), ("plain_slots", 256)} <= hits

    # The interpreter ignores num_warps, so one value stands for all.
    cli("run", "captured", "out=derived", *ON_CPU, "derived_space.knobs.num_warps=[2]", "timing.rounds=2")
    hits = force_every_winner("derived", (), sizes, monkeypatch)
    assert {("length_in_loop", small // 2), ("masked", small // 2), ("plain_row", None)} <= hits
    assert {block for name, block in hits if name in ("plain_row", "plain_slots", "length_in_row")} == {None}


def force_every_winner(folder, blocks, sizes, monkeypatch):
    """Returns each kernel with each block that has served the first size, which is the one that was captured."""
    unpinned, hits = load(Path("authors.py")), set()
    for name, launcher in unpinned.LAUNCHERS.items():
        right = {n: launcher(n) for n in sizes}
        table = load_table(f"{folder}/{name}", device="Triton interpreter")
        statuses = {point(trial["config"]): trial["status"] for trial in trials(f"{folder}/{name}")}
        # Even a config that was never tried, because no pin could serve it, must do no harm.
        untried = [point({**table.entries[0].config, "BLOCK": block, "num_warps": 2}) for block in blocks]
        for config in dict.fromkeys([*statuses, *untried]):
            for release in ("", "1") if statuses.get(config, "ok") == "ok" else ():
                monkeypatch.setenv("NEW", release)
                program = load(Path("authors.py"))
                pin(getattr(program, name), with_winner(table, config, has_fallback=bool(release)))
                for n in sizes:
                    with warnings.catch_warnings(record=True, action="always") as missed:
                        assert torch.equal(program.LAUNCHERS[name](n), right[n]), (name, config, n, release)
                    assert all((memory == 7).all() for memory in program.neighbours), (name, config, n, release)
                    if n == sizes[0] and not release and config in statuses:
                        assert not missed, "whatever may win must serve the launch that it was tuned on"
                        hits.add((name, config.get("BLOCK")))
    monkeypatch.delenv("NEW")
    return hits
