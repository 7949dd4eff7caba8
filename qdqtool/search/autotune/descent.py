"""The search of `autotune`: first reach the accuracy, then take every step that is measurably faster and keeps it.

Given the same measurements it takes the same path, so a search resumes by replaying those that it has.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from qdqtool.notices import progress
from qdqtool.runtimes.engine import BuildError
from qdqtool.search.autotune.device_bench import DeviceBench
from qdqtool.search.autotune.neighbours import neighbours_of
from qdqtool.search.autotune.patterns import Formats, PatternSpace, Point
from qdqtool.search.budget import OutOfTime
from qdqtool.search.candidate import Candidate
from qdqtool.search.knapsack import Choice
from qdqtool.search.remedies import measure_exclusions

FASTER, NO_GAIN, INACCURATE, FAILED = "faster", "no gain", "inaccurate", "failed"


@dataclass(frozen=True)
class Attempt:
    change: str
    outcome: str
    """"faster" (and taken), "no gain", "inaccurate" (though faster) or "failed" (to build)."""
    latency_ms: float | None
    incumbent_ms: float | None
    sqnr_db: float | None
    error: str | None


class Descent:
    def __init__(self, space: PatternSpace, bench: DeviceBench, seeds: Mapping[str, Formats]) -> None:
        self.space, self.bench, self.seeds = space, bench, seeds
        self.rules, self.float = space.rules, space.float
        self.point, self.best = space.start, space.rules
        self.attempts: list[Attempt] = []

    def run(self, frontier: Sequence[Candidate]) -> bool:
        """Whether it ended before the budget did. The candidates of `quantize`'s frontier are timed first."""
        try:
            if not self.reaches_goal(self.best):
                self._reach_goal()
            for number, candidate in enumerate(frontier, 1):
                if candidate.key != self.best.key and self._wins(f"candidate {number} of the frontier", candidate):
                    self.space = PatternSpace(candidate, self.space.other_formats)
                    self._move_to(self.space.start)
            self._descend()
        except OutOfTime:
            return False
        return True

    def reaches_goal(self, candidate: Candidate) -> bool:
        return not self.bench.goal or self.bench.margin_db(candidate) >= 0

    def _reach_goal(self) -> None:
        """Holds the layers in float that add most error for their work. Sums and pools follow them by the rules."""
        space, bench = self.space, self.bench
        passed = [replace(space.start, held=frozenset(self.rules.plan.nodes))]

        def holding(choice: Choice) -> Point:
            return replace(space.start, held=frozenset(name for move in choice for name in move.nodes))

        def measure(choice: Choice) -> float:
            bench.keep_only(space.float, space.rules, space.candidate(passed[-1]))
            with progress(f"Running the model with {len(choice)} more layers in float"):
                return bench.margin_db(space.candidate(holding(choice)), if_in_time=True)

        try:
            table, _ = measure_exclusions(self.rules.on(bench.check), bench.budget)
            for choice in table.reach({table.start: bench.margin_db(self.rules)}, measure):
                if self.reaches_goal(space.candidate(holding(choice))):
                    passed.append(holding(choice))
        except OutOfTime:
            self._move_to_last_that_builds(passed)
            raise
        self._move_to_last_that_builds(passed)

    def _move_to_last_that_builds(self, points: Sequence[Point]) -> None:
        for point in reversed(points):
            self._move_to(point)
            try:
                self.bench.stopwatch(self.best)
                return
            except BuildError as error:
                change = f"{len(point.held)} layers in float for accuracy"
                self.attempts.append(Attempt(change, FAILED, None, None, None, str(error)))

    def _descend(self) -> None:
        tried: set[object] = set()
        seen = {self.best.key}
        with progress("Searching") as advance:
            while step := next(
                (n for n in neighbours_of(self.point, self.space, self.seeds) if n.identity not in tried), None
            ):
                tried.add(step.identity)
                candidate = self.space.candidate(step.point)
                if candidate.key not in seen:  # the rules turn some changes into none, or into another
                    seen.add(candidate.key)
                    if self._wins(step.description, candidate):
                        self._remember(step.point)
                        self.point, self.best = step.point, candidate
                    advance(step.description)

    def _wins(self, change: str, candidate: Candidate) -> bool:
        """Whether the candidate is measurably faster than the best so far, and keeps the goal."""
        self.bench.keep_only(self.float, self.rules, self.best)
        result = self.bench.compare(self.best, candidate)
        sqnr = self.bench.sqnr(candidate) if result.is_faster and self.bench.goal else None
        outcome = NO_GAIN if result.failure is None else FAILED
        if result.is_faster:
            outcome = FASTER if self.reaches_goal(candidate) else INACCURATE
        self.attempts.append(Attempt(change, outcome, result.candidate_ms, result.incumbent_ms, sqnr, result.failure))
        return outcome == FASTER

    def _remember(self, point: Point) -> None:
        """Keep the schemes that won, for `--seed-from`."""
        for pattern, old, new in zip(self.space.patterns, self.point.schemes, point.schemes, strict=True):
            if new != old:
                self.bench.state.schemes[pattern.key] = new
        self.bench.save()

    def _move_to(self, point: Point) -> None:
        self.point, self.best = point, self.space.candidate(point)
