"""Runs quantized layers alone, on activations that the float model made once. A trial then costs no whole model."""

import math
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
from typing_extensions import Self

from calib_formats.inputs import Batch
from calib_formats.samples import join_samples, split_samples
from qdqtool.emission.emit import emit
from qdqtool.graph.model import Node
from qdqtool.graph.operators.specs import as_weighted_op
from qdqtool.graph.parts import computed_inputs, isolate, output_of, tap
from qdqtool.measuring.evaluator import Evaluator
from qdqtool.numerics.formats import FLOAT32, Array
from qdqtool.plan import OUTPUT, Plan
from qdqtool.runtimes.reference import reference_runner
from qdqtool.runtimes.runner import Runner
from qdqtool.tuning.space import Space
from qdqtool.tuning.witnesses import Witnesses

_BATCH_BYTES = 96 << 20
"""Of the activations that one run returns. Larger batches are taken apart."""
_CACHE_BYTES = 512 << 20
_MOST_BATCHES = 4


class LayerBench:
    """A context manager, which holds a session of the tapped float model and a temporary file of activations."""

    def __init__(self, space: Space, names: Collection[str], evaluator: Evaluator) -> None:
        self.witnesses = Witnesses(space, evaluator)
        self.space, self.nodes = space, {name: node for name, node in space.model.by_name().items() if name in names}
        self.tapped, self._resources = tap(space.source.head(space.model), names, self.witnesses.weights), ExitStack()
        self._runner = self._resources.enter_context(space.source.open_float(self.tapped.model))
        self._file = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self.batches: list[Batch] = []
        self._offsets: list[dict[str, int]] = []
        for batch in islice(self._small(evaluator.batches), _MOST_BATCHES):
            self._cache(batch)
            if self._file.tell() * (1 + 1 / len(self.batches)) > _CACHE_BYTES:
                break

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    def run(self, batch: Batch, errors: Mapping[str, Array]) -> dict[str, Any]:
        """The float model's outputs, with `errors` added to the results of those nodes."""
        nothing = np.zeros((), FLOAT32)
        outputs = self._runner.run(
            batch | {feed: errors.get(name, nothing) for name, feed in self.tapped.errors.items()}
        )
        return outputs | {name: outputs[output] for name, output in self.tapped.watched.items()}

    def errors(self, plan: Plan, names: Collection[str]) -> Iterator[dict[str, tuple[Array, Array]]]:
        """For each batch, the float result of each of these nodes that ran, and the error that the plan adds to it."""
        with ExitStack() as sessions:
            open_once = cache(lambda live: sessions.enter_context(self._open(plan, live)))
            for offsets in self._offsets:
                live = tuple(node for node in map(self.nodes.__getitem__, names) if node.outputs[0].name in offsets)
                feeds = {t.name: self._read(offsets[t.name]) for node in live for t in computed_inputs(node)}
                results, found = open_once(live).run(feeds) if live else {}, {}
                for node in live:
                    exact, rounded = self._read(offsets[node.outputs[0].name]), results.pop(output_of(node))
                    found[node.name] = (
                        exact,
                        np.nan_to_num(np.subtract(rounded, exact, out=rounded), copy=False, posinf=0, neginf=0),
                    )
                yield found

    def local_noise(self, plan: Plan, names: Collection[str]) -> dict[str, float]:
        """The noise that the plan adds to each node's own result, relative to that result."""
        noise = LocalNoise(self.nodes)
        for found in self.errors(plan, names):
            noise.add(found)
        return noise.means()

    def _open(self, plan: Plan, nodes: Sequence[Node]) -> Runner:
        entries = {node.name: plan.nodes[node.name] for node in nodes}
        bare = {
            n: replace(e, parts=1, sites={s: q for s, q in e.sites.items() if s != OUTPUT}) for n, e in entries.items()
        }
        part = Plan(plan.model, plan.passes, plan.format, plan.target, "fp32", nodes=bare)
        return reference_runner(emit(isolate(self.space.model, nodes), part))

    def _small(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        inputs = self.space.source.original.inputs
        size = 4 * sum(math.prod(self.space.shapes.get(name, (0,))) for name in self.tapped.shown)
        for batch in batches:
            samples = split_samples(batch, inputs)
            yield from join_samples(samples, inputs, max(1, len(samples) * _BATCH_BYTES // max(size, 1)))

    def _cache(self, batch: Batch) -> None:
        outputs, offsets = self.run(batch, {}), {}
        for name, output in self.tapped.shown.items():
            if outputs[output].size:
                offsets[name] = self._file.tell()
                np.save(self._file, outputs[output])
        self.batches.append(batch)
        self._offsets.append(offsets)

    def _read(self, offset: int) -> Array:
        self._file.seek(offset)
        values: Array = np.load(self._file)
        return values


class LocalNoise:
    """Sums, batch by batch, the noise in each node's own result."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self._nodes, self._sums = nodes, dict[str, Array]()

    def add(self, found: Mapping[str, tuple[Array, Array]]) -> None:
        for name, pair in found.items():
            self._sums[name] = self._sums.get(name, 0) + _relative_noise(self._nodes[name], *pair)

    def means(self) -> dict[str, float]:
        return {name: float(noise / rows) for name, (noise, rows) in self._sums.items()}


def _relative_noise(node: Node, exact: Array, error: Array) -> Array:
    """The sum over the rows of error energy over signal energy, and their number.

    A row counts as no smaller than the median one. So neither a huge first token nor an empty row hides the others.
    """
    layer = as_weighted_op(node)
    axis = max(layer.output_channel_axis if layer else -1, -exact.ndim)
    signal, noise = (np.square(values, dtype=np.float64).sum(axis=axis) for values in (exact, error))
    floor = max(float(np.median(signal)), float(np.mean(signal)) / signal.size, 1e-30)
    return np.array([np.nansum(noise / np.maximum(signal, floor)), signal.size])
