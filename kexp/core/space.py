"""A space: the knobs, their values and their constraints. Its points are numbered, so none need be listed."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kexp.core.constraints import Constraint
from kexp.core.errors import InputError, suggest
from kexp.core.fields import Fields, unquote
from kexp.core.point import Config, Point, point
from kexp.core.values import parse_values


@dataclass(frozen=True)
class Space:
    knobs: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    constraints: tuple[Constraint, ...] = ()
    default: Config | None = None
    points: tuple[Config, ...] | None = None
    """The only configs of a space that is a list, not a product: a recording's, or an autotuner's."""

    @classmethod
    def parse(cls, content: object) -> "Space":
        fields = Fields(content, "space", ("name", "knobs", "constraints", "default"))
        knobs = {
            name: parse_values(spec, f"space.knobs.{name}") for name, spec in fields.section("knobs").values.items()
        }
        constraints = tuple(Constraint(str(text)) for text in fields.sequence("constraints"))
        default = fields.get("default")
        return cls(knobs, constraints, None if default is None else parse_config(default, "space.default"))

    @classmethod
    def listing(cls, configs: Iterable[Config]) -> "Space":
        points = tuple(dict.fromkeys(configs))
        knobs: dict[str, dict[Any, None]] = {}
        for config in points:
            for name, value in config.items():
                knobs.setdefault(name, {})[value] = None
        return cls({name: tuple(values) for name, values in knobs.items()}, points=points)

    @cached_property
    def size(self) -> int:
        """The number of points before any constraint."""
        return math.prod(map(len, self.knobs.values())) if self.points is None else len(self.points)

    def at(self, index: int) -> Config:
        if self.points is not None:
            return self.points[index]
        values = []
        for choices in reversed(list(self.knobs.values())):
            index, place = divmod(index, len(choices))
            values.append(choices[place])
        return Point(zip(self.knobs, reversed(values), strict=True))

    def __contains__(self, config: Config) -> bool:
        if self.points is not None:
            return config in self._point_set
        return config.keys() == self.knobs.keys() and all(config[name] in self.knobs[name] for name in config)

    @cached_property
    def _point_set(self) -> frozenset[Config]:
        return frozenset(self.points or ())

    def complete(self, config: Config, where: str) -> Config:
        """The config with its knobs in order, once it is seen to set every knob and nothing else.

        Its values may lie outside the space: a default need not be worth searching around.
        """
        for name in config:
            if name not in self.knobs:
                raise InputError(f"{where} sets '{name}', which is not a knob. {suggest(name, self.knobs)}")
        if config not in self and (missing := [name for name in self.knobs if name not in config]):
            raise InputError(f"{where} must set every knob; it lacks {', '.join(missing)}")
        return Point({name: config[name] for name in self.knobs if name in config})

    def definition(self) -> dict[str, Any]:
        """What makes two spaces the same, as JSON."""
        return {
            "knobs": {
                name: str(values) if isinstance(values, range) else values for name, values in self.knobs.items()
            },
            "constraints": [constraint.text for constraint in self.constraints],
            "default": self.default,
            "points": None if self.points is None else len(self.points),
        }


def parse_config(content: object, path: str) -> Config:
    return point({name: unquote(value) for name, value in Fields(content, path).values.items()})
