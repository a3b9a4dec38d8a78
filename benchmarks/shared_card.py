"""How far two jobs at once on one GPU move each other's times, beside how far two runs alone differ.

python benchmarks/shared_card.py kernel=fused_moe model=mixtral_8x7b model.tp=4
"""

import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean

from kexp.results.run import Run

OUT = Path("outputs/shared_card")
SAME_CONFIGS = ("strategy=random", "budget.configs=32", "fresh=true", "tracking.enabled=false")


def at_once(words: list[str], *names: str) -> list[Run]:
    command = [sys.executable, "-m", "kexp", "run", *SAME_CONFIGS, *words]
    processes = [subprocess.Popen([*command, f"out={OUT / name}"], stdout=subprocess.DEVNULL) for name in names]
    assert not any([process.wait() for process in processes])  # noqa: C419  (every one is waited for)
    return [Run.read(OUT / name) for name in names]


def against(alone: Run, other: Run) -> str:
    """Each case's finalists, whose times are the ones reported."""
    ratios = [
        geometric_mean(theirs[config].time / own[config].time for config in own.keys() & theirs.keys())
        for row in alone.manifest.rows
        if not row.added
        for own, theirs in [(alone.standings[row.case].raced, other.standings[row.case].raced)]
    ]
    spread = f"cases from {min(ratios) - 1:+.1%} to {max(ratios) - 1:+.1%}"
    return f"{other.name}: {geometric_mean(ratios) - 1:+.2%}, {spread}. {'. '.join(other.manifest.disturbances)}"


def main(words: list[str]) -> None:
    (alone,) = at_once(words, "alone")
    print(alone.label or alone.provenance["device"])
    for other in (*at_once(words, "alone_again"), *at_once(words, "first_of_two", "second_of_two")):
        print(against(alone, other))


if __name__ == "__main__":
    main(sys.argv[1:])
