"""Computes ahead of time what depends on constants alone."""

import math
from collections.abc import Callable

from qdqtool.graph.evaluate import evaluate, output_shapes
from qdqtool.graph.files.to_onnx import SMALL_BYTES
from qdqtool.graph.model import Model, Node, Tensor, Weight, disconnect, replace_uses
from qdqtool.graph.operators.traits import RESHAPING_OPS
from qdqtool.graph.quantized.qdq import is_dequantize, is_quantize
from qdqtool.numerics.formats import Array

_MAX_GROWTH_BYTES = 1 << 18
"""A node that makes a large tensor from a small one stays, or the file would grow."""


def fold_constants(model: Model) -> None:
    opset = model.opset
    for node in model.nodes():
        inputs = [tensor for tensor in node.inputs if tensor.name]
        weights = [tensor for tensor in inputs if isinstance(tensor, Weight)]
        if not weights or len(weights) < len(inputs) or is_quantize(node) or is_dequantize(node):
            continue
        if any(output.is_output for output in node.outputs) or (results := _fold(node, weights, opset)) is None:
            continue
        for output, result in zip(node.outputs, results, strict=True):
            replace_uses(output, result)
        disconnect(node)


def _fold(node: Node, weights: list[Weight], opset: int) -> list[Weight] | None:
    small: dict[Tensor, Array] = {weight: weight.values for weight in weights if weight.nbytes <= SMALL_BYTES}
    shapes = output_shapes(node, {weight: weight.shape for weight in weights}, small, opset)
    if any(output not in shapes or output.dtype is None for output in node.outputs):
        return None
    size = sum(math.prod(shapes[output]) * output.dtype.itemsize for output in node.outputs)
    if size > sum(weight.nbytes for weight in weights) + _MAX_GROWTH_BYTES:
        return None
    if (move := _data_movement(node, shapes[node.outputs[0]])) is not None:  # no need to hold a second copy
        output, read = node.outputs[0], weights[0].read
        return [Weight(output.name, shapes[output], output.dtype, lambda: move(read()))]
    if (results := evaluate(node, {weight: weight.values for weight in weights}, opset)) is None:
        return None
    return [_held(output.name, values) for output, values in zip(node.outputs, results, strict=True)]


def _data_movement(node: Node, shape: tuple[int, ...]) -> Callable[[Array], Array] | None:
    if node.is_a("Transpose"):
        order = node.attrs.get("perm")
        return lambda values: values.transpose(order)
    if node.is_a(*RESHAPING_OPS):
        return lambda values: values.reshape(shape)
    return None


def _held(name: str, values: Array) -> Weight:
    return Weight(name, values.shape, values.dtype, lambda: values)
