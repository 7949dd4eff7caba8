"""Folds a layer's neighbours into the layer, as TensorRT would, so that the weights quantized are those that run."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from qdqtool.graph.edits import add_to_bias, scale_outputs
from qdqtool.graph.model import Model, Node, disconnect
from qdqtool.graph.operators.specs import WeightedOp, as_weighted_op, other_operand, per_channel
from qdqtool.numerics.formats import FLOAT32, Array


def fold_gemm_factors(model: Model) -> None:
    for layer in _float_layers(model, "Gemm"):
        for index, name in ((1, "alpha"), (2, "beta")):
            if (constant := layer.node.constant(index)) is not None and (factor := layer.node.attrs.pop(name, 1)) != 1:
                layer.node.inputs[index] = model.derive(constant, name, partial(np.multiply, np.float32(factor)))
        if layer.node.input(2) is None:
            layer.node.attrs.pop("beta", None)


def fold_padding(model: Model) -> None:
    for layer in _float_layers(model, "Conv"):
        conv, pad = layer.node, layer.data.producer
        rank = len(layer.weight_shape)
        if pad is None or conv.attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
            continue
        if (pads := _zero_padding(pad, rank)) is not None and not pads[:, :2].any():
            conv.attrs["pads"] = (pads[:, 2:].reshape(-1) + conv.attrs.get("pads", 0)).tolist()
            conv.attrs.pop("auto_pad", None)
            conv.inputs[0] = pad.inputs[0]
            conv.origins += pad.origins


def fold_normalization(model: Model) -> None:
    """Fold a BatchNormalization, or a Mul and an Add of constants, into the layer before it."""
    for layer in _float_layers(model, "Conv", "ConvTranspose", "Gemm"):
        node = layer.node
        if layer.has_computed_bias:
            continue
        while (follower := node.outputs[0].only_consumer) is not None and follower.graph is node.graph:
            if (affine := _channel_affine(follower, layer)) is None:
                break
            output, node.origins = follower.outputs[0], node.origins + follower.origins
            disconnect(follower)
            node.outputs[0] = output
            factors, offsets = affine
            if factors is not None:
                scale_outputs(model, layer, factors)
            if offsets is not None:
                add_to_bias(model, layer, offsets)


def _float_layers(model: Model, *ops: str) -> Iterator[WeightedOp]:
    for node in model.nodes():
        layer = as_weighted_op(node) if node.is_a(*ops) else None
        if layer is not None and layer.weight is not None and layer.weight.dtype == FLOAT32:
            yield layer


def _zero_padding(node: Node, rank: int) -> Array | None:
    """The zeros that a Pad adds before and after each axis."""
    if not node.is_a("Pad") or node.attrs.get("mode", "constant") != "constant":
        return None
    amounts, fill, axes = (node.constant(index) for index in (1, 2, 3))
    if amounts is None or (node.input(2), node.input(3)) != (fill, axes) or (fill is not None and fill.values.any()):
        return None
    pads = np.zeros((2, rank), np.int64)
    pads[:, slice(None) if axes is None else axes.values] = amounts.values.reshape(2, -1)
    return pads if (pads >= 0).all() else None


def _channel_affine(node: Node, layer: WeightedOp) -> tuple[Array | None, Array | None] | None:
    """The factor and the offset that `node` applies to each output channel of the layer."""
    output = layer.node.outputs[0]
    if node.is_a("BatchNormalization") and node.inputs[0] is output and not node.attrs.get("training_mode"):
        constants = [constant.values for index in range(1, 5) if (constant := node.constant(index)) is not None]
        if len(constants) < 4 or any(extra.outputs or extra.is_output for extra in node.outputs[1:]):
            return None
        gain, bias, mean, variance = (values.astype(np.float64) for values in constants)
        factor = gain / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        return factor.astype(FLOAT32), (bias - mean * factor).astype(FLOAT32)
    if node.is_a("Mul", "Add") and len((operand := other_operand(node, output)).shape or ()) <= len(layer.weight_shape):
        values = per_channel(operand, layer.out_channels, layer.output_channel_axis)
        if values is not None and operand.size > 1 and np.isfinite(values).all():
            return (values, None) if node.op == "Mul" else (None, values)
    return None
