"""The moves that buy accuracy for one unit, and the table of what each gains and costs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from calib_formats.samples import count_samples
from qdqtool.cost.model import CostModel
from qdqtool.fitting.range_search import BOLD, CAUTIOUS, LossWeights
from qdqtool.notices import track
from qdqtool.numerics.formats import FORMATS
from qdqtool.plan import NodePlan
from qdqtool.reasons import Reason, Remedy, Step
from qdqtool.schemes.table import SCHEMES
from qdqtool.search.budget import Budget
from qdqtool.search.candidate import Candidate
from qdqtool.search.constants import LEAST_GAIN, MEASURED_SHARE
from qdqtool.search.knapsack import SensitivityTable
from qdqtool.search.moves import Move, float_move
from qdqtool.search.planner import Planner, form_of, must_fold
from qdqtool.search.pricing import priced
from qdqtool.search.sensitivity.attribution import Sensitivity, guess_sensitivity, measure_sensitivity
from qdqtool.search.units import ATTENTION, Unit, find_parts, find_units
from qdqtool.settings import FLOAT, NodeSettings, in_float
from qdqtool.targets.table import TARGETS


@dataclass(frozen=True)
class Form:
    """Another way to quantize a unit's layers."""

    reason: Reason
    settings: NodeSettings | None = None
    """With None they are only fitted anew."""
    loss: LossWeights = CAUTIOUS
    unfolds: bool = True
    """Whether it may add nodes where the seed may not."""
    drops_links: bool = False


def forms_of(planner: Planner) -> Iterator[Form]:
    """The forms that the format, the target and the statistics allow. A new remedy is a new line here."""
    settings, scheme = planner.settings, SCHEMES[planner.settings.format]
    same = NodeSettings(settings.format, settings.method)
    if planner.stats.channels and planner.empty.enabled:
        yield Form(Remedy.TRANSFORM())
        if scheme.activations and not FORMATS[settings.format].block_size:
            if _links_move_alone(planner):
                yield Form(Remedy.FLOAT_LINK(), drops_links=True)
            yield Form(Remedy.REFIT(), loss=BOLD, unfolds=False)
            if planner.is_thorough:
                yield Form(Remedy.TRANSFORM(), loss=BOLD)
    if TARGETS[settings.target].computes_scales:
        if scheme.activations and FORMATS[settings.format].is_integer:
            yield Form(Remedy.PER_TOKEN(), same := replace(same, activations="per-token"))
        if same.activations or planner.stats.channels:
            for block in scheme.rotations[: None if planner.is_thorough else 1]:
                yield Form(Remedy.ROTATION(block=block), replace(same, rotation=block))
    for format in (*scheme.lifts_to, *settings.mixes_in):
        if planner.can_mix_in(format):
            other = NodeSettings(format, activations=None if scheme.activations else FLOAT)
            yield Form(Remedy.WIDER_FORMAT(format=format.upper()), other)


class Depth(Enum):
    """How much work goes into a table."""

    GUESSED = auto()
    """Units can only be left in float, and the noise in their own results stands in for that in the outputs."""
    FLOATS = auto()
    """That noise is measured."""
    ALL = auto()
    """The other remedies are fitted too."""


def measure_remedies(seed: Candidate, cost: CostModel, budget: Budget, depth: Depth) -> SensitivityTable:
    """What each unit of the seed causes of its noise, and each move that would lower that."""
    units = find_units(seed.planner.model, seed.plan)
    parts = [part for unit in units for part in unit.parts]
    sensitivity = guess_sensitivity(seed, parts) if depth is Depth.GUESSED else measure_sensitivity(seed, parts, budget)
    noises = {unit: noise for unit in units if (noise := sum(map(sensitivity.of, unit.parts)))}
    noisy, kinds = _noisiest(noises), list(_float_moves(seed.planner, list(noises), sensitivity))
    forms = list(forms_of(seed.planner)) if depth is Depth.ALL else []
    for form in track(forms, "Trying remedies", len(forms)):
        budget.need()
        kinds.append(_measured(seed, _fitted(seed, noisy, form), sensitivity))
    offers = ([kind[unit] for kind in kinds if unit in kind] for unit in noises)
    moves = {
        unit: [replace(move, lost_coverage=_lost_coverage(seed, move)) for move in own]
        for unit, own in zip(noises, priced(seed, offers, cost, budget), strict=True)
    }
    return SensitivityTable(noises, moves)


def measure_units(candidate: Candidate, units: Collection[Unit], budget: Budget) -> dict[Unit, float]:
    """The noise that each of these units causes, as far as the candidate still quantizes it."""
    parts = [part for unit in units for part in unit.parts if candidate.plan.nodes.keys() >= set(part.nodes)]
    sensitivity = measure_sensitivity(candidate, parts, budget)
    return {unit: noise for unit in units if (noise := sum(map(sensitivity.of, unit.parts)))}


def attention_move(seed: Candidate) -> Move | None:
    """All attention in float, with the layers after it fitted anew, since their transforms can then fold into V.

    Rounded probabilities err the same way in every block, so together the blocks cost more than attribution shows.
    """
    units = find_units(seed.planner.model, seed.plan)
    blocks = {unit: [name for part in unit.parts if part.label == ATTENTION for name in part.nodes] for unit in units}
    blocks = {unit: names for unit, names in blocks.items() if names and all(map(seed.planner.is_free, names))}
    move = float_move(tuple(name for names in blocks.values() for name in names), Remedy.FLOAT())
    entries = {name: seed.plan.nodes[name].unfitted() for unit in blocks for name in unit.layers}
    return replace(move, entries=entries) if blocks else None


def measure_exclusions(start: Candidate, budget: Budget) -> tuple[SensitivityTable, int]:
    """The table in which a product can only be left in float, at the cost of its work, and its number of samples.

    The quietest one has no move, so that something stays quantized.
    """
    planner, macs, why = start.planner, start.planner.work.macs, Remedy.FLOAT()
    parts = find_parts(planner.model, [n for n in start.plan.nodes if n in macs and planner.can_exclude(n)])
    sensitivity = measure_sensitivity(start, parts, budget)
    noises = {Unit((part,)): noise for part, noise in sensitivity.noises.items()}
    moves = {
        unit: [replace(float_move(unit.nodes, why), gain=noise, cost=sum(map(macs.__getitem__, unit.nodes)))]
        for unit, noise in noises.items()
    }
    if noises and all(any(name in unit.nodes for unit in noises) for name in start.plan.nodes if name in macs):
        moves[min(noises, key=lambda unit: (not unit.layers, noises[unit]))] = []
    samples = sum(count_samples(batch, planner.model.inputs) for batch in sensitivity.bench.batches)
    return SensitivityTable(noises, moves), samples


def _links_move_alone(planner: Planner) -> bool:
    """Between integer kernels they only follow their layers: one in float costs conversions that nothing prices."""
    return not TARGETS[planner.settings.target].has_integer_kernels


def _float_moves(planner: Planner, units: Sequence[Unit], sensitivity: Sensitivity) -> Iterator[dict[Unit, Move]]:
    """Each unit wholly in float; then with only its noisiest part in float, with its two noisiest, and so on."""
    kinds: dict[int, dict[Unit, Move]] = {}
    for unit in units:
        movable = (part for part in unit.parts if part.is_layer or _links_move_alone(planner))
        free = [part for part in movable if all(map(planner.is_free, part.nodes))]
        free.sort(key=sensitivity.of, reverse=True)
        for count in range(1, len(free) + 1):
            nodes, why = tuple(name for part in free[:count] for name in part.nodes), Remedy.FLOAT()
            move = replace(float_move(nodes, why), gain=sum(map(sensitivity.of, free[:count])))
            kinds.setdefault(count % len(free), {})[unit] = move
    yield from kinds.values()


def _fitted(seed: Candidate, units: Sequence[Unit], form: Form) -> dict[Unit, Move]:
    """The move that gives each unit the form, where it can take it. They are all fitted at once."""
    planner, plan = seed.planner, seed.plan
    changes = {unit: _changes(unit, form) for unit in units if _suits(seed, unit, form)}
    if not changes:
        return {}
    asked = {name: choice for each in changes.values() for name, choice in each.items()}
    placed = planner.draft({**seed.changes, **asked}, plan.nodes)
    members = {
        unit: [name for name in unit.nodes if name in placed.nodes]
        for unit in changes
        if all(_has_taken(form, plan.nodes[name], placed.nodes.get(name)) for name in unit.layers)
    }
    fresh = placed.with_nodes({name: placed.nodes[name].unfitted() for names in members.values() for name in names})
    if form.unfolds:
        fresh = must_fold(fresh, [name for names in members.values() for name in names], False)
    fitted = planner.fit(fresh, form.loss).nodes if members else {}
    return {
        unit: Move(
            form.reason,
            unit.nodes if form.drops_links else unit.layers,
            changes[unit],
            {
                n: replace(fitted[n], reason=form.reason) if form.settings and n in unit.layers else fitted[n]
                for n in names
            },
        )
        for unit, names in members.items()
    }


def _changes(unit: Unit, form: Form) -> dict[str, NodeSettings]:
    if form.drops_links:
        return in_float(unit.links, Remedy.FLOAT())
    return dict.fromkeys(unit.layers, form.settings) if form.settings else {}


def _suits(seed: Candidate, unit: Unit, form: Form) -> bool:
    if not unit.layers or not all(map(seed.planner.is_free, changes := _changes(unit, form))):
        return False
    if form.settings or form.drops_links:
        return bool(changes)
    entry = seed.plan.nodes[unit.layers[0]]
    return entry.must_fold if form.unfolds else all(step.code != Step.SCALE_SHARED.code for step in entry.steps)


def _has_taken(form: Form, old: NodePlan, new: NodePlan | None) -> bool:
    if new is None or form.settings is None:
        return new is not None
    return form_of(new) != form_of(old) and new.rotation == form.settings.rotation


def _measured(seed: Candidate, moves: Mapping[Unit, Move], sensitivity: Sensitivity) -> dict[Unit, Move]:
    """The moves that surely gain. A part's noise in the outputs is taken to fall as that in its own result does."""
    entries = {name: entry for move in moves.values() for name, entry in move.entries.items()}
    left = sensitivity.with_entries(seed.plan.with_nodes(entries), entries)
    kept = {}
    for unit, move in moves.items():
        before, after = (sum(map(noise, unit.parts)) for noise in (sensitivity.of, left.of))
        if after < before * LEAST_GAIN:
            kept[unit] = replace(move, gain=before - after)
    return kept


def _noisiest(noises: Mapping[Unit, float]) -> list[Unit]:
    """The units that cause most of the noise, not counting the few that would drown all the others."""
    ordered = sorted(noises.values())
    spared, quiet = (1 - MEASURED_SHARE) * sum(ordered[: len(ordered) - len(ordered) // 10]), 0.0
    for noise in ordered:
        if (spared := spared - noise) < 0:
            break
        quiet = noise
    return [unit for unit, noise in noises.items() if noise > quiet]


def _lost_coverage(seed: Candidate, move: Move) -> float:
    planner, old = seed.planner, {name: seed.plan.nodes[name] for name in (*move.nodes, *move.entries)}
    floats = {name for name, choice in move.changes.items() if choice.format == FLOAT}
    new = {name: move.entries.get(name, entry) for name, entry in old.items() if name not in floats}
    return sum(planner.work.uncovered(name, new.get(name)) - planner.work.uncovered(name, old[name]) for name in old)
