"""Spaces that branch, group their knobs, and sweep some at run time, with a user's kernel."""

import json
from pathlib import Path

import pytest
from helpers import ON_CPU, table, trials, write_kernel

KERNEL = """
import torch
from steady import pause
def inputs(n): return (torch.ones(n),)
def reference(x): return x
def run(x, kind, first, splits=1):
    pause(0.001 if (kind, first, splits) == ("split", {"B": 2}, 3) else 0.006)
    return x.clone()
"""
EXPERIMENT = """
kernel: {source: own.py}
cases: {n: [4, 8]}
strategy: grid
space:
  knobs:
    first: {B: [1, 2]}
  runtime: [splits]
  branches:
    kind:
      whole:
        constraints: [n <= 4]
      split:
        knobs: {splits: 2..4}
        constraints: [splits < n]
        hints: [splits != 2]
  default: {kind: split, first: {B: 1}, splits: 2}
"""


@pytest.fixture(autouse=True)
def experiment(in_empty_folder):
    write_kernel(KERNEL)
    Path("own.yaml").write_text(EXPERIMENT)


def tried():
    return sorted((t["case"]["n"], t["config"]["first.B"], t["config"].get("splits", 0)) for t in trials("run"))


def test_branches_compete_and_the_table_is_nested(cli):
    cli("run", "own.yaml", *ON_CPU, "out=run")
    small = [(4, B, splits) for B in (1, 2) for splits in (0, 3)]
    large = [(8, B, splits) for B in (1, 2) for splits in (3, 4)]
    assert tried() == sorted([*small, *large, (4, 1, 2), (8, 1, 2)]), "a hint does not bind the incumbent"
    winner = {"kind": "split", "first": {"B": 2}, "splits": 3}
    assert [entry["config"] for entry in table("run")["entries"]] == [winner] * 2
    assert json.loads(cli("lookup", "run", "n=3").stdout)["match"] == "default"
    cli("run", "own.yaml", *ON_CPU, "out=again", "incumbent=run", "budget.configs=1")
    assert [entry["config"] for entry in table("again")["entries"]] == [winner] * 2


def test_run_time_knobs_do_not_count_against_the_budget(cli):
    cli("run", "own.yaml", *ON_CPU, "out=run", "budget.configs=1")
    assert tried() == [(4, 1, 2), (4, 1, 3), (8, 1, 2), (8, 1, 3), (8, 1, 4)]


def test_the_selector_can_keep_one_branch(cli):
    assert "Space: 6 configs" in cli("run", "own.yaml", "space.knobs.kind=split", "dry_run=true").stdout


@pytest.mark.parametrize(
    ("word", "named"), [("space.knobs.kind=splt", "Did you mean 'split'"), ("space.runtime=[split]", "'splits'")]
)
def test_a_misspelt_name(cli, word, named):
    assert named in cli("run", "own.yaml", word, "dry_run=true", expect=2).stderr
