"""The passes that fit weights: their scales, and the bias that makes up for their rounding."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qdqtool.fitting.context import FitContext
from qdqtool.graph.edits import bias_of
from qdqtool.graph.operators.specs import WeightedOp
from qdqtool.graph.shapes import Shapes
from qdqtool.numerics.formats import FLOAT32, Array
from qdqtool.numerics.rotation import rotate
from qdqtool.plan import NodePlan, Plan, Quantizer
from qdqtool.reasons import Step
from qdqtool.schemes.table import weight_layout
from qdqtool.schemes.weights import PerBlock
from qdqtool.stats import ChannelStats

_WORTH_A_BIAS = 0.1
"""A layer without a bias is given one if the mean makes up this share of its input's energy."""


def fit_weights_by_range(plan: Plan, context: FitContext) -> Plan:
    """Give each weight the scales that just hold it."""

    def fit(layer: WeightedOp, entry: NodePlan, site: Quantizer) -> NodePlan:
        if site.is_fitted:
            return entry
        values, precision = equalized_weight(layer, entry), plan.precision_of(layer.node.origins[0])
        return entry.with_site(
            layer.weight_index, scale=weight_layout(site.format).minmax_scale(layer, values, site, precision)
        )

    return _for_each_weight(plan, context, fit)


def search_weight_scales(plan: Plan, context: FitContext, coarse: bool) -> Plan:
    """Search the scales of the weights whose grid is `coarse`, where that gains most, or else of the others."""

    def fit(layer: WeightedOp, entry: NodePlan, site: Quantizer) -> NodePlan:
        layout = weight_layout(site.format)
        if site.axis is None:  # one scale for the whole weight
            return entry
        if site.is_fitted or coarse != (layout.is_coarse or site.limit is not None) or layer.node.op == "ConvTranspose":
            return entry
        seen = [stats.variance for reader in layer.weight_readers if (stats := context.channels_of(reader))]
        variance = None if not seen or entry.rotation else np.mean(seen, axis=0) / _factors(entry) ** 2
        values, precision = equalized_weight(layer, entry), plan.precision_of(layer.node.origins[0])
        if not seen and isinstance(layout, PerBlock) and site.element.is_integer:
            # Least squares clips a block's largest weights and shrinks every layer, and no bias can make up for that.
            scale = layout.search_scale(layer, values, site, precision, None, power=4)
            numbers = layout.unshrunk(layer, values, replace(site, scale=scale), precision)
        else:
            numbers = {"scale": layout.search_scale(layer, values, site, precision, variance)}
        return entry.with_site(layer.weight_index, Step.WEIGHT_SCALES_SEARCHED(), **numbers)

    return _for_each_weight(plan, context, fit)


def correct_biases(plan: Plan, context: FitContext) -> Plan:
    """Add `(W - Q(W)) @ mean(x)` to each bias, so that rounding the weight leaves the mean output as it was.

    Nagel et al., "Data-Free Quantization Through Weight Equalization and Bias Correction", 2019.
    """

    def fit(layer: WeightedOp, entry: NodePlan, site: Quantizer) -> NodePlan:
        if (stats := context.channels_of(layer)) is None or not _can_correct_bias(layer, stats, context.shapes):
            return entry
        error = weight_layout(site.format).rounding_error(equalized_weight(layer, entry), site)
        correction = layer.bias_for_input_offset(
            error, rotate((stats.mean / _factors(entry)).astype(FLOAT32), entry.rotation)
        )
        return replace(entry, bias_correction=correction, steps=(*entry.steps, Step.BIAS_CORRECTED()))

    return _for_each_weight(plan, context, fit)


def equalized_weight(layer: WeightedOp, entry: NodePlan) -> Array:
    """The weight that is quantized: it has taken the factors that its input is divided by, and its rotation."""
    values: Array = layer.node.inputs[layer.weight_index].values
    values = values if entry.equalization is None else layer.scale_inputs(values, entry.equalization)
    return rotate(values, entry.rotation, layer.input_axis)


def _for_each_weight(
    plan: Plan, context: FitContext, fit: Callable[[WeightedOp, NodePlan, Quantizer], NodePlan]
) -> Plan:
    def run(layer: WeightedOp) -> tuple[str, NodePlan]:
        entry = plan.nodes[layer.node.name]
        site = entry.sites.get(layer.weight_index)
        return layer.node.name, entry if site is None or layer.weight is None else fit(layer, entry, site)

    return plan.with_nodes(dict(context.map(run, [layer for group in context.groups for layer in group.layers])))


def _factors(entry: NodePlan) -> Array:
    return np.ones(1, FLOAT32) if entry.equalization is None else entry.equalization.reshape(-1)


def _can_correct_bias(layer: WeightedOp, stats: ChannelStats, shapes: Shapes) -> bool:
    if not layer.can_fold_input_offset:
        return False
    if layer.is_padded:  # on a small map, most of the kernel reads the padding rather than the mean
        sides, kernel = shapes.get(layer.data.name, ())[2:], layer.weight_shape[2:]
        dilations = layer.node.attrs.get("dilations", [1] * len(kernel))
        if not sides or any(side < 2 * size * step for side, size, step in zip(sides, kernel, dilations, strict=True)):
            return False
    return bias_of(layer) is not None or (stats.mean**2).sum() > _WORTH_A_BIAS * stats.second_moment.sum()
