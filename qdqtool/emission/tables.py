"""Writes an embedding table in INT8, with a scale for each row. A tied one reads the codes of its layer."""

from typing import Any

import numpy as np

from qdqtool.graph.files.to_onnx import type_number
from qdqtool.graph.model import Model, Node, Tensor, Weight
from qdqtool.graph.operators.specs import WeightedOp, along
from qdqtool.graph.patterns.embeddings import table_of, tied_layer
from qdqtool.graph.quantized.qdq import quantizer_of
from qdqtool.numerics.formats import FLOAT32, FORMATS, Array, DType
from qdqtool.numerics.linear import round_scale_up, round_to
from qdqtool.plan import Plan
from qdqtool.targets.table import TARGETS

_INT8 = FORMATS["int8"]
_SHARING_NOISE = 1e-3
"""A layer's codes, which were fitted for the layer, serve its table if their noise is under this share of it."""
_SAMPLED_ROWS = _CHUNK_ROWS = 256
_ALLOW_ZERO_OPSET = 14


class TableWriter:
    """Create it while the layers' weights are still float, and call `write` once they are stored."""

    def __init__(self, model: Model, plan: Plan, is_sketch: bool) -> None:
        self.model, self.plan, self.is_sketch, nodes = model, plan, is_sketch, model.by_name()
        self._tables = {nodes[name]: table for name in plan.tables if (table := table_of(nodes[name])) is not None}
        self._tied = {table: None if is_sketch else tied_layer(model, table) for table in self._tables.values()}
        self._stored: dict[object, list[Tensor]] = {}

    def write(self) -> None:
        for node, table in self._tables.items():
            layer = self._tied[table]
            if layer is not None and layer.node.graph is node.graph and (shared := self._shared(layer, table)):
                self._look_up(node, shared, layer.output_axis, self.plan.nodes[layer.node.name].equalization)
            else:
                self._look_up(node, self._own(table, node), 0, None)

    def _shared(self, layer: WeightedOp, table: Weight) -> list[Tensor] | None:
        """The layer's codes, scales and zero points, if they give the table back."""
        entry = self.plan.nodes.get(layer.node.name)
        stored = quantizer_of(layer.node.inputs[layer.weight_index]) if entry and entry.parts == 1 else None
        if (
            entry is None
            or stored is None
            or stored.dtype != _INT8.dtype
            or stored.scale is None
            or not stored.scale.ndim
        ):
            return None
        some = slice(None, None, max(1, table.shape[0] // _SAMPLED_ROWS))
        rows = np.moveaxis(stored.source.values, layer.output_axis, 0)[some] * along(stored.scale[some], -2)
        exact = table.values[some]
        error = rows / (1 if entry.equalization is None else entry.equalization.reshape(-1)) - exact
        return (
            list(stored.dequantize.inputs)
            if np.square(error).sum() <= _SHARING_NOISE * np.square(exact).sum()
            else None
        )

    def _own(self, table: Weight, node: Node) -> list[Tensor]:
        precision = self.plan.precision_of(node.origins[0])
        if (key := (table, node.graph, precision)) not in self._stored:
            codes, scale = _blank(table) if self.is_sketch else _encoded(table.values, precision)
            self._stored[key] = [
                self.model.constant(f"{table.name}_int8", codes),
                self.model.constant(f"{table.name}_scale", scale),
                self.model.constant(f"{table.name}_zero_point", np.zeros(len(scale), _INT8.dtype)),
            ]
        return self._stored[key]

    def _look_up(self, node: Node, stored: list[Tensor], axis: int, equalization: Array | None) -> None:
        """Let the Gather read `stored`, whose rows lie along `axis` and have taken the factors of `equalization`."""
        model, ids, width = self.model, node.inputs[1], node.inputs[0].shape[1]
        rows, output = model.detach_output(node, "rows")

        def add(op: str, *inputs: Tensor | Array, **attrs: Any) -> Tensor:
            tensors = [
                each if isinstance(each, Tensor) else model.constant(f"{output.name}_by", each) for each in inputs
            ]
            return model.add(op, tensors, f"{output.name}_{op.lower()}", node, **attrs)

        if axis:
            node.inputs[1], node.attrs["axis"] = add("Reshape", ids, np.array([-1])), axis
        # TensorRT takes INT8 constants only before a DQ. ONNX Runtime would run that on the whole table each time.
        if gathers_codes := TARGETS[self.plan.target].has_integer_kernels:
            node.inputs[0], rows.dtype = stored[0], _INT8.dtype
            rows = add("Cast", rows, dtype=FLOAT32, to=type_number(FLOAT32))
        else:
            node.inputs[0] = add("DequantizeLinear", *stored, dtype=FLOAT32, axis=axis)
        if axis:
            rows = add("Transpose", rows, perm=[1, 0])
            shape = add("Concat", add("Shape", ids, dtype=np.dtype(np.int64)), np.array([width]), axis=0)
            rows = add("Reshape", rows, shape, **({"allowzero": 1} if model.opset >= _ALLOW_ZERO_OPSET else {}))
        if gathers_codes:
            rows = add("Mul", rows, add("Unsqueeze", add("Gather", stored[1], ids), np.array([-1])))
        if equalization is not None:
            rows = add("Mul", rows, 1 / equalization.reshape(-1))
        assert rows.producer is not None
        rows.producer.outputs[0] = output


def _blank(table: Weight) -> tuple[Array, Array]:
    return np.broadcast_to(np.zeros((), _INT8.dtype), table.shape), np.ones(table.shape[0], FLOAT32)


def _encoded(table: Array, precision: DType) -> tuple[Array, Array]:
    """The codes, and each row's scale. A few rows at a time, so that the table is never copied."""
    codes, scales = np.empty(table.shape, _INT8.dtype), np.empty(len(table), FLOAT32)
    for start in range(0, len(table), _CHUNK_ROWS):
        part = slice(start, start + _CHUNK_ROWS)
        scales[part] = round_scale_up(np.abs(table[part]).max(axis=1) / np.float32(_INT8.qmax), precision)
        codes[part] = round_to(table[part] / scales[part, None], _INT8)
    return codes, scales
