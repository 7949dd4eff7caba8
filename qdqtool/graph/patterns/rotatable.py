"""Finds tensors whose channels can all be rotated at no cost: layers write them, and only layers mix their channels.

Between those layers, nodes may move, add and scale whole rows, and measure a row's length. That holds from V through
attention to the output projection, and for the residual stream of a model that normalizes before each block.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from qdqtool.graph.model import Node, Tensor, Weight
from qdqtool.graph.operators.specs import WeightedOp, as_weighted_op, other_operand
from qdqtool.graph.operators.traits import RESHAPING_OPS, SHAPE_OPS, is_private, value_consumers
from qdqtool.graph.shapes import Shapes

Slot = tuple[Node, int]


@dataclass(frozen=True)
class Exit:
    """Layers that read a rotated tensor, after a gain and an offset for each channel, if there are any."""

    layers: tuple[WeightedOp, ...]
    gain: Slot | None = None
    offset: Slot | None = None


@dataclass
class Region:
    widths: dict[Tensor, int] = field(default_factory=dict)
    """Its tensors, with the size of their last axis."""
    writers: list[WeightedOp] = field(default_factory=list)
    constants: list[Slot] = field(default_factory=list)
    """Embeddings, biases and the like, which join it."""
    exits: list[Exit] = field(default_factory=list)
    uses_means: bool = False
    """Whether a row's mean is taken, or one number is added to a whole row."""


def find_regions(seeds: Iterable[Tensor], shapes: Shapes) -> Iterator[Region]:
    """The region around each of these tensors that has one."""
    seen: set[Tensor] = set()
    for seed in seeds:
        if seed not in seen:
            search = _Search(shapes)
            if search.grow(seed) and search.region.exits:
                yield search.region
            seen.update(search.region.widths)


class _Search:
    def __init__(self, shapes: Shapes) -> None:
        self.shapes, self.region = shapes, Region()
        self._pending: list[Tensor] = []
        self._passed: dict[Node, list[int]] = {}

    def grow(self, seed: Tensor) -> bool:
        """Take in all that must be rotated with `seed`. False if some of it cannot be."""
        self._pending.append(seed)
        while self._pending:
            if (tensor := self._pending.pop()) not in self.region.widths:
                self.region.widths[tensor] = self._width(tensor)
                if tensor.is_output or self._width(tensor) < 2 or not self._is_written(tensor):
                    return False
                if not all(self._is_read(tensor, node) for node in tensor.consumers):
                    return False
        return all(
            (index in slots) == (tensor in self.region.widths)
            for node, slots in self._passed.items()
            for index, tensor in enumerate(node.inputs)
            if not isinstance(tensor, Weight)
        )

    def _is_written(self, tensor: Tensor) -> bool:
        if (node := tensor.producer) is None:
            return False
        if (layer := _linear(node) or self._patch_embedding(node)) is None:
            return self._pass(node)
        self.region.writers.append(layer)
        bias = layer.node.constant(2)
        return not layer.has_computed_bias and (bias is None or self._width(bias) == layer.out_channels)

    def _is_read(self, tensor: Tensor, node: Node) -> bool:
        if node.is_a(*SHAPE_OPS) or self._measures_length(node):
            return True
        if self._reduces_rows(node):
            self.region.uses_means = True
            return True
        if (found := self._exit(tensor, node)) is not None:
            self.region.exits.append(found)
            return True
        return self._pass(node)

    def _pass(self, node: Node) -> bool:
        if node not in self._passed:
            self._passed[node] = slots = self._carried(node)
            self._pending += [node.outputs[0], *(node.inputs[slot] for slot in slots if not node.constant(slot))]
            self.region.constants += [(node, slot) for slot in slots if node.constant(slot)]
            self.region.uses_means |= node.is_a("Add", "Sub") and len(slots) == 1
        return bool(self._passed[node])

    def _carried(self, node: Node) -> list[int]:
        """The inputs whose rotation rotates the node's result, and changes nothing else. Empty if there are none."""
        wide = [index for index, tensor in enumerate(node.inputs) if self._width(tensor) != 1]
        if node.is_a("Add", "Sub") or (node.is_a("Mul") and len(wide) == 1) or (node.is_a("Div") and wide == [0]):
            return wide
        if node.is_a("MatMul") and as_weighted_op(node) is None:
            return [1] if len(self._shape(node.inputs[1])) > 1 else []
        if node.is_a(*RESHAPING_OPS):  # it keeps every block of channels whole, if the block divides both widths
            return [0] if 0 in wide else []
        if not self._moves_rows(node):
            return []
        return list(range(len(node.inputs))) if node.is_a("Concat") else [0]

    def _moves_rows(self, node: Node) -> bool:
        """Whether it leaves the last axis alone."""
        if not node.inputs or self._width(node.inputs[0]) != self._width(node.outputs[0]):
            return False
        last = (-1, len(self._shape(node.inputs[0])) - 1)
        if node.is_a("Transpose"):
            return node.attrs.get("perm", [0])[-1] in last
        if node.is_a("Gather", "Concat"):
            return node.attrs.get("axis", 0) not in last
        if node.is_a("Slice"):
            return (axes := node.constant(3)) is not None and not any(axis in last for axis in axes.values)
        return node.is_a("Identity", "Expand")

    def _reduces_rows(self, node: Node | None) -> bool:
        if node is None or not node.is_a("ReduceMean", "ReduceSum"):
            return False
        axes = given.values if (given := node.constant(1)) else node.attrs.get("axes", ())
        return list(axes) in ([-1], [len(self._shape(node.inputs[0])) - 1])

    def _measures_length(self, node: Node) -> bool:
        power = node.constant(1) if node.is_a("Pow") else None
        squares = (power.values == 2).all() if power else node.is_a("Mul") and node.inputs[0] is node.inputs[1]
        return bool(squares) and self._reduces_rows(node.outputs[0].only_consumer)

    def _exit(self, tensor: Tensor, node: Node) -> Exit | None:
        if (layer := _reader(tensor, node)) is not None:
            return Exit((layer,))
        result, offset = node.outputs[0], None
        if node.is_a("LayerNormalization", "RMSNormalization"):
            if node.attrs.get("axis", -1) not in (-1, len(self._shape(tensor)) - 1) or len(node.outputs) > 1:
                return None
            self.region.uses_means |= node.op == "LayerNormalization"
            gain, offset = (node, 1), (node, 2) if node.input(2) else None
        elif node.is_a("Mul"):
            gain = node, 1 - node.inputs.index(tensor)
            if (add := result.only_consumer) and add.is_a("Add") and isinstance(other_operand(add, result), Weight):
                result, offset = add.outputs[0], (add, 1 - add.inputs.index(result))
        else:
            return None
        constants = [each.constant(index) for each, index in filter(None, (gain, offset))]
        if not all(each and each.size == self._width(each) == self._width(tensor) for each in constants):
            return None
        layers = list(self._readers(result))
        return None if None in layers else Exit(tuple(filter(None, layers)), gain, offset)

    def _readers(self, tensor: Tensor) -> Iterator[WeightedOp | None]:
        """The layers that its rows reach, and None for any other use."""
        if tensor.is_output:
            yield None
        for node in dict.fromkeys(value_consumers(tensor)):
            keeps_rows = node.is_a(*RESHAPING_OPS) and self._width(tensor) == self._width(node.outputs[0])
            if keeps_rows or (self._moves_rows(node) and not node.is_a("Concat")):
                yield from self._readers(node.outputs[0])
            else:
                yield _reader(tensor, node)

    def _patch_embedding(self, node: Node) -> WeightedOp | None:
        """The Conv whose map this Transpose turns into tokens."""
        reshape = node.inputs[0].producer if node.is_a("Transpose") and node.attrs.get("perm") == [0, 2, 1] else None
        if reshape is None or not reshape.is_a("Reshape"):
            return None
        layer, steps = as_weighted_op(reshape.inputs[0].producer), (reshape.inputs[0], node.inputs[0])
        if layer is None or not layer.node.is_a("Conv") or layer.weight is None or layer.groups > 1:
            return None
        return layer if all(map(is_private, steps)) and self._shape(steps[0])[:2] == self._shape(steps[1])[:2] else None

    def _shape(self, tensor: Tensor) -> tuple[int, ...]:
        """An unknown one reads as (0,), which fits nothing."""
        return tuple(tensor.shape) if isinstance(tensor, Weight) else self.shapes.get(tensor.name, (0,))

    def _width(self, tensor: Tensor) -> int:
        return (1, *self._shape(tensor))[-1]


def _linear(node: Node) -> WeightedOp | None:
    layer = as_weighted_op(node)
    return layer if layer and layer.can_rotate(1) and not {"alpha", "beta"} & node.attrs.keys() else None


def _reader(tensor: Tensor, node: Node) -> WeightedOp | None:
    return layer if (layer := _linear(node)) and layer.data is tensor and node.inputs.count(tensor) == 1 else None
