"""Keeping a pinned launch cheap: a few microseconds would be a fifth of Triton's own.

Passing keywords on, and looking through arguments in a loop, cost the most. So, as Triton does for itself, each kernel
gets a function with its own parameters, and a key's later launches pass their arguments by position.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from kexp.tables.steering import Run

ABSENT = object()
"""It stands for an argument that a launch does not give."""

BINDER = """
def run({parameters} **_kexp_options):
    return _kexp_launch(({key}), [{values}], _kexp_options)
"""


def binder(names: Sequence[str], keyed: Collection[str], constants: Collection[str], launch: Callable[..., Any]) -> Run:
    """A `run` that calls `launch` with a key, the kernel's arguments in order, and the other keywords.

    The key has the values of the keyed arguments, the dtypes or types of others, and which constants are absent.
    """

    def part(name: str) -> str:
        if name in keyed or name in constants:
            return name if name in keyed else f"{name} is _kexp_absent"
        return f"_kexp_getattr({name}, 'dtype', {name}.__class__)"

    source = BINDER.format(
        parameters="".join(f"{name}=_kexp_absent, " for name in names),
        key="".join(f"{part(name)}, " for name in names),
        values=", ".join(names),
    )
    scope: dict[str, Any] = {"_kexp_launch": launch, "_kexp_absent": ABSENT, "_kexp_getattr": getattr}
    exec(source, scope)  # the names are those of a Python function's parameters
    run: Run = scope["run"]
    return run


class CallLayout(NamedTuple):
    """How the launches with one key are passed on with their config."""

    positional: int
    """So many go by position."""
    placed: list[tuple[int, Any]]
    """The config's values among those."""
    by_name: list[tuple[str, int]]
    keywords: dict[str, Any]
    """The rest of the config."""

    @classmethod
    def of(
        cls, names: Sequence[str], given: Collection[str], config: Mapping[str, Any], named: Collection[str]
    ) -> "CallLayout":
        """`named` has the arguments that must stay keywords."""
        gaps = (n for n, name in enumerate(names) if name in named or (name not in given and name not in config))
        count = next(gaps, len(names))
        return cls(
            count,
            [(n, config[name]) for n, name in enumerate(names[:count]) if name in config],
            [(name, n) for n, name in enumerate(names) if n >= count and name in given and name not in config],
            {name: value for name, value in config.items() if name not in names[:count]},
        )
