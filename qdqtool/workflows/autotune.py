"""`qdqtool autotune`."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
from typing_extensions import Unpack

from calib_formats import DataOptions
from calib_formats.dataset import Dataset
from calib_formats.files import atomic_outputs
from calib_formats.inputs import Batch
from qdqtool.cost.sign_test import side_by_side
from qdqtool.errors import InputError, VerificationError
from qdqtool.evaluation.accumulator import check_scoring
from qdqtool.evaluation.evaluator import Evaluator
from qdqtool.evaluation.gates import Gate, Goal
from qdqtool.evaluation.outputs.tally import OutputMetrics
from qdqtool.evaluation.report.wording import gate_figure
from qdqtool.evaluation.scores.score import Score
from qdqtool.evaluation.verdict import Verdict
from qdqtool.graph.files.load import ModelSource, load_model
from qdqtool.graph.files.save import save_model
from qdqtool.graph.files.to_onnx import to_onnx
from qdqtool.graph.model import Model
from qdqtool.notices import progress, warn
from qdqtool.runtimes.engine import BuildError
from qdqtool.runtimes.timing import BACKEND_TARGETS, open_timer
from qdqtool.search.autotune.descent import Attempt, Descent
from qdqtool.search.autotune.device_bench import DeviceBench
from qdqtool.search.autotune.patterns import PatternSpace
from qdqtool.search.budget import Budget
from qdqtool.search.candidate import Candidate
from qdqtool.search.constants import FLOOR, POOR_DB
from qdqtool.search.planner import Planner
from qdqtool.search.search import search
from qdqtool.search.split import DataSplit
from qdqtool.settings import Scoring, check_choice
from qdqtool.source import SourceModel
from qdqtool.storage.autotune_state import State, read_state
from qdqtool.storage.plan_file import write_plan
from qdqtool.targets.tensorrt.intended import unrepaired, warn_of_refusals
from qdqtool.targets.tensorrt.platform import choose_platform
from qdqtool.workflows.boundary import DataSource, StrPath, check_outputs, model_outputs, plan_outputs, user_errors
from qdqtool.workflows.calibrate import CalibrateResult
from qdqtool.workflows.calibration_input import open_calibration, open_planner
from qdqtool.workflows.configure import Flags, resolve_settings
from qdqtool.workflows.delivery import deliverable
from qdqtool.workflows.quantize_notices import why_empty
from qdqtool.workflows.summary import NodeGroup, summarize

DEFAULT_BUDGET = 600.0
FLOAT, RULES, TUNED = "float", "rules", "tuned"


@dataclass(frozen=True)
class Finalist:
    name: str
    """"float", "rules" (what `quantize` writes) or "tuned"."""
    latency_ms: float
    """The median. `low_ms` and `high_ms` are the ends of its 95% confidence interval."""
    low_ms: float
    high_ms: float
    sqnr_db: float | None
    """Of the worst output. None with random data."""
    accurate: bool
    """Whether it keeps `min_sqnr` and `min_score`."""


@dataclass(frozen=True)
class AutotuneResult:
    model: Path | None
    output: Path | None
    """None if the model was an `onnx.ModelProto` and no output was named. The result is then in `proto`."""
    plan: Path | None
    backend: str
    device: str
    calibration: str
    delivered: str
    """The name of a finalist."""
    finalists: tuple[Finalist, ...]
    attempts: tuple[Attempt, ...]
    patterns: int
    regions: int
    finished: bool
    """False if the budget ended the search."""
    seconds: float
    quantized: tuple[NodeGroup, ...]
    left_in_float: tuple[NodeGroup, ...]
    coverage: float | None
    outputs: tuple[OutputMetrics, ...]
    """The delivered file against the user's model, on `checked_samples` samples."""
    checked_samples: int
    gates: tuple[Gate, ...]
    proto: onnx.ModelProto | None = field(default=None, repr=False, compare=False)
    score: Score | None = None
    score_reason: str | None = None


@user_errors()
def autotune(
    model: ModelSource,
    data: DataSource | None = None,
    *,
    output: StrPath | None = None,
    backend: str | None = None,
    min_sqnr: float | None = None,
    min_score: float | None = None,
    budget: float = DEFAULT_BUDGET,
    state: StrPath | None = None,
    seed_from: StrPath | None = None,
    trtexec: str | None = None,
    plugins: Sequence[StrPath] = (),
    stats: StrPath | CalibrateResult | None = None,
    random_data: bool = False,
    data_options: DataOptions | None = None,
    custom_op_libraries: Sequence[StrPath] = (),
    **flags: Unpack[Flags],
) -> AutotuneResult:
    """Write the fastest model found in `budget` seconds that keeps the `min_*`. `flags` are as for `quantize`."""
    time = Budget(budget)
    backend = _settle_backend(backend, trtexec, flags)
    settings = resolve_settings(flags | {"target": BACKEND_TARGETS[backend]}, min_sqnr, min_score)
    goal = Goal(settings.min_sqnr, settings.min_score)
    timer = open_timer(backend, trtexec, plugins, custom_op_libraries)
    source = SourceModel(load_model(model), custom_op_libraries)
    check_scoring(source.original, settings.scoring, goal.min_score)
    given = open_calibration(source, settings, data, stats, random_data, data_options)
    path = Path(output) if output else source.default_output_path(f"{settings.format_name}.onnx")
    plan_path = path and path.with_name(f"{path.name.removesuffix('.onnx')}.plan.json")
    state_path = Path(state) if state else None
    written = chain(model_outputs(path, source.original), plan_outputs(plan_path, is_named=False), [state_path])
    read = [*source.original.files, *given.files, *settings.files, seed_from, *plugins, *custom_op_libraries]
    check_outputs(written, [*read, settings.scoring, data_options, trtexec])
    known = _open_state(state_path, source, timer.device)
    seeds = _read_for(Path(seed_from), timer.device).schemes if seed_from else {}

    planner = open_planner(source, settings, given)
    is_random = data is None and (random_data or planner.stats.source == "random")  # a recipe may ask for it too
    if is_random and goal:
        raise InputError(f"{goal} means nothing on random data. Pass real data with -d, or leave that out.")
    split = DataSplit(planner, given.dataset, given.stored is None)
    if (trial := split.test) is None:
        raise InputError("autotune has to run the model. Pass data with -d, or --random-data to tune for speed alone.")
    is_format_open = settings.is_auto or (flags.get("format") is None and flags.get("recipe") is None)
    rules, frontier = _starting_points(planner, split, goal)
    platform = choose_platform(settings.gpu, settings.tensorrt)
    formats = tuple(format for format in timer.formats if is_format_open and not platform.lacks(format))
    space = PatternSpace(rules, formats)
    batches = trial.batches if given.dataset is None else given.dataset
    with TemporaryDirectory(prefix="qdqtool-", ignore_cleanup_errors=True) as folder:
        with time.clock("check"):
            check = None if is_random else _data_check(planner, batches, goal)
        name = path.name if path else "model.onnx"

        def as_written(candidate: Candidate) -> Model:
            return deliverable(candidate.emit(), candidate.plan, trial)[0]

        bench = DeviceBench(
            timer, next(iter(batches)), check, time, known, state_path, Path(folder), name, goal, as_written
        )
        _start(bench, space)
        descent = Descent(space, bench, seeds)
        finished = descent.run(frontier)
        winner, delivered, finalists = _final(bench, descent)
        verdict = bench.accuracy(winner) if check else None
        gates = _judge(verdict, goal, bench, space.float) if verdict else ()
        shipped, plan = deliverable(winner.emit(), winner.plan, trial)
        warn_of_refusals(unrepaired(shipped))
        summary = summarize(winner)
        proto = to_onnx(shipped) if path is None else None
        if path is not None and plan_path is not None:
            with atomic_outputs() as outputs:
                save_model(shipped, path, outputs)
                write_plan(plan, plan_path, outputs)
    if not finished and descent.best is rules and not descent.attempts:
        warn(f"The budget of {budget:g} s left no time to search. Raise --budget, and add --state to go on later.")
    return AutotuneResult(
        model=source.path,
        output=path,
        plan=plan_path,
        backend=backend,
        device=timer.device,
        calibration=winner.plan.source,
        delivered=delivered,
        finalists=finalists,
        attempts=tuple(descent.attempts),
        patterns=len(space.patterns),
        regions=sum(len(pattern.regions) for pattern in space.patterns),
        finished=finished,
        seconds=round(time.spent, 1),
        quantized=summary.quantized,
        left_in_float=summary.left_in_float,
        coverage=summary.coverage,
        outputs=verdict.outputs if verdict else (),
        score=verdict.score if verdict else None,
        score_reason=verdict.reason if verdict else None,
        checked_samples=check.sample_count if check else 0,
        gates=gates,
        proto=proto,
    )


def _settle_backend(backend: str | None, trtexec: str | None, flags: Flags) -> str:
    """The back end and the target each follow from the other."""
    check_choice("backend", backend, tuple(BACKEND_TARGETS))
    if backend is None:
        backend = "trtexec" if trtexec else resolve_settings(flags).target
    if (target := flags.get("target")) not in (None, BACKEND_TARGETS[backend]):
        raise InputError(f"--backend {backend} cannot time a model for --target {target}. Leave out one of the two.")
    return backend


def _starting_points(planner: Planner, split: DataSplit, goal: Goal) -> tuple[Candidate, list[Candidate]]:
    """What `quantize` makes, and the rest of its frontier. If that is float, the first plan that keeps the goal.

    It is not under the budget: a plan that was cut short would differ from run to run, and no state could be resumed.
    """
    if goal and split.test is not None:
        split.test.check_goal(goal)
    best = (outcome := search(planner, split, goal, Budget())).whole_best
    if not (quantized := [each for each in (best, *outcome.frontier) if each.plan.nodes]):
        raise VerificationError(f"There is nothing to tune, so nothing was written: {why_empty(best.plan)}.")
    keeping = (each for each in quantized if each.accuracy.verdict and goal.margin_db(each.accuracy.verdict) >= 0)
    rules = best if best.plan.nodes else next(keeping, quantized[-1])
    least_db = -math.inf if goal else FLOOR.min_sqnr or 0
    return rules, [each for each in quantized if each is not rules and each.accuracy.sqnr_db >= least_db]


def _open_state(path: Path | None, source: SourceModel, device: str) -> State:
    if path is None or not path.exists():
        return State(source.fingerprint, device)
    state = _read_for(path, device)
    source.check_fingerprint(state.model, path, "Name a new file with --state, and pass this one as --seed-from.")
    return state


def _read_for(path: Path, device: str) -> State:
    state = read_state(path)
    if state.device != device:
        raise InputError(f"{path} was measured on another device: {state.device}, not {device}. Use a new file.")
    return state


def _data_check(planner: Planner, batches: Iterable[Batch], goal: Goal) -> Evaluator:
    check = Evaluator(planner.source, batches, planner.settings.scoring)
    with progress("Running the float model"):
        _ = check.reference_outputs  # now, so that the budget learns what a check costs
    check.check_goal(goal)
    if not isinstance(batches, Dataset) and goal:
        warn(f"{goal} is judged on the {check.sample_count} samples in the statistics alone. Add -d DATA for more.")
    return check


def _start(bench: DeviceBench, space: PatternSpace) -> None:
    """Builds and checks the two models that the result is held against, which also tells the budget what steps cost."""
    setup = hashlib.sha256()
    with bench.file_of(space.rules).path.open("rb") as file:
        while chunk := file.read(2**20):
            setup.update(chunk)
    for batch in bench.check.batches if bench.check else [bench.batch]:
        setup.update(repr([(name, array.shape) for name, array in batch.items()]).encode())
        setup.update(b"".join(array.tobytes() for array in batch.values() if not array.dtype.hasobject))
    if (scoring := space.rules.planner.settings.scoring) != Scoring():
        metric = scoring.metric  # a function's own text holds its address, which differs from run to run
        name = getattr(metric, "__qualname__", type(metric).__qualname__) if callable(metric) else metric
        setup.update(repr(replace(scoring, metric=name)).encode())
    if bench.state.setup not in ("", setup.hexdigest()):
        warn(f"{bench.state_path} was measured with other settings or data, so the search starts again.")
        bench.state = replace(bench.state, duels={}, sqnr_db={})
    bench.state.setup = setup.hexdigest()
    with progress("Building the baselines", 2) as advance:
        for title, candidate in (("float", space.float), ("rule-based", space.rules)):
            try:
                bench.stopwatch(candidate)()
            except BuildError as error:
                raise VerificationError(
                    f"The {title} model fails on {bench.timer.device}, so there is nothing to tune from:\n{error}"
                ) from error
            if bench.check is not None:
                (bench.margin_db if bench.goal else bench.sqnr)(candidate)
            advance("")
    bench.save()


def _final(bench: DeviceBench, descent: Descent) -> tuple[Candidate, str, tuple[Finalist, ...]]:
    """Times them all afresh, since the readings that chose the winner flatter it."""
    names: dict[Candidate, str] = {}
    for name, candidate in ((FLOAT, descent.float), (RULES, descent.rules), (TUNED, descent.best)):
        names.setdefault(candidate, name)
    bench.keep_only(*names)
    with progress("Timing the finalists"):
        ratios = [bench.sqnr(candidate) if bench.check else None for candidate in names]
        stopwatches = [bench.stopwatch(candidate) for candidate in names]
        intervals = side_by_side(stopwatches, lambda: bench.budget.allows(reading=len(names), write=1, load=1))
    finalists = {
        candidate: Finalist(name, time.median, time.low, time.high, sqnr, descent.reaches_goal(candidate))
        for (candidate, name), time, sqnr in zip(names.items(), intervals, ratios, strict=True)
    }
    winner = min(finalists, key=lambda candidate: (not finalists[candidate].accurate, finalists[candidate].latency_ms))
    return winner, names[winner], tuple(finalists.values())


def _judge(verdict: Verdict, goal: Goal, bench: DeviceBench, unquantized: Candidate) -> tuple[Gate, ...]:
    gates = goal.gates(verdict)
    if missed := [gate for gate in gates if not gate.passed]:
        failed = next((gate for gate in goal.gates(bench.accuracy(unquantized)) if not gate.passed), missed[0])
        why = failed.why or f"even with nothing quantized, the model reaches only {gate_figure(failed)}"
        raise VerificationError(
            f"No model keeps {goal}, so nothing was written: {why}. "
            "Lower it; for TensorRT, --high-precision fp32 may also help."
        )
    if not goal and (complaint := verdict.complaint(POOR_DB)):
        flag = "--min-score" if verdict.score else "--min-sqnr"
        warn(f"The result is poor: {complaint}. Pass {flag} to put accuracy before speed.")
    return gates
