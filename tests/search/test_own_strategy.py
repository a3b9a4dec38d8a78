"""A user's own strategy."""

from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent, indent

import pytest
from helpers import MIXTRAL, QUIET, ROOT, table, trials, write_yaml

RUN = ("run", "replay=times.csv", "strategy.source=mine.py", QUIET, "out=run")
IN_ORDER = """
import json
class Strategy:
    def __init__(self, space, seed, step=1):
        self.configs = [{"B": B} for B in space.knobs["B"][::step]]
    def ask(self, count, tried):
        return [config for config in self.configs if config not in tried][:count]
    def tell(self, config, times):
        print(json.dumps([config, {case["M"]: time for case, time in times.items()}]), file=open("told", "a"))
"""


@pytest.fixture(autouse=True)
def recording(in_empty_folder):
    rows = [
        f"{M},{B},{'wrong,' if (M, B) == (2, 3) else f'ok,{12 / B}'},{int(B == 1)}"
        for M in (1, 2)
        for B in (1, 2, 3, 4)
    ]
    Path("times.csv").write_text("\n".join(["case.M,config.B,status,time_us,incumbent", *rows]))


def write_strategy(methods=""):
    """Later methods replace the plain ones."""
    Path("mine.py").write_text(IN_ORDER + indent(dedent(methods), "    "))


def tried():
    return list(dict.fromkeys(trial["config"]["B"] for trial in trials("run")))


def test_it_proposes_learns_and_takes_settings(cli):
    write_strategy()
    cli(*RUN, "strategy.step=2")
    assert tried() == [1, 3]
    assert Path("told").read_text().splitlines()[-1] == '[{"B": 3}, {"1": 4.0, "2": null}]'
    assert table("run")["provenance"]["strategy"] == "mine"


def test_a_file_names_it_relative_to_itself(cli):
    write_strategy()
    Path("elsewhere").mkdir()
    cli(
        "run",
        write_yaml("elsewhere/e.yaml", replay="../times.csv", strategy={"source": "../mine.py"}),
        QUIET,
        "out=run",
    )
    assert tried() == [1, 2, 3, 4]


def test_its_source_and_its_settings_are_part_of_the_identity(cli):
    write_strategy()
    cli(*RUN)
    assert "Resuming" in cli(*RUN).stderr
    assert "another strategy_settings" in cli(*RUN, "strategy.step=2").stderr
    write_strategy("edited = True")
    assert "another strategy_hash" in cli(*RUN, "strategy.step=2").stderr


def test_repeats_cost_no_budget_and_end_the_search(cli):
    write_strategy("def ask(self, count, tried): return [{'B': 2.0}]")
    assert "proposed nothing new" in cli(*RUN).stderr
    assert tried() == [1, 2] and type(trials("run")[-1]["config"]["B"]) is int


@pytest.mark.parametrize(
    "method", ["__init__(self, space, seed)", "ask(self, count, tried)", "tell(self, config, times)"]
)
def test_an_error_shows_the_users_own_traceback(cli, method):
    write_strategy(f"def {method}: return 1 / 0")
    error = cli(*RUN, expect=2).stderr
    assert 'mine.py", line 10' in error and "ZeroDivisionError" in error and "kexp/search" not in error


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def ask(self, count, tried): return [{'b': 1}]", "'b', which is not a knob. Did you mean 'B'"),
        ("def ask(self, count, tried): return [{'B': 9}]", "B=9, which is not one of that knob's values"),
        ("def ask(self, count, tried): return [{}]", "must set every knob"),
        ("def ask(self, count, tried): return [2]", "must return a list of dicts"),
        ("def ask(self, count, tried): return [{'B': 2}] * 999", "returned 999 configs"),
        ("tell = None", "it lacks tell"),
        ("def broken(", "SyntaxError"),
    ],
)
def test_a_broken_strategy_is_named(cli, code, message):
    write_strategy(code)
    assert message in cli(*RUN, expect=2).stderr


@pytest.mark.skipif(not find_spec("optuna"), reason="needs optuna")
def test_the_example_on_optuna(cli):
    source = ROOT / "experiments/extending/optuna_search.py"
    cli("run", f"replay={MIXTRAL}", f"strategy.source={source}", "budget.configs=40", QUIET, "out=run")
    assert len({str(trial["config"]) for trial in trials("run")}) == 40
    assert max(entry["gain"] for entry in table("run")["entries"]) > 1.05
