"""A prepared model and a plan, in; the model to ship, out."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from qdqtool.emission.activations import ActivationWriter
from qdqtool.emission.io_types import set_io_types
from qdqtool.emission.layers import LayerWriter
from qdqtool.emission.record import describe, float_reasons_of
from qdqtool.emission.sharing import store_once
from qdqtool.emission.tables import TableWriter
from qdqtool.emission.transforms import fold_transforms
from qdqtool.errors import InputError
from qdqtool.graph.metadata import mark_deployment_shapes, mark_preprocessing, mark_random_data, mark_rotations, record
from qdqtool.graph.model import Model
from qdqtool.graph.operators.specs import as_weighted_op
from qdqtool.graph.opset import NEWEST_OPSET, OLDEST_OPSET, at_opset
from qdqtool.graph.patterns.masks import add_floor
from qdqtool.graph.prepare import ROTATIONS
from qdqtool.graph.quantized.provenance import encode_provenance
from qdqtool.graph.retype import to_half
from qdqtool.numerics.formats import BFLOAT16, FLOAT32, PRECISIONS, Format
from qdqtool.plan import Plan
from qdqtool.targets.table import TARGETS
from qdqtool.targets.tensorrt.platform import choose_platform
from qdqtool.targets.tensorrt.versions import DQ_OUTSIDE_BRANCH

_HALF_SCALES_OPSET = 19
_BF16_CONV_OPSET = 22
_converted: WeakKeyDictionary[Model, dict[int, Model]] = WeakKeyDictionary()


def emit(prepared: Model, plan: Plan, is_sketch: bool = False) -> Model:
    """A sketch has the same nodes, but zeros for its codes. It is for a cost model, and reads no large weight."""
    elements = [site.element for node in plan.nodes.values() for site in node.sites.values()]
    opset = lowest_opset(prepared, elements, plan.high_precision)
    check_opset(plan.opset, opset)
    model = _at_opset(prepared, plan.opset or max(opset, prepared.opset)).copy()
    tables = TableWriter(model, plan, is_sketch)
    folded = fold_transforms(model, plan)
    activations = ActivationWriter(model, plan, folded)
    layers = LayerWriter(prepared, activations, is_sketch)
    for node in model.nodes():
        if node.name in plan.nodes:
            if (layer := as_weighted_op(node)) is not None:
                layers.write(layer)
            else:
                activations.write(node)
    tables.write()
    if plan.shares_codes and not is_sketch:
        store_once(layers.dequantizers, leaves_branches=_fuses_across_branches(plan))
    if finish := TARGETS[plan.target].finish:
        finish(model, plan, activations.pair)
    model.cleanup()
    if PRECISIONS[plan.high_precision] != FLOAT32:
        floored = set(plan.floored)
        for node in model.nodes():
            if node.name in floored and node.origins[0] not in plan.fp32:
                add_floor(model, node)
        if floored:
            model.cleanup()
        to_half(model, lambda node: plan.precision_of(node.origins[0]))
        model.cleanup()
    set_io_types(model, plan.io_types)
    if legalize := TARGETS[plan.target].legalize:
        legalize(model, plan)
    provenance = describe(model, prepared, plan, folded, activations.roles, layers.parts, is_sketch)
    target = {"name": plan.target, "gpu": plan.gpu, "tensorrt": plan.tensorrt}
    record(
        model, plan.shapes, float_reasons_of(plan, provenance), target=target, **encode_provenance(model, provenance)
    )
    mark_deployment_shapes(model, plan.deployment_shapes)
    mark_preprocessing(model, plan.preprocessing)
    mark_rotations(model, [name for name in plan.passes if name in ROTATIONS])
    if plan.source == "random" and plan.nodes:
        mark_random_data(model)
    return model


def _fuses_across_branches(plan: Plan) -> bool:
    """Whether a layer in a branch fuses with a DequantizeLinear outside. In ONNX Runtime it does not."""
    is_new = choose_platform(plan.gpu, plan.tensorrt).has(DQ_OUTSIDE_BRANCH)
    return is_new and not TARGETS[plan.target].has_integer_kernels


def _at_opset(prepared: Model, opset: int) -> Model:
    """A search emits one model many times, and a prepared model never changes."""
    known = _converted.setdefault(prepared, {})
    if opset not in known:
        known[opset] = at_opset(prepared, opset)
    return known[opset]


def check_opset(asked: int | None, lowest: int) -> None:
    if asked is not None and asked < lowest:
        raise InputError(f"These settings need opset {lowest} or later, but the opset asked for is {asked}.")
    if asked is not None and asked > NEWEST_OPSET:
        raise InputError(f"The newest opset that qdqtool writes is {NEWEST_OPSET}, but {asked} was asked for.")


def lowest_opset(model: Model, elements: Iterable[Format], high_precision: str) -> int:
    """The lowest opset that has these types."""
    needs = [element.opset for element in elements]
    if PRECISIONS[high_precision] != FLOAT32:
        needs.append(_HALF_SCALES_OPSET)
    if PRECISIONS[high_precision] == BFLOAT16 and any(
        node.is_a("Conv", "ConvTranspose") for node in model.graph.walk()
    ):
        needs.append(_BF16_CONV_OPSET)
    return max(needs, default=OLDEST_OPSET)
