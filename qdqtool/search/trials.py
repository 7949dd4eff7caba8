"""The candidates that a search has run. All are kept, so that the best so far can be delivered at any moment."""

import math
from dataclasses import dataclass, field, replace

from qdqtool.notices import progress
from qdqtool.search.budget import Budget
from qdqtool.search.candidate import Candidate
from qdqtool.search.moves import Move
from qdqtool.search.objective import Objective


@dataclass
class Trials:
    objective: Objective
    budget: Budget
    quantized: list[Candidate] = field(default_factory=list)

    @property
    def all(self) -> list[Candidate]:
        return [*self.quantized, self.objective.unquantized]

    def run(self, candidate: Candidate) -> Candidate:
        """The candidate, once it has run. One that has nothing left in the format is the float model."""
        if not candidate.plan.nodes:
            return self.objective.unquantized
        if candidate not in self.quantized:
            if self.quantized:
                self.budget.need(run=1)
            with progress("Running a candidate"), self.budget.clock("run"):
                _ = candidate.accuracy
            self.quantized.append(candidate)
        return candidate

    def gain_db(self, before: Candidate, after: Candidate) -> float:
        old, new = (max(self.objective.loss(each), 1e-30) for each in (before, after))
        return -math.inf if new == math.inf else 10 * math.log10(old / new)

    def better(self, candidate: Candidate, move: Move, least_db: float = 0) -> Candidate:
        """The candidate after a move that takes no time, if that is more accurate."""
        moved = self.run(candidate.after([move]))
        if self.gain_db(candidate, moved) <= least_db:
            self.quantized = [each for each in self.quantized if each is not moved]
            return candidate
        return self.credited(candidate, moved)

    def credited(self, before: Candidate, after: Candidate) -> Candidate:
        """The candidate that one move made, with what that was found to gain and to cost written into the move."""
        objective, (*earlier, move) = self.objective, after.moves
        gain = objective.loss(before) - objective.loss(after)
        seconds = after.seconds(objective.cost) - before.seconds(objective.cost)
        after.moves = (*earlier, replace(move, gain=gain, cost=seconds))
        return after
