"""Which samples fit a model, which choose among the candidates, and which give the figure that is reported."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice

from calib_formats.dataset import Dataset
from calib_formats.inputs import Batch
from calib_formats.samples import batch_axis, join_samples, sample_keys, split_samples
from qdqtool.calibration.held_out import fitted_batches
from qdqtool.efforts import EFFORTS
from qdqtool.errors import InputError
from qdqtool.evaluation.evaluator import Evaluator
from qdqtool.notices import warn
from qdqtool.search.constants import MOST_SAMPLES, RUN_WORK, SAMPLES, SCORE_RUN_WORK, TEST_RUNS
from qdqtool.search.planner import Planner

_BATCH = 8
_OUTPUT_BYTES = 32 << 20
"""Of one batch. Judging holds several copies of them."""


@dataclass(frozen=True, eq=False)
class DataSplit:
    """Candidates are chosen on samples that calibration fitted to, and the winner is tested on those it held out."""

    planner: Planner
    data: Dataset | None = None
    is_calibration: bool = True
    """False if `data` came beside stored statistics. It then takes the place of the held-out samples."""
    validation: Dataset | None = None
    """It takes their place too, and they then choose."""
    chooses: bool = True
    """False for a saved plan, which is only tested."""

    @cached_property
    def selection(self) -> Evaluator | None:
        return self._evaluator(self._selected) if self.chooses else None

    @cached_property
    def wide_selection(self) -> Evaluator | None:
        """For a goal of score, many more samples if there are: its doubt costs more speed than any other."""
        planner, stats = self.planner, self.planner.stats
        count = min(planner.samples_within(SCORE_RUN_WORK), MOST_SAMPLES)
        if planner.settings.min_score is None or "gptq" in planner.empty.enabled or count < 2 * len(self._selected):
            return self.selection
        samples = self._choosers()
        if self.calibration is not None:
            samples = self._samples_of(fitted_batches(self.calibration, stats, planner.source.original.inputs))
        wide = list(islice(samples, count))
        return self._evaluator(wide) if len(wide) > len(self._selected) else self.selection

    @cached_property
    def test(self) -> Evaluator | None:
        """With a goal, all that there are; otherwise as many as the effort allows."""
        planner, other = self.planner, self.validation or (None if self.is_calibration else self.data)
        if other is not None and (self.validation or planner.settings.has_goal):
            return Evaluator(planner.source, other, planner.settings.scoring)
        count = MOST_SAMPLES if planner.settings.has_goal else self._effort_count(TEST_RUNS)
        return self._evaluator(list(islice(self._halves[1] if other is None else self._samples_of(other), count)))

    def pooled(self, selection: Evaluator | None) -> Evaluator | None:
        """The test samples, and the selection's with them, unless the user has named the data to test on."""
        if self.test is None or selection is None or self.validation or not (self.is_calibration or self.data is None):
            return self.test
        return self.test.joined(selection)

    @property
    def is_held_out(self) -> bool:
        """Whether the test samples fitted nothing. Plain ranges come from all the samples."""
        planner = self.planner
        is_searched = "range_search" in planner.empty.enabled and planner.settings.method is None
        is_own = self.chooses and (self.is_calibration or self.data is None)
        return self.validation is not None or (is_own and planner.stats.held_out and is_searched)

    @property
    def calibration(self) -> Dataset | None:
        return self.data if self.is_calibration else None

    def fitting(self) -> Iterator[Batch]:
        """The batches for a fit that reads the data again. Those that choose are left out, if enough others remain."""
        stats, inputs = self.planner.stats, self.planner.source.original.inputs
        if self.data is None:
            samples = self._halves[0]
            warn(f"GPTQ has only the {len(samples)} samples in the statistics. Add -d DATA for more.")
            yield from join_samples(samples, inputs, self._usual_size)
            return
        spares = self.chooses and self.planner.searches and 3 * len(self._selected) <= stats.fitted_count
        choosing = {key for sample in self._selected for key in sample_keys(sample, inputs)} if spares else set()
        for batch in fitted_batches(self.data, stats, inputs):
            kept = [each for each in split_samples(batch, inputs) if choosing.isdisjoint(sample_keys(each, inputs))]
            yield from join_samples(kept, inputs, len(kept))

    @cached_property
    def _selected(self) -> list[Batch]:
        return list(islice(self._choosers(), SAMPLES if self.planner.settings.has_goal else self._effort_count(1)))

    def _choosers(self) -> Iterator[Batch]:
        """The stored samples that may choose."""
        stats = self.planner.stats
        spare = stats.held_out_samples.values() if self.validation is not None and stats.fitted_samples else ()
        return chain(spare, self._halves[0])

    @cached_property
    def _halves(self) -> tuple[list[Batch], list[Batch]]:
        """The samples to choose on and to test on. Where the statistics hold one kind or none, they take turns."""
        stats = self.planner.stats
        if stats.fitted_samples and stats.held_out_samples:
            return list(stats.fitted_samples.values()), list(stats.held_out_samples.values())
        given = self._samples_of(self.data or self.validation or ())
        samples = list(stats.samples.values() or islice(given, 2 * SAMPLES))
        return samples[::2], samples[1::2] or samples

    def _effort_count(self, runs: int) -> int:
        """How many samples the work of so many runs is for."""
        effort = EFFORTS[self.planner.settings.effort]
        if effort.sample_ratio is not None:
            return max(effort.min_samples, min(self.planner.stats.sample_count // effort.sample_ratio, SAMPLES))
        return min(max(self._affordable(runs * RUN_WORK), effort.min_samples * min(runs, 2)), SAMPLES)

    def _affordable(self, work: float) -> int:
        """How many samples so many multiply-adds run, though never fewer than the effort's least."""
        least = EFFORTS[self.planner.settings.effort].min_samples
        return max(self.planner.samples_within(work), least)

    def _samples_of(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            yield from split_samples(batch, self.planner.source.original.inputs)

    def _evaluator(self, samples: list[Batch]) -> Evaluator | None:
        if not samples:
            return None
        planner = self.planner
        output_bytes = sum(planner.bytes_per_sample(tensor.name) for tensor in planner.model.graph.outputs)
        lean_size = min(self._usual_size, max(1, _OUTPUT_BYTES // max(output_bytes, 1)))
        for size in dict.fromkeys([lean_size, self._usual_size]):
            batches = list(join_samples(samples, planner.source.original.inputs, size))
            evaluator = Evaluator(planner.source, batches, planner.settings.scoring)
            try:
                _ = evaluator.reference_outputs
            except InputError as error:
                failure = error
            else:
                return evaluator
        if not planner.stats.batch_count:  # nothing has shown that the model runs at all
            raise failure
        warn(f"The result is untried, since the float model did not run on a few samples. {failure}")
        return None

    @property
    def _usual_size(self) -> int:
        """No larger than calibration's: an export may declare a free batch, and work only at the size traced."""
        stats, names = self.planner.stats, batch_axis(self.planner.source.original.inputs).names
        return min([_BATCH, *(stats.shapes[name].max[0] for name in names if name in stats.shapes)])
