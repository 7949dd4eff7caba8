"""The plans that `autotune` can choose among: a scheme for each pattern, placed by the target's own rules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from qdqtool.numerics.formats import FORMATS
from qdqtool.reasons import Why
from qdqtool.schemes.table import SCHEMES
from qdqtool.search.autotune.regions import Region, find_regions
from qdqtool.search.candidate import Candidate
from qdqtool.search.moves import Move, float_move
from qdqtool.search.planner import digest
from qdqtool.search.pricing import priced
from qdqtool.search.units import Part
from qdqtool.settings import FLOAT, NodeSettings

Formats = tuple[str, ...]
"""A format, or `FLOAT`, for each part of a pattern."""


@dataclass(frozen=True)
class Pattern:
    key: str
    regions: tuple[Region, ...]
    rule_based: Formats

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.regions[0].parts


@dataclass(frozen=True)
class Point:
    schemes: tuple[Formats, ...]
    """One for each pattern."""
    held: frozenset[str] = frozenset()
    """The nodes that stay in float whatever their pattern's scheme."""

    def with_scheme(self, index: int, scheme: Formats) -> "Point":
        return replace(self, schemes=(*self.schemes[:index], scheme, *self.schemes[index + 1 :]))


class PatternSpace:
    """The points around `rules`. Nodes that the settings single out keep what they were given."""

    def __init__(self, rules: Candidate, other_formats: Sequence[str]) -> None:
        self.rules, self.other_formats, planner, plan = rules, other_formats, rules.planner, rules.plan
        allowed = [each for each in other_formats if plan.opset is None or FORMATS[each].opset <= plan.opset]
        self.formats = list(dict.fromkeys([plan.format, *allowed]))
        free = [node.name for node in planner.model.graph.walk() if planner.is_free(node.name)]
        choices = (NodeSettings(format, planner.settings.method) for format in self.formats)
        placeable = {name for choice in choices for name in planner.place(dict.fromkeys(free, choice)).nodes}
        alike: dict[tuple[str, Formats], list[Region]] = {}
        for region in find_regions(planner.model, planner.shapes, placeable.intersection(free)):
            scheme = tuple(self._format_of(part.nodes[0]) for part in region.parts)
            alike.setdefault((region.signature, scheme), []).append(region)
        self.patterns = [
            Pattern(digest((*key, plan.high_precision)), tuple(regions), key[1]) for key, regions in alike.items()
        ]
        self.start = Point(tuple(pattern.rule_based for pattern in self.patterns))
        self.float = rules.after([float_move((*plan.nodes, *plan.tables), Why.FLOAT_DELIVERED())])
        parts = [part for pattern in self.patterns for part in pattern.parts if part.nodes[0] in plan.nodes]
        offers = ([float_move(part.nodes, Why.FASTER_IN_FLOAT())] for part in parts)
        moves = [move for (move,) in priced(rules, offers, planner.cost)]
        self.savings = {part: move.cost for part, move in zip(parts, moves, strict=True)}
        """What each quantized part is estimated to save over float."""

    def candidate(self, point: Point) -> Candidate:
        method, why = self.rules.planner.settings.method, Why.FASTER_IN_FLOAT()
        changes = {
            name: NodeSettings(format, method, self.rules.plan.skipped.get(name, why))
            for name, format in self._formats_at(point)
            if format == FLOAT or format != self._format_of(name)
        }
        held = float_move(tuple(sorted(point.held)), Why.HELD_FOR_ACCURACY())
        candidate = self.rules.after([Move(why, tuple(changes), changes), held])
        return next((known for known in (self.rules, self.float) if known.key == candidate.key), candidate)

    def _format_of(self, name: str) -> str:
        """The format to ask for, to get the node as `rules` has it. An unsigned activation is the target's doing."""
        if (entry := self.rules.plan.nodes.get(name)) is None:
            return FLOAT
        return entry.format if SCHEMES[entry.format].weights else self.rules.plan.format

    def _formats_at(self, point: Point) -> Iterator[tuple[str, str]]:
        for pattern, scheme in zip(self.patterns, point.schemes, strict=True):
            for region in pattern.regions:
                for part, format in zip(region.parts, scheme, strict=True):
                    yield from ((name, format) for name in part.nodes)
