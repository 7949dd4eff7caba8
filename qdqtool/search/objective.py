"""The one rule by which a candidate wins."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from qdqtool.cost.model import CostModel
from qdqtool.emission.emit import emit
from qdqtool.errors import VerificationError
from qdqtool.evaluation.evaluator import Evaluator
from qdqtool.evaluation.gates import Goal, all_passed
from qdqtool.search.candidate import Candidate
from qdqtool.search.constants import ALLOWANCE, AMPLE_DB, AMPLE_SCORE, TIE
from qdqtool.search.coverage import keeps_coverage, outweighs_coverage
from qdqtool.search.planner import Planner
from qdqtool.search.sensitivity.proxy_outputs import proxy_evaluator


def is_ample(candidate: Candidate) -> bool:
    """Whether it is so accurate that more is worth no time."""
    score = candidate.accuracy.verdict and candidate.accuracy.verdict.score
    return candidate.accuracy.level_db >= AMPLE_DB and (not score or score.expected >= AMPLE_SCORE)


@dataclass
class Objective:
    """Of the candidates that keep the goal, the most accurate one that is about as fast as the fastest."""

    goal: Goal
    """The user's, or else the floor."""
    is_asked: bool
    """Whether it is the user's. That needs evidence to be met, and leaves no allowance of time for more accuracy."""
    cost: CostModel
    unquantized: Candidate
    caution_db: float = 0
    """By how much the goal must be passed."""
    _proxies: dict[Planner, Evaluator | None] = field(default_factory=dict)
    _losses: dict[Candidate, float] = field(default_factory=dict)

    def best(self, candidates: Sequence[Candidate]) -> Candidate:
        """If none keeps the goal, the one that comes nearest. Unless float competes, coverage goes only for time."""
        if not (passing := self.passing(candidates)):
            return max(candidates, key=self.margin_db)
        full = max(candidates, key=lambda each: each.coverage)
        covering = [each for each in passing if keeps_coverage(each, full)]
        if covering and self.unquantized not in candidates:
            rival = self._best_in_time(covering, [full])
            passing = [
                each
                for each in passing
                if each in covering or outweighs_coverage(each, rival, self.unquantized, self.cost)
            ]
            candidates = [each for each in candidates if keeps_coverage(each, full)]
        return self._best_in_time(passing, candidates)

    def passing(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        return [each for each in candidates if self.margin_db(each) >= 0]

    def has_enough(self, candidate: Candidate) -> bool:
        """Whether more accuracy is worth no time."""
        return self.margin_db(candidate) >= 0 if self.is_asked else is_ample(candidate)

    def time_limit(self, candidates: Sequence[Candidate]) -> float:
        """No slower candidate can win against these."""
        fastest, passing = (
            min((each.seconds(self.cost) for each in side), default=math.inf)
            for side in (candidates, self.passing(candidates))
        )
        is_enough = any(is_ample(each) for each in candidates if each.seconds(self.cost) == passing)
        has_enough = self.is_asked or (is_enough and self.unquantized not in candidates)
        return max(passing * (1 + TIE), 0 if has_enough else fastest * (1 + ALLOWANCE))

    def margin_db(self, candidate: Candidate) -> float:
        """By how many decibels it passes the goal."""
        if candidate.accuracy.fault or (verdict := candidate.accuracy.verdict) is None:
            return -math.inf
        return self.goal.margin_db(verdict, assured=self.is_asked) - self.caution_db

    def shortfall_db(self, tested: Candidate) -> float | None:
        """By how much the held-out samples say that a winner misses the goal. None if they agree that it keeps it."""
        if tested.accuracy.fault or (verdict := tested.accuracy.verdict) is None:
            return math.inf
        margin_db = self.goal.margin_db(verdict, assured=False)
        return None if margin_db >= 0 and (not self.is_asked or all_passed(self.goal.gates(verdict))) else -margin_db

    def is_unlucky(self, tested: Candidate) -> bool:
        """Whether close calls took its score under the goal, though their margins say that other data will keep it."""
        verdict, least = tested.accuracy.verdict, self.goal.min_score
        if not self.is_asked or least is None or verdict is None or verdict.score is None:
            return False
        return verdict.score.value < least and self.goal.margin_db(verdict, assured=False) >= 0

    def loss(self, candidate: Candidate) -> float:
        """Its mean relative noise: in the outputs or, where those are too small to tell, in tensors before them."""
        if candidate not in self._losses:
            self._losses[candidate] = self._measure_loss(candidate)
        return self._losses[candidate]

    def _best_in_time(self, passing: Sequence[Candidate], others: Sequence[Candidate]) -> Candidate:
        limit = self.time_limit([*passing, *others])
        fast = [each for each in passing if each.seconds(self.cost) <= limit]
        return min(fast, key=self.loss) if len(fast) > 1 else fast[0]

    def _measure_loss(self, candidate: Candidate) -> float:
        losses, planner = candidate.accuracy.losses, candidate.planner
        if planner not in self._proxies and candidate.evaluator is not None:
            self._proxies[planner] = proxy_evaluator(planner, candidate.evaluator)
        if (proxy := self._proxies.get(planner)) is not None and np.isfinite(losses).all():
            model = emit(proxy.source.original, replace(candidate.plan, high_precision="fp32"))
            try:
                losses = proxy.measure(model, candidate.plan.target).losses
            except VerificationError:
                return math.inf
        return float(losses.mean()) if len(losses) else math.inf
