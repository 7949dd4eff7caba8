"""Finds the float inputs that TensorRT would take for shape tensors, which it refuses."""

from collections.abc import Iterator

from qdqtool.graph.model import Model, Node, Tensor
from qdqtool.graph.operators.traits import LAYOUT_OPS, MOVING_OPS, POINTWISE_OPS, SIZE_SLOTS
from qdqtool.graph.patterns.magnitudes import is_float

_HOST_OPS = (
    *(*LAYOUT_OPS, *MOVING_OPS, *POINTWISE_OPS),
    *("Exp", "Ceil", "Floor", "Round", "Min", "Max", "ReduceSum", "ReduceMax", "ReduceMin"),
)
"""TensorRT works out a size on the host, back through these. What comes out of a Conv, it fetches from the device."""
_SIZE_SLOTS = SIZE_SLOTS | {"Resize": (2, 3), "Loop": ()}


def sized_by_float_inputs(model: Model) -> Iterator[tuple[str, Node]]:
    """The name of each float input of a fixed shape, with each node whose result it gives a size."""
    for tensor in filter(is_float, model.graph.inputs):
        declared = tensor.declared.type.tensor_type
        if declared.HasField("shape") and all(size.dim_value > 0 for size in declared.shape.dim):
            yield from ((tensor.name, node) for node in dict.fromkeys(_sized_by(tensor)))


def _sized_by(source: Tensor) -> Iterator[Node]:
    pending, seen = [source], {source}
    while pending:
        tensor = pending.pop()
        for reader in tensor.outputs:
            if reader.is_a(*_SIZE_SLOTS) and any(reader.input(slot) is tensor for slot in _SIZE_SLOTS[reader.op]):
                yield reader
            elif reader.is_a(*_HOST_OPS):
                pending += (fresh := [result for result in reader.outputs if result not in seen])
                seen.update(fresh)
