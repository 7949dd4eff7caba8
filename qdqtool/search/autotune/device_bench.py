"""Measures candidates, each as the very file that would be delivered, and never measures a thing twice."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from calib_formats.files import atomic_outputs
from calib_formats.inputs import Batch
from qdqtool.cost.sign_test import sign_test
from qdqtool.evaluation.evaluator import Evaluator
from qdqtool.evaluation.gates import Goal
from qdqtool.evaluation.outputs.energies import IDENTICAL_DB
from qdqtool.evaluation.verdict import Verdict
from qdqtool.graph.files.load import load_model
from qdqtool.graph.files.save import save_model
from qdqtool.graph.model import Model
from qdqtool.numerics.formats import PRECISIONS
from qdqtool.runtimes.engine import BuildError, Profile
from qdqtool.runtimes.timing import Stopwatch, Timer
from qdqtool.search.budget import Budget, OutOfTime
from qdqtool.search.candidate import Candidate
from qdqtool.storage.autotune_state import State, TimingResult, write_state
from qdqtool.targets.tensorrt.engine.profile import choose_profile, shapes_in

_FINAL_READINGS = 3 * 15
"""Set aside for three finalists. They get more rounds if time is left."""


@dataclass
class ModelFile:
    """A candidate as it was written, and what has been done with that file."""

    path: Path
    profile: Profile
    stopwatch: Stopwatch | None = None
    accuracy: Verdict | None = None


@dataclass
class DeviceBench:
    timer: Timer
    batch: Batch
    check: Evaluator | None
    """None with random data, on which accuracy means nothing."""
    budget: Budget
    state: State
    state_path: Path | None
    folder: Path
    file_name: str
    """The output's, which a model with external data holds in its bytes."""
    goal: Goal
    as_written: Callable[[Candidate], Model]

    def __post_init__(self) -> None:
        self._files: dict[str, ModelFile] = {}

    def file_of(self, candidate: Candidate) -> ModelFile:
        if candidate.key not in self._files:
            with self.budget.clock("write"), atomic_outputs() as outputs:
                path = self.folder / candidate.key / self.file_name
                save_model(self.as_written(candidate), path, outputs)
            profile, _ = choose_profile(candidate.sketch, {}, shapes_in([self.batch]))
            self._files[candidate.key] = ModelFile(path, profile)
        return self._files[candidate.key]

    def stopwatch(self, candidate: Candidate) -> Stopwatch:
        file = self.file_of(candidate)
        if file.stopwatch is None:
            types = candidate.plan.io_types
            narrowed = {name: self.batch[name].astype(PRECISIONS[types[name]]) for name in self.batch.keys() & types}
            with self.budget.clock("load"):
                file.stopwatch = self.timer.load(file.path, self.batch | narrowed, file.profile)
        return self.budget.clock("reading")(file.stopwatch)

    def accuracy(self, candidate: Candidate) -> Verdict:
        """From a run in this process, whatever the state says."""
        assert self.check is not None
        file = self.file_of(candidate)
        if file.accuracy is None:
            with self.budget.clock("check"):
                file.accuracy = self.check.measure(load_model(file.path), candidate.plan.target)
        return file.accuracy

    def sqnr(self, candidate: Candidate) -> float:
        """On all the data."""
        return self._remembered(candidate.key, lambda: self.accuracy(candidate).figure_db)

    def margin_db(self, candidate: Candidate, if_in_time: bool = False) -> float:
        """By how much it passes the goal, on all the data."""
        if (key := f"{candidate.key} over {self.goal}") not in self.state.sqnr_db and if_in_time:
            self._need_time(write=1, check=1)
        margin_db = self._remembered(key, lambda: self.goal.counted_margin_db(self.accuracy(candidate)))
        self.sqnr(candidate)  # while its run is at hand
        return margin_db

    def allows_search(self, **steps: float) -> bool:
        """Whether there is time for these steps, with the final timings and the delivery still to come."""
        final = {"reading": _FINAL_READINGS, "write": 1, "load": 1, "check": 1}
        return self.budget.allows(**{kind: final.get(kind, 0) + steps.get(kind, 0) for kind in final | steps})

    def compare(self, incumbent: Candidate, candidate: Candidate) -> TimingResult:
        key = f"{incumbent.key} against {candidate.key}"
        if key not in self.state.duels:
            self._need_time(write=1, load=1, reading=16)
            defender = self.stopwatch(incumbent)
            try:
                result = sign_test(defender, self.stopwatch(candidate), self.allows_search)
            except BuildError as error:
                result = TimingResult(False, failure=str(error))
            if result is None:
                raise OutOfTime
            self.state.duels[key] = result
            self.save()
        return self.state.duels[key]

    def _need_time(self, **steps: float) -> None:
        if not self.allows_search(**steps):
            raise OutOfTime

    def keep_only(self, *candidates: Candidate) -> None:
        for key in self._files.keys() - {candidate.key for candidate in candidates}:
            shutil.rmtree(self._files.pop(key).path.parent, ignore_errors=True)

    def save(self) -> None:
        if self.state_path is not None:
            write_state(self.state, self.state_path)

    def _remembered(self, key: str, measure: Callable[[], float]) -> float:
        if key not in self.state.sqnr_db:
            self.state.sqnr_db[key] = max(measure(), -IDENTICAL_DB)  # JSON has no infinity
            self.save()
        return self.state.sqnr_db[key]
