"""The search of `quantize`, from which `exclude --auto` and `autotune` start too.

It makes a seed of each format, lets an `Ascent` climb from each, and holds the winner against samples that chose
nothing. The float model is always a candidate.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from qdqtool.cost.model import CostModel
from qdqtool.efforts import TRANSFORMS
from qdqtool.evaluation.gates import Goal
from qdqtool.graph.patterns.attention import find_attention
from qdqtool.notices import progress
from qdqtool.numerics.formats import FORMATS
from qdqtool.reasons import Why
from qdqtool.schemes.table import is_four_bit
from qdqtool.search import constants
from qdqtool.search.ascent import Ascent
from qdqtool.search.budget import Budget, OutOfTime
from qdqtool.search.candidate import Candidate
from qdqtool.search.fallback import least_sqnr, with_fallback
from qdqtool.search.frontier import is_beaten, pareto
from qdqtool.search.moves import float_move
from qdqtool.search.objective import Objective
from qdqtool.search.planner import Planner, must_fold
from qdqtool.search.rounding.gptq import rounding_move
from qdqtool.search.seeds import Seed, fastest_seed
from qdqtool.search.split import DataSplit
from qdqtool.search.trials import Trials


@dataclass(frozen=True)
class Outcome:
    best: Candidate
    """The winner, as it ran on the samples that chose nothing. If those were too few to count, on the others too."""
    frontier: tuple[Candidate, ...] = ()
    """The other candidates that are worth knowing about, as they ran on the samples that chose."""
    seed: Candidate | None = None
    """Where the winner's moves began."""
    gain_db: float = 0
    """What they gained."""
    unproven: Candidate | None = None
    """A faster candidate that may keep the goal, though the samples are too few to show it."""
    finished: bool = True
    """False if the budget or the user ended the search."""
    selected: Candidate | None = None
    """The winner, as it ran on the samples that chose. A goal must hold on both."""

    @property
    def whole_best(self) -> Candidate:
        """The winner, for a longer search, which must not go on from one that Ctrl-C cut short."""
        if not self.finished:
            raise KeyboardInterrupt
        return self.best


def search(planner: Planner, data: DataSplit, goal: Goal, budget: Budget, widens: bool = True) -> Outcome:
    """The fastest candidate that keeps the goal. With none, the most accurate one that is about as fast as any.

    With `widens`, it also runs candidates that only fill the frontier.
    """
    if not (goal or planner.searches) or data.selection is None or not planner.place().nodes:
        return _by_rules(planner, data, budget)
    return _Search(planner, data, goal, budget).outcome(widens)


def unquantized(planner: Planner) -> Candidate:
    ruled, why = planner.place(), Why.FLOAT_IS_FASTEST()
    nodes = (*ruled.nodes, *ruled.tables)
    move = float_move(nodes, why)
    return Candidate(planner, planner.place(move.changes), moves=(move,))


def _by_rules(planner: Planner, data: DataSplit, budget: Budget) -> Outcome:
    """The target's own placement. Attention in integers is left out, since only a run could show it to be safe."""
    ruled, why = planner.place(), Why.ATTENTION_UNTRIED()
    blocks = find_attention(planner.model) if planner.settings.attention == "auto" else []
    names = (node.name for block in blocks for node in (block.scores, block.context) if node.name in ruled.nodes)
    untried = tuple(name for name in names if FORMATS[ruled.nodes[name].format].is_integer)
    move = float_move(untried, why)
    placed = planner.place(move.changes) if untried else ruled
    if not any(map(planner.settings.algorithms.get, TRANSFORMS)):  # a recipe that names one wants it, folded or not
        placed = must_fold(placed, placed.nodes)
    best, finished = Candidate(planner, placed, data.test, (move,)), True
    try:
        best = best.after(filter(None, [rounding_move(best, data, budget)]))
    except OutOfTime:
        finished = False
    if best.plan.source != "random" and best.accuracy.sqnr_db < least_sqnr(best.plan) and data.test is not None:
        tried = best.on(data.selection) if data.is_held_out else best
        if (mended := with_fallback(tried, is_harmed=True)) is not tried:
            best = mended.on(data.test)
    others = (unquantized(planner),) if best.plan.nodes else ()
    return Outcome(best, others, finished=finished)


class _Search:
    def __init__(self, planner: Planner, data: DataSplit, goal: Goal, budget: Budget) -> None:
        self.planners, self.data = planner.for_each_format(), data
        self.keeps_format = not goal and not planner.settings.is_auto
        """Whether the user asked for a format and for no goal. The float model is then only the last resort."""
        with progress("Running the float model"):  # first, so that all candidates inherit the nodes that need FP32
            plain = unquantized(planner).on(data.selection)
            least_db = least_sqnr(plain.plan) if goal else constants.POOR_DB + constants.CLEAR_GAIN_DB
            self.float = with_fallback(plain, is_harmed=plain.accuracy.sqnr_db < min(least_db, least_sqnr(plain.plan)))
        self.selection = data.selection
        seed = self._seed(planner)
        if self._is_in_doubt(seed.candidate, goal):
            self.selection = data.wide_selection
            seed = replace(seed, candidate=seed.candidate.on(self.selection))
        if self._is_in_doubt(self.float, goal):
            self.float = self.float.on(data.wide_selection)
        cost = seed.cost if self.keeps_format else planner.cost
        self.trials = Trials(Objective(goal, True, cost, self.float) if goal else self._floor(cost), budget)
        self.objective, self.ascents = self.trials.objective, [Ascent(seed, self.trials, data)]
        self._tested: dict[Candidate, Candidate] = {}

    def outcome(self, widens: bool) -> Outcome:
        finished = True
        try:
            self._climb()
            if widens and self._lets_all_rows_compete():
                self._widen_frontier()
                widens = False
            for _ in range(constants.RETRIES):
                if self._is_refused(self._best()):
                    for ascent in self.ascents:
                        ascent.buy_accuracy()
        except (OutOfTime, KeyboardInterrupt):
            finished = False
        if self._is_refused(best := self._best()) and self.objective.shortfall_db(self._test(self.float)) is None:
            best = self.float
        if widens and finished:
            self._widen_frontier()
        seed = self._ascent_of(best).seed.candidate if best.plan.nodes else None
        return Outcome(
            self._test(best),
            tuple(each for each in self._frontier() if each is not best and not self._is_idle(each, best)),
            seed,
            self.trials.gain_db(seed, best) if seed and seed is not best else 0,
            self._unproven(best),
            finished,
            best,
        )

    def _climb(self) -> None:
        for planner in self.planners[1:]:
            self.trials.budget.need(run=1)
            if (seed := self._seed(planner)).candidate.plan.nodes:
                self.ascents.append(Ascent(seed, self.trials, self.data))
        cost = self.objective.cost
        for rank, ascent in enumerate(sorted(self.ascents, key=lambda each: each.base.seconds(cost))):
            if not rank or ascent.base.seconds(cost) <= self.objective.time_limit(self.trials.all):
                ascent.take_what_is_free()
                ascent.buy_accuracy()

    def _seed(self, planner: Planner) -> Seed:
        ruled = Candidate(planner, replace(planner.place(), fp32=self.float.plan.fp32), self.selection)
        with progress("Finding the fastest plan"):
            return fastest_seed(ruled, self.float, planner.deployment.costs_at_larger_batches(), self.keeps_format)

    @staticmethod
    def _is_in_doubt(candidate: Candidate, goal: Goal) -> bool:
        """Whether the first samples fail to show that it keeps a score."""
        if goal.min_score is None:
            return False
        with progress("Running a candidate"):
            return (verdict := candidate.accuracy.verdict) is not None and goal.margin_db(verdict) < 0

    def _floor(self, cost: CostModel) -> Objective:
        """A model that misses it in float has none."""
        if (verdict := self.float.accuracy.verdict) is not None:
            floor = constants.FOUR_BIT_FLOOR if is_four_bit(self.planners[0].settings.format) else constants.FLOOR
            kept = Goal(None if verdict.sqnr_db is None else floor.min_sqnr, floor.min_score if verdict.score else None)
            objective = Objective(kept, False, cost, self.float, constants.FLOOR_CAUTION_DB)
            if objective.margin_db(self.float) >= 0:
                return objective
        return Objective(Goal(), False, cost, self.float)

    def _best(self) -> Candidate:
        in_format = self.keeps_format and self.objective.passing(self.trials.quantized)
        return self.objective.best(self.trials.quantized if in_format else self.trials.all)

    def _is_refused(self, best: Candidate) -> bool:
        """Whether the samples that chose nothing say that it misses the goal. If so, the aim is raised above it."""
        if best is self.float or (shortfall_db := self.objective.shortfall_db(self._test(best))) is None:
            return False
        step_db = min(max(shortfall_db, 0), constants.CLEAR_GAIN_DB) + constants.FLOOR_CAUTION_DB
        self.objective.caution_db += min(max(self.objective.margin_db(best), 0), constants.AMPLE_DB) + step_db
        return True

    def _test(self, candidate: Candidate) -> Candidate:
        if candidate not in self._tested:
            with progress("Checking the result"):
                tested = candidate.on(self.data.test)
                if self.objective.is_unlucky(tested):  # one miss in 32 is 96.9, and tells no more than a coin
                    tested = candidate.on(self.data.pooled(candidate.evaluator))
                _ = tested.accuracy
            self._tested[candidate] = tested
        return self._tested[candidate]

    def _frontier(self) -> list[Candidate]:
        return [*pareto(self.trials.quantized, self.planners[0].cost), self.float]

    def _is_idle(self, row: Candidate, best: Candidate) -> bool:
        """Whether a quantized winner makes this row of the frontier pointless."""
        return bool(best.plan.nodes and row.plan.nodes) and is_beaten(row, best, self.planners[0].cost)

    def _lets_all_rows_compete(self) -> bool:
        """The rows that fill the frontier give up coverage. If a format was asked for, only a poor result may."""
        best = self._best()
        is_poor = best.accuracy.sqnr_db < constants.POOR_DB and not is_four_bit(best.plan.format)
        return is_poor or not self.keeps_format

    def _widen_frontier(self) -> None:
        """Run candidates for the frontier's sake. If time runs out meanwhile, the search is still whole."""
        rows = constants.FRONTIER_ROWS.start + (not self.planners[0].is_slow)
        latest = self._frontier()[-2:][0]
        with suppress(OutOfTime):
            for _ in range(2):
                if latest.plan.nodes and len(self._frontier()) < rows:
                    latest = self._ascent_of(latest).step_beyond(latest)

    def _ascent_of(self, candidate: Candidate) -> Ascent:
        return next(each for each in self.ascents if each.base.plan.format == candidate.plan.format)

    def _unproven(self, best: Candidate) -> Candidate | None:
        goal, cost = self.objective.goal, self.objective.cost
        doubted: Sequence[Candidate] = [
            each
            for each in self.trials.all
            if each.seconds(cost) * (1 + constants.ALLOWANCE) < best.seconds(cost) or each is best
            if self.objective.is_asked and each.accuracy.verdict and goal.samples_needed(each.accuracy.verdict)
        ]
        return max(doubted, key=self.objective.margin_db, default=None)
