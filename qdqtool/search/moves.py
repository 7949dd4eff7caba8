"""A change to a candidate. Every step of every search is one of these."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from qdqtool.plan import NodePlan
from qdqtool.reasons import Reason
from qdqtool.search.planner import Planner
from qdqtool.settings import Assignment, in_float


@dataclass(frozen=True, eq=False)
class Move:
    reason: Reason
    nodes: tuple[str, ...]
    """Those that it is for. It is priced by the kernels around them."""
    changes: Assignment = field(default_factory=dict)
    """What it asks of placement."""
    entries: Mapping[str, NodePlan] = field(default_factory=dict)
    """The numbers that it was fitted with."""
    fp32: tuple[str, ...] = ()
    """The nodes of the user's model that it keeps in FP32."""
    planner: Planner | None = None
    """That of another prepared graph, for a move that changes the float model."""
    gain: float = 0
    """The noise that it takes out of the outputs, as a share of their signal."""
    cost: float = 0
    """What it adds to the time of one run. It may be negative."""
    lost_coverage: float = 0
    """The percentage of the work that it takes out of the format."""
    identity: object = field(default_factory=object)
    """Shared with its copies that have other figures."""


def float_move(nodes: tuple[str, ...], reason: Reason) -> Move:
    """The move that leaves these nodes unquantized."""
    return Move(reason, nodes, in_float(nodes, reason))
