"""Each ground on which a config may serve a launch, and each thing that takes the ground away."""

import random
import warnings

import pytest
import torch
import triton
import triton.language as tl

from kexp import NoConfigError, TableWarning, pin
from kexp.backends.triton.hook import LaunchHook
from kexp.core.constraints import Constraint
from kexp.core.point import Point, point
from kexp.pinning.grounds import LaunchRequest
from kexp.pinning.kernel import Pin
from kexp.tables.table import Entry, Rule, Table

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def scale(x, n, FACTOR: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, FACTOR * tl.load(x + at, at < n), at < n)


def autotuned(blocks=(16, 32), **options):
    configs = [triton.Config({"BLOCK": block}) for block in blocks]
    return triton.autotune(configs, ["n"], do_bench=lambda *_, **__: [1.0] * 3, **options)(triton.jit(scale))


def arguments(kernel, n, dtype=torch.float32, FACTOR=2, grid=None):
    own = {} if hasattr(kernel, "configs") else {"BLOCK": 16}
    grid = grid or (lambda meta: (triton.cdiv(n, meta["BLOCK"]),))
    return (torch.ones(n, dtype=dtype, device=DEVICE), n), {"FACTOR": FACTOR, "grid": grid, "warmup": False, **own}


def tuned(kernel, config, n=100, constraints=(), **changed):
    """The table that tuning a capture of this launch would write, had this config won."""
    hook, case = LaunchHook(kernel), Point(n=n, dtypes="fp32")
    record = LaunchRequest(hook, hook.call(*arguments(kernel, n))).record({k: [v] for k, v in config.items()})
    facts = {"pins": "test:scale", "users_space": False, "triton": triton.__version__}
    facts |= {"target_hash": hook.source_hash, "list_hash": hook.list_hash, "architecture": hook.architecture}
    return Table(
        "test",
        dict.fromkeys(case, Rule.NEAREST),
        [Entry(case, point(config))],
        provenance={name: value for name, value in (facts | changed).items() if value is not None},
        figures={case: {"launch": record}},
        constraints=list(map(Constraint, constraints)),
    )


def miss(kernel, table, n=100, **options):
    """Launches the pinned kernel. Returns None if the table served it, and otherwise the warning."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        (x, n), named = arguments(kernel, n, **options)
        pin(kernel, table).run(x, n, **named)
    assert (x == named["FACTOR"]).all()
    return " ".join(str(warning.message) for warning in caught) or None


def test_the_authors_own_config_serves_with_no_other_evidence():
    table = tuned(autotuned(), {"BLOCK": 32}, triton="1.0", architecture="cuda 70", list_hash="other")
    assert miss(kernel := autotuned(), table, n=7, FACTOR=3) is None
    assert kernel.best_config.kwargs == {"BLOCK": 32}


@pytest.mark.parametrize("blocks", [(16,), (16, 64)], ids=["a deterministic mode", "a later release"])
def test_a_config_that_the_author_has_dropped_does_not_serve(blocks):
    assert "have changed since it was tuned" in miss(kernel := autotuned(blocks), tuned(autotuned(), {"BLOCK": 32}))
    assert kernel.best_config.kwargs == {"BLOCK": 16}


@pytest.mark.parametrize("config", [{"num_warps": 8}, {"BLOCK": 8}])
def test_the_same_binary_serves_other_sizes(config):
    assert miss(autotuned(), tuned(autotuned(), config), n=5000) is None


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"target_hash": "other"}, "with this source"),
        ({"list_hash": None}, "with this list of configs"),
        ({"triton": "1.0"}, "with this Triton"),
        ({"architecture": "cuda 70"}, "with this architecture"),
    ],
)
def test_another_build_is_not_the_same_binary(changed, cause):
    assert cause in miss(autotuned(), tuned(autotuned(), {"num_warps": 8}, **changed))


def test_other_constants_or_dtypes_are_not_the_same_binary():
    assert "other constants" in miss(autotuned(), tuned(autotuned(), {"num_warps": 8}), FACTOR=3)
    assert "dtypes=fp16" in miss(autotuned(), tuned(autotuned(), {"num_warps": 8}), dtype=torch.float16)


def test_a_block_that_changed_nothing_where_it_was_checked_serves_only_there():
    assert miss(autotuned(), tuned(autotuned(), {"BLOCK": 8}, n=5), n=5) is None
    assert "nothing shows that BLOCK=8" in miss(autotuned(), tuned(autotuned(), {"BLOCK": 8}, n=5), n=100)


def test_the_authors_pruner_binds_whatever_the_user_says():
    narrow = {"early_config_prune": lambda configs, *_, **__: [c for c in configs if c.kwargs["BLOCK"] < 64]}
    table = tuned(autotuned(), {"BLOCK": 64}, users_space=True)
    assert "pruning rules it out" in miss(autotuned(prune_configs_by=narrow), table)


def test_a_plain_kernels_tile_serves_only_the_same_launch():
    table = tuned(triton.jit(scale), {"BLOCK": 8})
    assert miss(triton.jit(scale), table) is None
    assert "using what its launcher passes" in miss(triton.jit(scale), table, n=101)
    table.strict = True
    with pytest.raises(NoConfigError, match="nothing shows that BLOCK=8"):
        miss(triton.jit(scale), table, n=101)


@pytest.mark.parametrize("word", [{"constraints": ["BLOCK <= n"]}, {"users_space": True}])
def test_the_users_word_serves_any_size(word):
    assert miss(triton.jit(scale), tuned(triton.jit(scale), {"BLOCK": 64}, **word), n=101) is None


def test_a_launch_whose_grid_does_not_follow_the_block_keeps_its_own():
    kernel = pin(triton.jit(scale), tuned(triton.jit(scale), {"BLOCK": 8}))
    for grid in (None, (7,), lambda _: (7,), None):
        (x, n), named = arguments(kernel, 100, grid=grid)
        with warnings.catch_warnings(action="ignore"):
            kernel.run(x, n, **named)
        assert (x == 2).all()


def test_a_config_that_the_program_puts_into_the_cache_stands():
    kernel = autotuned()
    pin(kernel, tuned(kernel, {"BLOCK": 32}))
    (x, n), named = arguments(kernel, 100)
    kernel.run(x, n, **named)
    (key,) = kernel.cache
    kernel.cache[key] = kernel.configs[0]
    with pytest.warns(TableWarning, match="the program has put its own config"):
        kernel.run(x, n, **named)
    assert kernel.best_config.kwargs == {"BLOCK": 16}


def with_fallback(table, **config):
    (figures,) = table.figures.values()
    figures["fallback"] = config
    return table


def test_where_a_winner_may_not_serve_the_kernels_own_best_does():
    table = with_fallback(tuned(autotuned(), {"BLOCK": 8}), BLOCK=32)
    for factor, block in ((2, 8), (3, 32)):
        assert miss(kernel := autotuned(), table, FACTOR=factor) is None
        assert kernel.best_config.kwargs == {"BLOCK": block}
    assert "have changed since it was tuned" in miss(autotuned((4, 16)), table), "a fallback needs a ground too"


def test_a_smaller_tile_gives_way_where_its_grid_would_be_too_large(monkeypatch):
    def run(kernel, x, n, grid, **meta):
        if grid(meta)[1] > 65_535:
            raise RuntimeError("Triton Error [CUDA]: invalid argument")
        return meta["BLOCK"]

    kernel = autotuned()
    pin(kernel, with_fallback(tuned(kernel, {"BLOCK": 8}), BLOCK=32))
    monkeypatch.setattr(type(kernel.fn), "run", run)
    for n, block in ((100, 8), (2**20, 32)):
        (x, _), named = arguments(kernel, 1, grid=lambda meta, n=n: (1, triton.cdiv(n, meta["BLOCK"])))
        assert kernel.run(x, n, **named) == block


def test_a_smaller_tile_does_not_push_a_later_axis_past_the_grids_limit(monkeypatch):
    def grid(meta):
        return 1, triton.cdiv(meta["n"], meta["BLOCK"])

    monkeypatch.setattr("kexp.pinning.grounds.MAX_OUTER_GRID", 20)
    hook = LaunchHook(kernel := autotuned())
    record = LaunchRequest(hook, hook.call(*arguments(kernel, 100, grid=grid))).record({"BLOCK": [8]})
    for n, unproven in {160: set(), 161: {"BLOCK"}}.items():
        request = LaunchRequest(hook, hook.call(*arguments(kernel, n, grid=grid)))
        assert request.unproven(hook.choice(Point(BLOCK=8), request.allowed), record, ()) == unproven
        assert request.has_read_sizes


@pytest.mark.parametrize("kernel", [autotuned, lambda: triton.jit(scale)])
@pytest.mark.parametrize("n", [96, 128, 5000])
def test_a_larger_tile_never_serves_however_well_it_is_masked(kernel, n):
    """The launcher may promise multiples of its own tiles: for a split, a second axis, a padding or a static buffer."""
    assert "nothing shows that BLOCK=64" in miss(kernel(), tuned(kernel(), {"BLOCK": 64}, n=128), n=n)


def unproven(kernel, config, *args, grid=(1,), **named):
    hook = LaunchHook(kernel)
    request = LaunchRequest(hook, hook.call(args, {"grid": grid, "warmup": False, **named}))
    record = request.record({knob: [value] for knob, value in config.items()})
    return request.unproven(hook.choice(Point(config), request.allowed), record, ())


def in_chunks(x, CHUNK: tl.constexpr, BLOCK: tl.constexpr):
    for start in range(0, CHUNK, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(x + tl.program_id(0) * CHUNK + at, 1.0, at < CHUNK)


@pytest.mark.parametrize(("chunk", "block", "is_free"), [(64, 16, True), (256, 32, True), (64, 128, False)])
def test_a_mix_of_the_authors_values_is_held_against_one_of_their_configs(chunk, block, is_free):
    configs = [triton.Config({"CHUNK": 64, "BLOCK": 32}), triton.Config({"CHUNK": 256, "BLOCK": 128})]
    kernel = triton.autotune(configs, [])(triton.jit(in_chunks))
    assert (not unproven(kernel, {"CHUNK": chunk, "BLOCK": block}, torch.ones(256))) == is_free


def test_an_option_is_not_free_where_a_heuristic_makes_a_block_of_it():
    def kernel(block):
        derived = triton.heuristics({"BLOCK": block})(triton.jit(scale))
        return triton.autotune([triton.Config({}, num_warps=warps) for warps in (4, 8)], [])(derived)

    launch = {"num_warps": 2}, torch.ones(16), 16, 2
    assert unproven(kernel(lambda given: 32 * given["num_warps"]), *launch) == {"num_warps"}
    assert not unproven(kernel(lambda given: 128), *launch)


def gather(x, out, places, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + tl.load(places + at, at < n), at < n), at < n)


def gather_in_place(x, out, places, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + tl.load(places + at, at < n), at < n), at < n)


def rotate_in_place(x, out, places, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at // n * n + (at + 1) % n, at < n), at < n)


@pytest.mark.parametrize(
    ("function", "is_aliased", "knobs"),
    [
        (gather, False, set()),
        (gather, True, {"BLOCK"}),
        (gather_in_place, False, {"BLOCK"}),
        (rotate_in_place, False, {"BLOCK"}),
    ],
)
def test_a_gather_in_place_keeps_its_tile(function, is_aliased, knobs):
    x = torch.ones(128)
    launch = {"BLOCK": 32}, x, x[:] if is_aliased else x.clone(), torch.arange(128), 128
    assert unproven(triton.jit(function), *launch, BLOCK=64, grid=lambda meta: (128 // meta["BLOCK"],)) == knobs


def test_a_tile_of_a_loop_is_not_free_where_the_grid_follows_it_too():
    launch = triton.jit(in_chunks), {"BLOCK": 16}, torch.ones(256)
    assert not unproven(*launch, CHUNK=64, BLOCK=32)
    assert unproven(*launch, CHUNK=64, BLOCK=32, grid=lambda meta: (128 // meta["BLOCK"],)) == {"BLOCK"}


def test_a_config_is_held_only_against_those_with_the_hook_that_it_gets():
    def kernel(pre_hook):
        nearest = triton.Config({"CHUNK": 32, "BLOCK": 16}, num_warps=8)
        configs = [nearest, triton.Config({"CHUNK": 64, "BLOCK": 32}, pre_hook=pre_hook)]
        return triton.autotune(configs, [])(triton.jit(in_chunks))

    launch = {"CHUNK": 64, "BLOCK": 16, "num_warps": 8}, torch.ones(256)
    assert not unproven(kernel(None), *launch)
    assert unproven(kernel(lambda given: given["x"].zero_()), *launch) == {"CHUNK"}


def marks_its_block(x, n, FACTOR: tl.constexpr, BLOCK: tl.constexpr, EVEN: tl.constexpr = False):
    tl.store(x, BLOCK)


def blocks_and_choices(kernel, table, sizes):
    """Returns the block that each size gets from one pin, and how often the pin had to choose without an exact key."""
    choices, blocks = [], []
    Pin(LaunchHook(kernel), table, on_miss=lambda *miss: choices.append(miss)).install()
    for n in sizes:
        (x, n), named = arguments(kernel, n, grid=(1,))
        kernel.run(x, n, **named)
        blocks.append(int(x[0]))
    return blocks, len(choices)


@pytest.mark.filterwarnings("ignore::kexp.TableWarning")
@pytest.mark.parametrize("rule", Rule)
@pytest.mark.parametrize("constraints", [(), ("BLOCK != 4 or n % 3 == 0",)])
def test_a_range_of_sizes_shares_a_choice_and_each_gets_what_a_lookup_gives(rule, constraints):
    entries = [Entry(Point(n=n), Point(BLOCK=block)) for n, block in {61: 8, 10: 2, 25: 4, 40: 32}.items()]
    failures = {Point(n=33): [Point(BLOCK=4), Point(BLOCK=32)]}
    rules = list(map(Constraint, constraints))
    table = Table("test", {"n": rule}, entries, failures=failures, constraints=rules, default=Point(BLOCK=64))
    sizes = random.Random(0).sample(range(1, 200), 199)
    blocks, choices = blocks_and_choices(triton.jit(marks_its_block), table, sizes)
    assert blocks == [table.lookup(n=n).config["BLOCK"] for n in sizes]
    assert choices > 190 if constraints else choices < 30


@pytest.mark.filterwarnings("ignore::kexp.TableWarning")
def test_all_sizes_that_were_not_checked_share_a_miss():
    kernel, misses = triton.jit(scale), []
    Pin(LaunchHook(kernel), tuned(kernel, {"BLOCK": 8}), on_miss=lambda _, reason: misses.append(reason)).install()
    (_, n), named = arguments(kernel, 100, grid=lambda meta: (32 // meta["BLOCK"] + 1,))
    for length, scaled in {101: 48, 102: 48, 100: 40, 103: 48}.items():
        kernel.run(x := torch.ones(length, device=DEVICE), n, **named)
        assert (x == 2).sum() == scaled
    assert len(misses) == 1


@pytest.mark.filterwarnings("ignore::kexp.TableWarning")
@pytest.mark.parametrize(
    ("even", "is_blind"),
    [
        (lambda given: given["x"] is not None, True),
        (lambda given: given["x"] is None, True),
        (lambda given: type(given["n"]) is int and given["n"] % 2 == 0, False),
        (lambda given: given["n"] % 2 == 0, False),
        (lambda given: given["n"] in (100, 102, 104), False),
        (lambda given: isinstance(given["x"], torch.Tensor) and len(given["x"]) % 2 == 0, False),
        (lambda given: given["num_warps"] != 8 or given["n"] % 2 == 0, False),
    ],
)
def test_only_a_heuristic_that_can_see_a_size_needs_a_choice_for_each(even, is_blind):
    kernel, reasons = triton.heuristics({"EVEN": even})(triton.jit(marks_its_block)), []
    table = tuned(kernel, {"num_warps": 8})
    Pin(LaunchHook(kernel), table, on_miss=lambda _, reason: reasons.append(reason)).install()
    for n in (102, 103, 104):
        (x, n), named = arguments(kernel, n)
        kernel.run(x, n, num_warps=4, **named)
    assert [reason is None for reason in reasons] == ([True] if is_blind else [True, False, True])


@pytest.mark.filterwarnings("ignore::kexp.TableWarning")
@pytest.mark.parametrize("first", [32, 128])
def test_the_pruner_binds_on_a_size_that_is_in_no_key(first):
    def prune(configs, named, **_):
        return [one for one in configs if one.num_warps < 8 or len(named["x"]) <= 100]

    kernel = autotuned(prune_configs_by={"early_config_prune": prune})
    pin(kernel, tuned(kernel, {"BLOCK": 16, "num_warps": 8}))
    (_, n), named = arguments(kernel, 16)
    for length in (first, 32, 128):
        kernel.run(torch.ones(length, device=DEVICE), n, **named)
        assert kernel.best_config.num_warps == (8 if length <= 100 else 4)


@pytest.mark.filterwarnings("ignore::kexp.TableWarning")
def test_a_launch_of_one_element_does_not_unpin_the_others():
    kernel = autotuned()
    kernel.keys, table = [], tuned(kernel, {"BLOCK": 8})
    (entry,), case = table.entries, Point(dtypes="fp32")
    evidence = {"provenance": table.provenance, "figures": {case: table.figures[entry.case]}}
    pin(kernel, Table("test", {"dtypes": Rule.EXACT}, [Entry(case, entry.config)], **evidence))
    for n in (1, 100):
        (x, n), named = arguments(kernel, n)
        kernel.run(x, n, **named)
    assert kernel.best_config.kwargs == {"BLOCK": 8}
