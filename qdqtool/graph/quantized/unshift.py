"""Takes back the shifts that qdqtool puts before an INT8 Q/DQ in place of a zero point.

A shift moves a Relu's many small values to the end of the range. That costs nothing with even steps, but FP8's steps
are coarsest there.
"""

from collections.abc import Collection, Container, Iterator

import numpy as np

from qdqtool.graph.edits import add_offset, add_to_bias, change_constant
from qdqtool.graph.model import Model, Node, Tensor, Weight, replace_uses
from qdqtool.graph.operators.specs import WeightedOp, along, as_weighted_op, other_operand
from qdqtool.graph.operators.traits import value_consumers
from qdqtool.graph.patterns.epilogues import bias_behind
from qdqtool.graph.patterns.fold_targets import find_offset_target
from qdqtool.graph.quantized.provenance import Role, read_provenance
from qdqtool.numerics.formats import Array

_FP16_ROUNDING = 2.0**-10
_Reader = tuple[Node, Tensor, Array]
"""A node, its input that loses the shift, and that shift."""


def remove_shifts(model: Model, clamped: Collection[str]) -> dict[tuple[str, int], Array]:
    """Edit a model whose Q/DQ is gone. Returns the offset that each operand lost, by node name and input index.

    `clamped` names the tensors whose Q did the work of a Relu or a Clip, and which a Clip now reads.
    """
    removed: dict[tuple[str, int], Array] = {}
    for add in read_provenance(model, Role.SHIFT):
        if not add.is_a("Add") or (constant := add.constant(1)) is None:
            continue
        readers = list(_reached(add.outputs[0], constant.values))
        if all(_can_take(*reader) for reader in readers):
            removed |= _hand_over(model, readers)
            replace_uses(add.outputs[0], add.inputs[0])
    model.cleanup()
    for tensor, offset in (_before_clips(model, clamped) | _recorded(model, removed)).items():
        readers = list(_reached(tensor, offset))
        if all(_can_take(*reader) for reader in readers) and _unfold(model, tensor, offset):
            removed |= _hand_over(model, readers)
    model.cleanup()
    return removed


def _before_clips(model: Model, clamped: Collection[str]) -> dict[Tensor, Array]:
    """The result of each Clip that stands for a shifted Relu or Clip, with the offset, which is its lower bound."""
    return {
        node.outputs[0]: along(np.full(layer.out_channels, low.values), layer.output_channel_axis)
        for node in model.graph.walk()
        if node.is_a("Clip") and node.inputs[0].name in clamped
        if (low := node.constant(1)) is not None and (layer := bias_behind(node.inputs[0], lambda _: True))
    }


def _recorded(model: Model, done: Container[tuple[str, int]]) -> dict[Tensor, Array]:
    """The tensors that Convs read with a shift, each with its offset."""
    offsets = {}
    for node, entry in read_provenance(model, Role.QUANTIZED).items():
        layer = as_weighted_op(node) if node.is_a("Conv") else None
        if layer is not None and entry.shift is not None and (node.name, 0) not in done:
            tensor, factors = layer.data, 1 if entry.equalization is None else entry.equalization
            while tensor.producer is not None and tensor.producer.is_a("MaxPool"):
                tensor = tensor.producer.inputs[0]
            offsets[tensor] = along(-entry.shift / factors, layer.channel_axis)
    return offsets


def _hand_over(model: Model, readers: list[_Reader]) -> dict[tuple[str, int], Array]:
    removed = {(node.name, node.inputs.index(tensor)): values for node, tensor, values in readers}
    for reader in readers:
        _take(model, *reader)
    return removed


def _unfold(model: Model, tensor: Tensor, offset: Array) -> bool:
    """Take a folded `offset` out of the constant that holds it. A Clip that starts at it is a Relu again."""
    clip = tensor.producer if tensor.producer is not None and tensor.producer.is_a("Clip") else None
    source = tensor if clip is None else clip.inputs[0]
    if (target := find_offset_target(source, offset.size, -offset.ndim, lambda _: True)) is None:
        return False
    if clip is not None:
        low, high = clip.constant(1), clip.constant(2)
        if low is None or high is not clip.input(2) or not source.only_consumer:
            return False
        if not np.allclose(offset, low.values, rtol=_FP16_ROUNDING, atol=0):
            return False
        if high is None:
            clip.op, clip.inputs = "Relu", [source]
        else:
            for index in (2, 1):
                change_constant(model, clip, index, offset=-low.values)
    add_offset(model, target, -offset)
    return True


def _reached(tensor: Tensor, offset: Array) -> Iterator[_Reader]:
    for node in dict.fromkeys(value_consumers(tensor)):
        yield node, tensor, offset
        if _passes_on(node):
            factor = node.inputs[1].values if node.op == "Mul" else 1
            yield from _reached(node.outputs[0], offset * factor)


def _passes_on(node: Node) -> bool:
    return node.is_a("MaxPool") or (node.is_a("Mul") and node.constant(1) is not None)


def _can_take(node: Node, tensor: Tensor, offset: Array) -> bool:
    if tensor.is_output or node.inputs.count(tensor) > 1:
        return False
    if (layer := as_weighted_op(node)) is not None:
        is_exact = layer.can_fold_input_offset and not layer.is_padded and not {"alpha", "beta"} & node.attrs.keys()
        return is_exact and layer.data is tensor and layer.weight is not None and offset.size == layer.in_channels
    return node.is_a("Add") or (_passes_on(node) and not node.outputs[0].is_output)


def _take(model: Model, node: Node, tensor: Tensor, offset: Array) -> None:
    if (layer := as_weighted_op(node)) is not None:
        assert layer.weight is not None
        add_to_bias(model, layer, layer.bias_for_input_offset(layer.weight.values, offset.reshape(-1)))
    elif node.is_a("Add"):
        other, slot = other_operand(node, tensor), 1 - node.inputs.index(tensor)
        if (branch := _own_layer(other, offset)) is not None:
            add_to_bias(model, branch, offset.reshape(-1))
        elif isinstance(other, Weight):
            node.inputs[slot] = model.constant(f"{other.name}_adjusted", np.asarray(other.values + offset))
        else:
            shift = model.constant(f"{other.name}_offset", offset)
            node.inputs[slot] = model.add("Add", [other, shift], f"{other.name}_adjusted", node)


def _own_layer(tensor: Tensor, offset: Array) -> WeightedOp | None:
    """The layer that makes `tensor` for one reader alone, if its bias can take `offset`."""
    layer = as_weighted_op(tensor.producer) if tensor.only_consumer else None
    return layer if layer is not None and layer.writes_channels(offset.size, -offset.ndim) else None
