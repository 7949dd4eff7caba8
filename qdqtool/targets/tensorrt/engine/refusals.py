"""What TensorRT refuses, in the user's terms: predicted for `inspect`, and matched to TensorRT's words for `build`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field

import ml_dtypes
import numpy as np
from onnx import defs

from qdqtool.errors import VerificationError
from qdqtool.graph.files.supported import is_integer_op
from qdqtool.graph.metadata import RECORD_KEY
from qdqtool.graph.model import Model, Node, Weight
from qdqtool.graph.operators.traits import SHAPE_OPS
from qdqtool.graph.passes.fused import can_spell_out
from qdqtool.graph.passes.uint8 import is_uint8
from qdqtool.graph.quantized.coverage import operand_quantizer, type_name
from qdqtool.graph.quantized.qdq import ExistingQuantizer, existing_quantizers, is_dequantize
from qdqtool.graph.shapes import fixed_shapes, has_free_rank, infer_shapes
from qdqtool.notices import quoted, warn
from qdqtool.numerics.formats import FORMATS, bits_of
from qdqtool.reasons import Reason
from qdqtool.runtimes.engine import BuildError, Device
from qdqtool.targets.tensorrt.engine.causes import of_doubtful_conv
from qdqtool.targets.tensorrt.engine.reasons import Refused
from qdqtool.targets.tensorrt.engine.shape_inputs import sized_by_float_inputs
from qdqtool.targets.tensorrt.operators import NOT_IN_RTX, RTX_TAKES_ALL_TYPES, UNSUPPORTED, refused_form, takes

_GENERATIONS = {row.dtype: row.sm for row in FORMATS.values()}
"""The first SM for each type that TensorRT's Q/DQ takes."""

_NO_KERNEL = "Could not find any implementation"
_LAYER_NAMES = re.compile(r"\{ForeignNode\[.*?\]\}|(?<=implementation for node ).*")


@dataclass(frozen=True)
class Refusal:
    """Nodes that TensorRT does not accept, for one cause."""

    cause: str
    nodes: tuple[str, ...]
    rtx_only: bool = False
    """Regular TensorRT accepts this."""
    message: str | None = None
    """TensorRT's own words, after a build."""
    cause_code: str = field(kw_only=True)


@dataclass(frozen=True)
class _Fault:
    cause: Reason
    symptom: str = ""
    """Matches what TensorRT says when it names no node."""
    rtx_only: bool = False
    regular_only: bool = False
    is_certain: bool = True
    """False if only some versions or GPUs refuse it. It is then not predicted, and explains only its own symptom."""

    def at(self, nodes: Iterable[str], message: str | None = None) -> Refusal:
        return Refusal(self.cause.text, tuple(dict.fromkeys(nodes)), self.rtx_only, message, cause_code=self.cause.code)


_GENERAL_FAULTS = (
    _Fault(Refused.OUT_OF_MEMORY(), "(?i)out of memory|OutOfMemory|insufficient workspace"),
    _Fault(Refused.NO_KERNEL(), _NO_KERNEL),
    _Fault(Refused.NO_ATTENTION_KERNEL(), "not supported by a dedicated kernel"),
    _Fault(Refused.HALF_SCALES(), "Could not infer output types for operation: (de)?quantize"),
    # Whole words only: "Reshape_4" and "/head/Reshape" are the names of layers.
    _Fault(
        Refused.SHAPES(),
        r"(?i)(?<![\w/.])(profiles?|kOPT|kMIN|kMAX|reshap(e|ing)|broadcast(able)?)(?![\w/])"
        r"|dimensions? (do|does|must|mismatch)",
    ),
    _Fault(Refused.UNEXPLAINED()),
)


def predict_refusals(model: Model) -> tuple[Refusal, ...]:
    """What TensorRT will refuse on any GPU, by the rules below."""
    return tuple(fault.at(nodes) for fault, nodes in _faults(model, None).items() if fault.is_certain)


def explain(error: BuildError, model: Model, device: Device) -> tuple[Refusal, ...]:
    """The refusals behind a failed build. TensorRT names one node; each refusal lists all with the same fault.

    If it stopped at what only RTX lacks, those follow at which any TensorRT would stop later.
    """
    is_rtx = device.backend == "rtx"
    faults = {
        f: nodes for f, nodes in _faults(model, device.sm).items() if not (f.regular_only if is_rtx else f.rtx_only)
    }
    general = [_Fault(Refused.CRASHED())] if error.crashed else _GENERAL_FAULTS
    refusals: dict[Reason, Refusal] = {}
    for message, node in map(astuple, error.messages):
        fault = next((f for f, nodes in faults.items() if node in nodes and f.is_certain), None)
        fault = fault or next(f for f in (*faults, *general) if re.search(f.symptom, _LAYER_NAMES.sub("", message)))
        earlier = refusals.get(fault.cause, fault.at((), message))
        words = earlier.message if node or earlier.message == message else f"{earlier.message}\n{message}"
        refusals[fault.cause] = fault.at([*earlier.nodes, *filter(None, [node]), *faults.get(fault, ())], words)
    hides_others = all(refusal.rtx_only for refusal in refusals.values())
    later = (f.at(nodes) for f, nodes in faults.items() if hides_others and f.is_certain and not f.rtx_only)
    return (*refusals.values(), *later)


def describe(refusal: Refusal) -> str:
    lines = [f"At {quoted(refusal.nodes)}:"] if refusal.nodes else []
    lines.append(refusal.cause)
    if refusal.rtx_only:
        lines.append("Only TensorRT RTX refuses this.")
    if refusal.message is not None:
        lines.append(f"TensorRT says: {refusal.message}")
    return "\n".join(lines)


def warn_of_unsigned_types(model: Model) -> None:
    unsigned = [q for q in existing_quantizers(model) if q.dtype == np.uint8 and not _has_zero_point(q)]
    if unsigned:
        names = quoted([quantizer.dequantize.name for quantizer in unsigned])
        remedy = "Run qdqtool quantize on the float model."
        warn(
            f"TensorRT RTX reads UINT8 as INT8, so values above 127 come out wrong at {names}. "
            f"Early releases of regular TensorRT 10 refuse it. {remedy}"
        )


def warn_of_regular_refusals(model: Model) -> None:
    """Say what regular TensorRT will refuse in a model that TensorRT RTX has built."""
    for fault, nodes in _faults(model, None).items():
        if fault.regular_only and fault.is_certain:
            warn(f"At {quoted(nodes)}: {fault.cause.text}")


def check_narrowed(model: Model, names: Sequence[str]) -> None:
    """Refuse an engine that runs these FP32 layers in 16 bits, if they are known to need FP32. Otherwise, warn."""
    if not names:
        return
    nodes, cause = model.by_name(), Refused.NARROWED()
    weights = [weight for name in names for slot in (0, 1) if (weight := nodes[name].constant(slot)) is not None]
    is_deliberate = any(entry.key == RECORD_KEY for entry in model.header.metadata_props)
    if is_deliberate or any(weight.largest > float(np.finfo(np.float16).max) for weight in weights):
        details = {"refusals": (_Fault(cause).at(names),), "passed": False}
        raise VerificationError(f"At {quoted(names)}: {cause.text} No engine was written.", details)
    warn(f"At {quoted(names)}: {cause.text}")


def _faults(model: Model, sm: int | None) -> dict[_Fault, list[str]]:
    found: dict[_Fault, list[str]] = {}
    for quantizer in existing_quantizers(model):
        for fault in _quantizer_faults(quantizer, sm):
            found.setdefault(fault, []).extend(node.name for node in (quantizer.quantize, quantizer.dequantize) if node)
    for node in model.graph.walk():
        if operator_fault := _operator(node) or _inner_uint8(node) or _mixed_operands(node) or _doubtful_conv(node):
            found.setdefault(operator_fault, []).append(node.name)
    for node in _with_free_rank(model):
        found.setdefault(_Fault(Refused.FREE_RANK(op=node.op), "(?i)squeeze|IIfConditional"), []).append(node.name)
    for name, node in sized_by_float_inputs(model):
        fault = _Fault(Refused.FLOAT_SHAPE_INPUT(name=name, op=node.op), "is a shape tensor|isInFlight")
        found.setdefault(fault, []).append(node.name)
    return found


def _quantizer_faults(quantizer: ExistingQuantizer, sm: int | None) -> Iterator[_Fault]:
    dtype, scale, name = quantizer.dtype, quantizer.scale, type_name(quantizer.dtype).upper()
    if dtype == np.int32:
        yield _Fault(Refused.QUANTIZED_BIAS(), "Int32")
    elif dtype not in _GENERATIONS:
        yield _Fault(Refused.UNSUPPORTED_TYPE(format=name), "must have type")
    elif sm is not None and _GENERATIONS[dtype] > max(sm, min(_GENERATIONS.values())):  # another format would run
        yield _Fault(Refused.OLD_GPU(format=name, needed=_GENERATIONS[dtype], sm=sm), f"(?i){name}")
    if _has_zero_point(quantizer):
        yield _Fault(Refused.ZERO_POINT(), "zero point")
    elif dtype == np.uint8:
        yield _Fault(Refused.UNSIGNED(), "(?i)uint8", regular_only=True, is_certain=False)
    is_int4 = dtype == ml_dtypes.int4
    if scale is not None and not (scale.astype(np.float32) > 0).all():  # ONNX Runtime writes such scales for INT4
        yield _Fault(Refused.BAD_BLOCK_SCALE() if is_int4 else Refused.BAD_SCALE(), "[Ss]cale", regular_only=is_int4)
    if is_int4 and quantizer.is_weight and any(size % 2 for size in quantizer.source.shape[-1:]):
        yield _Fault(Refused.ODD_INT4(), r"(?i)\b(odd|even)\b", regular_only=True, is_certain=False)


def _doubtful_conv(node: Node) -> _Fault | None:
    doubt = of_doubtful_conv(node)
    return _Fault(doubt, _NO_KERNEL, regular_only=True, is_certain=False) if doubt else None


def _has_zero_point(quantizer: ExistingQuantizer) -> bool:
    return quantizer.zero_point is not None and bool(quantizer.zero_point.astype(np.float32).any())


def _operator(node: Node) -> _Fault | None:
    if node.op in NOT_IN_RTX:
        return _Fault(Refused.NOT_IN_RTX(op=node.op), f"(?i){node.op}|has no runners", rtx_only=True)
    if is_integer_op(node):
        return _Fault(Refused.INTEGER_OPERATOR(), node.op)
    if can_spell_out(node):
        return _Fault(Refused.ORT_OPERATOR(op=node.op), "Plugin not found")
    if not defs.has(node.op) and not node.op.startswith("TRT_"):
        return _Fault(Refused.NEEDS_PLUGIN(op=node.op), "Plugin not found")
    if UNSUPPORTED.fullmatch(node.op):
        cause = Refused.SEQUENCE() if "Sequence" in node.op else Refused.UNSUPPORTED_OPERATOR(op=node.op)
        return _Fault(cause, node.op)
    if form := refused_form(node):
        return _Fault(Refused.OPERATOR_FORM(op=node.op, form=form), f"{node.op} |setMask")
    if (dtype := node.outputs[0].dtype) is not None and not takes(node, dtype):
        cause = Refused.OPERATOR_TYPE(op=node.op, format=type_name(dtype).upper())
        return _Fault(cause, node.op, regular_only=node.op in RTX_TAKES_ALL_TYPES)
    return None


def _inner_uint8(node: Node) -> _Fault | None:
    """Codes between a Q and a DQ have faults of their own, and TensorRT widens a constant by itself."""
    if node.is_a("Cast"):
        is_refused = is_uint8(result := node.outputs[0]) and not all(map(is_dequantize, result.outputs))
    else:
        inputs = [t for t in node.inputs if is_uint8(t) and t.producer is None and not isinstance(t, Weight)]
        is_refused = bool(inputs) and not (node.domain or is_dequantize(node) or node.is_a("Identity", *SHAPE_OPS))
    return _Fault(Refused.INNER_UINT8(), "(?i)uint8") if is_refused else None


def _with_free_rank(model: Model) -> list[Node]:
    nodes = [node for node in model.graph.walk() if node.is_a("If") or has_free_rank(node, {})]
    if not nodes:
        return []
    fixed, ranks = fixed_shapes(model), {name: len(shape) for name, shape in infer_shapes(model).items()}

    def is_refused(node: Node) -> bool:
        if node.is_a("If"):
            return all(t.name in ranks for body in node.bodies for t in body.outputs) and has_free_rank(node, ranks)
        return None in fixed.get(node.inputs[0].name, ())

    return list(filter(is_refused, nodes))


def _mixed_operands(node: Node) -> _Fault | None:
    if not node.is_a("Conv", "MatMul", "Gemm"):
        return None
    types = {quantizer.dtype for quantizer in map(operand_quantizer, node.inputs[:2]) if quantizer}
    if len({row.is_integer for row in FORMATS.values() if row.dtype in types and bits_of(row.dtype) == 8}) > 1:
        return _Fault(Refused.MIXED_OPERANDS(), r"type\(\)|same type")
    return None
