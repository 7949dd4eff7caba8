"""Checks that a plan, which a person may have edited, fits the model."""

import numpy as np

from qdqtool.errors import InputError
from qdqtool.graph.model import Model, Node
from qdqtool.graph.operators.specs import WeightedOp, as_weighted_op
from qdqtool.graph.patterns.embeddings import table_of
from qdqtool.graph.patterns.magnitudes import is_float
from qdqtool.plan import OUTPUT, NodePlan, Plan, Quantizer
from qdqtool.schemes.table import SCHEMES, weight_layout
from qdqtool.targets.table import TARGETS


def check_plan(model: Model, plan: Plan) -> None:
    nodes = model.by_name()
    known = {*nodes, *(name for node in nodes.values() for name in node.origins)}
    for name in [*plan.nodes, *plan.fp32, *plan.floored]:
        if name not in known:
            raise InputError(f'The plan names the node "{name}", which the model does not have.')
    for name in plan.tables:
        if name not in nodes or table_of(nodes[name]) is None:
            raise InputError(
                f'The plan lists "{name}" among its tables, but that is no Gather of a float matrix\'s rows.'
            )
    for name, entry in plan.nodes.items():
        problem = _problem(nodes[name], entry, plan) if name in nodes else "it was folded into another node"
        if problem:
            raise InputError(f'The plan cannot be used for node "{name}": {problem}.')


def _problem(node: Node, entry: NodePlan, plan: Plan) -> str | None:
    layer, target = as_weighted_op(node), TARGETS[plan.target]
    if not entry.sites:
        return "it has no sites; remove its entry to leave it in float"
    for slot, site in entry.sites.items():
        tensor = node.outputs[0] if slot == OUTPUT else node.input(slot)
        if tensor is None or not is_float(tensor):
            return f"it has no float input {slot}"
        if (site.zero_point or site.element.is_unsigned) and not target.has_integer_kernels:
            return f"{target.title} takes neither UINT8 nor a zero point other than 0"
        if layer is not None and slot > 1:
            return "a bias is not quantized by a site"
        is_weight = layer is not None and slot == layer.weight_index
        reader = None if slot == OUTPUT else layer
        if problem := _weight_problem(layer, site) if layer and is_weight else _activation_problem(reader, site):
            return problem
    sizes = (layer.in_channels, layer.in_channels, layer.out_channels) if layer else (None, None, 0)
    for array, size in zip((entry.equalization, entry.shift, entry.bias_correction), sizes, strict=True):
        if array is not None and (array.dtype != np.float32 or size not in (None, array.size)):
            return "an equalization, shift or bias correction does not fit its channels"
    if layer and any(a is not None and a.ndim != -layer.channel_axis for a in (entry.equalization, entry.shift)):
        return "an equalization or shift lies along another axis"
    if entry.equalization is not None and not (entry.equalization > 0).all():
        return "its equalization is not positive"
    if entry.rotation and not (layer and layer.can_rotate(entry.rotation)):
        return f"its input cannot be rotated in blocks of {entry.rotation}"
    if entry.parts != 1 and (layer is None or not 1 < entry.parts <= min(layer.out_channels, 3)):
        return f"it cannot be split into {entry.parts} parts"
    return None


def _weight_problem(layer: WeightedOp, site: Quantizer) -> str | None:
    shape, block = layer.weight_shape, site.block_size
    axis = layer.input_axis if block else layer.output_axis
    if layer.weight is None or site.per_token or site.zero_point or SCHEMES[site.format].weights is None:
        return "its weight must be a float constant, quantized symmetrically"
    if bool(block) != bool(site.element.block_size) or (block and (len(shape) != 2 or shape[axis] % block)):
        return f"its weight of shape {shape} does not fit {site.format} with a block size of {block}"
    if SCHEMES[site.format].elsewhere and block != site.element.block_size:
        return f"{site.format} has blocks of {site.element.block_size}"
    if site.axis != axis and not (site.axis is None and site.scale is not None and not site.scale.ndim):
        return f"its weight must be quantized along axis {axis}"
    if site.limit is not None and not 0 < site.limit <= site.element.qmax:
        return f"its limit must lie between 1 and {site.element.qmax}"
    expected = weight_layout(site.format).scale_shape(layer, site)
    if site.scale is not None and site.axis is not None and site.scale.shape != expected:
        return f"its weight needs scales of shape {expected}, not {site.scale.shape}"
    if site.scale is not None and not (site.scale > 0).all():
        return "its weight's scales are not positive"
    return "its codes do not fit its weight" if site.codes is not None and site.codes.shape != shape else None


def _activation_problem(layer: WeightedOp | None, site: Quantizer) -> str | None:
    if SCHEMES[site.format].activations is None:
        return f"{site.format} is for weights only"
    if (block := site.element.block_size) and (site.per_token or layer is None or not layer.can_rotate(block)):
        return f"{site.format} needs a static scale, and a MatMul or Gemm whose K is a multiple of {block}"
    if site.per_token and (layer is None or layer.channel_axis != -1):
        return "per-token scales are for MatMul and Gemm"
    return "an activation has one scale" if site.scale is not None and site.scale.ndim else None
