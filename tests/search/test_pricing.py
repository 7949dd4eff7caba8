"""A move's price, against the estimates of the whole model with and without it."""

import pytest

from qdqtool.reasons import Remedy
from qdqtool.search.candidate import Candidate
from qdqtool.search.moves import Move, float_move
from qdqtool.search.pricing import priced
from qdqtool.search.units import find_units
from qdqtool.settings import NodeSettings
from qdqtool.workflows.summary import summarize
from tests.support.fitted import planner_for
from tests.support.graphs import Net
from tests.support.tower import DEPLOYED, tower


def convs():
    return *tower(8), DEPLOYED


def blocks():
    net, width = Net(), 128
    x = net.input("n", 16, width)
    for _ in range(4):
        hidden = net.Relu(net.linear(net.layer_norm(x, width), width, 2 * width))
        x = net.Add(x, net.linear(hidden, 2 * width, width))
    return net, net.model(x), f"x=512x16x{width}"


def in_float(nodes):
    return float_move(nodes, Remedy.FLOAT())


def rotated(nodes):
    return Move(Remedy.ROTATION(block=16), nodes, dict.fromkeys(nodes, NodeSettings("int8", rotation=16)))


def prices(build, *ways, **settings):
    """For each unit's move, in milliseconds: its price, and what it alone adds to the estimate."""
    net, model, shapes = build()
    planner = planner_for(model, net.batches(2), shapes=(shapes,), **settings)
    base = Candidate(planner, planner.place())
    offers = ([way(unit.nodes) for way in ways] for unit in find_units(planner.model, base.plan))
    moves = [move for own in priced(base, offers, planner.cost) for move in own]
    before, *after = (summarize(each).estimate.milliseconds for each in (base, *(base.after([m]) for m in moves)))
    return [1000 * move.cost for move in moves], [each - before for each in after]


@pytest.mark.parametrize(
    ("build", "move_of", "effort"),
    [(convs, in_float, "fast"), (blocks, in_float, "fast"), (blocks, rotated, "default")],
)
def test_it_is_the_change_of_the_whole_estimate(build, move_of, effort):
    quoted, changes = prices(build, move_of, effort=effort)
    assert len(quoted) == 8 and max(changes) > 0
    assert quoted == pytest.approx(changes, rel=0.01, abs=1e-4)


def test_moves_of_several_kinds_share_a_list_of_kernels_and_keep_their_prices():
    quoted, changes = prices(blocks, in_float, rotated)
    assert len(quoted) == 16 and quoted == pytest.approx(changes, rel=0.01, abs=1e-4)


def test_it_is_negative_for_a_layer_that_is_faster_in_float():
    """The last Conv would have to write a float from 8 bits."""
    quoted, changes = prices(convs, in_float, effort="fast")
    assert quoted[-1] == pytest.approx(changes[-1], rel=0.01) and quoted[-1] < 0 < quoted[3]
