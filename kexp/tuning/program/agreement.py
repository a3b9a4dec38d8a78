"""How far two starts' results are apart: the losses and gradients that the probe kept, and the numbers printed."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain, filterfalse
from statistics import median
from typing import NamedTuple

from kexp.probe.results import GRADIENT, LOSS
from kexp.tuning.program.starts import Start

TOLERANCE = 0.05  # another order of addition in 16 bits moves a deep model's gradients by about a hundredth
SCATTER = 3  # times what two unpinned starts differ by, which is a single sample
FAINT = 0.05  # of the median gradient. One that is zero in theory is all rounding, and is held against this.
PRINTED_ZERO = 0.01  # a printed number this small may be an error against a reference
NUMBER = re.compile(r"(?<![\w.])(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?|\bnan\b|-?\binf\b)", re.I)
NOT_ITS_OWN = re.compile(r"\.(cpp|cc):\d+\]|Warning: |^kexp: ")  # the lines of torch's profiler, of Python and of a pin
# What stands just before or after a number that a pin is meant to change.
COST = re.compile(r"time|took|elapsed|speed|throughput|latency|flop|mfu|mem|/s|\b(eta|[mun]?s|sec\w*|[KMG]i?B)\b", re.I)


class Distance(NamedTuple):
    """One kind of result: its largest relative difference from the first unpinned start's."""

    kind: str
    pinned: float
    unpinned: float

    @property
    def is_changed(self) -> bool:
        return self.pinned > max(TOLERANCE, SCATTER * self.unpinned)


def distances(first: Start, second: Start, pinned: Sequence[Start]) -> list[Distance]:
    return [
        Distance(kind, max(_distance(first, one, kind) for one in pinned), _distance(first, second, kind))
        for kind in (LOSS, GRADIENT)
        if _results(first, kind)
    ]


def without_numbers(start: Start) -> list[str]:
    """Returns the kinds of result of which the start has no finite value, as a loss scaler's first gradients may be."""
    values = {kind: list(chain(*_results(start, kind).values())) for kind in (LOSS, GRADIENT)}
    return [kind for kind, own in values.items() if own and not any(map(math.isfinite, own))]


def _distance(first: Start, other: Start, kind: str) -> float:
    expected, found = _results(first, kind), _results(other, kind)
    faint = FAINT * median(map(_size, expected.values()))
    return max(_relative(values, found.get(key, ()), faint) for key, values in expected.items())


def _results(start: Start, kind: str) -> dict[tuple[str, str], list[float]]:
    """Processes that cannot be told apart are left out, since they could be paired wrongly."""
    ranks = Counter(record.rank for record in start.records if record.results)
    known = (record for record in start.records if ranks[record.rank] == 1)
    return {(one.rank, name): values for one in known for name, values in one.results.items() if name.startswith(kind)}


def _relative(expected: Sequence[float], found: Sequence[float], least: float) -> float:
    pairs = list(zip(expected, found, strict=False))
    if (expected and not found) or any(math.isfinite(old) != math.isfinite(new) for old, new in pairs):
        return math.inf
    return _size([old - new for old, new in pairs]) / max(_size(expected), least, math.ulp(0))


def _size(values: Sequence[float]) -> float:
    finite = list(filter(math.isfinite, values))
    return math.hypot(*finite) / math.sqrt(len(finite) or 1)


class Printed(NamedTuple):
    """The numbers that both unpinned starts printed alike, times and speeds aside."""

    steady: int
    changed: list[tuple[str, str]]
    """Where the pinned start printed a notably different one: an unpinned line, and the pinned."""


def printed(first: str, second: str, pinned: str) -> Printed:
    old, again, new = map(_numbers, (first, second, pinned))
    count, changed = 0, []
    for place, own in old.items():
        is_steady = [repr(value) for value, _ in own] == [repr(value) for value, _ in again.get(place, ())]
        if is_steady and len(own) == len(new.get(place, ())):
            count += len(own)
            pairs = zip(own, new[place], strict=True)
            changed += [(was, now) for (a, was), (b, now) in pairs if _is_apart(a, b)]
    return Printed(count, list(dict.fromkeys(changed)))


def _is_apart(old: float, new: float) -> bool:
    return repr(old) != repr(new) and not math.isclose(old, new, rel_tol=TOLERANCE, abs_tol=PRINTED_ZERO)


def _numbers(output: str) -> dict[tuple[object, int], list[tuple[float, str]]]:
    """Returns the numbers at each place of each form of line, with their lines. Ranks print in any order."""
    found: dict[tuple[object, int], list[tuple[float, str]]] = {}
    for line in filterfalse(NOT_ITS_OWN.search, output.splitlines()):
        parts = NUMBER.split(line)
        texts = [" ".join(text.split()) for text in parts[::2]]
        for place, number in enumerate(parts[1::2]):
            beside = [*texts[place].split()[-2:], *texts[place + 1].split()[:1]]
            if not COST.search(" ".join(beside)):
                found.setdefault((tuple(texts), place), []).append((float(number), line))
    return {place: sorted(own, key=lambda pair: (math.isnan(pair[0]), pair[0])) for place, own in found.items()}
