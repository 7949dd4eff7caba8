"""Spells out NVFP4 in plain operators, since ONNX Runtime has no kernel for FP4."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from qdqtool.errors import InputError
from qdqtool.graph.files.to_onnx import type_number
from qdqtool.graph.model import Model, Node, Tensor
from qdqtool.graph.quantized.qdq import BLOCK_QUANTIZE, behind_casts, existing_quantizers, is_dequantize
from qdqtool.graph.quantized.unquantize import Unquantizer, has_float_form
from qdqtool.graph.shapes import Shapes, infer_shapes
from qdqtool.graph.types import infer_types
from qdqtool.numerics.formats import FLOAT4, FLOAT8, FLOAT32, DType
from qdqtool.numerics.nvfp4 import BLOCK, ELEMENT, SCALE


def has_fp4(model: Model) -> bool:
    return any(existing.dtype == FLOAT4 for existing in existing_quantizers(model))


def simulate_fp4(original: Model) -> Model:
    """A copy that computes the same values without FP4. Each dequantized tensor keeps its name."""
    model, shapes = original.copy(), cache(lambda: infer_shapes(original))
    unquantizer, quantizers = Unquantizer(model), [q for q in existing_quantizers(model) if q.dtype == FLOAT4]
    scalings = [behind_casts(existing.dequantize.inputs[1]).producer for existing in quantizers]
    for existing, scaling in zip(quantizers, scalings, strict=True):
        if existing.quantize is None and has_float_form(existing):
            unquantizer.remove(existing)
        elif existing.quantize is not None and existing.quantize.op == BLOCK_QUANTIZE:
            _check_axis(existing.quantize, shapes)
            _round_blocks(model, existing.quantize, scaling, existing.dequantize)
    model.cleanup()
    if any(q.dequantize.domain for q in quantizers):  # the types after a vendor's node may not have been known
        infer_types(model)
    return model


def _check_axis(quantize: Node, shapes: Callable[[], Shapes]) -> None:
    axis = quantize.attrs.get("axis", -1)
    if axis != -1 and axis != len(shapes().get(quantize.inputs[0].name, ())) - 1:
        raise InputError(f'"{quantize.name}" has FP4 blocks along axis {axis}. Only the last axis can be simulated.')


def _round_blocks(model: Model, quantize: Node, scaling: Node | None, dequantize: Node) -> None:
    """Put the arithmetic of `numerics.nvfp4.round_blocks` in place of the two DequantizeLinear nodes."""
    output, block = dequantize.outputs[0], quantize.attrs.get("block_size", BLOCK)
    if scaling is None or not is_dequantize(scaling) or scaling.inputs[0] is not quantize.outputs[-1]:
        raise InputError(f'"{dequantize.name}" cannot be simulated: it does not take the scales of "{quantize.name}".')

    def add(op: str, *operands: Tensor | float | list[int], **attrs: Any) -> Tensor:
        inputs = [
            each
            if isinstance(each, Tensor)
            else model.constant(f"{output.name}_by", np.array(each, np.int64 if isinstance(each, list) else FLOAT32))
            for each in operands
        ]
        return model.add(op, inputs, f"{output.name}_{op.lower()}", dequantize, **attrs)

    def cast(tensor: Tensor, *types: DType) -> Tensor:
        for dtype in types:
            tensor = tensor if tensor.dtype == dtype else add("Cast", tensor, dtype=dtype, to=type_number(dtype))
        return tensor

    x, unit = quantize.inputs[0], cast(quantize.inputs[1], FLOAT32)
    blocks = add("Reshape", cast(x, FLOAT32), [-1, block])
    scales = add("Div", add("ReduceMax", add("Abs", blocks), [1]), add("Mul", unit, ELEMENT.qmax))
    scales = cast(add("Min", scales, SCALE.qmax), FLOAT8, FLOAT32)
    scales = add("Where", add("Equal", scales, 0, dtype=np.dtype(bool)), 1, scales, dtype=FLOAT32)
    scaled = add("Clip", add("Div", blocks, add("Mul", scales, unit)), ELEMENT.qmin, ELEMENT.qmax)
    # FP4's values are 0.5 apart below 2, 1 apart below 4, and 2 apart from there.
    step = add("Clip", add("Floor", add("Mul", add("Abs", scaled), 0.5)), 0.5, 2)
    codes = add("Mul", add("Round", add("Div", scaled, step)), step)

    stored = scaling.inputs[1].dtype or FLOAT32
    scales = cast(add("Mul", scales, cast(scaling.inputs[1], FLOAT32)), stored)
    values = cast(add("Mul", codes, cast(scales, FLOAT32)), output.dtype or dequantize.inputs[1].dtype or stored)
    rows, width = (add("Shape", x, dtype=np.dtype(np.int64), **part) for part in ({"end": -1}, {"start": -1}))
    for node, result, last in ((dequantize, values, width), (scaling, scales, add("Div", width, [block]))):
        shape = add("Concat", rows, last, axis=0)
        add("Reshape", result, shape, output=model.detach_output(node, "unused")[1], allowzero=1)
