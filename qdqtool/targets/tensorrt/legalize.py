"""The last changes to a model, which keep its arithmetic and make TensorRT take it as it is meant."""

from collections.abc import Callable
from functools import cache

import numpy as np

from qdqtool.graph.model import Model, Node, Tensor, Weight
from qdqtool.graph.operators.specs import MATMUL_LIKE_OPS
from qdqtool.graph.operators.traits import MOVING_OPS
from qdqtool.graph.passes.recent_ops import SPELLERS
from qdqtool.graph.passes.replacement import Replacement
from qdqtool.graph.quantized.qdq import is_dequantize
from qdqtool.graph.shapes import Shapes, assumed_shapes, infer_shapes
from qdqtool.graph.types import infer_types
from qdqtool.numerics.formats import FLOAT32
from qdqtool.plan import Plan
from qdqtool.targets.tensorrt.operators import first_version, is_rtx_form, refused_form
from qdqtool.targets.tensorrt.platform import choose_platform

_EPILOGUE_OPS = (*MOVING_OPS, "Add", "Sub", "Mul", "Div", "BatchNormalization")


def legalize(model: Model, plan: Plan) -> None:
    if any(tensor.declared is None for tensor in model.graph.inputs):
        return  # a stage that was cut out for fitting has no shapes, and never reaches TensorRT
    largest = {name: span.max for name, span in plan.shapes.items()}
    shapes = cache(lambda: infer_shapes(model, assumed_shapes(model, batch=2) | largest))
    _name_squeezed_axes(model, shapes)
    _name_sliced_axes(model, shapes)
    _spell_out_refused(model, plan, shapes)
    _flatten_uneven_results(model)
    _pin_fp32_layers(model)
    model.cleanup()


def _name_squeezed_axes(model: Model, shapes: Callable[[], Shapes]) -> None:
    """An engine's ranks are fixed, so a Squeeze without axes gets those that were 1 in all the calibration data."""
    for node in model.nodes():
        if node.is_a("Squeeze") and not node.input(1) and (shape := shapes().get(node.inputs[0].name)) is not None:
            axes = np.flatnonzero(np.equal(shape, 1)).astype(np.int64)
            node.op = "Squeeze" if axes.size else "Identity"
            node.inputs = [node.inputs[0], model.constant(f"{node.name}_axes", axes)][: 1 + bool(axes.size)]


def _name_sliced_axes(model: Model, shapes: Callable[[], Shapes]) -> None:
    """TensorRT takes a Slice without axes only if it cuts them all."""
    for node in model.nodes():
        if node.is_a("Slice") and not node.input(3) and (count := shapes().get(node.inputs[1].name)):
            axes = model.constant(f"{node.name}_axes", np.arange(count[0], dtype=node.inputs[1].dtype))
            node.inputs = [*node.inputs[:3], axes, *node.inputs[4:]]


def _spell_out_refused(model: Model, plan: Plan, shapes: Callable[[], Shapes]) -> None:
    platform, is_changed = choose_platform(None, plan.tensorrt), False
    for node in [node for node in model.graph.walk() if node.is_a(*SPELLERS)]:
        is_too_new = not platform.has(first_version(node, model.opset))
        if is_too_new or refused_form(node) or (node.is_a("Attention") and is_rtx_form(node, shapes())):
            new = Replacement(model, node, node.outputs[0].dtype)
            if (results := SPELLERS[node.op](new, node, shapes())) is not None:
                new.finish(*results)
                is_changed = True
    if is_changed:
        model.cleanup()
        infer_types(model)


def _flatten_uneven_results(model: Model) -> None:
    """Let a result whose length differs between an If's branches leave them flat, as a merged decoder's cache does.

    TensorRT RTX fails on such a result if another of its axes, such as the batch, varies too.
    """
    shapes = cache(lambda: infer_shapes(model, assumed_shapes(model, batch=2)))
    for node in [node for node in model.graph.nodes if node.is_a("If")]:
        for index, output in enumerate(list(node.outputs)):
            if output.declared and (sizes := _sizes_around_uneven_axis(model, node, index, shapes())):
                for body in node.bodies:
                    result, length = body.outputs[index], model.constant(f"{node.name}_flat", np.array([-1], np.int64))
                    flat = model.add("Reshape", [result, length], f"{result.name}_flat", body.nodes[-1])
                    body.outputs[index], flat.is_output = flat, True
                    result.is_output = result in body.outputs
                new = Replacement(model, node, output.dtype)
                parts = ([n] if isinstance(n, int) else new("Gather", new("Shape", n[0]), [n[1]]) for n in sizes)
                operands = [model.detach_output(node, "flat", index)[0], new("Concat", *parts, axis=0)]
                model.add("Reshape", operands, output.name, node, output=output)


def _sizes_around_uneven_axis(model: Model, node: Node, index: int, shapes: Shapes) -> list[int | tuple[Tensor, int]]:
    """The result's declared shape: fixed sizes, axes of the model's inputs, and one -1. Empty for any other form.

    Exporters declare what they like, so the `shapes` of both branches must bear it out.
    """
    inputs = {tensor.name: tensor for tensor in model.graph.inputs}
    named = {n: (inputs[s.name], i) for s in model.inputs for i, n in enumerate(s.shape or ()) if isinstance(n, str)}
    declared = node.outputs[index].declared.type.tensor_type.shape.dim
    found = [shapes.get(body.outputs[index].name, ()) if body.nodes else () for body in node.bodies]
    if {len(shape) for shape in found} != {len(declared)}:
        return []
    sizes: list[int | tuple[Tensor, int]] = []
    for axis, first, second in zip(declared, *found, strict=True):
        size = named.get(axis.dim_param, axis.dim_value)
        if first == second and first != (size if isinstance(size, int) else shapes[size[0].name][size[1]]):
            return []
        sizes.append(size if first == second else -1)
    return sizes if sizes.count(-1) == 1 and not all(isinstance(size, int) for size in sizes) else []


def _pin_fp32_layers(model: Model) -> None:
    """Put a Max that changes no finite value between an FP32 layer and the Cast to 16 bits after it.

    Without one, TensorRT RTX drops the Casts around the layer, and stores its weight in 16 bits.
    """
    for cast in model.nodes():
        if cast.is_a("Cast") and cast.outputs[0].is_half and _ends_fp32_layer(source := cast.inputs[0]):
            lowest = model.constant(f"{cast.name}_lowest", np.finfo(np.float32).min)
            cast.inputs[0] = model.add("Max", [source, lowest], f"{source.name}_pinned", source.producer or cast)


def _ends_fp32_layer(tensor: Tensor) -> bool:
    """Whether an unquantized FP32 product writes it, but for changes of layout and arithmetic with constants."""
    while (node := tensor.producer) is not None and tensor.dtype == FLOAT32:
        if node.is_a(*MATMUL_LIKE_OPS, "Einsum"):
            return not all(each.producer and is_dequantize(each.producer) for each in node.inputs[:2])
        variables = [t for t in node.inputs if t.name and t.dtype == FLOAT32 and not isinstance(t, Weight)]
        if not node.is_a(*_EPILOGUE_OPS) or len(variables) != 1:
            return False
        tensor = variables[0]
    return False
