"""Runs a rewritten Q/DQ model beside the one that it came from, on random inputs where there is no data."""

import numpy as np

from calib_formats import DataError
from calib_formats.inputs import Batch
from calib_formats.synthetic import random_dataset
from qdqtool.errors import InputError, VerificationError
from qdqtool.evaluation.evaluator import Evaluator
from qdqtool.graph.model import Model
from qdqtool.graph.operators.traits import LAYOUT_OPS
from qdqtool.graph.quantized.qdq import existing_quantizers
from qdqtool.notices import warn
from qdqtool.plan import Plan
from qdqtool.source import SourceModel

_SOUND_DB = 15.0
"""Low, since the model that a rewrite is compared with has an error of its own."""
_COARSER_DB = 20.0
"""How much more noise than INT8 the new rounding can make, in FP8 or without a zero point."""
_DEVIATIONS = 4
"""Of random values, from the middle of an input's range to its ends."""


def check_rewrite(source: SourceModel, rewritten: Model, plan: Plan, given: Evaluator | None) -> Evaluator | None:
    """Raises `VerificationError` if it differs by more than rounding can explain. Returns what it was run on."""
    if (evaluator := given or _on_random_inputs(source)) is None:
        return None
    if (found := evaluator.measure(rewritten, plan.target).figure_db) >= _SOUND_DB:
        return evaluator
    finding = (
        f"On {'the data' if given else 'random inputs'}, the rewritten model has {found:.1f} dB against its source"
    )
    if found < evaluator.measure(source.prepared, plan.target).figure_db - _COARSER_DB:
        raise VerificationError(
            f"{finding}, which is far less than rounding explains. Nothing was written. "
            f"Quantize the float model instead{'' if given else ', or check on real data with -d'}."
        )
    if given is None:
        warn(f"{finding}. Real ones may fare better: check with -d.")
    return evaluator


def _on_random_inputs(source: SourceModel) -> Evaluator | None:
    try:
        batch = next(iter(random_dataset(source.original.inputs)))
        evaluator = Evaluator(source, [_within_ranges(batch, source.original)])
        _ = evaluator.reference_outputs
    except (DataError, InputError):
        warn("The rewritten model is untried, since the input model does not run on random inputs. Check it with -d.")
        return None
    return evaluator


def _within_ranges(batch: Batch, model: Model) -> Batch:
    """Standard normal inputs, moved into the ranges that the model quantizes them in."""
    moved = dict(batch)
    for pair in existing_quantizers(model):
        tensor = pair.source
        while tensor.producer is not None and tensor.producer.is_a(*LAYOUT_OPS):
            tensor = tensor.producer.inputs[0]
        if (ends := pair.ends) and (values := batch.get(tensor.name)) is not None and values.dtype.kind == "f":
            low, high = ends[0].max(), ends[1].min()
            shares = np.clip(0.5 + values / (2 * _DEVIATIONS), 0, 1)
            moved[tensor.name] = np.asarray(low + shares * (high - low), values.dtype)
    return moved
