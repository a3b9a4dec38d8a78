"""Each strategy's table against its budget, by replay through the real runner. Needs no GPU.

A cell is how much slower the table is than the recorded best: geometric mean over cases / worst case, each the mean
of five seeds. `grid` is `random` without a budget, and `list` tries what it is given, so neither needs a row.
"""

import tempfile
from pathlib import Path
from statistics import fmean, geometric_mean

from common import RECORDINGS

from kexp.bench.recording import Recording
from kexp.bench.replay import ReplayBench
from kexp.core.experiment import Experiment, Hardware, Search
from kexp.core.journal import Journal
from kexp.core.space import Space
from kexp.core.standings import Standings
from kexp.jobs.runner import Runner
from kexp.results.tabular import markdown
from kexp.search.plan import Plan
from kexp.search.strategies import strategy_maker
from kexp.tables.table import GivenTables

BUDGETS = (24, 48, 96, 192)
SEEDS = range(5)


def slowdowns(recording: Recording, search: Search, seed: int) -> list[float]:
    experiment = Experiment(Hardware("auto"), None, Space(), recording.cases, search=search, seed=seed)
    plan = Plan(experiment, bench := ReplayBench(recording, None), GivenTables())
    with tempfile.TemporaryDirectory() as folder, Journal(Path(folder, "trials.jsonl"), bench.timer) as journal:
        Runner(plan, bench, strategy_maker(search)(plan.problem, seed), journal).run()
    found, recorded = Standings(journal.trials), Standings(recording.trials)
    return [found[row.case].winner(row.incumbent).time / recorded[row.case].ranking()[0].time for row in plan.rows]


def cell(recording: Recording, search: Search) -> str:
    runs = [slowdowns(recording, search, seed) for seed in SEEDS]
    return f"{fmean(map(geometric_mean, runs)) - 1:.2%} / {fmean(map(max, runs)) - 1:.1%}"


def main() -> None:
    rows = []
    for path in sorted(RECORDINGS.glob("*.csv.gz")):
        name, recording = path.name.partition(".")[0], Recording(path)
        for strategy in ("guided", "random"):
            rows.append([name, strategy, *(cell(recording, Search(strategy, max_configs=most)) for most in BUDGETS)])
    print(markdown(["recording", "strategy", *(f"{most} configs" for most in BUDGETS)], rows))


if __name__ == "__main__":
    main()
