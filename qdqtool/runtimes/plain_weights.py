"""Spells out the DequantizeLinear of integer weights, whose kernel in ONNX Runtime can take longer than the layer.

A Cast and a Mul give the same values several times sooner, and the weights stay small until a layer needs them.
"""

import numpy as np

from qdqtool.graph.evaluate import Shape
from qdqtool.graph.files.to_onnx import type_number
from qdqtool.graph.model import Model, Node, Weight, disconnect
from qdqtool.graph.quantized.qdq import ExistingQuantizer, existing_quantizers
from qdqtool.numerics.formats import FORMATS

_INT8, _INT4 = FORMATS["int8"].dtype, FORMATS["int4"].dtype
_SMALLEST_WEIGHT = 4096


def with_plain_weights(original: Model) -> Model:
    """A copy that computes the same. Each dequantized tensor keeps its name."""
    model = original.copy()
    for existing in existing_quantizers(model):
        if _is_symmetric_weight(existing) and (shapes := _aligned_shapes(existing)):
            _spell_out(model, existing, *shapes)
        elif existing.dequantize.outputs[0].only_consumer is None:
            _keep_single(model, existing.dequantize)
    model.cleanup()
    return model


def _keep_single(model: Model, dequantize: Node) -> None:
    """ONNX Runtime would copy it for each reader and run the copies last: after dequantizing every weight."""
    once, output = model.detach_output(dequantize, "once")
    model.add("Identity", [once], output.name, dequantize, output=output)


def _is_symmetric_weight(existing: ExistingQuantizer) -> bool:
    node = existing.dequantize
    codes, scale, zero_point = node.constant(0), node.constant(1), existing.zero_point
    if node.domain or codes is None or scale is None or zero_point is None or scale.dtype != node.outputs[0].dtype:
        return False
    return codes.dtype in (_INT8, _INT4) and codes.size >= _SMALLEST_WEIGHT and not zero_point.astype(_INT8).any()


def _aligned_shapes(existing: ExistingQuantizer) -> tuple[Shape, Shape] | None:
    """Shapes in which the codes and the scales broadcast. None if they do not fit, or the last block is short."""
    shape, scales = (tuple(tensor.shape) for tensor in existing.dequantize.inputs[:2])
    if (axis := existing.axis) is None:
        return shape, ()
    if not -len(shape) <= axis < len(shape):
        return None
    before, (length, *after) = shape[:axis], shape[axis:]
    if (block := existing.block_size) is None:
        return (shape, (length, *[1] * len(after))) if scales == (length,) else None
    if length % block or scales != (*before, length // block, *after):
        return None
    return (*before, length // block, block, *after), (*before, length // block, 1, *after)


def _spell_out(model: Model, existing: ExistingQuantizer, shape: Shape, scale_shape: Shape) -> None:
    node, output = existing.dequantize, existing.dequantize.outputs[0]
    codes, scale = node.inputs[:2]
    assert isinstance(codes, Weight) and isinstance(scale, Weight)
    disconnect(node)
    unpacked = codes
    if (tuple(codes.shape), codes.dtype) != (shape, _INT8):
        unpacked = model.derive(codes, "unpacked", lambda values: values.reshape(shape), shape, _INT8)
    factor = model.derive(scale, "aligned", lambda values: values.reshape(scale_shape), scale_shape)
    values = model.add("Cast", [unpacked], f"{output.name}_codes", node, dtype=scale.dtype, to=type_number(scale.dtype))
    if shape == tuple(codes.shape):
        model.add("Mul", [values, factor], output.name, node, output=output)
    else:
        blocks = model.add("Mul", [values, factor], f"{output.name}_blocks", node)
        whole = model.constant(f"{output.name}_shape", np.array(codes.shape, np.int64))
        model.add("Reshape", [blocks, whole], output.name, node, output=output)
