"""The one price of a move: how it changes the model's list of kernels.

Moves that lie far apart change different kernels, so many are priced in one list. Each kernel counts for the move
that is nearest to it in the graph, and the kernels that no move changes cancel out.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from qdqtool.cost.model import CostModel
from qdqtool.graph.model import Node, Weight
from qdqtool.search.budget import Budget
from qdqtool.search.candidate import Candidate
from qdqtool.search.constants import FREE, PRICING_DISTANCE
from qdqtool.search.moves import Move

_Nearest = Mapping[str, tuple[int, int]]
"""For the name of a node or a tensor, the distance to the nearest move, and that move's number."""


def priced(
    base: Candidate, moves: Iterable[Sequence[Move]], cost: CostModel, budget: Budget | None = None
) -> list[list[Move]]:
    """The moves of each unit, in running order, each with what it alone would cost `base`."""
    found, free = list(map(list, moves)), FREE * base.seconds(cost)
    for places in (budget or Budget()).limiting(_far_apart(list(map(len, found)))):
        group = [found[unit][number] for unit, number in places]
        nearest = _nearest(base, group)
        before, after = (_seconds_near(each, cost, nearest, len(group)) for each in (base, base.after(group)))
        for (unit, number), move, old, new in zip(places, group, before, after, strict=True):
            found[unit][number] = replace(move, cost=new - old if abs(new - old) > free else 0)
    return found


def _far_apart(counts: Sequence[int]) -> list[list[tuple[int, int]]]:
    """The numbers of the units and of their moves, in as few groups as keep the units of each group apart."""
    groups: list[list[tuple[int, int]]] = []
    for unit, count in enumerate(counts):
        fitting = [group for group in groups if group[-1][0] <= unit - PRICING_DISTANCE]
        fresh: list[list[tuple[int, int]]] = [[] for _ in range(count - len(fitting))]
        groups += fresh
        for number, group in zip(range(count), (*fitting, *fresh), strict=False):
            group.append((unit, number))
    return groups


def _seconds_near(candidate: Candidate, cost: CostModel, nearest: _Nearest, count: int) -> list[float]:
    seconds, latency = [0.0] * count, candidate.latency(cost)
    origins = {node.name: node.origins[0] for node in candidate.sketch.graph.walk()}
    for kernel in latency.kernels if latency else ():
        names = (name if name in nearest else origins.get(name, name) for name in (*kernel.nodes, *kernel.readers))
        _, number = min((nearest[name] for name in names if name in nearest), default=(0, 0))
        seconds[number] += kernel.seconds
    return seconds


def _nearest(base: Candidate, moves: Sequence[Move]) -> _Nearest:
    nodes = base.planner.model.by_name()
    found = {nodes[name]: (0, number) for number, move in enumerate(moves) for name in move.nodes}
    pending = deque(found)
    while pending:
        distance, number = found[node := pending.popleft()]
        for neighbour in _neighbours(node):
            if neighbour not in found:
                found[neighbour] = distance + 1, number
                pending.append(neighbour)
    farthest_first = list(found.items())[::-1]
    return {node.origins[0]: at for node, at in farthest_first} | {node.name: at for node, at in found.items()}


def _neighbours(node: Node) -> Iterator[Node]:
    for tensor in (*node.inputs, *node.outputs):
        if tensor.name and not isinstance(tensor, Weight):
            yield from (*tensor.inputs, *tensor.outputs)
