"""What an imported Q/DQ model has decided already: which nodes are in 8 bits, and which in FP32."""

from dataclasses import replace

from qdqtool.graph.metadata import float_reasons
from qdqtool.graph.model import Model, Node
from qdqtool.graph.operators.specs import MATMUL_LIKE_OPS, as_weighted_op
from qdqtool.graph.operators.traits import SHAPE_OPS
from qdqtool.graph.patterns.attention import find_attention
from qdqtool.graph.quantized.importer import irregular_quantizers, is_int8_model
from qdqtool.graph.quantized.qdq import quantizer_of
from qdqtool.graph.quantized.unquantize import has_float_form
from qdqtool.numerics.formats import FLOAT32, PRECISIONS
from qdqtool.plan import Plan
from qdqtool.reasons import Reason, Why
from qdqtool.schemes.table import SCHEMES
from qdqtool.settings import FLOAT, Assignment, NodeSettings, Settings
from qdqtool.source import SourceModel
from qdqtool.targets.table import TARGETS


def needs_import(source: SourceModel, settings: Settings, saved: Plan | None, has_ranges: bool) -> bool:
    """Whether the model's own Q/DQ nodes are to be replaced: by another format, or by ones that the target takes.

    A user who `has_ranges` of another origin wants the float layers quantized, and the rest kept.
    """
    scheme = SCHEMES[settings.format]
    if not is_int8_model(source.original):
        return False
    if scheme.rewrites_int8:
        return True
    if saved is not None:
        return saved.source == "int8"
    if has_ranges or scheme.activations is None or TARGETS[settings.target].has_integer_kernels:
        return False
    model = source.prepared
    return any(map(has_float_form, irregular_quantizers(model))) and any(map(_is_8_bit_layer, model.graph.walk()))


def _is_8_bit_layer(node: Node) -> bool:
    found = [q for tensor in node.inputs[:2] if node.is_a(*MATMUL_LIKE_OPS) and (q := quantizer_of(tensor))]
    return bool(found) and all(q.dtype.kind in "iu" and has_float_form(q) for q in found)


def imported_assignment(source: SourceModel, settings: Settings, own: Assignment) -> Assignment:
    """Quantize the nodes that were quantized, each in the way that it was, unless the user's `own` choices differ."""
    model, kinds, recorded = source.prepared, activation_kinds(source), float_reasons(source.original)
    reasons = {node: recorded.get(node.name, Why.WAS_FLOAT()) for node in model.graph.walk() if node not in kinds}
    reasons |= {node: Why.ALREADY_QUANTIZED() for node in reasons if any(map(quantizer_of, node.inputs[:2]))}
    for block in find_attention(model):
        if (block.scores in kinds) != (block.context in kinds):
            reasons |= dict.fromkeys((block.scores, block.context), Why.ATTENTION_PARTIAL())
    assignment = {**own, **{node.origins[0]: NodeSettings(FLOAT, reason=why) for node, why in reasons.items()}}
    for node, kind in kinds.items():
        choice = own.get(node.origins[0], NodeSettings(settings.format))
        if (layer := as_weighted_op(node)) is not None and quantizer_of(layer.data) is not None:
            assignment[node.origins[0]] = NodeSettings(FLOAT, reason=Why.FOREIGN_INPUT())
        elif node not in reasons:
            activations = kind if settings.activations == "static" else settings.activations
            assignment[node.origins[0]] = replace(choice, method=None, activations=activations)
    return assignment


def activation_kinds(source: SourceModel) -> dict[Node, str]:
    """How each node that was in 8 bits took its activations, in the words of `Settings.activations`."""
    kinds = {}
    for node in source.prepared.graph.walk():
        old = [source.imported.operands.get((node.name, slot)) for slot in (0, 1)]
        has_range = [each is not None and each.amax is not None for each in old]
        if (layer := as_weighted_op(node)) is not None and old[layer.weight_index] is not None:
            data = old[layer.data_index]
            kinds[node] = FLOAT if data is None else "per-token" if data.amax is None else "static"
        elif all(has_range) if node.is_a(*MATMUL_LIKE_OPS) else any(has_range):
            kinds[node] = "static"
    return kinds


def half_precision_of(model: Model) -> str | None:
    """The 16-bit type that the model's layers compute in, if they do."""
    types = [node.outputs[0].dtype for node in model.graph.walk() if node.is_a(*MATMUL_LIKE_OPS)]
    halves = (name for name, dtype in PRECISIONS.items() if dtype != FLOAT32)
    return next((name for name in halves if any(t is not None and t == PRECISIONS[name] for t in types)), None)


def nodes_that_were_fp32(source: SourceModel) -> dict[str, Reason]:
    """Those that a 16-bit model kept in FP32, perhaps because of data that is not here."""
    wide = {node.name for node in source.original.graph.walk() if _computes_in_fp32(node)}
    return {node.origins[0]: Why.WAS_FP32() for node in source.prepared.graph.walk() if node.origins[0] in wide}


def _computes_in_fp32(node: Node) -> bool:
    types = {tensor.dtype for tensor in (*node.inputs, *node.outputs)} & set(PRECISIONS.values())
    return types == {FLOAT32} and not node.is_a(*SHAPE_OPS) and not node.bodies
