"""Runs a model with its arithmetic as written.

ONNX Runtime's optimizer alters Q/DQ arithmetic, so it is turned off. Its CPU provider computes FP16 nodes in FP32 and
drops the casts between them, which hides rounding and overflow, and it lacks most BF16 kernels. So the graph is made
FP32, with a cast to 16 bits and back after each node that would round; those pairs it keeps. FP4, for
which it has no kernel, is simulated.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from typing_extensions import Self

from calib_formats.inputs import Batch
from qdqtool.graph.files.from_onnx import element_type
from qdqtool.graph.files.to_onnx import type_number
from qdqtool.graph.model import Model, Node, Tensor, Weight, replace_uses
from qdqtool.graph.operators.traits import MOVING_OPS
from qdqtool.graph.quantized.qdq import is_quantize
from qdqtool.graph.quantized.simulate import has_fp4, simulate_fp4
from qdqtool.numerics.formats import FLOAT32, HALVES, DType
from qdqtool.numerics.linear import broadcast_scale
from qdqtool.runtimes.onnxruntime import OrtOptions, OrtRunner
from qdqtool.runtimes.plain_weights import with_plain_weights
from qdqtool.runtimes.runner import Runner

_HALF_NUMBERS = tuple(map(type_number, HALVES))
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision", "softmax_precision", "stash_type")
_BF16_OPSET = 22
"""It only adds BF16 to operators, yet ONNX Runtime lacks some of them there, such as RoiAlign."""
_DOMAINS_WITH_FP32_KERNELS = ("", "com.microsoft")
# Each value that they return is one that they were given, or a small integer.
_EXACT_OPS = (
    *MOVING_OPS,
    *("Relu", "Clip", "Max", "Min", "MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "TopK", "Abs", "Neg", "Sign"),
    *("If", "Loop", "Scan", "SequenceAt", "ConcatFromSequence", "ConstantOfShape", "Dropout"),
)


def reference_runner(model: Model, custom_op_libraries: Sequence[str | os.PathLike[str]] = ()) -> Runner:
    """`model` is not changed. The runner takes and returns the types that the model declares."""
    options = OrtOptions(custom_op_libraries=custom_op_libraries, in_file_order=True)
    model = with_plain_weights(simulate_fp4(model) if has_fp4(model) else model)
    if not any(tensor.is_half for tensor in model.tensors().values()):
        return OrtRunner(model, options)
    inputs, outputs = (
        {t.name: t.dtype for t in side if t.is_half} for side in (model.graph.inputs, model.graph.outputs)
    )
    return _HalfInterface(OrtRunner(_widened(model), options), inputs, outputs)


class _HalfInterface:
    """Gives a widened model its 16-bit inputs and outputs back."""

    def __init__(self, runner: Runner, input_types: dict[str, DType], output_types: dict[str, DType]) -> None:
        self._runner, self._input_types, self._output_types = runner, input_types, output_types

    def run(self, batch: Batch) -> dict[str, Any]:
        with np.errstate(over="ignore"):  # data for the float model is rounded as a caller would round it
            halves = {name: batch[name].astype(dtype, copy=False) for name, dtype in self._input_types.items()}
        outputs = self._runner.run(batch | {name: array.astype(FLOAT32) for name, array in halves.items()})
        return outputs | {name: outputs[name].astype(dtype) for name, dtype in self._output_types.items()}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._runner.__exit__(*exception)


def _widened(model: Model) -> Model:
    for entry in model.header.opset_import:
        if not entry.domain and entry.version == _BF16_OPSET:
            entry.version -= 1
    for node in filter(is_quantize, model.nodes()):
        _divide_in_half(model, node)
    nodes = model.nodes()
    tensors = list(model.tensors().values())
    halves: dict[Tensor, DType] = {tensor: tensor.dtype for tensor in tensors if tensor.is_half}
    for tensor in tensors:
        if not isinstance(tensor, Weight):
            _widen_value(tensor)
        elif tensor in halves:
            wide = model.derive(tensor, "fp32", lambda values: values, dtype=FLOAT32)
            replace_uses(tensor, wide)
            halves[wide] = halves[tensor]
    for node in nodes:
        needs_real_types = node.domain not in _DOMAINS_WITH_FP32_KERNELS or node.is_a("BitCast")
        if needs_real_types:
            _keep_types(model, node, halves)
            continue
        _widen_attributes(node)
        if not _is_exact(node):
            _round_outputs(model, node, halves)
    model.cleanup()
    return model


def _is_exact(node: Node) -> bool:
    """Whether its result fits 16 bits as it is."""
    source = node.inputs[0] if node.is_a("Cast") else None
    return node.is_a(*_EXACT_OPS) or (source is not None and source.dtype == np.int8)


def _divide_in_half(model: Model, quantize: Node) -> None:
    """QuantizeLinear divides in its scale's type, so that division becomes a node that is rounded like any other."""
    data, scale = quantize.inputs[0], quantize.constant(1)
    if scale is None or (scale.size > 1 and not isinstance(data, Weight)):
        return
    precision = element_type(quantize.attrs.get("precision", 0)) or scale.dtype
    if precision not in HALVES:
        return
    if scale.size == 1:
        divisor = model.derive(scale, "divisor", np.squeeze, ())
    else:
        layout = (tuple(data.shape), quantize.attrs.get("axis", 1), quantize.attrs.get("block_size"))
        shape = broadcast_scale(scale.values, *layout).shape
        divisor = model.derive(scale, "divisor", lambda values: broadcast_scale(values, *layout), shape)
    quantize.inputs[0] = model.add("Div", [data, divisor], f"{quantize.name}/scaled", quantize, dtype=precision)
    quantize.inputs[1] = model.derive(scale, "one", np.ones_like)


def _widen_value(value: Tensor) -> None:
    if value.is_half:
        value.dtype = FLOAT32
    if value.declared is not None:
        declared = onnx.ValueInfoProto()  # the original is shared with the caller's model
        declared.CopyFrom(value.declared)
        inner = declared.type
        while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
            inner = getattr(inner, kind).elem_type
        if inner.tensor_type.elem_type in _HALF_NUMBERS:
            inner.tensor_type.elem_type = onnx.TensorProto.FLOAT
        value.declared = declared


def _widen_attributes(node: Node) -> None:
    for name, value in node.attrs.items():
        if name in _TYPE_ATTRIBUTES and value in _HALF_NUMBERS:
            node.attrs[name] = onnx.TensorProto.FLOAT
        elif isinstance(value, onnx.TensorProto) and value.data_type in _HALF_NUMBERS:
            node.attrs[name] = numpy_helper.from_array(numpy_helper.to_array(value).astype(FLOAT32))


def _round_outputs(model: Model, node: Node, halves: dict[Tensor, DType]) -> None:
    for index, output in enumerate(list(node.outputs)):
        if output in halves:
            exact, _ = model.detach_output(node, "exact", index)
            _cast(model, _cast(model, exact, halves[output], node), FLOAT32, node, output)


def _keep_types(model: Model, node: Node, halves: dict[Tensor, DType]) -> None:
    """A custom kernel may exist for no other types than those in the model."""
    for index, tensor in enumerate(list(node.inputs)):
        if tensor in halves:
            node.inputs[index] = _cast(model, tensor, halves[tensor], node)
    for index, output in enumerate(list(node.outputs)):
        if output in halves:
            half, _ = model.detach_output(node, "half", index)
            half.dtype = halves[output]
            _cast(model, half, FLOAT32, node, output)


def _cast(model: Model, tensor: Tensor, dtype: DType, near: Node, output: Tensor | None = None) -> Tensor:
    name = f"{tensor.name}_{dtype.name}"
    return model.add("Cast", [tensor], name, near, dtype=dtype, output=output, to=type_number(dtype))
