"""Chooses among the moves of all units: those that remove the most noise for their cost.

Noise is relative: `10 ** (-SQNR / 10)`. That of different units roughly adds up, which is good enough to propose a
choice. Whether it holds is always settled by running it.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from qdqtool.search.constants import AIM_DB, COVERAGE_PRICES, PRUNING_RUNS
from qdqtool.search.moves import Move
from qdqtool.search.units import Unit

Choice = tuple[Move, ...]
"""At most one move for each unit, in running order."""

_Chosen = dict[Unit, Move]
_NO_MEASURE_DB, _SURELY_ENOUGH_DB = 3.0, 60.0


def cost_of(choice: Iterable[Move]) -> float:
    return math.fsum(move.cost for move in choice)


@dataclass(frozen=True)
class SensitivityTable:
    noises: Mapping[Unit, float]
    """What each unit causes with no move."""
    moves: Mapping[Unit, Sequence[Move]]
    start: Choice = field(default=())
    """The moves that every choice begins with, since they are free."""

    def noise_with(self, choice: Choice) -> float:
        return max(math.fsum([*self.noises.values(), *(-move.gain for move in choice)]), 0)

    def without(self, dropped: Choice) -> "SensitivityTable":
        return replace(self, moves={u: [m for m in moves if m not in dropped] for u, moves in self.moves.items()})

    def corrected(self, choice: Choice, measured: Mapping[Unit, float]) -> "SensitivityTable":
        """The table in which each unit leaves, after its move of `choice`, the noise that was `measured` there.

        A unit that has a move is never taken to be quieter than it was, lest it lose the move that it needs.
        """
        chosen, factors = self._by_unit(choice), dict.fromkeys(self.noises, 1.0)
        for unit, noise in measured.items():
            if (left := self.noises[unit] - (chosen[unit].gain if unit in chosen else 0)) > 0:
                factors[unit] = max(noise / left, float(unit in chosen))
        table = SensitivityTable(
            {unit: noise * factors[unit] for unit, noise in self.noises.items()},
            {unit: [replace(m, gain=m.gain * factors[unit]) for m in moves] for unit, moves in self.moves.items()},
        )
        return replace(table, start=table.counterparts(self.start))

    def counterparts(self, moves: Iterable[Move]) -> Choice:
        """Its own moves that do what these do, which may be of the table that it was corrected from."""
        wanted = {move.identity for move in moves}
        return tuple(move for own in self.moves.values() for move in own if move.identity in wanted)

    def toward(self, choice: Choice, margin_db: float, aim_db: float = AIM_DB) -> float:
        """The noise that a choice may leave to keep a goal, which this one passes by `margin_db`."""
        step_db = margin_db - aim_db if math.isfinite(margin_db) else -_NO_MEASURE_DB
        return self.noise_with(choice) * math.pow(10, min(step_db, _SURELY_ENOUGH_DB) / 10)

    def cheapest(self, allowed: float) -> Choice:
        """Moves that leave no more than `allowed` noise, or as little as can be."""
        chosen, options = self._by_unit(self.start), []
        excess = self.noise_with(self.start) - allowed
        for unit, move in self._climb(chosen, lambda move: move.cost):
            if excess <= 0:
                break
            if (gain := _gain(move, chosen.get(unit))) >= excess:  # the best for its cost may be more than is needed
                steps = [(u, m) for u, moves in self.moves.items() for m in moves if _gain(m, chosen.get(u)) >= excess]
                options.append(chosen | dict([min(steps, key=lambda step: step[1].cost - _cost(chosen.get(step[0])))]))
            excess -= gain
            chosen[unit] = move
        choices = (self._pruned(option, allowed) for option in (chosen, *options))
        return min(choices, key=lambda each: (max(self.noise_with(each), allowed), cost_of(each)))

    def best_within(self, cost: float, coverage: float, least_gain_db: float = 0) -> Choice:
        """The moves that `cost` and `coverage` can pay for. Each gains at least its share of `least_gain_db`.

        Which of the two is scarce shows only in the end, so the coverage is tried at several prices.
        """
        choices = (self._filled(cost, coverage, weight, least_gain_db) for weight in COVERAGE_PRICES)
        return min(choices, key=self.noise_with)

    def reach(
        self,
        known: Mapping[Choice, float],
        measure: Callable[[Choice], float],
        can_win: Callable[[Choice], bool] = lambda choice: True,
    ) -> Iterator[Choice]:
        """Yields ever better choices: the last is the cheapest found to keep a goal, or else the most accurate.

        `measure` runs a choice, and returns by how many dB it passes the goal; the `known` ones have run. Each run
        tells how the table's noise maps to the real one, and the next choice is proposed accordingly.
        """
        results, aim_db, prunings = dict(known), AIM_DB, 0
        latest, best = list(results)[-1], max(results, key=results.__getitem__)
        if best != self.start:
            yield best
        while prunings < PRUNING_RUNS:
            allowed = self.toward(latest, results[latest], aim_db)
            if has_passed := results[best] >= 0:
                if results[best] < 2 * AIM_DB:
                    return
                held, failed = self.noise_with(best), (self.noise_with(c) for c, db in results.items() if db < 0)
                missed = min((noise for noise in failed if noise > held), default=held)
                allowed = allowed if held < allowed < missed else math.sqrt(held * missed) or missed / 2
            latest = self.cheapest(allowed)
            if latest in results or (has_passed and cost_of(best) <= cost_of(latest)) or not can_win(latest):
                return
            results[latest] = measure(latest)
            if results[latest] >= 0 or (not has_passed and results[latest] > results[best]):
                yield (best := latest)
            prunings += has_passed
            aim_db = aim_db * 2 if not has_passed and results[latest] < 0 else AIM_DB

    def _filled(self, cost: float, coverage: float, coverage_price: float, least_gain_db: float) -> Choice:
        chosen = self._by_unit(self.start)
        noise, spent, lost = self.noise_with(self.start), 0.0, 0.0

        def share(move: Move | None, price: float = 1) -> float:
            return max(move.cost / max(cost, 1e-30), price * move.lost_coverage / max(coverage, 1e-9)) if move else 0

        for unit, move in self._climb(chosen, partial(share, price=coverage_price)):
            gain = _gain(move, before := chosen.get(unit))
            needed_db = least_gain_db * min(max(share(move) - share(before), 0), 1)
            spending = spent + max(move.cost, 0) - max(_cost(before), 0)
            losing = lost + move.lost_coverage - (before.lost_coverage if before else 0)
            if spending <= cost and losing <= coverage and noise - gain < noise * 10 ** (-needed_db / 10):
                chosen[unit], noise, spent, lost = move, noise - gain, spending, losing
        return self._ordered(chosen)

    def _by_unit(self, choice: Choice) -> _Chosen:
        chosen = set(choice)
        return {unit: move for unit, moves in self.moves.items() for move in moves if move in chosen}

    def _ordered(self, chosen: _Chosen) -> Choice:
        return tuple(chosen[unit] for unit in self.moves if unit in chosen)

    def _climb(self, chosen: _Chosen, price: Callable[[Move], float]) -> Iterator[tuple[Unit, Move]]:
        """The steps up from `chosen`, the most gain for the price first. The caller adds those that it takes."""
        heap: list[tuple[float, int, Unit, Move, Move | None]] = []
        order = itertools.count()

        def offer(unit: Unit) -> None:
            now = chosen.get(unit)
            for move in self.moves[unit]:
                if (gain := _gain(move, now)) > 0:
                    added = max(price(move) - (price(now) if now else 0), 1e-30)
                    heapq.heappush(heap, (added / gain, next(order), unit, move, now))

        for unit in self.moves:
            offer(unit)
        while heap:
            _, _, unit, move, before = heapq.heappop(heap)
            if chosen.get(unit) is before:
                yield unit, move
                if chosen.get(unit) is move:
                    offer(unit)

    def _pruned(self, chosen: _Chosen, allowed: float) -> Choice:
        """Step each unit down again as far as the slack allows, the dearest first."""
        kept, slack = dict(chosen), allowed - self.noise_with(tuple(chosen.values()))
        for unit, move in sorted(chosen.items(), key=lambda item: -item[1].cost):
            enough = (each for each in self.moves[unit] if move.gain - each.gain <= slack)
            lower = min(enough, key=lambda each: (each.cost, -each.gain), default=move)
            if lower.cost > 0 and move.gain <= slack:
                slack -= kept.pop(unit).gain
            else:
                kept[unit], slack = lower, slack - (move.gain - lower.gain)
        return self._ordered(kept)


def _gain(move: Move, before: Move | None) -> float:
    return move.gain - (before.gain if before else 0)


def _cost(move: Move | None) -> float:
    return move.cost if move else 0
