"""A plan, with its model, its time and its accuracy. Each is worked out when it is first asked for."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from qdqtool.cost.model import CostModel, Latency
from qdqtool.emission.emit import emit
from qdqtool.evaluation.accuracy import Accuracy
from qdqtool.evaluation.evaluator import Evaluator
from qdqtool.graph.model import Model
from qdqtool.plan import Plan
from qdqtool.search.moves import Move
from qdqtool.search.planner import Planner, digest, form_of
from qdqtool.settings import Assignment


@dataclass(eq=False)
class Candidate:
    planner: Planner
    placed: Plan
    """Some of its entries may still lack their numbers."""
    evaluator: Evaluator | None = None
    moves: tuple[Move, ...] = ()
    """Those that led to it from the target's rules."""

    def __post_init__(self) -> None:
        self._latencies: dict[CostModel, Latency | None] = {}

    @cached_property
    def plan(self) -> Plan:
        return self.planner.explain(self.planner.fit(self.placed))

    def emit(self) -> Model:
        """The model to run or to ship. It is not kept, since a search keeps all its candidates."""
        return emit(self.planner.model, self.plan)

    @cached_property
    def sketch(self) -> Model:
        return emit(self.planner.model, self.plan, is_sketch=True)

    @cached_property
    def accuracy(self) -> Accuracy:
        return self.evaluator.evaluate(self.emit(), self.plan.target) if self.evaluator else Accuracy(None)

    def latency(self, cost: CostModel) -> Latency | None:
        if cost not in self._latencies:
            self._latencies[cost] = cost.latency(self.sketch)
        return self._latencies[cost]

    def seconds(self, cost: CostModel) -> float:
        return math.inf if (latency := self.latency(cost)) is None else latency.seconds

    @cached_property
    def key(self) -> str:
        """The same for candidates that quantize the same sites in the same forms, with the same remedies."""
        nodes = self.placed.nodes
        fits = [(name, move.reason.code) for move in self.moves for name in move.entries if name in nodes]
        return digest((sorted((name, form_of(entry)) for name, entry in nodes.items()), fits))

    @property
    def coverage(self) -> float:
        return self.planner.work.coverage(self.placed)

    @property
    def changes(self) -> Assignment:
        """All that its moves ask of placement."""
        return {name: choice for move in self.moves for name, choice in move.changes.items()}

    def after(self, moves: Iterable[Move]) -> "Candidate":
        """The candidate that these moves make of it. Skips and pools follow their layers, by the target's rules."""
        if not (moves := tuple(moves)):
            return self
        planner, changes, entries, fp32 = self.planner, dict(self.changes), dict(self.plan.nodes), dict(self.plan.fp32)
        for move in moves:
            planner = move.planner or planner
            changes |= move.changes
            entries |= move.entries
            fp32 = dict.fromkeys(move.fp32, move.reason) | fp32
        placed = planner.draft(changes, entries)
        return Candidate(planner, replace(placed, fp32={**placed.fp32, **fp32}), self.evaluator, self.moves + moves)

    def on(self, evaluator: Evaluator | None) -> "Candidate":
        """The same model, to be run on other samples."""
        if evaluator is self.evaluator:
            return self
        other = replace(self, evaluator=evaluator)
        other.plan, other._latencies = self.plan, self._latencies
        return other
