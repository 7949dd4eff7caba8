"""The choice of moves from a table of their gains and costs, against trying every choice."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

from qdqtool.reasons import Remedy
from qdqtool.search.knapsack import SensitivityTable, cost_of
from qdqtool.search.moves import Move
from qdqtool.search.units import Part, Unit


def table_of(noises, costs, halfway=False):
    """Each unit can be left in float; with `halfway`, it can also lose 80% of its noise for a third of the cost."""
    units, moves = [Unit((Part((str(index),), "MatMul", True),)) for index in range(len(costs))], {}
    for unit, noise, cost in zip(units, noises, costs, strict=True):
        moves[unit] = [Move(Remedy.FLOAT(), unit.nodes, gain=noise, cost=cost, lost_coverage=cost)]
        moves[unit] += [Move(Remedy.PER_TOKEN(), unit.nodes, gain=0.8 * noise, cost=cost / 3)] * halfway
    return SensitivityTable(dict(zip(units, noises, strict=True)), moves)


def search(table, goal_db, bias=1.0, floor=1e-12):
    """The real noise is `bias` times the table's, above a floor that no move lowers."""

    def margin(choice):
        runs.append(choice)
        return -10 * math.log10(floor + bias * table.noise_with(choice)) - goal_db

    runs = []
    *_, best = (), *table.reach({(): margin(())}, margin)
    return best, margin(best), len(runs) - 2


def indices(choice):
    return {int(move.nodes[0]) for move in choice}


def test_two_culprits_among_many_take_few_runs():
    best, _, runs = search(table_of([1e-2 if index in (7, 150) else 1e-6 for index in range(200)], [1] * 200), 30)
    assert (indices(best), runs <= 4) == ({7, 150}, True)


def test_a_small_layer_is_preferred_to_a_large_one_that_would_also_do():
    assert indices(search(table_of([9e-3, 8e-4, 1e-4], [100, 10, 100]), 20.1)[0]) == {1}


@pytest.mark.parametrize("halfway", [False, True])
@pytest.mark.parametrize("seed", range(15))
def test_the_choice_holds_and_is_near_the_cheapest(seed, halfway):
    random = np.random.default_rng(seed)
    table = table_of(10 ** random.uniform(-5, -2, 6), random.integers(1, 20, 6).tolist(), halfway)
    bias = random.uniform(0.3, 3)
    goal_db = -10 * math.log10(1e-5 + bias * table.noise_with(())) + random.uniform(1, 10)
    best, margin, _ = search(table, goal_db, bias, floor=1e-5)
    assert margin >= 0
    choices = (
        [move for move in each if move] for each in itertools.product(*([None, *m] for m in table.moves.values()))
    )
    allowed = (10 ** (-(goal_db + 0.3) / 10) - 1e-5) / bias
    assert cost_of(best) <= 1.2 * min(cost_of(choice) for choice in choices if table.noise_with(choice) <= allowed)


def test_an_unreachable_goal_gives_the_most_accurate_choice():
    best, margin, _ = search(table_of([1e-3, 1e-5, 1e-4], [1, 1, 1]), 90, floor=1e-8)
    assert (indices(best), margin < 0) == ({0, 1, 2}, True)


def test_a_corrected_table_leaves_what_was_measured_and_keeps_the_moves_that_were_needed():
    table = table_of([1e-2, 1e-2, 1e-8, 1e-3], [1] * 4, halfway=True)
    units = list(table.noises)
    choice = tuple(next(m for m in table.moves[unit] if m.reason.code == "per_token") for unit in units[:2])
    left = table.noises[units[1]] - choice[1].gain
    corrected = table.corrected(choice, dict(zip(units, [0.5, 1e-9, 1e-2, 1e-4], strict=True)))
    assert corrected.noise_with(corrected.counterparts(choice)) == pytest.approx(0.5 + left + 1e-2 + 1e-4)


def test_coverage_that_nothing_else_needs_does_not_make_a_move_dear():
    table = table_of([5e-2, 3e-2, 3e-2], [2, 4, 4])
    first, *others = table.moves.values()
    first[:] = [replace(first[0], lost_coverage=5)]
    for moves in others:
        moves[:] = [replace(moves[0], lost_coverage=0)]
    assert indices(table.best_within(8, 5)) == {0, 1}


def test_a_move_that_saves_time_is_taken_with_nothing_to_spend():
    assert indices(table_of([1e-3, 1e-3, 1e-3], [-1, 0, 1]).best_within(0, 100)) == {0, 1}


def test_cheap_moves_keep_within_the_cost_and_the_coverage():
    table = table_of([1e-2, 1e-2, 1e-6], [3, 3, 3], halfway=True)
    assert {(move.nodes[0], move.reason.code) for move in table.best_within(5, 0, 1)} == {
        ("0", "per_token"),
        ("1", "per_token"),
    }
    assert sorted(move.reason.code for move in table.best_within(5, 100, 1)) == ["float", "per_token"]
