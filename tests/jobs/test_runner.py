"""The runner's decisions, on a bench whose true times are known."""

import math
import random
from collections import deque
from dataclasses import replace
from pathlib import Path
from statistics import stdev

import pytest

from kexp.config.blocks.space import parse_space
from kexp.core.experiment import Experiment, Hardware, Kernel, Search
from kexp.core.journal import Journal
from kexp.core.point import Point
from kexp.core.protocols import CaseFacts, Description
from kexp.core.space import DerivedSpace, Space
from kexp.core.standings import Standings
from kexp.core.stats import paired_gain
from kexp.core.trial import Phase, Status, Timer, Trial
from kexp.report.job import capture_doubts
from kexp.results.run import Run
from kexp.runner.identity import new_manifest
from kexp.runner.loop import Runner
from kexp.search.interface import SearchSpace
from kexp.search.plan import DERIVED_CAP, FEWEST_NEAREST, Plan
from kexp.search.strategies import shuffled, strategy_maker
from kexp.tables.table import Entry, GivenTables, Rule, Table


class FakeBench:
    timer, capacity, description = Timer.GPU, 4, Description()

    def __init__(self, truth, noise=0.0, drift=0.0, seed=0):
        self.truth, self.noise, self.drift, self.rng = truth, noise, drift, random.Random(seed)
        self.clock, self.queue = 1.0, deque()

    def survey(self, case):
        return CaseFacts()

    def submit(self, config, cases):
        self.queue.append([Trial(case, config, Status.OK, self.sample(case, config)) for case in cases])

    def collect(self, timeout_s):
        return self.queue.popleft()

    def race(self, case, configs, rounds, phase):
        columns = zip(*([self.sample(case, config) for config in configs] for _ in range(rounds)), strict=True)
        pairs = zip(configs, columns, strict=True)
        return [Trial(case, config, Status.OK, sum(times) / rounds, samples_us=times) for config, times in pairs]

    def prepare(self, case, configs):
        pass

    def confirm(self, case, config):
        return None

    def sample(self, case, config):
        self.clock *= 1 + self.drift
        return self.truth(**case, **config) * self.clock * self.rng.lognormvariate(0, self.noise)


def tune(bench, sizes=(1,), in_use=None, seed_table=None, journal="trials.jsonl", **search):
    space = parse_space({"knobs": {"B": "0..19"}, "default": {"B": 0}})
    experiment = Experiment(Hardware("test"), None, space, tuple(Point(M=M) for M in sizes), search=Search(**search))
    plan = Plan(experiment, bench, GivenTables(in_use, seed_table))
    with Journal(Path(journal), bench.timer) as record:
        rows, gaps = Runner(plan, bench, shuffled(SearchSpace(plan.problem), 0), record).run()
    standings = Standings(record.trials)
    return {row.case["M"]: standings[row.case].winner(row.incumbent) for row in rows}, gaps, record.trials


def table_of(B):
    return Table("today", {"M": Rule.NEAREST}, [Entry(Point(M=1), Point(B=B, SPLIT_K=1))])


@pytest.mark.parametrize("seed", range(10))
def test_a_noisy_timer_keeps_a_truly_best_default(seed):
    bench = FakeBench(lambda M, B: 100 if B == 0 else 101, noise=0.03, seed=seed)
    winners, _, trials = tune(bench, sizes=range(1, 6))
    assert [winner.config for winner in winners.values()] == [{"B": 0}] * 5
    assert any(Standings(trials)[winner.case].ranking()[0].config != {"B": 0} for winner in winners.values())


def test_a_real_gain_is_taken_and_its_interval_holds_the_truth():
    winners, _, _ = tune(FakeBench(lambda M, B: 100 if B == 7 else 108, noise=0.01), sizes=range(1, 21))
    assert all(winner.config == {"B": 7} for winner in winners.values())
    assert sum(won.verdict.gain.low < 1.08 < won.verdict.gain.high for won in winners.values()) >= 19


def test_a_sagging_clock_does_not_hand_the_table_to_whoever_came_first():
    last = tune(FakeBench(lambda M, B: 1), journal="order.jsonl")[2][19].config
    winners, _, trials = tune(FakeBench(lambda M, B: {0: 100, last["B"]: 97}.get(B, 150), drift=0.005))
    assert Standings(trials)[Point(M=1)].ranking()[0].config == {"B": 0}
    assert winners[1].config == last


def test_a_table_in_use_is_the_incumbent_even_after_the_budget_is_spent():
    bench = FakeBench(lambda M, B: 50 if B == 11 else 100)
    assert tune(bench, max_configs=2)[0][1].config == {"B": 0}
    winner = tune(bench, in_use=table_of(11), max_configs=2)[0][1]
    assert winner.config == winner.verdict.incumbent == {"B": 11}


def test_a_seed_is_tried_right_after_the_incumbent():
    *_, trials = tune(FakeBench(lambda M, B: 100), seed_table=table_of(11), max_configs=2)
    assert list(dict.fromkeys(trial.config["B"] for trial in trials)) == [0, 11]


def tile_size_matters(M, B):
    return 100 * (1 + 0.05 * (math.log2(M) - B) ** 2)


def test_keys_are_added_until_the_nearest_entry_is_good_enough():
    winners, gaps, _ = tune(FakeBench(tile_size_matters), sizes=(16, 32, 64, 1024), between_keys=True)
    added = sorted(set(winners) - {16, 32, 64, 1024})
    assert 544 in added
    assert min(added) > 64
    assert len(added) <= 4
    assert winners[544].config == {"B": 9}
    assert gaps.probed >= 3 + len(added)
    assert list(winners) == sorted(winners)


def test_a_smooth_kernel_gets_no_keys_and_its_loss_is_reported():
    bench = FakeBench(lambda M, B: {0: 100 + M, 1: 110 + 0.8 * M}.get(B, 999))
    winners, gaps, _ = tune(bench, sizes=(20, 100), between_keys=True)
    assert list(winners) == [20, 100]
    assert gaps == (1, pytest.approx(160 / 158 - 1, abs=1e-4), {"M": 60})


def test_a_finished_run_is_not_measured_again():
    first = tune(FakeBench(tile_size_matters, noise=0.01), sizes=(16, 32, 1024), between_keys=True)
    assert tune(FakeBench(None), sizes=(16, 32, 1024), between_keys=True) == first


@pytest.mark.parametrize(("rounds", "t", "cut"), [(5, 4.604, 0), (10, 3.499, 1), (50, 2.708, 5)])
def test_the_interval_has_the_t_quantile_of_its_own_rounds(rounds, t, cut):
    logs = [0.01 * n for n in range(rounds)]
    holder, challenger = (
        Trial(Point(), Point(), Status.OK, 1, samples_us=[math.exp(x * side) for x in logs]) for side in (1, 0)
    )
    kept, winsorised = rounds - 2 * cut, [min(max(x, logs[cut]), logs[-1 - cut]) for x in logs]
    gain = paired_gain(holder.samples_us, challenger.samples_us)
    expected = t * stdev(winsorised) * math.sqrt((rounds - 1) / (kept * (kept - 1)))
    assert math.log(gain.high / gain.ratio) == pytest.approx(expected, rel=0.01)


# B=0 is the incumbent. 1 is best on the small case, 2 on the large one, and 3 is second on both.
TIMES = {0: (10, 100), 1: (5, 150), 2: (15, 50), 3: (6, 60)}


class Weighted(FakeBench):
    """Two cases with one key and a weight each, as a captured kernel's sizes are."""

    def __init__(self, weights, wrong=None):
        super().__init__(lambda M, B: TIMES[B][M])
        self.weights, self.wrong = weights, wrong

    def survey(self, case):
        return CaseFacts(key=Point(K=64), weight=self.weights[case["M"]], launch=case)

    def confirm(self, case, config):
        return Trial(case, config, Status.WRONG, error="planted") if (case["M"], config["B"]) == self.wrong else None


def tune_weighted(bench):
    space = parse_space({"knobs": {"B": list(TIMES)}, "default": {"B": 0}})
    plan = Plan(Experiment(Hardware("test"), None, space, (Point(M=0), Point(M=1))), bench, GivenTables())
    with Journal(Path("trials.jsonl"), bench.timer) as journal:
        Runner(plan, bench, shuffled(SearchSpace(plan.problem), 0), journal).run()
    return Run(Path(), new_manifest(plan, bench), journal.trials)


@pytest.mark.parametrize(("weights", "best"), [((1000, 1), 1), ((1, 1000), 2), ((10, 1), 3)])
def test_the_key_has_one_entry_of_least_weighted_time(weights, best):
    run = tune_weighted(Weighted(weights))
    unfinished = replace(run, trials=[trial for trial in run.trials if trial.phase is Phase.SEARCH])
    assert run.table.entries == unfinished.table.entries == [({"K": 64}, {"B": best})]
    assert [result.gain.ratio for result in run.results] == pytest.approx(
        [TIMES[0][case] / TIMES[best][case] for case in (0, 1)], abs=1e-4
    )
    (figures,) = run.table.figures.values()
    assert {figures["launch"]["M"], figures["other_launches"][0]["M"]} == {0, 1}
    assert tune_weighted(Weighted(weights)).trials == run.trials, "a finished run has nothing to resume"


def test_a_config_that_is_wrong_on_the_light_case_does_not_win():
    assert tune_weighted(Weighted((1, 1000), wrong=(0, 2))).table.entries == [({"K": 64}, {"B": 3})]


def test_a_case_that_proves_nothing_has_no_say():
    assert tune_weighted(Weighted((0, 1))).table.entries == [({"K": 64}, {"B": 2})]


class Captured(FakeBench):
    """A capture of two launches. B from 0 to 2 is the autotuner's, with 0 captured, and the rest are derived."""

    def __init__(self, times, wrong=(), shared=False, gaps=()):
        super().__init__(lambda M, B: times[B][M])
        self.configs, self.wrong, self.shared, self.gaps = [Point(B=B) for B in range(len(times))], wrong, shared, gaps
        self.description = Description(own_space=Space.listing(self.configs[:3]), labels={"launches": [1, 1]})
        self.confirmed = []

    def survey(self, case):
        own, derived = tuple(self.configs[:3]), tuple(self.configs[3:])
        facts = CaseFacts(own[0], key=Point(K=0) if self.shared else case, weight=1, own=own, derived=derived)
        return replace(facts, allowed=own + derived, authors_gaps=tuple(Point(B=B) for B in self.gaps))

    def confirm(self, case, config):
        self.confirmed.append((case["M"], config["B"]))
        return Trial(case, config, Status.WRONG, error="planted") if self.confirmed[-1] in self.wrong else None

    def tune(self, warm_start=None, **search):
        kernel, cases = Kernel("k", "k", is_capture=True), (Point(M=0), Point(M=1))
        experiment = Experiment(Hardware("test"), kernel, Space(), cases, search=Search(**search))
        plan = Plan(replace(experiment, derived_space=DerivedSpace({})), self, GivenTables(warm_start=warm_start))
        with Journal(Path("trials.jsonl"), self.timer) as journal:
            Runner(plan, self, strategy_maker(experiment.search)(plan.problem, 0), journal).run()
        new_manifest(plan, self).write(Path("run.json"))
        return Run.read(Path())


OWN_TIMES = [(100, 100), (20, 90), (30, 40)]


def outcomes(run):
    return [(won.row.incumbent["B"], won.winner.config["B"], won.gain and won.gain.ratio) for won in run.results]


def test_a_captures_gain_is_over_the_fastest_of_the_kernels_own_configs():
    bench = Captured([*OWN_TIMES, (10, 80)])
    run = bench.tune()
    assert outcomes(run) == [(1, 3, 2.0), (2, 2, 1.0)]
    assert sorted(bench.confirmed) == [(0, 3), (1, 2), (1, 3)], "a derived winner is checked on every launch"
    assert [figures["fallback"] for figures in run.table.figures.values()] == [{"B": 1}, {"B": 2}]
    unfinished = replace(run, trials=[trial for trial in run.trials if trial.phase is Phase.SEARCH])
    assert outcomes(unfinished) == [(1, 1, None), (2, 2, None)], "and it does not win before that"


def test_an_autotuner_makes_one_choice_for_all_sizes_of_a_key():
    assert outcomes(Captured([*OWN_TIMES, (15, 20)], shared=True).tune()) == [(2, 3, 2.0)] * 2


def test_a_derived_config_that_is_wrong_on_another_launch_wins_on_none():
    assert outcomes(Captured([*OWN_TIMES, (10, 80)], wrong=[(1, 3)]).tune()) == [(1, 1, 1.0), (2, 2, 1.0)]


def test_an_incumbent_that_fails_gives_way_to_the_next_of_the_kernels_own():
    assert outcomes(Captured(OWN_TIMES, wrong=[(0, 1)]).tune()) == [(2, 2, 1.0), (2, 2, 1.0)]


def test_a_derived_search_starts_with_the_kernels_own_configs_and_is_short():
    run = Captured([*OWN_TIMES, *((19 * 0.97**step,) * 2 for step in range(200))]).tune()
    assert [trial.config["B"] for trial in run.trials[:6:2]] == [0, 1, 2] and run.configs_tried == 3 + DERIVED_CAP


def test_a_search_can_end_after_the_kernels_own_configs_and_go_on_later():
    bench = Captured([*OWN_TIMES, (10, 80)])
    assert outcomes(bench.tune(ends_after="own configs")) == [(1, 1, 1.0), (2, 2, 1.0)]
    assert outcomes(bench.tune()) == [(1, 3, 2.0), (2, 2, 1.0)]


def test_the_second_stage_tries_what_is_beside_the_winner_and_no_more():
    run = Captured([*OWN_TIMES, *[(50, 50)] * 40]).tune(table_of(30), ends_after="seeds")
    tried = list(dict.fromkeys(trial.config["B"] for trial in run.trials))
    assert tried[:4] == [0, 1, 2, 30] and {29, 31} <= set(tried) and len(tried) == 4 + FEWEST_NEAREST


@pytest.mark.parametrize(
    ("gaps", "search", "said"),
    [
        ([3], {}, "A gap in the author's configs wins at M=0: B=3."),
        ([4], {}, "Gaps in the author's configs: 1 tried, and none wins."),
        ([], {"max_configs": 2}, "Some of the kernel's own configs were not timed"),
    ],
)
def test_the_report_names_gaps_and_own_configs_that_were_not_reached(gaps, search, said):
    (note,) = capture_doubts(Captured([*OWN_TIMES, (10, 80), (50, 50)], gaps=gaps).tune(**search))
    assert note.text.startswith(said)


class SlowLastCompile(FakeBench):
    """The last config's trials come only after so many races."""

    def __init__(self, truth, races_first):
        super().__init__(truth)
        self.races_first, self.raced, self.collected = races_first, [], 0

    def collect(self, timeout_s):
        if self.collected == 19 and len(self.raced) < self.races_first:
            return []
        self.collected += 1
        return super().collect(timeout_s)

    def race(self, case, configs, rounds, phase):
        self.raced.append(case["M"])
        return super().race(case, configs, rounds, phase)


def test_finals_begin_during_the_last_compile_and_only_a_case_that_it_leads_is_raced_again():
    last = tune(FakeBench(lambda M, B: 1), journal="order.jsonl")[2][19].config
    bench = SlowLastCompile(lambda M, B: (50 if M == 2 else 200) if last["B"] == B else 100 + B, races_first=3)
    winners, _, _ = tune(bench, sizes=(1, 2, 3, 4))
    assert bench.raced == [1, 2, 3, 2, 4]
    assert [winner.config for winner in winners.values()] == [{"B": 0}, last, {"B": 0}, {"B": 0}]


def test_the_sizes_between_keys_are_prepared_once_during_the_last_compile():
    bench, prepared = SlowLastCompile(tile_size_matters, races_first=1), []
    bench.prepare = lambda case, configs: configs or prepared.append((case["M"], len(bench.queue)))
    tune(bench, sizes=(16, 32, 64), between_keys=True)
    assert prepared == [(24, 1), (48, 1)]
