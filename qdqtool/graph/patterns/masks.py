"""Finds the masks of attention that are too large for 16 bits, and gives their number a stand-in."""

from collections.abc import Mapping

import numpy as np

from qdqtool.graph.model import Model, Node, Tensor
from qdqtool.graph.operators.specs import MATMUL_LIKE_OPS
from qdqtool.graph.operators.traits import LAYOUT_OPS, is_private
from qdqtool.graph.patterns.decisions import results_of
from qdqtool.graph.patterns.magnitudes import OVERFLOW, is_float, is_mask_size

STAND_IN = -(2.0**15)
"""Below every score that is left in FP16, and exact in both 16-bit types."""

_SLOTS = {"Softmax": 0, "Attention": 3}
_MASKING_OPS = (*LAYOUT_OPS, "Add", "Sub", "Where", "Max", "Clip")


def find_masked(model: Model, sizes: Mapping[Tensor, float]) -> dict[Node, list[Node]]:
    """Each Softmax or Attention whose input is huge through a mask alone, with the nodes that apply the mask."""
    learned = results_of(model, lambda node: node.is_a(*MATMUL_LIKE_OPS))

    def path(tensor: Tensor) -> list[Node] | None:
        if (size := sizes.get(tensor, 0)) <= OVERFLOW or tensor not in learned:
            return [] if size <= OVERFLOW or is_mask_size(size) else None
        node = tensor.producer
        if node is None or not is_mask_size(size) or not is_private(tensor):
            return None
        if not node.is_a(*_MASKING_OPS) and not (node.is_a("Mul", "Div") and node.constant(1)):
            return None
        parts = [path(operand) for operand in node.inputs if is_float(operand)]
        return None if None in parts else [node, *(before for part in parts for before in part or ())]

    found = {}
    for node in model.graph.walk():
        masked = masked_input(node)
        if masked is None or sizes.get(masked, 0) <= OVERFLOW or (node.is_a("Softmax") and masked not in learned):
            continue
        if (nodes := path(masked)) is not None:
            found[node] = nodes
    return found


def masked_input(node: Node) -> Tensor | None:
    """The input through which a mask would reach the node."""
    return node.input(_SLOTS[node.op]) if node.is_a(*_SLOTS) else None


def add_floor(model: Model, node: Node) -> None:
    """In 16 bits the mask becomes -inf, and a row that is all masked would give NaN. Level at a floor, it does not."""
    if (masked := masked_input(node)) is not None:
        floor = model.constant(f"{node.name}_floor", np.float32(STAND_IN))
        node.inputs[_SLOTS[node.op]] = model.add("Max", [masked, floor], f"{masked.name}_floored", node)
