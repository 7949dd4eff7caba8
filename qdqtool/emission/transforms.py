"""Equalization and shift, `(x - shift) / equalization`: folded into the producer where that is exact."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from qdqtool.graph.edits import add_offset, add_to_bias, change_constant, scale_outputs
from qdqtool.graph.model import Model, Node, Tensor, disconnect, replace_uses
from qdqtool.graph.operators.specs import as_weighted_op, bias_add
from qdqtool.graph.operators.traits import value_consumers
from qdqtool.graph.patterns.epilogues import rectifier_of
from qdqtool.graph.patterns.fold_targets import find_fold_targets, find_offset_target
from qdqtool.numerics.formats import Array
from qdqtool.plan import OUTPUT, NodePlan, Plan, Quantizer
from qdqtool.schemes.table import activation_layout, weight_layout

_SAME_CODE = 0.4
"""Values within so many steps of a code round to it."""


@dataclass(frozen=True)
class Transform:
    """Arrays are shaped to broadcast against the activation. Two transforms are equal if their values are."""

    equalization: Array | None = field(compare=False)
    shift: Array | None = field(compare=False)
    identity: tuple[object, ...]

    @classmethod
    def of(cls, plan: NodePlan) -> "Transform":
        arrays = (plan.equalization, plan.shift)
        return cls(*arrays, tuple(None if array is None else (array.shape, array.tobytes()) for array in arrays))

    @property
    def offset(self) -> Array | None:
        """What is added after the division."""
        if self.shift is None:
            return None
        return -self.shift if self.equalization is None else -self.shift / self.equalization


@dataclass
class Folded:
    """What folding has done already."""

    divided: set[Tensor] = field(default_factory=set)
    shifted: set[Tensor] = field(default_factory=set)
    output_factors: dict[Node, Array] = field(default_factory=dict)
    """For each layer that took a factor into its weight."""
    clamps: dict[Tensor, dict[str, float]] = field(default_factory=dict)
    """The bounds of each tensor whose Relu or Clip is gone, since its Q saturates there."""


def transformed_slot(node: Node, plan: NodePlan) -> int:
    """The input that the node's equalization and shift apply to: a layer's data, or else the first with a site."""
    layer = as_weighted_op(node)
    return layer.data_index if layer is not None else max(min(plan.sites, default=0), 0)


def fold_transforms(model: Model, plan: Plan) -> Folded:
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    for node in model.graph.walk():
        entry = plan.nodes.get(node.name)
        if entry is not None and (entry.equalization is not None or entry.shift is not None):
            readers[node.inputs[transformed_slot(node, entry)]].append(node)
    folded = Folded()
    for tensor, nodes in readers.items():
        transform, *others = {Transform.of(plan.nodes[node.name]) for node in nodes}
        if others or len(nodes) != len(value_consumers(tensor)) or tensor.is_output:
            continue
        deep, offset = all(plan.nodes[node.name].deep_fold for node in nodes), transform.offset
        if transform.equalization is not None and not _fold_division(model, plan, tensor, transform, folded, deep):
            continue
        if offset is None:
            continue
        if _fold_offset(model, plan, tensor, offset) or (deep and _fold_offset_deep(model, plan, tensor, offset)):
            folded.shifted.add(tensor)
        elif deep:
            _replace_rectifier(model, plan, tensor, nodes, offset, folded)
    return folded


def _fold_division(model: Model, plan: Plan, tensor: Tensor, transform: Transform, folded: Folded, deep: bool) -> bool:
    assert transform.equalization is not None
    factors = 1 / transform.equalization
    fold_targets = find_fold_targets(tensor, factors.size, -factors.ndim, plan.nodes, deep, plan.shares_codes)
    if fold_targets is None or _has_rigid_scales(fold_targets.layer, plan):
        return False
    for node, index in fold_targets.constants:
        change_constant(model, node, index, transform.equalization if node.op == "Div" else factors)
    if fold_targets.layer is not None and (layer := as_weighted_op(fold_targets.layer)) is not None:
        scale_outputs(model, layer, factors.reshape(-1))
        folded.output_factors[layer.node] = factors.reshape(-1)
    folded.divided.add(tensor)
    return True


def _fold_offset(model: Model, plan: Plan, tensor: Tensor, offset: Array) -> bool:
    node = tensor.producer
    if node is None or node.outputs[0] is not tensor or _ends_a_float_layer(node, plan):
        return False
    if (layer := as_weighted_op(node)) is not None and node.op != "MatMul" and not layer.has_computed_bias:
        if fits := layer.writes_channels(offset.size, -offset.ndim):
            add_to_bias(model, layer, offset.reshape(-1))
        return fits
    slots = (0, 1) if node.is_a("Add") else (2,) if node.is_a("LayerNormalization") else ()
    for slot in slots:
        constant = node.constant(slot)
        if constant is not None and np.shape(offset) == constant.shape and node.name not in plan.nodes:
            change_constant(model, node, slot, offset=offset)
            return True
    return False


def _fold_offset_deep(model: Model, plan: Plan, tensor: Tensor, offset: Array) -> bool:
    target = find_offset_target(tensor, offset.size, -offset.ndim, partial(_is_bias_free, plan))
    if target is None or (isinstance(target, tuple) and target[0].name in plan.nodes):
        return False
    if (node := tensor.producer) is None or OUTPUT in _sites_of(node, plan):
        return False
    add_offset(model, target, offset)
    return True


def _replace_rectifier(
    model: Model, plan: Plan, tensor: Tensor, readers: list[Node], offset: Array, folded: Folded
) -> None:
    """Take the shift off the bias before a Relu or a Clip, if it brings their bounds to the ends of each Q's range."""
    found = rectifier_of(tensor, partial(_is_bias_free, plan))
    if found is None or not found.layer.writes_channels(offset.size, -offset.ndim):
        return
    source, low = found.node.inputs[0], float(offset.max())
    if _sites_of(found.node, plan) or OUTPUT in _sites_of(source.producer, plan):
        return
    for reader in readers:
        site = _sites_of(reader, plan).get(reader.inputs.index(tensor))
        if site is None or site.per_token or site.zero_point or not site.element.is_integer:
            return
        if plan.nodes[reader.name].rotation:
            return
        step = float(activation_layout(site).stored_scale(site, plan.precision_of(reader.origins[0])))
        starts_at_zero = np.allclose(offset / step, site.element.qmin, rtol=0, atol=_SAME_CODE)
        if not starts_at_zero or site.element.qmax > (low + found.ceiling) / step + _SAME_CODE:
            return
    add_to_bias(model, found.layer, offset.reshape(-1))
    replace_uses(tensor, source)
    disconnect(found.node)
    folded.divided.add(source)
    folded.shifted.add(source)
    folded.clamps[source] = {"low": low} | ({"high": low + found.ceiling} if math.isfinite(found.ceiling) else {})


def _has_rigid_scales(node: Node | None, plan: Plan) -> bool:
    """Such a layer cannot take a factor for each output channel into its scales."""
    site = _sites_of(node, plan).get(layer.weight_index) if (layer := as_weighted_op(node)) else None
    return site is not None and (site.axis is None or not weight_layout(site.format).takes_factors)


def _sites_of(node: Node | None, plan: Plan) -> Mapping[int, Quantizer]:
    return plan.nodes[node.name].sites if node is not None and node.name in plan.nodes else {}


def _is_bias_free(plan: Plan, layer: Node) -> bool:
    """Whether a layer's bias may change: it is quantized, and no site has a range for its result."""
    result = layer.outputs[0]
    is_ranged = any(add.is_a("Add") and add.inputs.index(result) in _sites_of(add, plan) for add in result.consumers)
    return layer.name in plan.nodes and OUTPUT not in _sites_of(layer, plan) and not is_ranged


def _ends_a_float_layer(node: Node, plan: Plan) -> bool:
    """Such a layer keeps the user's own bias, also where that is an Add after it."""
    sources = [node, *(tensor.producer for tensor in node.inputs if tensor.producer is not None)]
    layers = (
        layer for layer in map(as_weighted_op, sources) if layer is not None and layer.node.name not in plan.nodes
    )
    return any(node in (layer.node, bias_add(layer)) for layer in layers)
