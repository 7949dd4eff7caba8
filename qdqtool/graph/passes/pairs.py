"""Brings each DequantizeLinear next to its QuantizeLinear, where TensorRT and the later stages look for it."""

import numpy as np

from qdqtool.graph.model import Model, Node, Tensor
from qdqtool.graph.operators.traits import COMMUTES_WITH_Q
from qdqtool.graph.quantized.qdq import is_dequantize, is_quantize


def join_qdq_pairs(model: Model) -> None:
    """Drop the Casts between the two. What only moves the codes comes after the pair instead, and moves floats."""
    for dequantize in filter(is_dequantize, model.nodes()):
        steps, codes = _steps_before(dequantize)
        moves, scale = [step for step in steps if not step.is_a("Cast", "Identity")], dequantize.constant(1)
        if not steps or codes is None or (moves and (scale is None or scale.size > 1)):
            continue
        dequantize.inputs[0] = codes
        if moves:
            tensor, output = model.detach_output(dequantize, "unmoved")
            for step in moves:
                tensor = model.add(step.op, [tensor, *step.inputs[1:]], step.name, step, **step.attrs)
            last = tensor.inputs[0]
            last.outputs[0] = output


def _steps_before(dequantize: Node) -> tuple[list[Node], Tensor | None]:
    """The nodes that pass the codes on unchanged, and the output of the QuantizeLinear before them, if there is one."""
    steps: list[Node] = []
    tensor = dequantize.inputs[0]
    dtype = tensor.dtype
    while (node := tensor.producer) is not None and node.is_a(*COMMUTES_WITH_Q) and node.graph is dequantize.graph:
        holds_codes = dtype is not None and tensor.dtype is not None and np.can_cast(dtype, tensor.dtype)
        if not holds_codes or tensor is not node.outputs[0]:
            return [], None
        steps.insert(0, node)
        tensor = node.inputs[0]
    return steps, tensor if node is not None and is_quantize(node) and tensor.dtype == dtype else None
