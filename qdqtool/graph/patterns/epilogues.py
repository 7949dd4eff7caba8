"""What follows a Conv in its kernel: a residual Add and an activation. And the tensors that can share one scale."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from qdqtool.graph.model import Node, Tensor, Weight
from qdqtool.graph.operators.specs import WeightedOp, as_weighted_op
from qdqtool.graph.operators.traits import POINTWISE_OPS, POOL_OPS, RESHAPING_OPS, is_nearest_resize, is_private
from qdqtool.graph.patterns.magnitudes import is_float

_LONGEST_ACTIVATION = 8
"""In nodes, where an exporter has spelt it out."""


@dataclass(frozen=True)
class Rectifier:
    """A Relu, or a Clip from 0 to `ceiling`, and the Conv whose bias can move what it reads."""

    node: Node
    layer: WeightedOp
    ceiling: float


def activation_input(tensor: Tensor, depth: int = _LONGEST_ACTIVATION) -> Tensor:
    """The tensor of which `tensor` is a pointwise function, such as SiLU or HardSwish. That may be itself."""
    node = tensor.producer
    if not depth or node is None or not node.is_a(*POINTWISE_OPS):
        return tensor
    sources = {activation_input(operand, depth - 1) for operand in _variables(node)}
    return sources.pop() if len(sources) == 1 else tensor


def conv_behind(tensor: Tensor) -> Node | None:
    """The Conv whose kernel can write `tensor`: its own result, or that after activations and one residual Add."""
    node = activation_input(tensor).producer
    writers = [activation_input(operand).producer for operand in node.inputs] if node and node.is_a("Add") else [node]
    convs = [writer for writer in writers if writer is not None and writer.is_a("Conv", "ConvTranspose")]
    return max(convs, key=lambda conv: conv.position, default=None)


def convs_upstream(tensor: Tensor) -> Iterator[Node]:
    """The Convs whose results reach `tensor` through nodes that can work on 8-bit data."""
    pending, seen = [tensor], {tensor}
    while pending:
        node = (current := pending.pop()).producer
        if (conv := conv_behind(current)) is not None:
            yield conv
        elif node is not None:
            sources = node.inputs[:1] if node.is_a(*POOL_OPS, *RESHAPING_OPS) else _copied(node)
            pending += [source for source in sources if source not in seen]
            seen.update(sources)


def bias_behind(tensor: Tensor, may_change: Callable[[Node], bool]) -> WeightedOp | None:
    """The Conv whose bias reaches `tensor` and nothing else, directly or through a residual Add."""
    node = tensor.producer
    if node is None:
        return None
    for source in [each for each in node.inputs if is_private(each)] if node.is_a("Add") else [tensor]:
        layer = as_weighted_op(source.producer)
        if layer and layer.is_convolution and not layer.has_computed_bias and may_change(layer.node):
            return layer
    return None


def rectifier_of(tensor: Tensor, may_change: Callable[[Node], bool]) -> Rectifier | None:
    """The Relu or Clip that writes `tensor`, if a bias can take a shift off its input."""
    node = tensor.producer
    if node is None or (ceiling := _ceiling(node)) is None or not is_private(node.inputs[0]):
        return None
    layer = bias_behind(node.inputs[0], may_change)
    return None if layer is None else Rectifier(node, layer, ceiling)


def gating_pool(node: Node) -> Node | None:
    """For the Mul that ends a squeeze-and-excite block, the pool that begins it."""
    for slot in (0, 1):
        source, gate = node.inputs[slot], node.inputs[1 - slot]
        readers = [] if isinstance(source, Weight) else source.consumers
        if not (pools := [reader for reader in readers if reader.is_a("GlobalAveragePool")]):
            continue
        for _ in range(3 * _LONGEST_ACTIVATION):
            if (writer := gate.producer) is None or not (sources := _variables(writer)):
                break
            if writer in pools:
                return writer
            gate = sources[0]
    return None


def scale_family(tensor: Tensor) -> str:
    """One name for all the tensors that are copied to or from one another, by Concat, Split, MaxPool and Resize.

    With one scale for a family, its data stays in 8 bits from the Convs that write it to those that read it.
    """
    pending, members, passed = [tensor], {tensor}, set[Node]()
    while pending:
        current = pending.pop()
        for node in {*current.inputs, *current.outputs} - passed:
            joined = {*sources, *filter(is_float, node.outputs)} if (sources := _copied(node)) else set()
            if current in joined:
                pending += joined - members
                members |= joined
                passed.add(node)
    return min(member.name for member in members)


def _copied(node: Node) -> list[Tensor]:
    """The inputs whose values the node only copies or picks among."""
    if node.is_a("Concat"):
        return _variables(node)
    is_copy = (is_nearest_resize(node) or node.is_a("Split", "Slice", "MaxPool")) and is_float(node.inputs[0])
    return node.inputs[:1] if is_copy else []


def _variables(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.inputs if is_float(tensor) and not isinstance(tensor, Weight)]


def _ceiling(node: Node) -> float | None:
    if node.is_a("Relu"):
        return math.inf
    low, high = node.constant(1), node.constant(2)
    if not node.is_a("Clip") or low is None or high is None or low.values.item() != 0:
        return None
    return float(high.values.item()) if high.values.item() > 0 else None
