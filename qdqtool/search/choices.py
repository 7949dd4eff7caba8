"""The candidates that the moves of a sensitivity table make of one base. Running them keeps the table honest."""

from collections.abc import Callable
from dataclasses import replace

from qdqtool.evaluation.outputs.energies import decibels
from qdqtool.search import constants
from qdqtool.search.candidate import Candidate
from qdqtool.search.coverage import spare_coverage
from qdqtool.search.knapsack import Choice, SensitivityTable
from qdqtool.search.moves import Move
from qdqtool.search.objective import is_ample
from qdqtool.search.remedies import measure_units
from qdqtool.search.seeds import Seed, with_faster_floats
from qdqtool.search.trials import Trials


class Choices:
    def __init__(self, base: Candidate, table: SensitivityTable, seed: Seed, trials: Trials, corrections: int) -> None:
        self.base, self.table, self.seed, self.trials = base, table, seed, trials
        self.anchor: Choice = ()
        """The choice at which the table's noises were last measured."""
        self._corrections = corrections
        self._drafts: dict[Choice, Candidate] = {}

    def draft(self, choice: Choice) -> Candidate:
        if choice not in self._drafts:
            candidate = self.base.after(choice)
            if self.seed.gains and any(move.lost_coverage for move in choice):  # it may strand a layer between floats
                candidate = with_faster_floats(candidate, self.seed.cost, rounds=1)
            self._drafts[choice] = candidate
        return self._drafts[choice]

    def run(self, choice: Choice) -> Candidate:
        return self.trials.run(self.draft(choice))

    def take_what_is_free(self) -> None:
        """Begin every choice with the moves that cost nothing, if together they gain."""
        if free := self.table.best_within(0, 0):
            wins = self.trials.gain_db(self.base, self.run(free)) > 0
            self.table = replace(self.table, start=free) if wins else self.table.without(free)

    def try_for_all(self, move: Move) -> None:
        """Make the move a part of the base, if it gains."""
        start = self.run(self.table.start)
        if (better := self.trials.better(start, move, constants.AIM_DB)) is not start:
            self.base, self._drafts = self.base.after(better.moves[-1:]), {self.table.start: better}

    def settled(self, propose: Callable[[], Choice]) -> Choice:
        """What `propose` makes of the table, which is corrected for as long as that runs far worse than it says.

        A few ruined layers hide the noise of the others, and what a remedy leaves of their own.
        """
        choice = propose()
        while self._corrections and self._disappoints(choice):
            self._corrections -= 1
            measured = measure_units(self.run(choice), self.table.noises, self.trials.budget)
            self.table = self.table.corrected(choice, measured)
            twins = {each: self.table.counterparts(each) for each in self._drafts}
            self._drafts = {twin: self._drafts[each] for each, twin in twins.items() if len(twin) == len(each)}
            self.anchor = self.table.counterparts(choice)
            choice = propose()
        return choice

    def within_allowance(self) -> Choice:
        """The most accurate choice within a tenth of the fastest one's time, and within the coverage."""
        base, table = self.base, self.table
        if is_ample(base):
            return table.start
        fastest, costs = self.seed.candidate, (self.seed.cost, base.planner.cost)
        limits = {cost: fastest.seconds(cost) * (1 + constants.ALLOWANCE) - base.seconds(cost) for cost in costs}
        seconds = limits[self.seed.cost]
        while min(seconds, *limits.values()) > 0:
            if (choice := table.best_within(seconds, spare_coverage(base), constants.WORTH_IT_DB)) == table.start:
                break
            candidate = base.after(choice)
            used = max((candidate.seconds(cost) - base.seconds(cost)) / limit for cost, limit in limits.items())
            if used <= 1:
                self._drafts.setdefault(choice, candidate)
                return choice
            seconds = 0.97 * sum(max(move.cost, 0) for move in choice) / used  # neighbours cost more together
        return table.start

    def noise_in_reach(self) -> float:
        """What the table leaves of it within the allowance."""
        seconds = self.base.seconds(self.seed.cost) * constants.ALLOWANCE
        return self.table.noise_with(self.table.best_within(seconds, spare_coverage(self.base)))

    def beyond(self, candidate: Candidate) -> Choice:
        """A choice that is clearly more accurate than the candidate and, if it can be, faster than float."""
        noise, cost = self.table.noise_with(self.table.counterparts(candidate.moves)), self.seed.cost
        for step_db in constants.FRONTIER_STEPS_DB:
            choice = self.table.cheapest(noise * 10 ** (-step_db / 10))
            if self.draft(choice).seconds(cost) < self.trials.objective.unquantized.seconds(cost):
                break
        return choice

    def _disappoints(self, choice: Choice) -> bool:
        """Whether it leaves twice the noise that the table says, and more accuracy is still wanted."""
        if self.trials.objective.has_enough(after := self.run(choice)) or not after.plan.nodes:
            return False
        promised_db = decibels(self.table.noise_with(self.anchor), self.table.noise_with(choice))
        return promised_db - self.trials.gain_db(self.run(self.anchor), after) > constants.HALF_THE_NOISE_DB
