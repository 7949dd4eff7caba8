"""Reads an INT8 Q/DQ model as a float model, and the range that each node's operands had."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from qdqtool.graph.model import Model, Tensor, Weight
from qdqtool.graph.operators.fused import ORT_DOMAIN
from qdqtool.graph.operators.traits import MOVING_OPS
from qdqtool.graph.passes.constants import fold_constants
from qdqtool.graph.passes.no_ops import remove_no_ops
from qdqtool.graph.patterns.magnitudes import is_float
from qdqtool.graph.quantized.provenance import Role, read_provenance
from qdqtool.graph.quantized.qdq import ExistingQuantizer, existing_quantizers, quantizer_of
from qdqtool.graph.quantized.unquantize import Unquantizer, has_float_form
from qdqtool.graph.quantized.unshift import remove_shifts
from qdqtool.numerics.formats import FLOAT32
from qdqtool.stats import ImportedRange, have_one_grid

_ON_THE_GRID = (*MOVING_OPS, "MaxPool", "GlobalMaxPool", "Resize", "Relu")
"""Tools put one Q/DQ before these, and count on the data staying in 8 bits through them."""


@dataclass(frozen=True)
class ImportedQdq:
    model: Model
    operands: Mapping[tuple[str, int], ImportedRange]
    """Those that were in 8 bits, by the node's name and the input's index."""
    ranges: Mapping[str, tuple[float, float]]
    """Of the activations that were quantized, by their names in `model`."""


def is_int8_model(model: Model) -> bool:
    return any(map(_is_int8, existing_quantizers(model)))


def irregular_quantizers(model: Model) -> list[ExistingQuantizer]:
    """The integer ones that only ONNX Runtime takes: all but symmetric INT8, with one scale for an activation."""
    return [
        q
        for q in existing_quantizers(model)
        if q.dtype.kind in "iu" and q.has_constant_numbers
        if q.dtype != np.int8
        or np.asarray(q.zero_point).any()
        or q.dequantize.domain == ORT_DOMAIN
        or not (q.is_weight or q.axis is None)
    ]


def import_qdq(prepared: Model) -> ImportedQdq:
    """Take the 8-bit integer Q/DQ nodes off a prepared model, in place. INT4 and FP8 quantizers stay as they are."""
    removed = [q for q in existing_quantizers(prepared) if q.dtype.kind in "iu" and has_float_form(q)]
    held = _held_activations(prepared, removed)
    operands = {
        (node.name, slot): old
        for node in prepared.graph.walk()
        for slot, tensor in enumerate(node.inputs[:2])
        if (old := held.get(tensor) or _weight_range(tensor)) is not None
    }
    clamped = {q.inputs[0].name for q, entry in read_provenance(prepared, Role.QDQ).items() if entry.removed_clamp}
    unquantizer = Unquantizer(prepared)
    for existing in removed:
        unquantizer.remove(existing)
    # Not every pass: folding a normalization into a weight would change that weight's range.
    for run in (remove_no_ops, fold_constants):
        prepared.cleanup()
        run(prepared)
    prepared.cleanup()
    for site, offset in remove_shifts(prepared, clamped).items():
        if (old := operands.get(site)) is not None and old.amax is not None:
            operands[site] = ImportedRange(np.asarray(old.amax + np.abs(offset).max(), FLOAT32))
    return ImportedQdq(prepared, operands, _ranges_by_tensor(prepared, operands))


def _is_int8(existing: ExistingQuantizer) -> bool:
    return existing.dtype in (np.int8, np.uint8)


def _held_activations(model: Model, quantizers: list[ExistingQuantizer]) -> dict[Tensor, ImportedRange]:
    """The computed tensors whose values come from an 8-bit Q/DQ pair. A range for each channel becomes one."""
    held = {q.dequantize.outputs[0]: _activation_range(q) for q in quantizers if _is_int8(q) and not q.is_weight}
    for node in model.graph.walk():
        sources = [held.get(t) for t in node.inputs if is_float(t) and not isinstance(t, Weight)]
        known = [old for old in sources if old is not None and old.amax is not None]
        if node.is_a(*_ON_THE_GRID) and known and len(known) == len(sources):
            widest = ImportedRange(np.asarray(np.max([old.amax for old in known if old.amax is not None])))
            held.update(dict.fromkeys(filter(is_float, node.outputs), known[0] if have_one_grid(known) else widest))
    return held


def _activation_range(existing: ExistingQuantizer) -> ImportedRange:
    amax, step, centre = existing.amax, existing.scale, existing.centre
    if amax is None or step is None or centre is None:
        return ImportedRange(None)
    widest = np.asarray(amax.max(), FLOAT32)
    if existing.axis is not None:
        return ImportedRange(widest)
    return ImportedRange(widest, step=step.astype(FLOAT32).reshape(()), centre=float(centre.max()))


def _weight_range(tensor: Tensor) -> ImportedRange | None:
    existing = quantizer_of(tensor)
    if existing is None or not (existing.is_weight and _is_int8(existing) and has_float_form(existing)):
        return None
    if (amax := existing.amax) is None or existing.block_size:
        return ImportedRange(None)
    scale = None if existing.scale is None or np.asarray(existing.centre).any() else existing.scale.astype(FLOAT32)
    if existing.axis is None:
        return ImportedRange(np.asarray(amax, FLOAT32).reshape(()), step=None if scale is None else scale.reshape(()))
    if existing.is_reshaped:
        return ImportedRange(None)
    return ImportedRange(amax.astype(FLOAT32), existing.axis_at_use, scale)


def _ranges_by_tensor(
    model: Model, operands: Mapping[tuple[str, int], ImportedRange]
) -> dict[str, tuple[float, float]]:
    amaxes: dict[str, float] = {}
    for node in model.graph.walk():
        for slot, tensor in enumerate(node.inputs):
            old = operands.get((node.name, slot))
            if old is not None and old.amax is not None and not isinstance(tensor, Weight):
                amaxes[tensor.name] = max(amaxes.get(tensor.name, 0), float(old.amax.max()))
    return {name: (-amax, amax) for name, amax in amaxes.items()}
