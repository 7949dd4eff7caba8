"""Takes Q/DQ nodes out of a model, and keeps what they did besides rounding."""

import math
from collections.abc import Callable

import numpy as np

from qdqtool.errors import InputError
from qdqtool.graph.files.to_onnx import type_number
from qdqtool.graph.model import Model, Node, Tensor, Value, Weight, disconnect
from qdqtool.graph.quantized.clamps import Interval, hidden_clamps
from qdqtool.graph.quantized.qdq import ExistingQuantizer, quantizer_of
from qdqtool.numerics.formats import FLOAT32, Array
from qdqtool.numerics.linear import broadcast_scale

_CLIP_INPUTS_OPSET = 11


def has_float_form(existing: ExistingQuantizer) -> bool:
    """Whether the model holds the float values, which it does not for an integer input or an integer operator."""
    return existing.quantize is not None or (existing.is_weight and existing.has_constant_numbers)


def constant_values(tensor: Tensor) -> Array:
    """The float values of a layer's weight, through any DequantizeLinear and Transpose."""
    if (existing := quantizer_of(tensor)) is None:
        return np.asarray(tensor.values, FLOAT32)
    values = existing.source.values
    values = np.asarray(values, FLOAT32) if existing.quantize else _decoder(existing)(values)
    for step in existing.between:
        values = values.transpose(step.attrs.get("perm")) if step.is_a("Transpose") else values
    return values


class Unquantizer:
    """Makes the float forms of a model's quantizers. Create it before any edit, and call `Model.cleanup` last."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._clamps = hidden_clamps(model)
        self._made: dict[tuple[object, ...], Tensor] = {}

    def remove(self, existing: ExistingQuantizer) -> None:
        """Put an Identity of the float tensor in place of the DequantizeLinear."""
        node, stand_in = existing.dequantize, self.float_form(existing)
        output = node.outputs[0]
        disconnect(node)
        self.model.add("Identity", [stand_in], output.name, node, output=output)

    def float_form(self, existing: ExistingQuantizer) -> Tensor:
        """What can stand in for the DequantizeLinear's output, given `has_float_form`.

        That is the dequantized weight, or the tensor that was quantized, with any Relu or Clip that the range replaced.
        """
        node, tensor, dtype = existing.dequantize, existing.source, existing.dequantize.outputs[0].dtype
        key: tuple[object, ...]
        if existing.quantize is None:
            assert isinstance(tensor, Weight)
            if (key := (*node.inputs, existing.axis, existing.block_size)) not in self._made:
                self._made[key] = self.model.derive(
                    tensor, "float", _decoder(existing), dtype=dtype or node.inputs[1].dtype
                )
            return self._made[key]
        if (clamp := self._clamps.get(node)) is not None:
            if (key := (tensor, clamp, existing.quantize.graph)) not in self._made:
                self._made[key] = self._clamped(tensor, clamp, existing.quantize)
            tensor = self._made[key]
        if dtype is None or tensor.dtype is None or tensor.dtype == dtype:
            return tensor
        return self.model.add("Cast", [tensor], f"{tensor.name}_{dtype.name}", node, dtype=dtype, to=type_number(dtype))

    def _clamped(self, source: Tensor, clamp: Interval, near: Node) -> Tensor:
        model, name = self.model, f"{source.name}_clamped"
        if clamp == Interval(low=0):
            return model.add("Relu", [source], name, near)
        bounds = {side: bound for side, bound in zip(("min", "max"), clamp, strict=True) if math.isfinite(bound)}
        if model.opset < _CLIP_INPUTS_OPSET:
            return model.add("Clip", [source], name, near, dtype=None, output=None, **bounds)
        dtype = source.dtype or FLOAT32
        limits = [model.constant(f"{name}_{side}", np.array(bound, dtype)) for side, bound in bounds.items()]
        return model.add("Clip", [source, *limits] if "min" in bounds else [source, Value(""), *limits], name, near)


def _decoder(existing: ExistingQuantizer) -> Callable[[Array], Array]:
    """The function that dequantizes a stored weight's codes."""
    scale, zero_point, shape = existing.scale, existing.zero_point, tuple(existing.source.shape)
    assert scale is not None and zero_point is not None
    try:
        factor, offset = (
            array.reshape(()) if array.size == 1 else broadcast_scale(array, shape, existing.axis, existing.block_size)
            for array in (scale.astype(FLOAT32), zero_point.astype(FLOAT32))
        )
        for array in (factor, offset):
            np.broadcast_to(array, shape)  # raises now what would else be raised when the weight is read
    except (ValueError, ZeroDivisionError):
        raise InputError(
            f'The node "{existing.dequantize.name}" has scales of shape {scale.shape}, which do not fit axis '
            f"{existing.axis} of its weight of shape {shape}. Quantize the float model again."
        ) from None
    return lambda codes: np.asarray((codes.astype(FLOAT32) - offset) * factor)
