"""A model in memory: a GraphSurgeon graph whose weights stay on disk until they are read.

The subclasses here add what GraphSurgeon lacks: identity comparison, node metadata, the user's node names behind a
node, and constants that are never cached. Sorting and copying are our own, since GraphSurgeon's recurse once for each
node and lose those additions.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from calib_formats.inputs import InputSpec, Rows, model_inputs
from qdqtool.errors import InputError
from qdqtool.numerics.formats import HALVES, Array, DType


class Tensor(gs.Tensor):  # type: ignore[misc]
    """A `Value` or a `Weight`."""

    name: str
    inputs: list[Node]
    outputs: list[Node]
    is_output = False
    """Whether the model, or a branch or body in it, returns this tensor."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__
    __setattr__ = object.__setattr__  # GraphSurgeon's is slow, and is only for assigning to `inputs` or `outputs`

    @property
    def producer(self) -> Node | None:
        return self.inputs[0] if self.inputs else None

    @property
    def is_half(self) -> bool:
        """Whether it is of a 16-bit float type."""
        return self.dtype is not None and self.dtype in HALVES

    @property
    def consumers(self) -> list[Node]:
        return list(dict.fromkeys(self.outputs))

    @property
    def only_consumer(self) -> Node | None:
        return self.outputs[0] if len(self.outputs) == 1 and not self.is_output else None


class Value(Tensor, gs.Variable):  # type: ignore[misc]
    """A tensor computed at run time. An omitted optional input or output has the empty name."""

    dtype: DType | None

    def __init__(self, name: str, dtype: DType | None = None, declared: onnx.ValueInfoProto | None = None) -> None:
        gs.Variable.__init__(self, name, dtype)
        self.declared = declared

    def copy(self) -> Value:
        return Value(self.name, self.dtype, self.declared)


@lru_cache(maxsize=1024)
def _placeholder(shape: tuple[int, ...], dtype: DType) -> Array:
    """What GraphSurgeon reads a constant's shape and type from. It takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


class Weight(Tensor, gs.Constant):  # type: ignore[misc]
    """A constant. `values` is read or computed anew each time, so that a model never has to fit in memory."""

    def __init__(self, name: str, shape: Sequence[int], dtype: DType, read: Callable[[], Array]) -> None:
        gs.Constant.__init__(self, name, _placeholder(tuple(shape), dtype))
        self.read = read

    @property
    def values(self) -> Array:
        return self.read()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return int(self.size * self.dtype.itemsize)

    @cached_property
    def largest(self) -> float:
        """The largest magnitude; NaN if any value is."""
        values = self.values
        return float(np.maximum(-values.min(initial=0), values.max(initial=0)))

    def copy(self) -> Weight:
        return Weight(self.name, self.shape, self.dtype, self.read)


class Node(gs.Node):  # type: ignore[misc]
    op: str
    name: str
    domain: str
    attrs: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self,
        graph: Graph,
        op: str,
        name: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        attrs: dict[str, Any],
        domain: str = "",
    ) -> None:
        super().__init__(op, name, attrs, list(inputs), list(outputs), domain)
        self.graph = graph
        self.position = len(graph.nodes)
        self.origins: tuple[str, ...] = (name,)
        """The nodes of the user's model that this one stands for, its own first."""
        self.notes: onnx.NodeProto | None = None
        """Its doc string and metadata."""
        graph.nodes.append(self)

    def is_a(self, *ops: str) -> bool:
        """Whether this is one of these standard operators."""
        return not self.domain and self.op in ops

    def input(self, index: int) -> Tensor | None:
        """The input at `index`, or None if it is omitted."""
        return self.inputs[index] if index < len(self.inputs) and self.inputs[index].name else None

    def constant(self, index: int) -> Weight | None:
        tensor = self.input(index)
        return tensor if isinstance(tensor, Weight) else None

    @property
    def bodies(self) -> list[Graph]:
        return [value for value in self.attrs.values() if isinstance(value, Graph)] if self.attrs else []

    @property
    def enclosing(self) -> list[Node]:
        """The If, Loop and Scan nodes around this one, innermost first."""
        owner = self.graph.owner
        return [owner, *owner.enclosing] if owner else []

    def reads(self) -> Iterator[Tensor]:
        """Its inputs, and every tensor that its bodies use."""
        yield from self.inputs
        for body in self.bodies:
            yield from body.outputs
            for node in body.nodes:
                yield from node.reads()


class Graph(gs.Graph):  # type: ignore[misc]
    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, name: str, doc_string: str = "", owner: Node | None = None) -> None:
        super().__init__(name=name or "graph", doc_string=doc_string)
        self.owner = owner

    def add_output(self, tensor: Tensor) -> None:
        tensor.is_output = True
        self.outputs.append(tensor)

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies if node.attrs else ():
                yield from body.walk()


class Names:
    """Hands out names that are not taken yet."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._next_suffix: dict[str, int] = defaultdict(int)

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self._next_suffix[wanted] += 1
            name = f"{wanted}_{self._next_suffix[wanted]}"
        self.taken.add(name)
        return name


class Model:
    """An ONNX model. Node and tensor names are unique across its graphs. Call `cleanup` after a round of edits."""

    def __init__(self, graph: Graph, header: onnx.ModelProto, files: tuple[Path, ...] = ()) -> None:
        self.graph = graph
        self.header = header
        """The model without its graph's contents: opsets, metadata and doc strings."""
        self.files = files
        """The model file, then its external data."""
        self.rows: dict[str, Rows] = {}
        """How it treats the first axis of its inputs, once that was tried. All its copies share this."""
        self.node_names = Names(node.name for node in graph.walk())
        self.tensor_names = Names(self.tensors())

    @property
    def opset(self) -> int:
        return next(int(entry.version) for entry in self.header.opset_import if not entry.domain)

    @property
    def inputs(self) -> tuple[InputSpec, ...]:
        declared = [tensor.declared for tensor in self.graph.inputs]
        specs = model_inputs(onnx.ModelProto(graph=onnx.GraphProto(input=declared)))
        return tuple(replace(spec, rows=self.rows.get(spec.name, spec.rows)) for spec in specs)

    def set_rows(self, rows: Rows) -> None:
        self.rows.update((tensor.name, rows) for tensor in self.graph.inputs)

    def nodes(self) -> list[Node]:
        """All nodes in running order, those of each body after the node that owns it."""
        return list(self.graph.walk())

    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.graph.walk()}

    def tensors(self) -> dict[str, Tensor]:
        found = [*self.graph.inputs, *self.graph.outputs]
        for node in self.graph.walk():
            found += [*node.inputs, *node.outputs]
            for body in node.bodies:
                found += [*body.inputs, *body.outputs]
        return {tensor.name: tensor for tensor in found if tensor.name}

    def weights(self) -> list[Weight]:
        return [tensor for tensor in self.tensors().values() if isinstance(tensor, Weight)]

    def value(self, name: str, dtype: DType | None) -> Value:
        return Value(self.tensor_names.fresh(name), dtype)

    def constant(self, name: str, values: Array | np.generic) -> Weight:
        array = np.asarray(values)
        return Weight(self.tensor_names.fresh(name), array.shape, array.dtype, lambda: array)

    def derive(
        self,
        weight: Weight,
        suffix: str,
        change: Callable[[Array], Array],
        shape: Sequence[int] | None = None,
        dtype: DType | None = None,
    ) -> Weight:
        """A new constant, computed from `weight` whenever it is read. Other users of `weight` are not affected."""
        read, dtype = weight.read, weight.dtype if dtype is None else dtype
        name = self.tensor_names.fresh(f"{weight.name}_{suffix}")
        shape = weight.shape if shape is None else shape
        return Weight(name, shape, dtype, lambda: np.asarray(change(read())).astype(dtype, copy=False))

    def add(
        self,
        op: str,
        inputs: Sequence[Tensor],
        name: str,
        near: Node,
        *,
        dtype: DType | None = None,
        output: Tensor | None = None,
        **attrs: Any,
    ) -> Tensor:
        """Add a node that works for `near`, and return its output, by default of the first input's type."""
        if output is None:
            output = self.value(name, inputs[0].dtype if dtype is None else dtype)
        node = Node(near.graph, op, self.node_names.fresh(f"{name}/{op}"), inputs, [output], attrs)
        node.position, node.origins = near.position, near.origins
        return output

    def detach_output(self, node: Node, suffix: str, index: int = 0) -> tuple[Tensor, Tensor]:
        """Give `node` a new output, to put nodes after it. Returns that, and the old one, which needs a producer."""
        old = node.outputs[index]
        node.outputs[index] = new = self.value(f"{old.name}_{suffix}", old.dtype)
        return new, old

    def copy(self) -> Model:
        copies: dict[Tensor, Tensor] = {}

        def twins(tensors: Sequence[Tensor]) -> list[Tensor]:
            return [copies[t] if t in copies else copies.setdefault(t, t.copy()) for t in tensors]

        def copy_graph(graph: Graph, owner: Node | None) -> Graph:
            twin = Graph(graph.name, graph.doc_string, owner)
            twin.inputs = twins(graph.inputs)
            for node in graph.nodes:
                new = Node(twin, node.op, node.name, twins(node.inputs), twins(node.outputs), {}, node.domain)
                new.origins, new.notes = node.origins, node.notes
                new.attrs = {k: copy_graph(v, new) if isinstance(v, Graph) else v for k, v in node.attrs.items()}
            for tensor in twins(graph.outputs):
                twin.add_output(tensor)
            return twin

        header = onnx.ModelProto()
        header.CopyFrom(self.header)
        copy = Model(copy_graph(self.graph, None), header, self.files)
        copy.rows = self.rows
        return copy

    def cleanup(self) -> None:
        """Drop the nodes that no output needs, and sort the rest, changing their order as little as possible."""
        _drop_unused(self.graph)
        _sort(self.graph)


def replace_uses(old: Tensor, new: Tensor) -> None:
    for node in old.consumers:
        for index, tensor in enumerate(node.inputs):
            if tensor is old:
                node.inputs[index] = new


def disconnect(node: Node) -> None:
    """Take a node out of the data flow; `Model.cleanup` then drops it."""
    node.inputs.clear()
    node.outputs.clear()
    for body in node.bodies:
        for inner in body.nodes:
            disconnect(inner)


def _drop_unused(top: Graph) -> None:
    needed: set[Node] = set()
    pending = list(top.outputs)
    while pending:
        node = pending.pop().producer
        if node is not None and node not in needed:
            needed.add(node)
            pending += node.inputs
            pending += [tensor for body in node.bodies for tensor in body.outputs]
    for graph in [top, *(body for node in top.walk() for body in node.bodies)]:
        for node in graph.nodes:
            if node not in needed:
                disconnect(node)
        graph.nodes = [node for node in graph.nodes if node in needed]


def _sort(graph: Graph) -> None:
    index = {node: number for number, node in enumerate(graph.nodes)}
    followers: dict[Node, list[Node]] = defaultdict(list)
    waiting = {}
    for node in graph.nodes:
        before = {source for tensor in node.reads() if (source := tensor.producer) is not None and source in index}
        waiting[node] = len(before)
        for source in before:
            followers[source].append(node)
    ready = [(node.position, index[node]) for node in graph.nodes if not waiting[node]]
    heapq.heapify(ready)
    ordered = []
    while ready:
        ordered.append(node := graph.nodes[heapq.heappop(ready)[1]])
        for follower in followers[node]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, (follower.position, index[follower]))
    if len(ordered) < len(graph.nodes):
        stuck = next(node for node in graph.nodes if waiting[node])
        raise InputError(f'The graph has a cycle at or before node "{stuck.name}". Export the model again.')
    graph.nodes = ordered
    for position, node in enumerate(ordered):
        node.position = position
        for body in node.bodies:
            _sort(body)
