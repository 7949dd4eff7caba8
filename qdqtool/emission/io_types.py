"""Gives chosen inputs and outputs a 16-bit type, so that what the caller feeds back is not cast at every step."""

from collections.abc import Mapping

import onnx

from qdqtool.errors import InputError
from qdqtool.graph.files.to_onnx import type_number
from qdqtool.graph.model import Graph, Model, Node, Tensor, replace_uses
from qdqtool.graph.operators.traits import SHAPE_OPS
from qdqtool.graph.passes.no_ops import remove_no_ops
from qdqtool.graph.selection import matching_names
from qdqtool.numerics.formats import PRECISIONS, DType
from qdqtool.settings import parse_io_type

_BF16_IF_OPSET = 16


def choose_io_types(model: Model, rules: tuple[str, ...]) -> dict[str, str]:
    """The type of each float input and output that a rule, REGEX=TYPE, matches. Later rules win."""
    chosen: dict[str, str] = {}
    for pattern, precision in map(parse_io_type, rules):
        chosen |= dict.fromkeys(matching_names(pattern, _floats(model), "float input or output"), precision)
    return chosen


def set_io_types(model: Model, types: Mapping[str, str]) -> None:
    """Declare these types, and drop the Casts that they make needless. The nodes compute in the types they had."""
    floats = _floats(model)
    if unknown := next((name for name in types if name not in floats), None):
        raise InputError(f'The plan gives a type to "{unknown}", which is no float input or output of the model.')
    for name, precision in types.items():
        if (tensor := floats[name]).dtype != (dtype := PRECISIONS[precision]):
            retype = _retype_input if tensor.producer is None else _retype_output
            retype(model, tensor, dtype)
    if types:
        model.cleanup()
        remove_no_ops(model)
        model.cleanup()


def _floats(model: Model) -> dict[str, Tensor]:
    tensors = (*model.graph.inputs, *(tensor for tensor in model.graph.outputs if tensor.producer))
    return {t.name: t for t in tensors if t.dtype is not None and t.dtype in PRECISIONS.values()}


def _retype_input(model: Model, tensor: Tensor, dtype: DType) -> None:
    as_before: dict[Graph, Tensor] = {}
    for node in tensor.consumers:
        if not node.is_a("Cast", *SHAPE_OPS):
            if node.graph not in as_before:
                name = f"{tensor.name}_{tensor.dtype.name}"
                as_before[node.graph] = model.add("Cast", [tensor], name, node, to=type_number(tensor.dtype))
            for index in [index for index, each in enumerate(node.inputs) if each is tensor]:
                node.inputs[index] = as_before[node.graph]
    _declare(tensor, dtype)


def _retype_output(model: Model, tensor: Tensor, dtype: DType) -> None:
    node = tensor.producer
    assert node is not None
    index = node.outputs.index(tensor)
    if not tensor.consumers and _branches_can_retype(node, index) and model.opset >= _BF16_IF_OPSET:
        for branch in node.bodies:
            _retype_output(model, branch.outputs[index], dtype)
    else:
        as_before, _ = model.detach_output(node, tensor.dtype.name, index)
        replace_uses(tensor, as_before)
        was_widened = node.is_a("Cast") and node.inputs[0].dtype is not None and node.inputs[0].dtype == dtype
        source = node.inputs[0] if was_widened else as_before
        for reader in as_before.consumers:
            if reader.is_a(*SHAPE_OPS):
                reader.inputs[0] = source
        model.add("Cast", [source], tensor.name, node, output=tensor, to=type_number(dtype))
    _declare(tensor, dtype)


def _branches_can_retype(node: Node, index: int) -> bool:
    """Whether it is an If, each of whose branches computes this output itself and returns it just once."""
    if not node.is_a("If"):
        return False
    results = ((branch, branch.outputs[index]) for branch in node.bodies)
    return all(t.producer and t.producer.graph is branch and branch.outputs.count(t) == 1 for branch, t in results)


def _declare(tensor: Tensor, dtype: DType) -> None:
    tensor.dtype = dtype
    if tensor.declared is not None:
        declared = onnx.ValueInfoProto()  # the original is shared with the prepared model
        declared.CopyFrom(tensor.declared)
        declared.type.tensor_type.elem_type = type_number(dtype)
        tensor.declared = declared
