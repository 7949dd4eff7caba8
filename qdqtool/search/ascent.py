"""The search within one format: from its fastest plan, take what is free, and then buy accuracy by its price."""

import math
from collections.abc import Callable
from dataclasses import replace

from qdqtool.evaluation.outputs.energies import decibels
from qdqtool.graph.prepare import ROTATIONS
from qdqtool.reasons import Remedy
from qdqtool.search import constants
from qdqtool.search.candidate import Candidate
from qdqtool.search.coverage import keeps_coverage, spare_coverage
from qdqtool.search.fallback import with_fallback
from qdqtool.search.knapsack import Choice, SensitivityTable
from qdqtool.search.moves import float_move
from qdqtool.search.objective import is_ample
from qdqtool.search.remedies import attention_move, measure_remedies, measure_units
from qdqtool.search.rotations import rotation_move
from qdqtool.search.rounding.gptq import rounding_move
from qdqtool.search.seeds import Seed, with_faster_floats
from qdqtool.search.split import DataSplit
from qdqtool.search.trials import Trials


class Ascent:
    def __init__(self, seed: Seed, trials: Trials, data: DataSplit) -> None:
        self.seed, self.trials, self.data, self.objective = seed, trials, data, trials.objective
        first = trials.run(seed.candidate)
        self.base = trials.run(with_fallback(first, tries_fp32=bool(first.accuracy.fault)))
        """The seed, with the moves that are for the whole plan. The table's moves are made from it."""
        self.table: SensitivityTable | None = None
        self._has_all_remedies = False
        self._anchor: Choice = ()
        """The choice at which the table's noises were last measured."""
        self._corrections = 1 if self.base.planner.is_slow else constants.CORRECTIONS
        self._chosen: dict[Choice, Candidate] = {}
        self._rounded: dict[Candidate, Candidate] = {}
        self._rounding_db = 0.0

    def take_what_is_free(self) -> None:
        if self.base.accuracy.verdict is None:  # it does not run, so no layer's noise can be measured
            return
        fastest = self.base
        self._try_float_attention()
        if self.base is fastest or not self._is_content() or "gptq" in self.base.plan.enabled:
            self._measure_table()

    def buy_accuracy(self) -> None:
        """As much as the goal needs. With none, as much as the allowance pays for, and as the floor needs."""
        if not self._has_all_remedies and self.base.accuracy.verdict and self.objective.margin_db(self.base) < 0:
            self._measure_table()
        if self.table is None:
            return
        choice = self.table.start if self.objective.is_asked else self._settled(self._spend_allowance)
        if self.objective.margin_db(self._round(self._choose(choice))) >= 0:
            return
        if tables := self.base.plan.tables:  # no move of a layer removes their noise
            start, move = self._choose(self.table.start), float_move(tables, Remedy.FLOAT())
            if (better := self.trials.better(start, move, constants.AIM_DB)) is not start:
                self.base, self._chosen = self.base.after(better.moves[-1:]), {self.table.start: better}
        for _ in range(constants.RETRIES):
            first = self._settled(self._aim_at_goal)
            known = {choice: self._margin_db(choice) for choice in (self.table.start, first)}
            *_, choice = self.table.start, *self.table.reach(known, self._margin_db, self._can_win)
            if self.objective.margin_db(self._round(self._choose(choice))) >= 0 or not self._rounding_db:
                return

    def step_beyond(self, candidate: Candidate) -> None:
        """Run a choice that is clearly more accurate than the candidate and, if it can be, faster than float."""
        if (table := self.table) is None:
            return
        noise, cost = table.noise_with(table.counterparts(candidate.moves)), self.seed.cost
        for step_db in constants.FRONTIER_STEPS_DB:
            choice = table.cheapest(noise * 10 ** (-step_db / 10))
            if self._draft(choice).seconds(cost) < self.objective.unquantized.seconds(cost):
                break
        self._choose(choice)

    def _try_float_attention(self) -> None:
        """Climb from there if attention makes most of the noise, and no cheaper way may reach the goal."""
        objective, base, cost = self.objective, self.base, self.seed.cost
        has_enough = objective.margin_db(base) >= 0 if objective.is_asked else is_ample(base)
        if has_enough or (move := attention_move(base)) is None:
            return
        tried = base.after([move])
        is_quick = tried.seconds(cost) <= base.seconds(cost) * (1 + constants.ALLOWANCE)
        if not (objective.is_asked or (is_quick and keeps_coverage(tried, base))) or not tried.plan.nodes:
            return
        overshoots = objective.margin_db(self.trials.run(tried)) >= 0 and objective.is_asked
        if not overshoots and self.trials.gain_db(base, tried) >= constants.HALF_THE_NOISE_DB:
            self.base = self.trials.credited(base, tried)

    def _is_content(self) -> bool:
        """Whether the base is good enough, and too slow to run, for the search to go to any length."""
        base, objective = self.base, self.objective
        is_good = objective.is_asked or base.accuracy.level_db >= constants.GOOD_DB
        return base.planner.is_slow and is_good and objective.margin_db(base) >= 0

    def _measure_table(self) -> None:
        plain, budget = self.base, self.trials.budget
        self._has_all_remedies = not self._is_content()
        for name in ROTATIONS:
            if move := rotation_move(self.base, name, self.data, budget):
                self.base = self.trials.better(self.base, move, constants.AIM_DB)
        # A rotation that leaves the seed poor may only have spread the noise that one cheap remedy would remove.
        bases = dict.fromkeys([self.base, *([plain] if self.base.accuracy.sqnr_db < constants.POOR_DB else [])])
        tables = {base: measure_remedies(base, self.seed.cost, budget, not self._has_all_remedies) for base in bases}
        self.base = min(tables, key=lambda base: self._noise_in_reach(base, tables[base]))
        self.table = table = tables[self.base]
        self._anchor, self._chosen = (), {}
        if free := table.best_within(0, 0):
            wins = self.trials.gain_db(self.base, self._choose(free)) > 0
            self.table = replace(table, start=free) if wins else table.without(free)

    def _settled(self, propose: Callable[[SensitivityTable], Choice]) -> Choice:
        """What `propose` makes of the table, which is corrected for as long as that runs far worse than it says.

        A few ruined layers hide the noise of the others, and what a remedy leaves of their own.
        """
        assert self.table is not None
        choice = propose(self.table)
        while self._corrections and self._disappoints(self.table, choice):
            self._corrections -= 1
            measured = measure_units(self._choose(choice), self.table.noises, self.trials.budget)
            self.table = table = self.table.corrected(choice, measured)
            twins = {each: table.counterparts(each) for each in self._chosen}
            self._chosen = {twin: self._chosen[each] for each, twin in twins.items() if len(twin) == len(each)}
            self._anchor = table.counterparts(choice)
            choice = propose(table)
        return choice

    def _disappoints(self, table: SensitivityTable, choice: Choice) -> bool:
        """Whether it leaves twice the noise that the table says, and more accuracy is still wanted."""
        before, after = self._choose(self._anchor), self._choose(choice)
        has_enough = self.objective.margin_db(after) >= 0 if self.objective.is_asked else is_ample(after)
        if has_enough or not after.plan.nodes or self._is_content():
            return False
        promised_db = decibels(table.noise_with(self._anchor), table.noise_with(choice))
        return promised_db - self.trials.gain_db(before, after) > constants.HALF_THE_NOISE_DB

    def _aim_at_goal(self, table: SensitivityTable) -> Choice:
        """The cheapest choice that should keep the goal, unless another candidate already does so sooner."""
        since = self._anchor or table.start
        choice = table.cheapest(table.toward(since, self._margin_db(since)))
        return choice if self._can_win(choice) else since

    def _can_win(self, choice: Choice) -> bool:
        """Whether it is clearly faster than all the quantized candidates that keep the goal."""
        cost, rivals = self.objective.cost, self.objective.passing(self.trials.quantized)
        return all(self._draft(choice).seconds(cost) * (1 + constants.TIE) < each.seconds(cost) for each in rivals)

    def _spend_allowance(self, table: SensitivityTable) -> Choice:
        """The most accurate choice within a tenth of the fastest one's time, and within the coverage."""
        if is_ample(base := self.base):
            return table.start
        fastest, costs = self.seed.candidate, (self.seed.cost, base.planner.cost)
        limits = {cost: fastest.seconds(cost) * (1 + constants.ALLOWANCE) - base.seconds(cost) for cost in costs}
        seconds, coverage = limits[self.seed.cost], spare_coverage(base)
        while min(seconds, *limits.values()) > 0:
            if (choice := table.best_within(seconds, coverage, constants.WORTH_IT_DB)) == table.start:
                break
            candidate = base.after(choice)
            used = max((candidate.seconds(cost) - base.seconds(cost)) / limit for cost, limit in limits.items())
            if used <= 1:
                self._chosen.setdefault(choice, candidate)
                return choice
            seconds = 0.97 * sum(max(move.cost, 0) for move in choice) / used  # neighbours cost more together
        return table.start

    def _noise_in_reach(self, base: Candidate, table: SensitivityTable) -> float:
        """What the table leaves of it within the allowance."""
        seconds = base.seconds(self.seed.cost) * constants.ALLOWANCE
        return table.noise_with(table.best_within(seconds, spare_coverage(base)))

    def _margin_db(self, choice: Choice) -> float:
        """By how much the choice is expected to pass the goal, once its weights have been rounded anew."""
        return self.objective.margin_db(self._choose(choice)) + self._rounding_db

    def _choose(self, choice: Choice) -> Candidate:
        return self.trials.run(self._draft(choice))

    def _draft(self, choice: Choice) -> Candidate:
        if choice not in self._chosen:
            candidate = self.base.after(choice)
            if self.seed.gains and any(move.lost_coverage for move in choice):  # it may strand a layer between floats
                candidate = with_faster_floats(candidate, self.seed.cost, rounds=1)
            self._chosen[choice] = candidate
        return self._chosen[choice]

    def _round(self, candidate: Candidate) -> Candidate:
        """The candidate with its weights rounded anew, if that is switched on and is better."""
        if candidate not in self._rounded:
            move = rounding_move(candidate, self.data, self.trials.budget)
            self._rounded[candidate] = rounded = self.trials.better(candidate, move) if move else candidate
            gain_db = self.objective.margin_db(rounded) - self.objective.margin_db(candidate)
            self._rounding_db = max(gain_db, 0) if math.isfinite(gain_db) else 0
        return self._rounded[candidate]
