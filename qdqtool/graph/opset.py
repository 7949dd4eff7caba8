"""Changes a model's opset, with ONNX's version converter."""

from functools import cache

import onnx
from onnx import helper, numpy_helper, version_converter

from qdqtool.errors import InputError
from qdqtool.graph.files.from_onnx import Reader, from_onnx
from qdqtool.graph.files.supported import fault_of
from qdqtool.graph.files.to_onnx import skeleton
from qdqtool.graph.model import Model, Node
from qdqtool.graph.operators.traits import is_nearest_resize
from qdqtool.graph.shapes import Shapes, infer_shapes
from qdqtool.graph.types import infer_types, is_custom, schema_of

OLDEST_OPSET = 13
"""The first with per-channel Q/DQ."""
NEWEST_OPSET = 27
"""The last for which ONNX Runtime has Q/DQ kernels."""

OLDEST_RUNNABLE_OPSET = 7
"""The first that ONNX Runtime supports in full, and that broadcasts as NumPy does."""

_PER_CHANNEL_GROUP_NORM = 21
_TF_NEAREST = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
_SHELTER = "qdqtool.plugin"  # the converter refuses an unknown operator unless it has a domain


def at_opset(model: Model, opset: int) -> Model:
    """A copy of the model at `opset`."""
    result = model.copy()
    if lost := next((node for node in model.graph.walk() if _is_mistranslated(node, model.opset, opset)), None):
        raise _unconvertible(model, opset, f'the {lost.op} "{lost.name}" would change its meaning')
    changed = [node for node in result.graph.walk() if _differs(node, model.opset, opset)]
    # The newest opsets only add to an operator, and the converter cannot take that away again.
    if changed and (min(opset, model.opset) < NEWEST_OPSET or any(fault_of(node, opset) for node in changed)):
        result = _convert(result, opset)
    for entry in result.header.opset_import:
        if not entry.domain:
            entry.version = opset
    return result


def redefined_nodes(model: Model) -> list[Node]:
    """The nodes whose definition reads otherwise at the nearest opset that ONNX Runtime runs."""

    def wording(op: str, opset: int) -> object:
        schema = schema_of(op, opset)
        return schema and (schema.doc, {name: each.description for name, each in schema.attributes.items()})

    nearest = min(max(model.opset, OLDEST_RUNNABLE_OPSET), NEWEST_OPSET)
    nodes = [] if nearest == model.opset else [node for node in model.graph.walk() if not node.domain]
    return [node for node in nodes if wording(node.op, model.opset) != wording(node.op, nearest)]


def _is_mistranslated(node: Node, old: int, new: int) -> bool:
    """Whether the converter would take the node without complaint, and get it wrong."""
    if node.is_a("GroupNormalization"):
        return (old < _PER_CHANNEL_GROUP_NORM) != (new < _PER_CHANNEL_GROUP_NORM)
    return not node.domain and bool(node.attrs.get("broadcast")) and "axis" in node.attrs


def _differs(node: Node, old: int, new: int) -> bool:
    """Whether the operator changed between the two opsets by more than the types that it takes."""
    before, after = schema_of(node.op, old), schema_of(node.op, new)
    if node.domain or before is None:
        return False
    if after is None:
        return True
    is_redefined = before.since_version != after.since_version and (min(old, new) < OLDEST_OPSET or new < old)
    return is_redefined or _signature(before) != _signature(after)


def _signature(schema: onnx.defs.OpSchema) -> object:
    defaults = {name: attribute.default_value.SerializeToString() for name, attribute in schema.attributes.items()}
    return [formal.name for formal in schema.inputs], defaults


def _convert(model: Model, opset: int) -> Model:
    for node in model.graph.walk():
        if not node.domain and is_custom(node, model.opset):
            node.domain = _SHELTER
    if model.opset < OLDEST_OPSET:
        respell(model)
    weights = {weight.name: weight for weight in model.weights()}

    def open_tensor(tensor: onnx.TensorProto) -> Reader:
        return weights[tensor.name].read if tensor.name in weights else lambda: numpy_helper.to_array(tensor)

    try:
        proto = version_converter.convert_version(skeleton(model), opset)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise _unconvertible(model, opset, str(error).rpartition("failed: ")[2]) from error
    converted = from_onnx(proto, open_tensor)
    _restore(converted, model)
    converted.header.opset_import.append(helper.make_opsetid("", opset))
    infer_types(converted)
    return converted


def _unconvertible(model: Model, opset: int, cause: str) -> InputError:
    return InputError(
        f"The model cannot be converted from opset {model.opset} to {opset} ({cause}). Export it at opset {opset}."
    )


def respell(model: Model) -> None:
    """Gives old operators an equal form that the converter handles well."""
    shapes = cache(lambda: infer_shapes(model))
    for node in model.graph.walk():
        attrs, is_softmax = node.attrs, node.is_a("Softmax", "LogSoftmax")
        # Where it cannot infer the rank, it wraps a Softmax in reshapes, and attention no longer fuses.
        if is_softmax and attrs.get("axis", 1) == len(shapes().get(node.inputs[0].name, ())) - 1:
            attrs["axis"] = -1
        if node.is_a("PRelu") and model.opset < OLDEST_RUNNABLE_OPSET:
            _align_slope(model, node, shapes())
        if is_nearest_resize(node) and attrs.items() >= _TF_NEAREST.items():
            attrs.update(coordinate_transformation_mode="half_pixel", nearest_mode="round_prefer_ceil")


def _align_slope(model: Model, prelu: Node, shapes: Shapes) -> None:
    """An old PRelu has a slope for each channel of axis 1, where a new one would lay it along the last axis."""
    data, slope = (shapes.get(tensor.name) for tensor in prelu.inputs)
    if slope is not None and (len(slope) != 1 or slope == (1,) or (data is not None and len(data) < 3)):
        return
    if data is None or (weight := prelu.constant(1)) is None:
        raise _unconvertible(model, OLDEST_OPSET, f'the axis of the slope of "{prelu.name}" is not known')
    shape = (weight.size, *[1] * (len(data) - 2))
    prelu.inputs[1] = model.derive(weight, "per_channel", lambda values: values.reshape(shape), shape)


def _restore(converted: Model, model: Model) -> None:
    """Put back what the converter loses: metadata, symbolic dimensions, and the names of nodes that it replaces."""
    converted.header.CopyFrom(model.header)
    del converted.header.opset_import[:]
    converted.header.opset_import.extend(entry for entry in model.header.opset_import if entry.domain)
    converted.files, converted.graph.doc_string = model.files, model.graph.doc_string
    old_nodes, old_tensors, kept = model.by_name(), model.tensors(), converted.by_name()
    for name, tensor in converted.tensors().items():
        if tensor.producer is not None or tensor in converted.graph.inputs:
            tensor.declared = getattr(old_tensors.get(name), "declared", None) or tensor.declared
    for node in converted.graph.walk():
        old = old_nodes.get(node.name)
        if old is None and (output := old_tensors.get(node.outputs[0].name)) is not None:
            old = output.producer
            if old is not None and old.name not in kept:
                node.name = converted.node_names.fresh(old.name)
        if old is not None:
            node.origins, node.notes = old.origins, old.notes
        if node.domain == _SHELTER:
            node.domain = ""
    # An Upsample loses the name of its output as well, so only its place among the others tells which it was.
    upsamples = [node for node in model.graph.walk() if node.is_a("Upsample", "Resize")]
    resizes = [node for node in converted.graph.walk() if node.is_a("Resize")]
    for old, node in zip(upsamples, resizes, strict=False):
        if old.op == "Upsample" and old.name not in node.origins:
            node.origins += old.origins
