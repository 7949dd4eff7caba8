"""The one reader of Q/DQ nodes that a model has already, from whichever tool."""

from dataclasses import dataclass, replace

import numpy as np

from qdqtool.graph.files.from_onnx import element_type
from qdqtool.graph.model import Model, Node, Tensor, Weight
from qdqtool.graph.operators.traits import LAYOUT_OPS, RESHAPING_OPS
from qdqtool.numerics.formats import FLOAT4, FLOAT32, Array, DType

BLOCK_QUANTIZE = "TRT_FP4DynamicQuantize"
"""TensorRT's own operator. From a tensor and a global scale, it returns FP4 codes and an FP8 scale for each block."""


def is_quantize(node: Node) -> bool:
    is_linear = node.op.endswith("QuantizeLinear") and node.op != "DynamicQuantizeLinear"
    return (is_linear or node.op == BLOCK_QUANTIZE) and len(node.inputs) > 1


def is_dequantize(node: Node) -> bool:
    return node.op.endswith("DequantizeLinear") and len(node.inputs) > 1


@dataclass(frozen=True)
class ExistingQuantizer:
    """A DequantizeLinear, with the QuantizeLinear before it unless its data is stored quantized."""

    dequantize: Node
    quantize: Node | None
    between: tuple[Node, ...] = ()
    """The layout nodes from the DequantizeLinear to the tensor that was asked about."""

    @property
    def source(self) -> Tensor:
        """The float tensor that is quantized, or else the stored one."""
        return _constant_behind((self.quantize or self.dequantize).inputs[0])

    @property
    def is_weight(self) -> bool:
        return isinstance(self.source, Weight)

    @property
    def scale(self) -> Array | None:
        """The scale, or None if it is computed at run time."""
        return _values(self.dequantize.inputs[1])

    @property
    def zero_point(self) -> Array | None:
        """The zero point: zero where it is omitted, and None if it is computed at run time."""
        tensor = self.dequantize.input(2)
        return np.zeros((), self.dtype) if tensor is None else _values(tensor)

    @property
    def dtype(self) -> DType:
        if self.quantize is not None and self.quantize.op == BLOCK_QUANTIZE:
            return FLOAT4
        for tensor in (self.dequantize.input(2), self.dequantize.inputs[0]):
            if tensor is not None and tensor.dtype is not None:
                return np.dtype(tensor.dtype)
        declared = self.quantize.attrs.get("output_dtype", 0) if self.quantize else 0
        return element_type(declared) or np.dtype(np.uint8)

    @property
    def axis(self) -> int | None:
        """The axis that the scales run along, or None for one scale."""
        scale = self.scale
        return None if scale is not None and scale.size == 1 else int(self.dequantize.attrs.get("axis", 1))

    @property
    def is_reshaped(self) -> bool:
        """Whether the nodes `between` do more to its axes than reorder them."""
        return any(step.is_a(*RESHAPING_OPS) for step in self.between)

    @property
    def axis_at_use(self) -> int | None:
        """The `axis` of a weight that is not reshaped, after the Transposes `between`."""
        if (axis := self.axis) is None:
            return None
        rank = len(self.source.shape)
        axis %= max(rank, 1)
        for step in self.between:
            if step.is_a("Transpose"):
                axis = list(step.attrs.get("perm", reversed(range(rank)))).index(axis)
        return axis

    @property
    def block_size(self) -> int | None:
        return self.dequantize.attrs.get("block_size") or None

    @property
    def has_constant_numbers(self) -> bool:
        return self.scale is not None and self.zero_point is not None

    @property
    def ends(self) -> tuple[Array, Array] | None:
        """The lowest and the highest value that it passes, for each scale. None unless it is a constant integer one."""
        scale, zero_point = self.scale, self.zero_point
        if scale is None or zero_point is None or self.dtype.kind not in "iu":
            return None
        codes, step, zero = np.iinfo(self.dtype), scale.astype(np.float64), zero_point.astype(np.float64)
        return (codes.min - zero) * step, (codes.max - zero) * step

    @property
    def amax(self) -> Array | None:
        """The widest side of the range, for each scale. Without a zero point, INT8 counts as -127 to 127."""
        if (ends := self.ends) is None:
            return None
        is_symmetric = self.dtype.kind == "i" and self.zero_point == 0
        return np.where(is_symmetric, ends[1], np.maximum(-ends[0], ends[1]))

    @property
    def centre(self) -> Array | None:
        """The value of the code in the middle of its integer type, for each scale."""
        if self.ends is None or self.scale is None or self.zero_point is None:
            return None
        middle = 0 if self.dtype.kind == "i" else np.iinfo(self.dtype).max // 2 + 1
        return np.asarray((middle - self.zero_point.astype(np.float64)) * self.scale)


def existing_quantizers(model: Model) -> list[ExistingQuantizer]:
    """All of them. A DequantizeLinear that only makes the block scales of another is a part of that one."""
    nodes = [node for node in model.graph.walk() if is_dequantize(node)]
    inner = {behind_casts(node.inputs[1]).producer for node in nodes}
    return [_read(node) for node in nodes if node not in inner]


def behind_casts(tensor: Tensor) -> Tensor:
    while tensor.producer is not None and tensor.producer.is_a("Identity", "Cast"):
        tensor = tensor.producer.inputs[0]
    return tensor


def quantizer_of(tensor: Tensor) -> ExistingQuantizer | None:
    """The quantizer that `tensor` comes from, directly or through layout nodes."""
    between: list[Node] = []
    node = tensor.producer
    while node is not None and node.is_a(*LAYOUT_OPS):
        between.insert(0, node)
        node = node.inputs[0].producer
    return replace(_read(node), between=tuple(between)) if node is not None and is_dequantize(node) else None


def _read(dequantize: Node) -> ExistingQuantizer:
    producer = dequantize.inputs[0].producer
    return ExistingQuantizer(dequantize, producer if producer is not None and is_quantize(producer) else None)


def _constant_behind(tensor: Tensor) -> Tensor:
    """The constant behind any Identity nodes, by which exporters share one; otherwise `tensor` itself."""
    source = tensor
    while source.producer is not None and source.producer.is_a("Identity"):
        source = source.producer.inputs[0]
    return source if isinstance(source, Weight) else tensor


def _values(tensor: Tensor) -> Array | None:
    producer = tensor.producer
    if producer is not None and producer.is_a("Identity", "Cast") and tensor.dtype is not None:
        values = _values(producer.inputs[0])
        return None if values is None else values.astype(tensor.dtype)
    if producer is not None and is_dequantize(producer) and producer.input(2) is None:  # block scales in FP8
        codes, unit = map(_values, producer.inputs[:2])
        if codes is not None and unit is not None and unit.size == 1:
            return np.asarray(codes.astype(FLOAT32) * unit.astype(FLOAT32).reshape(())).astype(unit.dtype)
    return tensor.values if isinstance(tensor, Weight) else None
