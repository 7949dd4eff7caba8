"""Runs quantized layers alone, on activations that the float model made once. A trial then costs no whole model."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from calib_formats.inputs import Batch
from calib_formats.samples import join_samples, split_samples
from qdqtool.emission.emit import emit
from qdqtool.errors import InputError
from qdqtool.evaluation.evaluator import Evaluator
from qdqtool.graph.model import Node
from qdqtool.graph.operators.specs import as_weighted_op
from qdqtool.graph.parts import computed_inputs, isolate, output_of, show, tap
from qdqtool.numerics.formats import FLOAT32, Array
from qdqtool.plan import OUTPUT, Plan
from qdqtool.runtimes.reference import reference_runner
from qdqtool.runtimes.runner import Runner
from qdqtool.search.constants import BENCH_BATCHES, SLOW_BENCH_BATCHES
from qdqtool.search.planner import Planner
from qdqtool.search.sensitivity.proxy_outputs import ProxyOutputs
from qdqtool.storage.scratch import Scratch

_BATCH_BYTES = 96 << 20
"""Of the activations that one run returns. Larger batches are taken apart."""
_CACHE_BYTES = 512 << 20


TappedRun = Callable[[Batch, Mapping[str, Array]], dict[str, Any]]
"""Gives the float model's outputs for a batch, with errors added to the results of the nodes that they name."""


class LayerBench:
    """Keeps on disk what the nodes `names` read and write. It holds a session only while that is in use."""

    def __init__(self, planner: Planner, names: Collection[str], evaluator: Evaluator) -> None:
        self.proxies = ProxyOutputs(planner, evaluator)
        self.planner, self.nodes = (
            planner,
            {name: node for name, node in planner.model.by_name().items() if name in names},
        )
        model, shown = show(planner.source.head(planner.model), names)
        with planner.source.open_float(model) as runner:
            try:
                self._cache(runner, self._small(evaluator.batches, shown), shown)
            except InputError:  # an export may declare a free batch, and work only at the size traced
                self._cache(runner, evaluator.batches, shown)

    @contextmanager
    def tapped(self) -> Iterator[TappedRun]:
        tapped = tap(self.planner.source.head(self.planner.model), self.nodes, self.proxies.weights)
        nothing = np.zeros((), FLOAT32)

        def run(batch: Batch, errors: Mapping[str, Array]) -> dict[str, Any]:
            outputs = runner.run(batch | {feed: errors.get(name, nothing) for name, feed in tapped.errors.items()})
            return outputs | {name: outputs[output] for name, output in tapped.watched.items()}

        with self.planner.source.open_float(tapped.model) as runner:
            yield run

    def errors(self, plan: Plan, names: Collection[str]) -> Iterator[tuple[int, str, Array, Array]]:
        """For each batch and each of these nodes that ran: the batch's number, the node, its result and its error."""
        with ExitStack() as sessions:
            open_once = cache(lambda live: sessions.enter_context(self._open(plan, live)))
            for number, places in enumerate(self._places):
                live = tuple(node for node in map(self.nodes.__getitem__, names) if node.outputs[0].name in places)
                inputs = dict.fromkeys(tensor.name for node in live for tensor in computed_inputs(node))
                results = open_once(live).run({n: self._scratch.get(places[n]) for n in inputs}) if live else {}
                for node in live:
                    exact, error = self._scratch.get(places[node.outputs[0].name]), results.pop(output_of(node))
                    error -= exact
                    yield number, node.name, exact, np.nan_to_num(error, copy=False, posinf=0, neginf=0)

    def local_noise(self, plan: Plan, names: Collection[str]) -> dict[str, float]:
        """The noise that the plan adds to each node's own result, relative to that result."""
        noise = LocalNoise(self.nodes)
        for _, name, exact, error in self.errors(plan, names):
            noise.add(name, exact, error)
        return noise.means()

    def _open(self, plan: Plan, nodes: Sequence[Node]) -> Runner:
        entries = {node.name: plan.nodes[node.name] for node in nodes}
        bare = {
            n: replace(e, parts=1, sites={s: q for s, q in e.sites.items() if s != OUTPUT}) for n, e in entries.items()
        }
        part = Plan(plan.model, plan.passes, plan.format, plan.target, "fp32", nodes=bare)
        return reference_runner(emit(isolate(self.planner.model, nodes), part))

    def _small(self, batches: Iterable[Batch], shown: Iterable[str]) -> Iterator[Batch]:
        inputs, size = self.planner.source.original.inputs, sum(map(self.planner.bytes_per_sample, shown))
        for batch in batches:
            yield from join_samples(split_samples(batch, inputs), inputs, max(1, _BATCH_BYTES // max(size, 1)))

    def _cache(self, runner: Runner, batches: Iterable[Batch], shown: Mapping[str, str]) -> None:
        self.batches, self._scratch, self._places = list[Batch](), Scratch(), list[dict[str, int]]()
        count = SLOW_BENCH_BATCHES if self.planner.is_slow else BENCH_BATCHES
        for batch in islice(batches, count):
            self._places.append(self._put(runner.run(batch), shown))
            self.batches.append(batch)
            if self._scratch.size_bytes * (1 + 1 / len(self.batches)) > _CACHE_BYTES:
                break

    def _put(self, outputs: Mapping[str, Array], shown: Mapping[str, str]) -> dict[str, int]:
        return {name: self._scratch.put(outputs[output]) for name, output in shown.items() if outputs[output].size}


class LocalNoise:
    """Sums, batch by batch, the noise in each node's own result."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self._nodes, self._sums = nodes, dict[str, Array]()

    def add(self, name: str, exact: Array, error: Array) -> None:
        self._sums[name] = self._sums.get(name, 0) + _relative_noise(self._nodes[name], exact, error)

    def means(self) -> dict[str, float]:
        return {name: float(noise / rows) for name, (noise, rows) in self._sums.items()}


def _relative_noise(node: Node, exact: Array, error: Array) -> Array:
    """The sum over the rows of error energy over signal energy, and their number.

    A row counts as no smaller than the median one. So neither a huge first token nor an empty row hides the others.
    """
    layer = as_weighted_op(node)
    axis = layer.output_channel_axis if layer else -1
    rows = (np.moveaxis(values, max(axis, -values.ndim), -1) for values in np.atleast_1d(exact, error))
    signal, noise = (np.einsum("...c,...c", values, values, dtype=np.float64) for values in rows)
    floor = max(float(np.median(signal)), float(np.mean(signal)) / signal.size, 1e-30)
    return np.array([np.nansum(noise / np.maximum(signal, floor)), signal.size])
