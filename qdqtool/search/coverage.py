"""When a search with no goal may give up coverage. The user has asked for a format, and CI jobs gate on its share."""

from qdqtool.cost.estimate import WORTHWHILE
from qdqtool.cost.model import CostModel
from qdqtool.schemes.table import is_four_bit
from qdqtool.search.candidate import Candidate
from qdqtool.search.constants import (
    COVERAGE_SLACK,
    LEAST_COVERAGE,
    LEAST_WORK,
    MOST_LIFTED,
    MOST_UNCOVERED,
    POOR_DB,
    SAME_TIME,
    TIE,
)


def keeps_coverage(candidate: Candidate, full: Candidate) -> bool:
    return candidate.coverage >= _least_coverage(full) - COVERAGE_SLACK


def is_mostly_quantized(candidate: Candidate, full: Candidate) -> bool:
    return candidate.coverage >= LEAST_WORK * full.coverage / 100


def is_worth_its_coverage(candidate: Candidate, full: Candidate, unquantized: Candidate, cost: CostModel) -> bool:
    """Whether it is clearly faster than the `full` one, worth shipping, and still mostly in the format."""
    seconds = candidate.seconds(cost)
    is_fast = seconds * (1 + TIE) < full.seconds(cost) and seconds * WORTHWHILE <= unquantized.seconds(cost)
    return is_fast and is_mostly_quantized(candidate, full)


def outweighs_coverage(candidate: Candidate, rival: Candidate, unquantized: Candidate, cost: CostModel) -> bool:
    """Whether it may compete with a rival that keeps the coverage. Against a poor one, it need only be faster."""
    if rival.accuracy.sqnr_db < POOR_DB:
        is_faster = candidate.seconds(cost) * (1 + SAME_TIME) < rival.seconds(cost)
        return is_faster and is_mostly_quantized(candidate, rival)
    return is_worth_its_coverage(candidate, rival, unquantized, cost)


def spare_coverage(candidate: Candidate) -> float:
    """The percentage of the work that remedies may take out of the format."""
    if is_four_bit(candidate.plan.format):
        return MOST_LIFTED
    return candidate.coverage - _least_coverage(candidate)


def _least_coverage(full: Candidate) -> float:
    passes_gates = full.coverage > LEAST_COVERAGE - COVERAGE_SLACK
    return min(full.coverage, LEAST_COVERAGE) if passes_gates else full.coverage - MOST_UNCOVERED
