"""Where a model is to run: at which input shapes, and what that takes on the device."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from calib_formats.samples import batch_axis
from qdqtool.cost.measured import Measurement
from qdqtool.cost.model import CostModel
from qdqtool.cost.work import WorkCosts
from qdqtool.graph.model import Model
from qdqtool.search.constants import BATCH_FACTORS
from qdqtool.settings import Settings
from qdqtool.stats import ShapeRange
from qdqtool.targets.table import TARGETS
from qdqtool.targets.tensorrt.engine.profile import choose_profile, input_ranges
from qdqtool.targets.tensorrt.platform import Platform, choose_platform


@dataclass(frozen=True, eq=False)
class Deployment:
    model: Model
    settings: Settings
    calibrated: Mapping[str, ShapeRange]
    given: Mapping[str, ShapeRange]
    """The input shapes of `--shapes`."""
    measured: Sequence[Measurement]

    @cached_property
    def platform(self) -> Platform:
        return choose_platform(self.settings.gpu, self.settings.tensorrt, self.settings.formats)

    @cached_property
    def spans(self) -> Mapping[str, ShapeRange]:
        """The input shapes that the engine is for: those given, or else those of calibration."""
        if not self.given:
            return self.calibrated
        profile, _ = choose_profile(self.model, self.given, self.calibrated)
        return {**self.calibrated, **input_ranges(self.model, profile)}

    @property
    def has_free_batch(self) -> bool:
        axis = batch_axis(self.model.inputs)
        return bool(axis.names) and not axis.fixed and self.spans.keys() >= set(axis.names)

    @property
    def largest_inputs(self) -> dict[str, tuple[int, ...]]:
        return {name: span.max for name, span in self.spans.items()}

    def shapes_at(self, factor: int) -> dict[str, tuple[int, ...]]:
        """The usual input shapes, with a batch that is so many times larger."""
        names = batch_axis(self.model.inputs).names
        return {n: (s.opt[0] * factor, *s.opt[1:]) if n in names else s.opt for n, s in self.spans.items()}

    @cached_property
    def cost(self) -> CostModel:
        return self.cost_at(1)

    def cost_at(self, factor: int) -> CostModel:
        shapes = self.shapes_at(factor)
        if (cost_model := TARGETS[self.settings.target].cost_model) is not None:
            cost = cost_model(self.platform, shapes, self.largest_inputs, self.measured)
            if cost.latency(self.model) is not None:
                return cost
        return WorkCosts(shapes)

    def costs_at_larger_batches(self) -> Iterator[CostModel]:
        """`cost`, and then, if the model's batch is free, the cost models of ever larger batches."""
        yield self.cost
        if self.has_free_batch and not isinstance(self.cost, WorkCosts):
            yield from map(self.cost_at, BATCH_FACTORS)
