"""The shape of every tensor at given input shapes, without running the model.

ONNX's inference gives up on the shape arithmetic that exporters write, so small tensors are computed along the way.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import checker, shape_inference

from qdqtool.graph.evaluate import Shape, evaluate, output_shapes, static_shape
from qdqtool.graph.files.to_onnx import skeleton
from qdqtool.graph.model import Graph, Model, Node, Tensor, Weight
from qdqtool.graph.operators.fused import fused_output_shapes
from qdqtool.graph.operators.traits import SHAPE_OPS
from qdqtool.graph.quantized.qdq import BLOCK_QUANTIZE
from qdqtool.numerics.formats import Array
from qdqtool.stats import ShapeRange

Shapes = Mapping[str, Shape]

_MAX_COMPUTED_ELEMENTS = 64
_ASSUMED_LENGTH, _ASSUMED_SIDE = 64, 224


def assumed_shapes(model: Model) -> dict[str, Shape]:
    """Input shapes to count with when no data tells: a batch of one, and usual sizes for other dynamic axes."""
    named: dict[object, int] = {}
    shapes = {}
    for spec in model.inputs:
        dimensions = spec.shape or ()
        other = _ASSUMED_SIDE if len(dimensions) == 4 and dimensions[1] in (1, 3) else _ASSUMED_LENGTH
        shapes[spec.name] = tuple(
            size if isinstance(size, int) else named.setdefault(size or (spec.name, axis), other if axis else 1)
            for axis, size in enumerate(dimensions)
        )
    return shapes


def infer_shapes(model: Model, inputs: Mapping[str, Sequence[int]] | None = None) -> dict[str, Shape]:
    """Each tensor's shape, by name, at the given input shapes. Those that depend on the data are left out."""
    given = {**assumed_shapes(model), **(inputs or {})}
    inference = _Inference(model)
    inference.shapes.update({tensor: tuple(given[tensor.name]) for tensor in model.graph.inputs})
    inference.run(model.graph)
    steps = {steps_key(node): (count,) for node, count in inference.steps.items()}
    return steps | {tensor.name: shape for tensor, shape in inference.shapes.items()}


def with_fixed_width(model: Model) -> set[str]:
    """The tensors whose last axis ONNX's own inference can tell whatever the input shapes. It skips those in bodies."""
    try:
        graph = shape_inference.infer_shapes(skeleton(model), data_prop=True).graph
    except (shape_inference.InferenceError, checker.ValidationError, ValueError):
        return set()
    last_axes = {each.name: each.type.tensor_type.shape.dim[-1:] for each in (*graph.input, *graph.value_info)}
    return {name for name, axes in last_axes.items() if axes and axes[0].dim_value > 0}


def steps_key(loop: Node) -> str:
    """Where `infer_shapes` puts the number of steps of a Loop or a Scan, as a shape of one axis."""
    return f"\0steps of {loop.name}"


def shapes_of(batch: Mapping[str, Array]) -> dict[str, ShapeRange]:
    return {name: ShapeRange(array.shape, array.shape, array.shape) for name, array in batch.items()}


def widened(shapes: ShapeRange, other: ShapeRange) -> ShapeRange:
    """`shapes`, stretched to hold `other` if that has the same rank."""
    if len(shapes.opt) != len(other.opt):
        return shapes
    return ShapeRange(tuple(map(min, shapes.min, other.min)), shapes.opt, tuple(map(max, shapes.max, other.max)))


class _Inference:
    def __init__(self, model: Model) -> None:
        self.opset = model.opset
        weights: list[Weight] = model.weights()
        self.shapes: dict[Tensor, Shape] = {weight: weight.shape for weight in weights}
        self.values: dict[Tensor, Array] = {w: w.values for w in weights if w.size <= _MAX_COMPUTED_ELEMENTS}
        self.steps: dict[Node, int] = {}

    def run(self, graph: Graph) -> None:
        self._trust_declared(graph.inputs)
        for node in graph.nodes:
            self._run_bodies(node)
            self.shapes.update(output_shapes(node, self.shapes, self.values, self.opset))
            self.shapes.update(fused_output_shapes(node, self.shapes, self.opset))
            if (
                node.op.endswith(("QuantizeLinear", "DequantizeLinear", BLOCK_QUANTIZE))
                and node.inputs[0] in self.shapes
            ):
                self.shapes[node.outputs[0]] = self.shapes[node.inputs[0]]  # also in a vendor's domain
            self._trust_declared(node.outputs)
            self._compute(node)

    def _run_bodies(self, node: Node) -> None:
        for body in node.bodies:
            if node.is_a("Loop"):
                self._run_loop(node, body)
            elif node.is_a("Scan"):
                self._run_scan(node, body)
            else:
                self.run(body)
                if node.is_a("If") and self._may_run(node, body):
                    self._hand_over(body.outputs, node.outputs)

    def _run_loop(self, node: Node, body: Graph) -> None:
        self._hand_over(node.inputs[2:], body.inputs[2:])
        self.shapes.update(dict.fromkeys(body.inputs[:2], ()))
        self.values.update(dict.fromkeys(body.inputs[1:2], np.array(True)))  # or else the body would not run
        self.run(body)
        conditions = [node.inputs[1], body.outputs[0]] if node.input(1) else []
        if node.inputs[0] in self.values and all(self.values.get(each, np.False_).all() for each in conditions):
            self.steps[node] = max(int(self.values[node.inputs[0]].max(initial=0)), 0)
        self._collect(node, body.outputs[1:], len(node.inputs[2:]))

    def _run_scan(self, node: Node, body: Graph) -> None:
        states = len(node.inputs) - node.attrs["num_scan_inputs"]
        self._hand_over(node.inputs[:states], body.inputs)
        axes = node.attrs.get("scan_input_axes", [0] * len(node.inputs))
        for outer, inner, axis in zip(node.inputs[states:], body.inputs[states:], axes, strict=False):
            if (sizes := list(self.shapes.get(outer, ()))) and -len(sizes) <= axis < len(sizes):
                self.steps[node] = sizes.pop(axis)
                self.shapes[inner] = tuple(sizes)
        self.run(body)
        self._collect(node, body.outputs, states)

    def _collect(self, node: Node, results: Sequence[Tensor], states: int) -> None:
        """Gives a Loop's or a Scan's outputs their shapes: first its states, then what it stacks up step by step."""
        self._hand_over(results[:states], node.outputs)
        axes = node.attrs.get("scan_output_axes", [0] * len(results))
        for inner, outer, axis in zip(results[states:], node.outputs[states:], axes, strict=False):
            if node in self.steps and (shape := self.shapes.get(inner)) is not None:
                place = axis % (len(shape) + 1)
                self.shapes[outer] = (*shape[:place], self.steps[node], *shape[place:])

    def _hand_over(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        pairs = zip(sources, targets, strict=False)
        self.shapes.update({target: self.shapes[source] for source, target in pairs if source in self.shapes})

    def _may_run(self, node: Node, body: Graph) -> bool:
        condition = self.values.get(node.inputs[0])
        return condition is None or body is node.attrs["then_branch" if condition.all() else "else_branch"]

    def _trust_declared(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            declared = None if tensor in self.shapes or not tensor.declared else static_shape(tensor.declared.type)
            if declared is not None:
                self.shapes[tensor] = declared

    def _compute(self, node: Node) -> None:
        if node.is_a(*SHAPE_OPS) and (shape := self.shapes.get(node.inputs[0])) is not None:
            part = shape[node.attrs.get("start", 0) : node.attrs.get("end")]
            self.values[node.outputs[0]] = np.array(part if node.op == "Shape" else math.prod(shape), np.int64)
        elif all(tensor in self.values for tensor in node.inputs if tensor.name) and all(
            tensor in self.shapes and math.prod(self.shapes[tensor]) <= _MAX_COMPUTED_ELEMENTS
            for tensor in node.outputs
        ):
            self.values.update(zip(node.outputs, evaluate(node, self.values, self.opset) or (), strict=False))
