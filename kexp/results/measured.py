"""What serving runs have shown of each way to deploy a model."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kexp.core.trial import Timer
from kexp.results.run import Run


class Throughput(NamedTuple):
    profile: str | None
    deployment: tuple[str | None, str | None, int]
    """The engine, the precision and the TP degree."""
    tokens_per_s: float


def throughputs(runs: Iterable[Run]) -> Iterator[Throughput]:
    """The throughput of each winner, and so only of configs that met their run's limits."""
    for run in (run for run in runs if run.manifest.timer is Timer.SERVING):
        facts = run.provenance
        for result in run.results:
            tp = result.winner.config.get("tp", facts["sharding"].get("tp", 1))
            deployment = facts.get("engine"), facts.get("precision"), tp
            yield Throughput(facts.get("profile"), deployment, result.figures()["tokens_per_s"])
