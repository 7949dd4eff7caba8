"""The GPU and the version of TensorRT that a finished model is judged for."""

from collections.abc import Iterable

from qdqtool.cost.gpus import gpu_like
from qdqtool.graph.metadata import recorded_target
from qdqtool.graph.model import Model, Node
from qdqtool.graph.quantized.coverage import operand_quantizer, type_name
from qdqtool.graph.quantized.qdq import existing_quantizers, quantizer_of
from qdqtool.notices import quoted, warn
from qdqtool.numerics.formats import FLOAT32
from qdqtool.reasons import Reason
from qdqtool.runtimes.engine import Device
from qdqtool.targets.table import TARGETS
from qdqtool.targets.tensorrt.engine.reasons import Refused
from qdqtool.targets.tensorrt.engine.refusals import Refusal, predict_refusals
from qdqtool.targets.tensorrt.limits import TURING
from qdqtool.targets.tensorrt.operators import first_version
from qdqtool.targets.tensorrt.platform import Platform, choose_platform
from qdqtool.targets.tensorrt.versions import Version, version_text

_AFTER_TURING = 80

_OF_OPERATORS = {
    each.code
    for each in (
        *(Refused.UNSUPPORTED_OPERATOR, Refused.NEWER_OPERATOR, Refused.OPERATOR_FORM, Refused.OPERATOR_TYPE),
        *(Refused.SEQUENCE, Refused.INNER_UINT8, Refused.FREE_RANK, Refused.FLOAT_SHAPE_INPUT),
    )
}


def platform_of(model: Model, gpu: str | None = None, tensorrt: str | None = None) -> Platform | None:
    """The one that is named, or else recorded in the model, or else assumed. None for a model made for a CPU."""
    recorded = recorded_target(model)
    if TARGETS[recorded.target].cost_model is None and gpu is None and tensorrt is None:
        return None
    return choose_platform(gpu or recorded.gpu, tensorrt or recorded.tensorrt, _nodes_by_format(model))


def on_device(platform: Platform, device: Device) -> Platform:
    """The platform with an assumed GPU replaced by the one that an engine was built for, or by one of its kind."""
    if not platform.is_assumed or device.sm is None or (gpu := gpu_like(device.sm, device.gpu)) is None:
        return platform
    return Platform(gpu, platform.version, is_assumed=not gpu.is_called(device.gpu))


def rtx_sm_for(platform: Platform, model: Model) -> int:
    """The SM that TensorRT RTX is to build for: the nearest at which it has what regular TensorRT has on that GPU."""
    lacks_kernels = platform.gpu.sm == TURING and any(map(_is_beyond_turing, model.graph.walk()))
    return _AFTER_TURING if lacks_kernels else platform.gpu.rtx_sm


def _is_beyond_turing(node: Node) -> bool:
    if node.is_a("Conv"):
        return all(map(operand_quantizer, node.inputs[:2]))
    return node.is_a("MatMul", "Gemm", "Einsum", "Attention") and node.outputs[0].dtype == FLOAT32


def refusals_on(platform: Platform, model: Model) -> tuple[Refusal, ...]:
    """What the model uses and the platform lacks: a format, an operator, or a weight scale for each channel."""
    causes = {platform.lacks(format): nodes for format, nodes in _nodes_by_format(model).items()}
    found = [(Refused.NOT_ON_PLATFORM(problem=problem), nodes) for problem, nodes in causes.items() if problem]
    if late := {node.name: since for node in model.graph.walk() if (since := _needs_newer_scales(node, platform))}:
        found.append((Refused.CHANNEL_SCALES(since=version_text(max(late.values()))), list(late)))
    newer: dict[Reason, list[str]] = {}
    for node in model.graph.walk():
        if (since := first_version(node, model.opset)) and not platform.has(since):
            newer.setdefault(Refused.NEWER_OPERATOR(op=node.op, since=version_text(since)), []).append(node.name)
    return tuple(Refusal(cause.text, tuple(nodes), cause_code=cause.code) for cause, nodes in (*found, *newer.items()))


def unrepaired(model: Model) -> tuple[Refusal, ...]:
    """The operators of a finished model that no repair has removed, and that its TensorRT will refuse."""
    platform = platform_of(model)
    refusals = (*refusals_on(platform, model), *predict_refusals(model)) if platform else ()
    return tuple(refusal for refusal in refusals if refusal.cause_code in _OF_OPERATORS)


def warn_of_refusals(refusals: Iterable[Refusal]) -> None:
    for refusal in refusals:
        warn(f"TensorRT will refuse {quoted(refusal.nodes)}. {refusal.cause}")


def _needs_newer_scales(node: Node, platform: Platform) -> Version | None:
    """The version that its weight's scales need, if the platform's is older."""
    weight = quantizer_of(node.inputs[1]) if node.is_a("MatMul", "Gemm") and quantizer_of(node.inputs[0]) else None
    since = platform.channel_scales_since(type_name(weight.dtype)) if weight and weight.axis is not None else None
    return None if platform.has(since) else since


def _nodes_by_format(model: Model) -> dict[str, list[str]]:
    typed = [(quantizer.dequantize, quantizer.dtype) for quantizer in existing_quantizers(model)]
    typed += [(node, node.outputs[0].dtype) for node in model.graph.walk() if node.is_a("Conv", "MatMul", "Gemm")]
    nodes: dict[str, list[str]] = {}
    for node, dtype in typed:
        nodes.setdefault(type_name(dtype), []).append(node.name)
    return nodes
