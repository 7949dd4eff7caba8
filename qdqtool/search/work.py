"""How a model's multiply-adds are spread over its nodes, and so what a plan covers and what a run takes."""

import math
from collections.abc import Mapping

from qdqtool.graph.model import Model, Node
from qdqtool.graph.operators.specs import MATMUL_LIKE_OPS, as_weighted_op
from qdqtool.graph.operators.work import count_macs
from qdqtool.graph.shapes import Shapes
from qdqtool.numerics.formats import FORMATS, bits_of
from qdqtool.plan import NodePlan, Plan
from qdqtool.schemes.table import is_four_bit


class Work:
    def __init__(self, model: Model, shapes: Shapes, format: str) -> None:
        self._nodes, self._format = model.by_name(), format
        self.macs: Mapping[str, int] = {
            name: count for name, node in self._nodes.items() if (count := _macs_of(node, shapes))
        }
        """Of each product."""
        self.total = max(sum(self.macs.values()), 1)

    def share(self, name: str) -> float:
        """The node's percentage."""
        return 100 * self.macs.get(name, 0) / self.total

    def coverage(self, plan: Plan) -> float:
        """The percentage that the plan quantizes."""
        return sum(map(self.share, plan.nodes))

    def uncovered(self, name: str, entry: NodePlan | None) -> float:
        """The percentage that the node takes out of the format with this entry.

        In a 4-bit format, each 4 bits more count as a loss, since they are what the user set out to save.
        """
        lost, layer = float(entry is None), as_weighted_op(self._nodes[name])
        if is_four_bit(self._format):
            lost = (16 if entry is None else bits_of(FORMATS[entry.format].dtype)) / 4 - 1
        if entry and entry.rotation and layer:
            lost += entry.rotation / layer.out_channels
        return lost * self.share(name)


def _macs_of(node: Node, shapes: Shapes) -> int:
    """Where the data decides them, the size of the weight stands in."""
    if (count := count_macs(node, shapes)) or not node.is_a(*MATMUL_LIKE_OPS):
        return count or 0
    return math.prod(layer.weight_shape) if (layer := as_weighted_op(node)) else 1
