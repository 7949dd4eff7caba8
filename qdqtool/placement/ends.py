"""The two ends of a model: its embedding tables, and the layers that write its outputs."""

import math
from dataclasses import replace
from functools import cached_property

from qdqtool.graph.model import Model, Node, Weight
from qdqtool.graph.patterns.embeddings import linear_layers, table_of, tied_layer
from qdqtool.plan import Plan
from qdqtool.schemes.table import SCHEMES, is_four_bit
from qdqtool.settings import FLOAT, Assignment, NodeSettings

_SMALLEST_TABLE = 1 << 16
_WORTH_STORING = 0.02
"""A table with less than this share of the weights stays float."""
_SMALL_HEAD = 0.05
"""Closing layers with no more than this share of the layers' weights keep 8 bits."""


class Ends:
    def __init__(self, model: Model, format: str) -> None:
        self.model, self.format, self.scheme = model, format, SCHEMES[format]

    @cached_property
    def tables(self) -> dict[Node, Weight]:
        """The lookups worth quantizing. Rows as wide as no layer, such as those of a rotary table, are no embedding."""
        widths = {layer.in_channels for layer in linear_layers(self.model)} if self.scheme.tables else set()
        least = max(_SMALLEST_TABLE, _WORTH_STORING * sum(weight.size for weight in self.model.weights()))
        return {
            node: table
            for node in self.model.graph.walk()
            if (table := table_of(node)) is not None and table.size >= least and table.shape[1] in widths
            if math.isfinite(table.largest)
        }

    @cached_property
    def heads(self) -> Assignment:
        """The layers that keep 8-bit weights in a 4-bit format.

        A tied one then shares its table's codes. The noise of a closing one would reach the outputs undiluted.
        """
        if not is_four_bit(self.format) or self.scheme.tables is None:
            return {}
        tied = (tied_layer(self.model, table) for table in dict.fromkeys(self.tables.values()))
        nodes = [layer.node for layer in tied if layer is not None]
        nodes += self._small_head() if self.scheme.activations is None else []
        return {node.origins[0]: NodeSettings(self.scheme.tables, activations=FLOAT) for node in nodes}

    def with_tables(self, plan: Plan, assignment: Assignment) -> Plan:
        """The plan with the tables that no node needs in float."""
        choices = {node: assignment.get(node.origins[0]) for node in self.tables}
        held = {node.name: why for node, c in choices.items() if c and c.format == FLOAT and (why := c.reason)}
        free = {node for node, choice in choices.items() if choice is None or choice.format != FLOAT}
        stored = {
            table
            for table in set(self.tables.values())
            if plan.nodes and all(reader in free or reader.name in plan.nodes for reader in table.consumers)
        }
        names = (node.name for node, table in self.tables.items() if node in free and table in stored)
        return replace(plan.with_skipped(held), tables=tuple(names))

    def _small_head(self) -> list[Node]:
        """The layers after the last residual sum, if they are a small part of the model."""
        sizes = {layer.node: math.prod(layer.weight_shape) for layer in linear_layers(self.model)}
        seen, pending = set[Node](), list(self.model.graph.outputs)
        while pending:
            if (node := pending.pop().producer) is not None and node not in seen:
                seen.add(node)
                computed = [tensor for tensor in node.inputs if tensor.name and not isinstance(tensor, Weight)]
                pending += [] if node.is_a("Add") and len(computed) > 1 else computed
        closing = [node for node in sizes if node in seen]
        return closing if sum(map(sizes.__getitem__, closing)) <= _SMALL_HEAD * sum(sizes.values()) else []
