"""The one verdict on a quantized model: which outputs count, and how far they are from the user's own model."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from calib_formats.checks import storable
from calib_formats.inputs import Batch
from calib_formats.samples import count_samples
from qdqtool.decoding.generate import GeneratingRunner
from qdqtool.errors import InputError, VerificationError, candidate_errors
from qdqtool.evaluation.accumulator import Accumulator, MetricSpec, make_spec
from qdqtool.evaluation.accuracy import Accuracy
from qdqtool.evaluation.gates import Goal
from qdqtool.evaluation.outputs.caches import find_caches
from qdqtool.evaluation.outputs.parts import parse_part
from qdqtool.evaluation.outputs.roles import tensors_of
from qdqtool.evaluation.scores.table import GENERATION
from qdqtool.evaluation.verdict import Verdict
from qdqtool.graph.model import Model
from qdqtool.graph.opset import NEWEST_OPSET
from qdqtool.graph.patterns.decisions import selected_tensors
from qdqtool.graph.quantized.qdq import existing_quantizers
from qdqtool.graph.subgraph import extract_subgraph
from qdqtool.runtimes.onnxruntime import OrtOptions, OrtRunner
from qdqtool.runtimes.reference import reference_runner
from qdqtool.runtimes.runner import Runner
from qdqtool.settings import Scoring
from qdqtool.source import SourceModel
from qdqtool.storage.scratch import Scratch
from qdqtool.targets.table import TARGETS

_RUNNABLE_OPSET = 7


@dataclass(frozen=True, eq=False)
class Evaluator:
    """Compares candidates with the user's own model, which runs once. `batches` is read many times.

    Caches decide nothing, so neither model is asked for them, unless `scoring` names them.
    """

    source: SourceModel
    batches: Iterable[Batch]
    scoring: Scoring = field(default_factory=Scoring)
    parts: tuple["Evaluator", ...] = ()
    """Those that it was joined from, which have run the user's model already."""

    def joined(self, other: "Evaluator") -> "Evaluator":
        return replace(self, batches=[*self.batches, *other.batches], parts=(self, other))

    @cached_property
    def sample_count(self) -> int:
        return sum(count_samples(batch, self.source.original.inputs) for batch in self.batches)

    @cached_property
    def reference_outputs(self) -> "_StoredOutputs":
        if self.parts:
            return _StoredOutputs(outputs for part in self.parts for outputs in part.reference_outputs)
        # ONNX Runtime cannot load the very newest opsets, nor run every operator of the very oldest.
        is_runnable = _RUNNABLE_OPSET <= self.source.original.opset <= NEWEST_OPSET
        model = self.source.original if is_runnable else self.source.prepared
        with self._runner(model, optimize=not existing_quantizers(model)) as runner:
            return _StoredOutputs(runner.run(batch) for batch in self.batches)

    @cached_property
    def spec(self) -> MetricSpec | None:
        """Which outputs count, and by which metric. None if the data has no samples."""
        model, pairs = self._judged, zip(self.batches, self.reference_outputs, strict=True)
        filled = (pair for pair in pairs if count_samples(pair[0], model.inputs))
        return next((make_spec(model, self.scoring, *pair) for pair in filled), None)

    def check_goal(self, goal: Goal) -> None:
        """Refuse a search for a score that the model does not have."""
        if goal.min_score is not None and self.spec and self.spec.choice.metric is None:
            raise InputError(f"There is no score to hold to --min-score. {self.spec.choice.reason}")

    def measure(self, model: Model, target: str) -> Verdict:
        """The verdict on an emitted model, run as its target would. Only integer kernels show what they saturate."""
        accumulator = Accumulator(self._judged, self.scoring, self.spec)
        for batch, expected, actual in zip(self.batches, self.reference_outputs, self._run(model, target), strict=True):
            accumulator.add(batch, expected, actual)
        return accumulator.verdict()

    def evaluate(self, model: Model, target: str) -> Accuracy:
        """The verdict, and the fault of a model that does not run, or makes NaN, inf or another shape."""
        try:
            verdict = self.measure(model, target)
        except VerificationError as error:
            return Accuracy(None, str(error))
        if spoiled := [output for output in verdict.outputs if output.sqnr_db == -math.inf]:
            varying = {t.name for t in selected_tensors(self.source.prepared)}  # one detection more is no fault
            if faulty := next((output for output in spoiled if not output.finite or output.name not in varying), None):
                fault = f'On the samples tried, the output "{faulty.name}" {faulty.problem}, unlike the input model\'s.'
                remedy = "Leave the layers that feed it in float with --exclude, and in FP32 with --keep-fp32."
                return Accuracy(verdict, f"{fault} {remedy}", faulty.name)
        return Accuracy(verdict)

    def _run(self, model: Model, target: str) -> Iterator[dict[str, Any]]:
        with candidate_errors(), self._runner(model, optimize=TARGETS[target].has_integer_kernels) as runner:
            yield from map(runner.run, self.batches)

    @cached_property
    def _judged(self) -> Model:
        return self.source.head(self.source.original)

    @cached_property
    def _unread(self) -> frozenset[str]:
        if self.scoring.metric == GENERATION:
            return frozenset()
        return find_caches(self._judged) - {parse_part(text, self._judged)[0] for text in self.scoring.outputs}

    def _runner(self, model: Model, optimize: bool) -> Runner:
        model = self.source.head(model)
        if self._unread:
            model = extract_subgraph(model, (each for each in model.graph.outputs if each.name not in self._unread))
        has_halves = any(tensor.is_half for tensor in model.tensors().values())
        if optimize and not has_halves:
            runner: Runner = OrtRunner(model, OrtOptions(optimize=True, custom_op_libraries=self.source.libraries))
        else:
            runner = reference_runner(model, self.source.libraries)
        return GeneratingRunner(runner, self.source.original) if self.scoring.metric == GENERATION else runner


class _StoredOutputs:
    """Each batch's outputs, kept on disk."""

    def __init__(self, results: Iterable[dict[str, object]]) -> None:
        self._scratch = Scratch()
        self._places = [{name: self._put(value) for name, value in outputs.items()} for outputs in results]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        get = self._scratch.get
        for places in self._places:
            yield {name: get(at) if isinstance(at, int) else list(map(get, at)) for name, at in places.items()}

    def _put(self, value: object) -> int | list[int]:
        """The place of a tensor, or the places of a sequence."""
        places = [self._scratch.put(storable(array)) for array in tensors_of(value)]
        return places[0] if isinstance(value, np.ndarray) else places
