"""Makes a finished model right in a default ONNX Runtime session, which is where users open it first."""

import math
from dataclasses import replace

import numpy as np

from qdqtool.errors import InputError, VerificationError
from qdqtool.evaluation.accumulator import Accumulator
from qdqtool.evaluation.evaluator import Evaluator
from qdqtool.graph.metadata import RECORD_KEY, read, recorded_target
from qdqtool.graph.model import Model
from qdqtool.graph.quantized.barriers import with_barriers
from qdqtool.graph.quantized.simulate import has_fp4
from qdqtool.numerics.formats import BFLOAT16, FLOAT16
from qdqtool.plan import Plan
from qdqtool.runtimes.onnxruntime import OrtOptions, OrtRunner
from qdqtool.targets.table import TARGETS

_SOUND_DB = 30.0
"""A result this close to the input model's needs no second run to be judged by."""
_CLEAR_LOSS_DB = 6.0
_FEW_VALUES = 32
"""With so few, two right runs that round differently can lie far apart."""


def deliverable(
    model: Model, plan: Plan, evaluator: Evaluator | None, known_db: float = math.inf
) -> tuple[Model, Plan]:
    """The plan's emitted model as it is to be written, and the plan that gives just that file again.

    With an `evaluator`, its first batch runs in a default session. Raises `VerificationError` if the optimizer breaks
    the model whatever barriers it has. `known_db` is the `typical_db` that it was found to have, run as written.
    """
    target = TARGETS[plan.target]
    if evaluator is not None and (check := target.check):
        check(model, evaluator.source.libraries)
    if target.has_integer_kernels:  # it is placed for the optimizer, and was measured with it
        return model, plan
    if evaluator is None or evaluator.spec is None or _lacks_kernels(model):
        return with_barriers(model, plan.barriers_everywhere), plan
    for everywhere in dict.fromkeys((plan.barriers_everywhere, True)):
        guarded = with_barriers(model, everywhere)
        if (fault := _optimizer_fault(guarded, evaluator, known_db)) is None:
            return guarded, replace(plan, barriers_everywhere=everywhere)
    raise VerificationError(
        "Nothing was written, since the result would be wrong in a default ONNX Runtime session. Try "
        f"--high-precision fp32, another --opset, or: pip install -U onnxruntime\nWith its optimizer on, {fault}"
    )


def as_delivered(loaded: Model) -> Model:
    """A loaded model with its barriers back, if qdqtool made it. Another tool's may count on the optimizer."""
    is_ours = read(loaded, RECORD_KEY, lambda sections: "target" in sections)
    needs_barriers = is_ours and not TARGETS[recorded_target(loaded).target].has_integer_kernels
    return with_barriers(loaded) if needs_barriers else loaded


def _lacks_kernels(model: Model) -> bool:
    """Whether it has types that ONNX Runtime cannot compute in on a CPU."""
    return has_fp4(model) or any(t.dtype is not None and t.dtype == BFLOAT16 for t in model.tensors().values())


def _optimizer_fault(model: Model, evaluator: Evaluator, known_db: float) -> str | None:
    """What goes wrong with the optimizer on, and does not with it off."""
    try:
        optimized = _typical_db(model, evaluator, optimize=True)
        fault = f"its SQNR falls to {optimized:.1f} dB."
    except InputError as error:
        optimized, fault = -math.inf, f"it does not run: {error.__cause__ or error}"
    if optimized >= min(_SOUND_DB, known_db - _CLEAR_LOSS_DB / 2):
        return None
    try:
        as_written = _typical_db(model, evaluator, optimize=False)
    except InputError:  # there is no kernel for one of its operators in FP16
        return None
    values = sum(np.size(output) for output in next(iter(evaluator.reference_outputs)).values())
    chance_db = 10 * math.log10(1 + _FEW_VALUES / max(values, 1))
    return fault if optimized < as_written - _CLEAR_LOSS_DB - chance_db else None


def _typical_db(model: Model, evaluator: Evaluator, optimize: bool) -> float:
    """Of the first batch's median sample. A fault spoils them all, while rounding alone can tip a few either way."""
    source, batch = evaluator.source, next(iter(evaluator.batches))
    halves = {spec.name: batch[spec.name].astype(FLOAT16) for spec in model.inputs if spec.dtype == FLOAT16}
    with OrtRunner(source.head(model), OrtOptions(optimize, custom_op_libraries=source.libraries)) as runner:
        outputs = runner.run(batch | halves)
    accumulator = Accumulator(source.head(source.original), evaluator.scoring, evaluator.spec)
    accumulator.add(batch, next(iter(evaluator.reference_outputs)), outputs)
    return accumulator.verdict().typical_db
