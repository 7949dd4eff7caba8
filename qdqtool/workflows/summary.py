"""What a search found, for people to read: the winner's layers, its remedies, and the frontier around it."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile

from calib_formats.samples import batch_axis
from qdqtool.cost.estimate import WORTHWHILE, Estimate
from qdqtool.evaluation.gates import Goal
from qdqtool.graph.quantized.coverage import coverage, find_quantized_ops
from qdqtool.plan import Plan
from qdqtool.reasons import Reason, Remedy, Step, Why
from qdqtool.search.candidate import Candidate
from qdqtool.search.constants import FRONTIER_ROWS, TIE
from qdqtool.search.knapsack import cost_of
from qdqtool.search.search import Outcome, unquantized
from qdqtool.targets.tensorrt.engine.profile import shapes_at_opt_and_max
from qdqtool.targets.tensorrt.intended import platform_of
from qdqtool.targets.tensorrt.speed.estimate import estimate

_STEP_KEYS = {Step.EQUALIZED.code: "equalized", Step.RANGE_SEARCHED.code: "range searched"}
"""The steps that are counted together, whatever their figure."""
_FINE_SCORE = 99.5
"""Above it, a tenth of a point no longer tells two rows apart."""
_BATCH_FACTORS = (2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class NodeGroup:
    """Nodes that were treated alike, by their names in the user's model."""

    op: str
    precision: str
    reason: str
    nodes: tuple[str, ...]
    reason_code: str


@dataclass(frozen=True)
class Summary:
    quantized: tuple[NodeGroup, ...]
    left_in_float: tuple[NodeGroup, ...]
    kept_in_fp32: tuple[NodeGroup, ...]
    steps: Mapping[str, int]
    """How many nodes each step of fitting was kept for."""
    coverage: float | None
    """The percentage of multiply-adds with both operands in 8 bits. `build` tells what an engine makes of them."""
    estimate: Estimate | None


@dataclass(frozen=True)
class RemedyUsed:
    remedy: str
    remedy_code: str
    nodes: tuple[str, ...]
    gain_db: float
    """Its estimated share of the gain that was measured for all remedies together."""
    time_percent: float | None
    """Its share of what all remedies add to the estimated time. None where there is no estimate."""


@dataclass(frozen=True)
class FrontierRow:
    """A candidate. The chosen one's accuracy is that of the result; the others' is of the samples that chose."""

    format: str
    milliseconds: float | None
    speedup: float | None
    score: float | None
    """The one to expect on other data."""
    sqnr_db: float | None
    coverage: float | None
    chosen: bool
    goal: str | None
    """About the highest that it keeps, such as "--min-sqnr 27". None if it was not run, or FP16 is faster."""


def summarize(candidate: Candidate) -> Summary:
    plan = candidate.plan
    ops = {name: node.op for node in candidate.planner.model.graph.walk() for name in (node.origins[0], node.name)}

    def groups(rows: Mapping[str, tuple[str, Reason]], by_op: bool = True) -> tuple[NodeGroup, ...]:
        found: dict[tuple[str, str, Reason], list[str]] = {}
        for name, row in rows.items():
            found.setdefault((ops.get(name, "") if by_op else "", *row), []).append(name)
        return tuple(
            NodeGroup(
                ", ".join(dict.fromkeys(ops.get(name, "") for name in names)),
                precision,
                why.text,
                tuple(names),
                why.code,
            )
            for (_, precision, why), names in found.items()
        )

    skipped = {name: ("fp32" if name in plan.fp32 else plan.high_precision, why) for name, why in plan.skipped.items()}
    steps = Counter(_STEP_KEYS.get(step.code, step.text) for entry in plan.nodes.values() for step in entry.steps)
    tables = dict.fromkeys(plan.tables, ("int8", Why.EMBEDDING_TABLE()))
    model, planner = candidate.sketch, candidate.planner
    shapes, largest = shapes_at_opt_and_max(model, planner.deployment.spans)
    # One GPU for all candidates, whichever formats are left in them.
    platform = platform_of(model) and planner.deployment.platform
    return Summary(
        quantized=groups({name: (entry.format, entry.reason) for name, entry in plan.nodes.items()} | tables),
        left_in_float=groups({name: row for name, row in skipped.items() if name not in plan.nodes}),
        kept_in_fp32=groups({name: ("fp32", why) for name, why in plan.fp32.items()}, by_op=False),
        steps=dict(steps),
        coverage=coverage((op.multiply_adds, op.has_narrow_operands) for op in find_quantized_ops(model, shapes)),
        estimate=estimate(model, platform, shapes, largest, measured=planner.measured),
    )


def format_of(plan: Plan) -> str:
    """The plan's format, or its float type if the search left nothing quantized."""
    is_float = not plan.nodes and any(why.code == Why.FLOAT_IS_FASTEST.code for why in plan.skipped.values())
    return plan.high_precision if is_float else plan.format


def remedies_of(outcome: Outcome, found: Estimate | None) -> tuple[RemedyUsed, ...]:
    """Each remedy's part in the gain and the time by which the winner differs from the fastest plan."""
    best, codes = outcome.best, [each.code for each in Remedy]
    moves = [move for move in best.moves if move.reason.code in codes]
    if outcome.seed is None or not moves:
        return ()
    added = 100 * (best.seconds(best.planner.cost) / outcome.seed.seconds(best.planner.cost) - 1) if found else None
    used = []
    for remedy in sorted({move.reason for move in moves}, key=lambda each: (codes.index(each.code), each.text)):
        own = [move for move in moves if move.reason == remedy]
        share = sum(move.gain for move in own) / (sum(move.gain for move in moves) or 1)
        percent = None if added is None else added * cost_of(own) / (cost_of(moves) or 1)
        nodes = tuple(name for move in own for name in move.nodes)
        used.append(RemedyUsed(remedy.text, remedy.code, nodes, outcome.gain_db * share, percent))
    return tuple(used)


def frontier_of(outcome: Outcome, summary: Summary, goal: Goal) -> tuple[FrontierRow, ...]:
    """The winner and the candidates around it, the fastest first. Those that tell nothing new are the first to go."""
    best, cost = outcome.best, outcome.best.planner.cost
    shown = sorted((best, *outcome.frontier), key=lambda each: each.seconds(cost))
    for candidate in [each for each in shown[1:] if each.plan.nodes and each is not best][::-1]:
        is_beaten = any(not each.plan.nodes for each in shown[: shown.index(candidate)])
        is_tied = best.seconds(cost) / (1 + TIE) < candidate.seconds(cost) < best.seconds(cost)
        # The winner's figure is of other samples, by whose luck two close rows can seem out of order.
        is_slower = candidate.seconds(cost) > best.seconds(cost)
        misleads = bool(best.plan.nodes) and is_slower == (candidate.accuracy.sqnr_db < best.accuracy.sqnr_db)
        if len(shown) > (FRONTIER_ROWS.start if is_beaten or is_tied or misleads else FRONTIER_ROWS[-1]):
            shown.remove(candidate)
    float_seconds = min(each.seconds(cost) for each in shown if each is shown[-1] or not each.plan.nodes)

    def selecting(candidate: Candidate) -> str | None:
        if candidate is best and goal:
            return str(goal)
        runs = (best, outcome.selected or best) if candidate is best else (candidate,)
        return _highest_goal(goal, *runs) if candidate.seconds(cost) <= float_seconds else None

    return tuple(
        _row(each, summary if each is best else summarize(each), each is best, selecting(each)) for each in shown
    )


def paying_batch(best: Candidate, found: Estimate | None) -> int | None:
    """The batch from which a model that does not pay at its own shapes would. None if there is none."""
    planner = best.planner
    if found is None or found.speedup >= WORTHWHILE or not best.plan.nodes or not planner.deployment.has_free_batch:
        return None
    plain, costs = unquantized(planner), {factor: planner.deployment.cost_at(factor) for factor in _BATCH_FACTORS[::-1]}
    paying = takewhile(lambda f: plain.seconds(costs[f]) >= WORTHWHILE * best.seconds(costs[f]), costs)
    factor = min(paying, default=None)
    return factor and batch_axis(planner.model.inputs).rows(planner.deployment.shapes_at(factor))


def _row(candidate: Candidate, summary: Summary, is_chosen: bool, goal: str | None) -> FrontierRow:
    verdict, found = candidate.accuracy.verdict, summary.estimate
    return FrontierRow(
        format_of(candidate.plan),
        found.milliseconds if found else None,
        found.speedup if found else None,
        verdict.score.expected if verdict and verdict.score else None,
        verdict.sqnr_db if verdict else None,
        summary.coverage,
        is_chosen,
        goal if verdict else None,
    )


def _highest_goal(asked: Goal, *runs: Candidate) -> str | None:
    """That all the runs keep. In the user's terms, or else in decibels, which a few samples give most surely."""
    verdicts = [run.accuracy.verdict for run in runs if run.accuracy.verdict]
    scores = [each.score.assured for each in verdicts if each.score]
    finite = [(each, each.sqnr_db) for each in verdicts if each.sqnr_db is not None and math.isfinite(each.sqnr_db)]
    levels = [sqnr_db + Goal(sqnr_db).margin_db(each) for each, sqnr_db in finite]
    if scores and (asked.min_score is not None or verdicts[0].sqnr_db is None):
        steps = 100 if min(scores) > _FINE_SCORE else 10
        return str(Goal(min_score=math.floor(steps * min(scores)) / steps))
    return str(Goal(math.floor(2 * min(levels)) / 2)) if levels and math.isfinite(min(levels)) else None
