"""The search of `exclude --auto`: the least work to leave in float, for `quantize` to reach a goal on all the data."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from qdqtool.evaluation.evaluator import Evaluator
from qdqtool.evaluation.gates import Goal, all_passed
from qdqtool.evaluation.outputs.energies import decibels
from qdqtool.evaluation.scores.score import Score
from qdqtool.graph.quantized.coverage import coverage, find_quantized_ops
from qdqtool.graph.shapes import infer_shapes
from qdqtool.notices import progress
from qdqtool.reasons import Why
from qdqtool.search.budget import Budget
from qdqtool.search.candidate import Candidate
from qdqtool.search.knapsack import Choice, SensitivityTable
from qdqtool.search.planner import Planner
from qdqtool.search.remedies import measure_exclusions
from qdqtool.search.search import search
from qdqtool.search.split import DataSplit
from qdqtool.settings import in_float


@dataclass(frozen=True)
class Ranked:
    """One layer or attention block."""

    nodes: tuple[str, ...]
    alone_db: float
    """Its noise, in decibels below the signal, on `ranking_samples` samples with nothing else quantized."""
    work: float
    """Its percentage of the quantized work."""
    gain_db: float | None
    """What excluding it bought after those above it: its estimated share of the measured gain. None if it stays."""


@dataclass(frozen=True)
class ExclusionRun:
    """What `quantize` delivers with some nodes excluded, run on all the data."""

    nodes: tuple[str, ...]
    sqnr_db: float | None
    coverage: float | None
    problem: str | None
    """What fails the goal whatever the figures, such as NaN in an output."""
    score: Score | None = None
    passed: bool = False


@dataclass(frozen=True)
class AutoExclusion:
    min_sqnr: float | None
    best: ExclusionRun
    runs: tuple[ExclusionRun, ...]
    """The first has nothing excluded by the search."""
    samples: int
    ranking: tuple[Ranked, ...]
    ranking_samples: int
    min_score: float | None = None


def find_exclusions_for(start: Candidate, data: DataSplit, goal: Goal) -> AutoExclusion:
    """`start` is what `quantize` makes. Exclusions apply before anything is fitted, so each set is searched anew."""
    assert data.data is not None
    planner, whole = data.planner, Evaluator(data.planner.source, data.data, data.planner.settings.scoring)
    whole.check_goal(goal)
    runs, levels = dict[Choice, ExclusionRun](), dict[Choice, float]()

    def confirm(choice: Choice) -> float:
        """By how much the model that `quantize` makes without these layers passes the goal."""
        names, candidate = _origins(planner, {name for move in choice for name in move.nodes}), start
        if choice:
            narrowed = replace(planner, assignment={**planner.assignment, **in_float(names, Why.EXCLUDED(by="a list"))})
            candidate = search(narrowed, replace(data, planner=narrowed), Goal(), Budget(), widens=False).whole_best
        with progress(f"Running the model with {len(names)} of its nodes excluded" if names else "Running the model"):
            accuracy = candidate.on(whole).accuracy
        verdict, gates = accuracy.verdict, goal.gates(accuracy.verdict, accuracy.fault or "")
        problem = next((gate.why for gate in gates if gate.why), None)
        sqnr_db = -math.inf if verdict is None or verdict.problem else verdict.sqnr_db
        ops = find_quantized_ops(candidate.sketch, infer_shapes(candidate.sketch, planner.deployment.shapes_at(1)))
        covered = coverage((op.multiply_adds, op.has_narrow_operands) for op in ops)
        runs[choice] = ExclusionRun(
            names, sqnr_db, covered, problem, verdict.score if verdict else None, all_passed(gates)
        )
        levels[choice] = goal.counted_margin_db(verdict) if verdict else -math.inf
        return levels[choice]

    if (start_db := confirm(())) >= 0:
        return AutoExclusion(goal.min_sqnr, runs[()], (runs[()],), whole.sample_count, (), 0, goal.min_score)
    table, samples = measure_exclusions(start.on(whole), Budget())
    *_, chosen = table.start, *table.reach({table.start: start_db}, confirm)
    ranked = tuple(_ranked(planner, table, chosen, levels[chosen] - start_db))
    return AutoExclusion(
        goal.min_sqnr, runs[chosen], (*runs.values(),), whole.sample_count, ranked, samples, goal.min_score
    )


def _origins(planner: Planner, names: Container[str]) -> tuple[str, ...]:
    """The nodes in the user's model."""
    return tuple(dict.fromkeys(node.origins[0] for node in planner.model.graph.walk() if node.name in names))


def _ranked(planner: Planner, table: SensitivityTable, chosen: Choice, gain_db: float) -> Iterator[Ranked]:
    excluded, noises = {move.nodes for move in chosen}, table.noises
    work = {unit: sum(planner.work.macs[name] for name in unit.nodes) for unit in noises}
    units = sorted(noises, key=lambda unit: (unit.nodes not in excluded, -noises[unit] / work[unit]))
    left = [max(math.fsum(noises[unit] for unit in units[count:]), 1e-30) for count in range(len(excluded) + 1)]
    for rank, unit in enumerate(units):
        gain = None
        if unit.nodes in excluded:
            gain = gain_db * math.log(left[rank] / left[rank + 1]) / (math.log(left[0] / left[-1]) or 1)
        share = 100 * work[unit] / sum(work.values())
        yield Ranked(_origins(planner, unit.nodes), decibels(1, noises[unit]), share, gain)
