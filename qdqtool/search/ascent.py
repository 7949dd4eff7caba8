"""The search within one format: from its fastest plan, take what is free, and then buy accuracy by its price."""

import math
from functools import cached_property, partial

from qdqtool.graph.prepare import ROTATIONS
from qdqtool.reasons import Remedy
from qdqtool.search import constants
from qdqtool.search.candidate import Candidate
from qdqtool.search.choices import Choices
from qdqtool.search.coverage import keeps_coverage
from qdqtool.search.fallback import with_fallback
from qdqtool.search.knapsack import Choice
from qdqtool.search.moves import float_move
from qdqtool.search.remedies import Depth, attention_move, measure_remedies
from qdqtool.search.rotations import rotation_move
from qdqtool.search.rounding.gptq import rounding_move
from qdqtool.search.seeds import Seed
from qdqtool.search.split import DataSplit
from qdqtool.search.trials import Trials


class Ascent:
    def __init__(self, seed: Seed, trials: Trials, data: DataSplit) -> None:
        self.seed, self.trials, self.data, self.objective = seed, trials, data, trials.objective
        first = trials.run(seed.candidate)
        self.base = self._fastest = trials.run(with_fallback(first, tries_fp32=bool(first.accuracy.fault)))
        """The seed, with the moves that are for the whole plan. The table's moves are made from it."""
        self._choices: Choices | None = None
        self._has_all_remedies = False
        self._rounded: dict[Candidate, Candidate] = {}
        self._rounding_db = 0.0

    def take_what_is_free(self) -> None:
        if self.base.accuracy.verdict is None:  # it does not run, so no layer's noise can be measured
            return
        self._try_float_attention()
        if self.base is self._fastest or self._depth() is Depth.ALL or "gptq" in self.base.plan.enabled:
            self._measure_table()

    def buy_accuracy(self) -> None:
        """As much as the goal needs. With none, as much as the allowance pays for, and as the floor needs."""
        if self.base.accuracy.verdict and not self._passes(self.base):  # the aim may have been raised
            self._try_float_attention()
            if not self._has_all_remedies and self._depth() is Depth.ALL:
                self._measure_table()
        if (choices := self._choices) is None:
            return
        choice = choices.table.start if self.objective.is_asked else choices.settled(choices.within_allowance)
        if self._passes(self._round(choices.run(choice))):
            return
        if tables := choices.base.plan.tables:  # no move of a layer removes their noise
            choices.try_for_all(float_move(tables, Remedy.FLOAT()))
        for _ in range(constants.RETRIES):
            if self._passes(self._round(choices.run(self._reach_goal(choices)))) or not self._rounding_db:
                return

    def step_beyond(self, candidate: Candidate) -> Candidate:
        """Run a candidate that should be more accurate than this one, for the frontier."""
        return candidate if self._choices is None else self._choices.run(self._choices.beyond(candidate))

    @cached_property
    def _float_attention(self) -> Candidate | None:
        move = attention_move(self._fastest)
        return tried if move and (tried := self._fastest.after([move])).plan.nodes else None

    def _try_float_attention(self) -> None:
        """Climb from there if attention makes most of the noise, and no cheaper way is worth a search."""
        objective, fastest, cost = self.objective, self._fastest, self.seed.cost
        if self.base is not fastest or objective.has_enough(fastest) or (tried := self._float_attention) is None:
            return
        added = tried.seconds(cost) / fastest.seconds(cost) - 1
        if not (objective.is_asked or (added <= constants.ALLOWANCE and keeps_coverage(tried, fastest))):
            return
        is_close = fastest.planner.is_slow and added <= constants.CLOSE_ENOUGH
        overshoots = self._passes(self.trials.run(tried)) and objective.is_asked and not is_close
        if not overshoots and self.trials.gain_db(fastest, tried) >= constants.HALF_THE_NOISE_DB:
            self.base, self._choices, self._has_all_remedies = self.trials.credited(fastest, tried), None, False

    def _depth(self) -> Depth:
        """Less is tried for a good base that is slow to run. One with enough needs a table only for the frontier."""
        base = self.base
        if not (base.planner.is_slow and self._passes(base)):
            return Depth.ALL
        if self.objective.has_enough(base):
            return Depth.GUESSED
        return Depth.FLOATS if base.accuracy.level_db >= constants.GOOD_DB else Depth.ALL

    def _measure_table(self) -> None:
        plain, budget, depth = self.base, self.trials.budget, self._depth()
        for name in ROTATIONS:
            if move := rotation_move(self.base, name, self.data, budget):
                self.base = self.trials.better(self.base, move, constants.AIM_DB)
        corrections = 0 if depth is not Depth.ALL else 1 if plain.planner.is_slow else constants.CORRECTIONS
        # A rotation that leaves the seed poor may only have spread the noise that one cheap remedy would remove.
        bases = dict.fromkeys([self.base, *([plain] if self.base.accuracy.sqnr_db < constants.POOR_DB else [])])
        tables = ((base, measure_remedies(base, self.seed.cost, budget, depth)) for base in bases)
        rivals = [Choices(base, table, self.seed, self.trials, corrections) for base, table in tables]
        self._choices = min(rivals, key=Choices.noise_in_reach) if rivals[1:] else rivals[0]
        self.base, self._has_all_remedies = self._choices.base, depth is Depth.ALL
        self._choices.take_what_is_free()

    def _reach_goal(self, choices: Choices) -> Choice:
        """The cheapest choice found that keeps the goal, or else the most accurate."""
        margin_db, can_win = partial(self._margin_db, choices), partial(self._can_win, choices)

        def aim() -> Choice:
            since = choices.anchor or choices.table.start
            choice = choices.table.cheapest(choices.table.toward(since, margin_db(since)))
            return choice if can_win(choice) else since

        first = choices.settled(aim)
        known = {choice: margin_db(choice) for choice in (choices.table.start, first)}
        *_, best = choices.table.start, *choices.table.reach(known, margin_db, can_win)
        return best

    def _can_win(self, choices: Choices, choice: Choice) -> bool:
        """Whether it is clearly faster than all the quantized candidates that keep the goal."""
        cost, rivals = self.objective.cost, self.objective.passing(self.trials.quantized)
        return all(choices.draft(choice).seconds(cost) * (1 + constants.TIE) < each.seconds(cost) for each in rivals)

    def _margin_db(self, choices: Choices, choice: Choice) -> float:
        """By how much the choice is expected to pass the goal, once its weights have been rounded anew."""
        return self.objective.margin_db(choices.run(choice)) + self._rounding_db

    def _passes(self, candidate: Candidate) -> bool:
        return self.objective.margin_db(candidate) >= 0

    def _round(self, candidate: Candidate) -> Candidate:
        """The candidate with its weights rounded anew, if that is switched on and is better."""
        if candidate not in self._rounded:
            move = rounding_move(candidate, self.data, self.trials.budget)
            self._rounded[candidate] = rounded = self.trials.better(candidate, move) if move else candidate
            gain_db = self.objective.margin_db(rounded) - self.objective.margin_db(candidate)
            self._rounding_db = max(gain_db, 0) if math.isfinite(gain_db) else 0
        return self._rounded[candidate]
