"""Places and fits the plans of one model: one for each assignment of formats to its nodes."""

import hashlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from calib_formats.samples import batch_axis
from qdqtool.cost.measured import Measurement
from qdqtool.cost.model import CostModel
from qdqtool.efforts import BEST, EFFORTS, PLAIN
from qdqtool.emission.io_types import choose_io_types
from qdqtool.emission.sharing import has_shared_weights
from qdqtool.fitting.passes import fit
from qdqtool.fitting.range_search import CAUTIOUS, LossWeights
from qdqtool.graph.model import Model, Node
from qdqtool.graph.opset import NEWEST_OPSET
from qdqtool.graph.quantized.provenance import Role, read_provenance
from qdqtool.graph.shapes import Shapes, infer_shapes
from qdqtool.numerics.formats import FORMATS, PRECISIONS
from qdqtool.placement.ends import Ends
from qdqtool.placement.exact import Exactness
from qdqtool.placement.imported import half_precision_of, nodes_that_were_fp32
from qdqtool.placement.place import place
from qdqtool.placement.precision import Precisions, choose_precisions
from qdqtool.plan import NodePlan, Plan
from qdqtool.reasons import Reason, Why
from qdqtool.schemes.table import SCHEMES
from qdqtool.search.constants import RUN_WORK, SAMPLES
from qdqtool.search.deployment import Deployment
from qdqtool.search.work import Work
from qdqtool.settings import FLOAT, Assignment, NodeSettings, Settings
from qdqtool.source import SourceModel
from qdqtool.stats import ShapeRange, Stats
from qdqtool.targets.rules import Context
from qdqtool.targets.table import TARGETS


@dataclass(frozen=True, eq=False)
class Planner:
    """Joins the stages. All its node names are those of the prepared model, except in `assignment` and `keep_fp32`."""

    source: SourceModel
    settings: Settings
    stats: Stats
    assignment: Assignment = field(default_factory=dict)
    """What the user has fixed."""
    keep_fp32: Collection[str] = ()
    given_shapes: Mapping[str, ShapeRange] = field(default_factory=dict)
    """The input shapes that `--shapes` gives."""
    measured: tuple[Measurement, ...] = ()
    """The kernels that were timed on the user's device."""

    @property
    def model(self) -> Model:
        return self.source.prepared

    @cached_property
    def shapes(self) -> Shapes:
        """Of every tensor, at the usual calibration batch."""
        return infer_shapes(self.model, self.stats.usual_shapes)

    def bytes_per_sample(self, tensor: str) -> int:
        """What one sample of the usual calibration batch takes of a tensor in FP32. 0 if its shape is unknown."""
        return 4 * math.prod(self.shapes.get(tensor, (0,))) // self.batch_size

    @property
    def batch_size(self) -> int:
        """The usual one of calibration."""
        return batch_axis(self.model.inputs).rows(self.shapes) or 1

    @property
    def searches(self) -> bool:
        """Whether candidates are worth running even with no goal."""
        return EFFORTS[self.empty.effort].searches and bool(self.stats.channels) and self.stats.has_seen_real_data

    @property
    def is_thorough(self) -> bool:
        """Whether the user has asked for more than a good model soon."""
        return self.settings.has_goal or self.empty.effort == BEST.name

    @property
    def is_slow(self) -> bool:
        """Whether each run takes long, and the effort does not allow for that."""
        return self.empty.effort != BEST.name and self.samples_within(RUN_WORK) < SAMPLES

    def samples_within(self, work: float) -> int:
        """How many samples so many multiply-adds run."""
        return int(work * self.batch_size / self.work.total)

    @cached_property
    def deployment(self) -> Deployment:
        return Deployment(self.model, self.settings, self.stats.shapes, self.given_shapes, self.measured)

    @property
    def cost(self) -> CostModel:
        return self.deployment.cost

    @cached_property
    def work(self) -> Work:
        return Work(self.model, self.shapes, self.settings.format)

    def for_each_format(self) -> list["Planner"]:
        """Itself, and with `--format auto` a planner for each other format that the GPU has."""
        formats = filter(self.can_mix_in, self.settings.mixes_in)
        return [self, *(replace(self, settings=replace(self.settings, format=format)) for format in formats)]

    def can_mix_in(self, format: str) -> bool:
        """Whether every GPU that runs the model has the format too. A newer one is used only on a GPU that is named."""
        settings = self.settings
        if format not in TARGETS[settings.target].formats or FORMATS[format].opset > (settings.opset or NEWEST_OPSET):
            return False
        if settings.gpu is None:
            return FORMATS[format].sm <= FORMATS[settings.format].sm
        return self.deployment.platform.lacks(format) is None

    @cached_property
    def exactness(self) -> Exactness:
        return Exactness(self.model, self.stats, self.shapes)

    @cached_property
    def empty(self) -> Plan:
        """The plan that quantizes nothing."""
        settings, stats, target = self.settings, self.stats, TARGETS[self.settings.target]
        precision = SCHEMES[settings.format].precision or settings.high_precision or target.precisions[0]
        if self.source.is_imported and precision == half_precision_of(self.source.original):
            chosen = Precisions(nodes_that_were_fp32(self.source))
        else:
            chosen = choose_precisions(self.model, stats, PRECISIONS[precision], self.exactness.required, target.takes)
        return Plan(
            self.source.fingerprint,
            self.source.passes,
            settings.format,
            settings.target,
            precision,
            settings.opset,
            PLAIN.name if stats.has_given_ranges else settings.effort,
            {} if stats.has_given_ranges else settings.algorithms,
            stats.source,
            fp32={**chosen.fp32, **self.forced_fp32},
            floored=chosen.floored,
            shapes=stats.shapes,
            deployment_shapes=self.given_shapes,
            preprocessing=stats.preprocessing,
            gpu=settings.gpu,
            tensorrt=settings.tensorrt,
            io_types=choose_io_types(self.model, settings.io_type),
            shares_codes=has_shared_weights(self.model),
        )

    @property
    def forced_fp32(self) -> dict[str, Reason]:
        nodes = (node for node in self.model.graph.walk() if any(name in self.keep_fp32 for name in node.origins))
        return {node.origins[0]: Why.KEEP_FP32() for node in nodes}

    def is_free(self, name: str) -> bool:
        """Whether a search may choose the node's format."""
        is_fixed = self.settings.attention != "auto" and self._nodes[name] in self._context.attention
        return self.can_exclude(name) and not is_fixed

    def can_exclude(self, name: str) -> bool:
        """Whether a list of exclusions may name the node. It goes before a recipe's setting for all attention."""
        node = self._nodes[name]
        return self.assignment.keys().isdisjoint(node.origins) and node not in self.exactness.required

    def place(self, changes: Assignment | None = None) -> Plan:
        """A plan without its numbers, with attention in 8 bits wherever that fuses."""
        nodes = self._nodes
        assignment = {**self.assignment, **{nodes[name].origins[0]: choice for name, choice in (changes or {}).items()}}
        exact = {n.origins[0]: NodeSettings(FLOAT, reason=why) for n, why in self.exactness.required.items()}
        exact |= self._rotations
        assignment |= {name: choice for name, choice in exact.items() if name not in self.assignment}
        plan = place(self._context, {**self._ends.heads, **assignment}, self.empty)
        return plan if self.source.is_imported else self._ends.with_tables(plan, assignment)

    def fit(self, plan: Plan, loss: LossWeights = CAUTIOUS) -> Plan:
        if all(entry.is_fitted for entry in plan.nodes.values()):
            return plan
        return fit(self.model, plan, self.stats, self.shapes, loss)

    def draft(self, changes: Assignment, like: Mapping[str, NodePlan]) -> Plan:
        """What placement makes of `changes`. Its nodes keep the numbers that they have in `like`, where those hold.

        Nodes that share a Q/DQ pair are fitted together, so one that cannot keep its numbers takes the others along.
        """
        placed = self.place(changes)
        placed = must_fold(placed, [name for name in placed.nodes if name in like and like[name].must_fold])
        kept = {name for name, entry in placed.nodes.items() if name in like and _still_holds(like[name], entry)}
        changed = {c.tensor for name in placed.nodes.keys() - kept for c in placed.nodes[name].constraints.values()}
        return placed.with_nodes(
            {
                name: replace(like[name], constraints=entry.constraints)
                for name, entry in placed.nodes.items()
                if name in kept and changed.isdisjoint(each.tensor for each in entry.constraints.values())
            }
        )

    def explain(self, plan: Plan) -> Plan:
        """The fitted plan, with the target's last word on its reasons."""
        explain = TARGETS[plan.target].explain
        return explain(self.model, plan, self.shapes) if explain else plan

    @cached_property
    def _context(self) -> Context:
        largest = self.deployment.largest_inputs
        shapes = self.shapes if largest == self.stats.usual_shapes else infer_shapes(self.model, largest)
        return Context(self.model, self.settings, self.stats, shapes)

    @cached_property
    def _nodes(self) -> dict[str, Node]:
        return self.model.by_name()

    @cached_property
    def _ends(self) -> Ends:
        return Ends(self.model, self.settings.format)

    @cached_property
    def _rotations(self) -> Assignment:
        """The products that an earlier run put in to rotate. They are no layers of the model."""
        found = read_provenance(self.model, Role.ROTATE)
        return {n.origins[0]: NodeSettings(FLOAT, reason=Why.ROTATION_PRODUCT()) for n in found if n.is_a("MatMul")}


def must_fold(plan: Plan, names: Collection[str], value: bool = True) -> Plan:
    """The plan in which fitting may add no node for these, nor give them a scale apart from their family's."""
    entries = {name: plan.nodes[name] for name in names}
    return plan.with_nodes(
        {
            name: replace(entry, constraints={k: replace(c, must_fold=value) for k, c in entry.constraints.items()})
            for name, entry in entries.items()
        }
    )


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def form_of(entry: NodePlan) -> object:
    """How placement has a node quantized."""
    return sorted((slot, site.format, site.per_token) for slot, site in entry.sites.items()), entry.rotation


def _still_holds(old: NodePlan, new: NodePlan) -> bool:
    """Whether the old numbers are of the same form, and were fitted under constraints at least as strict."""
    return form_of(old) == form_of(new) and all(
        (was := old.constraints.get(slot)) is not None
        and now.may_equalize >= was.may_equalize
        and now.may_shift >= was.may_shift
        and now.may_clip >= was.may_clip
        for slot, now in new.constraints.items()
    )
