"""Brings a saved plan, which a person may have edited, to where it can be emitted."""

from dataclasses import replace

from qdqtool.emission.io_types import choose_io_types
from qdqtool.notices import warn
from qdqtool.placement.place import constrain
from qdqtool.plan import Plan
from qdqtool.reasons import Why
from qdqtool.search.budget import Budget
from qdqtool.search.candidate import Candidate
from qdqtool.search.planner import Planner
from qdqtool.search.rounding.gptq import rounding_move
from qdqtool.search.split import DataSplit
from qdqtool.settings import FLOAT


def complete_plan(planner: Planner, plan: Plan, data: DataSplit) -> Candidate:
    """Apply the exclusions, and fit what lacks numbers: entries that a person added, or all after random data."""
    excluded = {
        node.name: choice.reason or Why.RECIPE()
        for node in planner.model.graph.walk()
        for name in node.origins
        if (node.name in plan.nodes or node.name in plan.tables)
        and (choice := planner.assignment.get(name))
        and choice.format == FLOAT
    }
    plan = replace(plan.with_skipped(excluded), fp32={**plan.fp32, **planner.forced_fp32})
    plan = replace(plan, io_types={**plan.io_types, **choose_io_types(planner.model, planner.settings.io_type)})
    plan = replace(plan, deployment_shapes=planner.given_shapes)
    if plan.source == "random" and planner.stats.source not in ("random", "none"):
        plan = replace(plan.unfitted(), source=planner.stats.source, shapes=planner.stats.shapes)
        plan = replace(
            plan, fp32=planner.empty.fp32, floored=planner.empty.floored, preprocessing=planner.empty.preprocessing
        )
    elif plan.source == "random":
        warn("This plan was fitted to random data, and is good for timing only. Add -d DATA to fit it to real data.")
    planner = replace(planner, stats=replace(planner.stats, shapes=plan.shapes))
    if not (unfitted := {name: entry.unfitted() for name, entry in plan.nodes.items() if not entry.is_fitted}):
        return Candidate(planner, plan, data.test)
    fitted = Candidate(planner, constrain(planner.model, plan.with_nodes(unfitted)), data.test)
    move = rounding_move(fitted, data, Budget())
    return fitted if move is None else Candidate(planner, fitted.plan.with_nodes(move.entries), data.test)
