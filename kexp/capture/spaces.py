"""Derives a space for a kernel that nobody has written one for: launch options, and smaller tiles.

The program's process finds the knobs' values, which go into the kernel's YAML. The worker reads them back, with the
user's edits, and lists the configs of each launch. Only pinning/grounds.py says which of those may serve.
"""

import ast
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import product
from typing import Any

from kexp.backends.triton.hook import KernelCall, LaunchHook
from kexp.backends.triton.kernels import functions_of
from kexp.core.point import Config, Point, distinct, freeze, is_number, point
from kexp.core.space import Grid, Space
from kexp.pinning.grounds import LaunchRequest

MAX_WARPS = 32  # a block has at most 1,024 threads
MIN_DOT_TILE = 16  # the side of a tensor core's smallest product
MAX_CONFIGS = 512  # of one launch: far more than a search tries, and few enough to hold against the grounds at once


def derive_knobs(hook: LaunchHook, call: KernelCall) -> dict[str, list[int]]:
    """Returns the values that are worth a trial at this launch, with the kernel's own among them."""
    request = LaunchRequest(hook, call)
    nodes = [node for tree in functions_of(hook.layer).values() for node in ast.walk(tree)]
    called = (ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call))
    has_dot = any(name.endswith(("dot", "dot_scaled")) for name in called)

    def own(knob: str) -> list[int]:
        values = [base.get(knob) for base in request.bases]
        return [] if knob in hook.heuristics else sorted({v for v in values if type(v) is int and v > 0})

    # A tile that the launcher gives an autotuned kernel would serve one size, in place of a config that serves all.
    tiles = Space.listing(request.allowed).knobs if hook.autotuner else hook.constants
    knobs = {knob: _tile_sizes(request, knob, own(knob), MIN_DOT_TILE if has_dot else 1) for knob in tiles}
    if "num_warps" not in hook.names:
        knobs["num_warps"] = [warps for warps in _scaled(own("num_warps")) if warps <= MAX_WARPS]
    # As an option, num_stages pipelines only the loads that feed a product in a loop.
    is_pipelined = has_dot and any(isinstance(node, ast.For) for node in nodes)
    if is_pipelined and "num_stages" not in hook.names and (stages := own("num_stages")):
        knobs["num_stages"] = list(range(max(1, stages[0] - 1), stages[-1] + 2))
    return {knob: values for knob, values in knobs.items() if len(values) > 1}


def _tile_sizes(request: LaunchRequest, knob: str, own: Sequence[int], least: int) -> list[int]:
    """Returns none larger than the kernel's own, since no pin would serve those."""
    if not own or not request.tiling(knob):
        return []
    return [size for size in _scaled(own) if min(least, own[0]) <= size <= own[-1]]


def _scaled(own: Sequence[int]) -> list[int]:
    """Adds the half and the double of each value. A lone value was not chosen by timing, so its range goes further."""
    factors = (2,) if len(own) > 1 else (2, 4)
    smaller = (value // factor for value in own for factor in factors if value % factor == 0)
    return sorted({*own, *smaller, *(value * factor for value in own for factor in factors)})


def own_configs(request: LaunchRequest, knobs: Iterable[str]) -> list[Config]:
    """Returns what the launch could get unpinned: the autotuner's configs, or the launcher's values of these knobs."""
    return list(request.allowed) or [point({knob: request.given[knob] for knob in knobs if knob in request.given})]


def derived_configs(request: LaunchRequest, knobs: Grid) -> list[Config]:
    """Returns the configs that these values make of the launch's own. Those that are fewest steps away come first."""
    own, given = own_configs(request, knobs), {knob: freeze(request.given.get(knob)) for knob in knobs}
    starts = {Point(given | config): config for config in own}
    used = Space.listing(starts).knobs
    ladders = {knob: _in_order([*used[knob], *values]) for knob, values in knobs.items()}
    reached, ring = dict(starts), list(starts)
    while ring and len(reached) < len(starts) + MAX_CONFIGS:
        # A config sets what its origin sets, and beyond that only what it changes of the launcher's.
        further = {step: reached[config] for config in ring for step in _steps(config, ladders) if step not in reached}
        ring = sorted(further, key=lambda config: sum(config[knob] not in used[knob] for knob in knobs))
        reached |= {config: further[config] for config in ring}
    configs = (
        Point({knob: value for knob, value in config.items() if knob in origin or value != given[knob]})
        for config, origin in reached.items()
        if config not in starts and all(config[knob] in values for knob, values in knobs.items())
    )
    return list(dict.fromkeys(configs))[:MAX_CONFIGS]


def _in_order(values: Iterable[Any]) -> Sequence[Any]:
    values = distinct(values)
    return sorted(values) if all(map(is_number, values)) else values


def _steps(config: Config, ladders: Grid) -> Iterator[Config]:
    for knob, ladder in ladders.items():
        place = ladder.index(config[knob])
        yield from (Point(config, **{knob: value}) for value in ladder[max(0, place - 1) : place + 2])


def gaps_among(configs: Iterable[Config], listed: Collection[Config]) -> set[Config]:
    """Returns the configs that an author's list leaves out of its product, as authors do with those that miscompile.

    A new value counts as the listed ones next to it, since what fails with 4 stages is no safer with 5.
    """
    names = list(Space.listing(listed).knobs)
    rows = {tuple(map(config.get, names)) for config in listed}
    if not _is_product(rows):
        return set()
    columns = [set(column) for column in zip(*rows, strict=True)]
    return {
        config for config in configs if not rows.issuperset(product(*map(_next_to, map(config.get, names), columns)))
    }


def _is_product(rows: Collection[tuple[Any, ...]]) -> bool:
    """Whether at least half of the configs differ from another in one knob alone. Configs picked by hand seldom do."""
    rests = [[(place, *row[:place], *row[place + 1 :]) for place in range(len(row))] for row in rows]
    sharing = Counter(rest for own in rests for rest in own)
    return bool(rows) and 2 * sum(any(sharing[rest] > 1 for rest in own) for own in rests) >= len(rows)


def _next_to(value: Any, listed: Collection[Any]) -> Collection[Any]:
    if value in listed:
        return [value]
    if not all(map(is_number, (value, *listed))):
        return listed
    below, above = sorted(one for one in listed if one < value), sorted(one for one in listed if one > value)
    return below[-1:] + above[:1]
