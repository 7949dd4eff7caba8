"""Moves a model between float types. Inputs, outputs and custom operators keep theirs, behind Cast nodes."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, defs, numpy_helper

from qdqtool.graph.files.from_onnx import element_type
from qdqtool.graph.files.to_onnx import type_number
from qdqtool.graph.model import Graph, Model, Node, Tensor, Weight
from qdqtool.graph.operators.traits import SHAPE_OPS
from qdqtool.graph.passes.no_ops import remove_no_ops
from qdqtool.graph.quantized.qdq import BLOCK_QUANTIZE
from qdqtool.graph.types import is_custom, parameters
from qdqtool.numerics.formats import FLOAT32, HALVES, Array, DType

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision")
_FIXED_PARAMETERS = {("Resize", "T2"), ("LayerNormalization", "U")}  # coordinates and statistics


def to_fp32(model: Model) -> None:
    """Compute everything in FP32."""
    if any(tensor.is_half for tensor in model.tensors().values()):
        _Retyper(model, HALVES).run(lambda node: FLOAT32)


def to_half(model: Model, precision_of: Callable[[Node], DType]) -> None:
    """Compute each FP32 node in the type given for it, if its operator has that type."""
    _Retyper(model, (FLOAT32,)).run(precision_of)
    remove_no_ops(model)


def can_retype(node: Node, dtype: DType, opset: int) -> bool:
    tensors = [tensor for tensor in (*node.inputs, *node.outputs) if tensor.name]
    if is_custom(node, opset) or node.bodies or any(tensor.dtype is None for tensor in tensors):
        return False
    fills_with_fp32 = node.is_a("ConstantOfShape") and "value" not in node.attrs
    if fills_with_fp32 or node.is_a("BitCast", "MeanVarianceNormalization"):
        return False
    inputs, outputs = parameters(node, opset)
    floats = [
        formal
        for formal, tensor in [*zip(inputs[:1], node.inputs, strict=False), *zip(outputs, node.outputs, strict=False)]
        if tensor.name and tensor.dtype in (FLOAT32, *HALVES)
    ]
    return all(_takes(node, formal, dtype) or (node.op, formal.type_str) in _FIXED_PARAMETERS for formal in floats)


def _takes(node: Node, formal: defs.OpSchema.FormalParameter, dtype: DType) -> bool:
    name = TensorProto.DataType.Name(type_number(dtype)).lower()
    is_fixed = (node.op, formal.type_str) in _FIXED_PARAMETERS
    return f"tensor({name})" in formal.types and (dtype == FLOAT32 or not is_fixed)


def _rounded(values: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore"):  # the huge number of a mask becomes -inf
        return values.astype(dtype, copy=False)


class _Retyper:
    def __init__(self, model: Model, sources: Collection[DType]) -> None:
        self.model = model
        self.sources = sources
        self.written: dict[Tensor, DType] = {}
        """The type that each converted tensor had before."""
        self.versions: dict[tuple[Tensor, DType, Graph | None], Tensor] = {}
        self.stand_ins: dict[Tensor, Tensor] = {}

    def run(self, precision_of: Callable[[Node], DType]) -> None:
        opset, weights = self.model.opset, self.model.weights()
        for node in self.model.nodes():
            dtype = precision_of(node)
            if dtype not in self.sources and can_retype(node, dtype, opset):
                self._convert(node, dtype, opset)
            elif dtype not in self.sources and node.op == BLOCK_QUANTIZE:  # its global scale is always FP32
                self._cast_inputs(node, [dtype, None])
            else:
                self._cast_inputs(node, [None] * len(node.inputs))
        for weight in weights:
            self._hand_over_name(weight)

    def _convert(self, node: Node, dtype: DType, opset: int) -> None:
        inputs, outputs = parameters(node, opset)
        self._cast_inputs(node, [dtype if _takes(node, formal, dtype) else None for formal in inputs])
        for index, formal in enumerate(outputs):
            output = node.outputs[index]
            if not self._is_source(output.dtype) or not _takes(node, formal, dtype):
                continue
            if output.is_output:
                output, public = self.model.detach_output(node, dtype.name, index)
                self.model.add("Cast", [output], public.name, node, output=public, to=type_number(public.dtype))
                self.stand_ins[public] = output
            self.written[output], output.dtype = output.dtype, dtype
        for name in _TYPE_ATTRIBUTES:
            if isinstance(node.attrs.get(name), int) and self._is_source(element_type(node.attrs[name])):
                node.attrs[name] = type_number(dtype)
        if node.op == "ConstantOfShape" and node.outputs[0].dtype == dtype:
            node.attrs["value"] = numpy_helper.from_array(numpy_helper.to_array(node.attrs["value"]).astype(dtype))

    def _is_source(self, dtype: DType | None) -> bool:
        return dtype is not None and dtype in self.sources

    def _cast_inputs(self, node: Node, wanted: list[DType | None]) -> None:
        """Give each input the type wanted, or with None, the type that it had."""
        for index, dtype in enumerate(wanted):
            tensor = node.inputs[index]
            before: Any = self.written.get(tensor, tensor.dtype)
            if not self._is_source(before) or node.is_a("Cast", *SHAPE_OPS):
                continue
            if (version := self._version(tensor, before if dtype is None else dtype, node)) is not tensor:
                node.inputs[index] = version

    def _version(self, tensor: Tensor, dtype: DType, user: Node) -> Tensor:
        if tensor.dtype != dtype:
            tensor = self.stand_ins.get(tensor, tensor)
        if tensor.dtype == dtype:
            return tensor
        key = (tensor, dtype, None if isinstance(tensor, Weight) else user.graph)
        if key not in self.versions and isinstance(tensor, Weight):
            self.versions[key] = self.model.derive(tensor, dtype.name, partial(_rounded, dtype=dtype), dtype=dtype)
        elif key not in self.versions:
            name = f"{tensor.name}_{dtype.name}"
            self.versions[key] = self.model.add("Cast", [tensor], name, user, dtype=dtype, to=type_number(dtype))
        return self.versions[key]

    def _hand_over_name(self, weight: Weight) -> None:
        versions = [self.versions.get((weight, dtype, None)) for dtype in (FLOAT32, *HALVES)]
        if not weight.outputs and (heir := next(filter(None, versions), None)) is not None:
            heir.name = weight.name
