"""The fastest candidate of a format, from which a search starts. It takes the cost model alone, and runs nothing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from qdqtool.cost.model import CostModel
from qdqtool.reasons import Why
from qdqtool.search.candidate import Candidate
from qdqtool.search.constants import DESCENTS, LEAST_COVERAGE, PRICING_DISTANCE, TIE
from qdqtool.search.coverage import is_worth_its_coverage, keeps_coverage
from qdqtool.search.moves import Move, float_move
from qdqtool.search.planner import must_fold
from qdqtool.search.pricing import priced
from qdqtool.search.units import Unit, find_units


@dataclass(frozen=True)
class Seed:
    candidate: Candidate
    cost: CostModel
    """What its moves are priced by."""
    gains: bool
    """Whether the format is faster than float by that."""


def fastest_seed(ruled: Candidate, unquantized: Candidate, costs: Iterable[CostModel], keeps_format: bool) -> Seed:
    """The fastest plan at the first of the `costs` where the format gains. `ruled` is what the rules place.

    With `keeps_format`, a gain must be clear, and coverage goes only where that is worth it.
    """
    planner = ruled.planner
    folded = Candidate(planner, must_fold(ruled.placed, ruled.placed.nodes), ruled.evaluator, ruled.moves)
    unfolding = _unfolding_moves(folded, ruled)
    # Weights alone are quantized for their size too, which no estimate prices.
    has_activations = any(len(entry.sites) > 1 for entry in ruled.placed.nodes.values())
    for cost in costs:
        everything = folded.after(move for (move,) in priced(folded, zip(unfolding), cost) if move.cost <= 0)
        if not has_activations:
            break
        fastest = with_faster_floats(everything, cost)
        gives_up_coverage = keeps_format and not keeps_coverage(fastest, everything)
        if gives_up_coverage and not is_worth_its_coverage(fastest, everything, unquantized, cost):
            fastest = with_faster_floats(everything, cost, least_coverage=LEAST_COVERAGE)
        gains = fastest.seconds(cost) * (1 + TIE * keeps_format) < unquantized.seconds(cost)
        if gains and fastest.placed.nodes:
            return Seed(fastest, cost, gains=True)
    return Seed(everything, cost, gains=False)


def with_faster_floats(
    candidate: Candidate, cost: CostModel, rounds: int = DESCENTS, least_coverage: float = 0
) -> Candidate:
    """The candidate with the units, and the links, that are faster in float left in float."""
    for _ in range(rounds):
        units = find_units(candidate.planner.model, candidate.plan)
        offers = priced(candidate, (_ways_to_float(candidate, unit) for unit in units), cost)
        gaining = ((unit, [move for move in own if move.cost < 0]) for unit, own in zip(units, offers, strict=True))
        best = {unit: min(own, key=lambda move: move.cost) for unit, own in gaining if own}
        taken = _within(candidate, list(best.values()), max(candidate.coverage - least_coverage, 0))
        if (faster := _with_gains(candidate, [move for move in best.values() if move in taken], cost)) is candidate:
            break
        candidate = faster
    return candidate


def _ways_to_float(candidate: Candidate, unit: Unit) -> list[Move]:
    """The whole unit, and its links alone."""
    ways = [unit.nodes, *([unit.links] if unit.links and unit.layers else [])]
    return [float_move(nodes, Why.FASTER_BY_ESTIMATE()) for nodes in ways if all(map(candidate.planner.is_free, nodes))]


def _within(candidate: Candidate, moves: Sequence[Move], coverage: float) -> set[Move]:
    """The moves that together lose no more than `coverage`, the smallest first."""
    lost = {move: sum(map(candidate.planner.work.share, move.nodes)) for move in moves}
    ordered = sorted(moves, key=lost.__getitem__)
    return {
        move
        for move, sum_ in zip(ordered, accumulate(map(lost.__getitem__, ordered)), strict=True)
        if sum_ <= coverage + 1e-9
    }


def _with_gains(candidate: Candidate, moves: Sequence[Move], cost: CostModel) -> Candidate:
    """Neighbours may each gain from the same kernel, so if all the moves do not gain together, fewer are taken."""
    for taken in (moves, moves[::PRICING_DISTANCE]):
        if (faster := candidate.after(taken)).seconds(cost) < candidate.seconds(cost):
            return faster
    return candidate


def _unfolding_moves(folded: Candidate, unfolded: Candidate) -> list[Move]:
    """For each unit that would take another transform, or a scale of its own, if it might add nodes."""
    moves = []
    for unit in find_units(folded.planner.model, folded.plan):
        entries = {name: unfolded.plan.nodes[name] for name in unit.nodes}
        if any(entry.steps != folded.plan.nodes[name].steps for name, entry in entries.items()):
            moves.append(Move(Why.WEIGHTED_LAYER(), unit.nodes, entries=entries))
    return moves
