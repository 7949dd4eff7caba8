"""`qdqtool quantize`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import onnx
from typing_extensions import Unpack

from calib_formats import DataOptions
from calib_formats.dataset import Dataset
from calib_formats.files import atomic_outputs
from qdqtool.cost.estimate import Estimate
from qdqtool.cost.measured import Measurement
from qdqtool.efforts import PLAIN
from qdqtool.errors import InputError, VerificationError
from qdqtool.evaluation.accumulator import check_scoring
from qdqtool.evaluation.gates import Gate, Goal, all_passed
from qdqtool.evaluation.scores.score import Score
from qdqtool.graph.files.load import ModelSource, load_model
from qdqtool.graph.files.save import save_model
from qdqtool.graph.files.to_onnx import to_onnx
from qdqtool.notices import warn
from qdqtool.placement.imported import half_precision_of, needs_import
from qdqtool.plan import Plan
from qdqtool.search.budget import Budget
from qdqtool.search.saved_plan import complete_plan
from qdqtool.search.search import Outcome, search
from qdqtool.search.split import DataSplit
from qdqtool.settings import Settings
from qdqtool.source import SourceModel
from qdqtool.storage.plan_file import read_plan, write_plan
from qdqtool.targets.table import TARGETS
from qdqtool.targets.tensorrt.engine.refusals import Refusal
from qdqtool.targets.tensorrt.intended import unrepaired, warn_of_refusals
from qdqtool.workflows import quantize_notices as notices
from qdqtool.workflows.boundary import DataSource, StrPath, check_outputs, model_outputs, plan_outputs, user_errors
from qdqtool.workflows.calibrate import CalibrateResult
from qdqtool.workflows.calibration_input import CalibrationInput, open_calibration, open_planner
from qdqtool.workflows.configure import Flags, given_flags, resolve_settings
from qdqtool.workflows.data import open_data
from qdqtool.workflows.delivery import deliverable
from qdqtool.workflows.measured import read_measured
from qdqtool.workflows.rewrite_check import check_rewrite
from qdqtool.workflows.summary import (
    FrontierRow,
    NodeGroup,
    RemedyUsed,
    format_of,
    frontier_of,
    paying_batch,
    remedies_of,
    summarize,
)

_FIXED_BY_A_PLAN = ("format", "target", "gpu", "tensorrt", "effort", "high_precision", "opset", "algorithms")
_ADDED_TO_A_PLAN = ("exclude", "exclude_op", "exclude_from", "keep_fp32", "io_type", "metric", "score_output", "shapes")


@dataclass(frozen=True)
class QuantizeResult:
    model: Path | None
    output: Path | None
    """None if the model was an `onnx.ModelProto` and no output was named. The result is then in `proto`."""
    plan: Path | None
    format: str
    """That of the winner, which is its float type if no quantized model was faster."""
    target: str
    effort: str
    high_precision: str
    opset: int
    calibration: str
    """What the ranges came from: "data", "random", "cache", "none", or "int8" for a rewritten INT8 model."""
    quantized: tuple[NodeGroup, ...]
    left_in_float: tuple[NodeGroup, ...]
    kept_in_fp32: tuple[NodeGroup, ...]
    steps: Mapping[str, int]
    coverage: float | None
    sqnr_db: float | None
    """Of the worst output that decides, against the input model's, on `checked_samples` samples. None with none."""
    checked_samples: int
    input_bytes: int | None
    output_bytes: int | None
    estimate: Estimate | None
    shapes: Mapping[str, tuple[int, ...]]
    """The input shapes that the estimate is for."""
    shapes_source: str
    """Those of "deployment", which `shapes` gives, or else of "calibration"."""
    pays_from_batch: int | None
    """If the estimate is under 1.1x, the batch from which it would reach that."""
    frontier: tuple[FrontierRow, ...]
    score: Score | None
    score_reason: str | None
    held_out: bool
    """Whether the checked samples were kept out of the statistics that the model was fitted to."""
    is_poor: bool
    """Whether, with no goal given, the accuracy is too low to ship. A warning then says why."""
    refusals: tuple[Refusal, ...]
    """What TensorRT will refuse in it, and no repair could remove."""
    remedies: tuple[RemedyUsed, ...]
    finished: bool
    """False if `budget` or Ctrl-C ended the search."""
    gates: tuple[Gate, ...]
    proto: onnx.ModelProto | None = field(default=None, repr=False, compare=False)


@user_errors()
def quantize(
    model: ModelSource,
    data: DataSource | None = None,
    *,
    output: StrPath | None = None,
    plan: StrPath | None = None,
    save_plan: StrPath | None = None,
    stats: StrPath | CalibrateResult | None = None,
    random_data: bool = False,
    data_options: DataOptions | None = None,
    custom_op_libraries: Sequence[StrPath] = (),
    min_sqnr: float | None = None,
    min_score: float | None = None,
    budget: float | None = None,
    validation_data: DataSource | None = None,
    measured: StrPath | None = None,
    **flags: Unpack[Flags],
) -> QuantizeResult:
    """Write a Q/DQ model. `flags` are the command line's settings, such as `format="fp8"` or `exclude=["head"]`.

    With `min_sqnr` or `min_score`, it is the fastest model found that keeps them, which may be the float one. It is
    checked on held-out samples, or on `validation_data`. If none does, `VerificationError` gives the best figure.
    `measured` is a package for trtexec that has run, whose device and layer times then decide what is fast.
    """
    time, settings = Budget(budget), resolve_settings(flags, min_sqnr, min_score)
    goal = Goal(settings.min_sqnr, settings.min_score)
    source, saved, plan_files = SourceModel(load_model(model), custom_op_libraries), None, []
    if plan is not None:
        saved, arrays = read_plan(Path(plan))
        source.check_fingerprint(saved.model, Path(plan), "Make a plan for this model with --save-plan.")
        settings, plan_files = _settings_of(saved, settings, flags), [Path(plan), arrays]
    if needs_import(source, settings, saved, has_ranges=stats is not None or random_data):
        source, settings = replace(source, is_imported=True), _rewrite_settings(source, settings, stats, random_data)
    settings, engines = _for_device(source, settings, measured, saved)
    finds_stats = saved is None and not source.is_imported
    given = open_calibration(source, settings, data, stats, random_data, data_options, finds_stats=finds_stats)
    validation = None
    if validation_data is not None:
        validation = open_data(validation_data, source.original, data_options, source.libraries, replayable=True)
    _check_goal(source, settings, goal, given, validation)
    path = Path(output) if output else source.default_output_path(f"{settings.format_name}.onnx")
    plan_path = Path(save_plan) if save_plan else None
    written = chain(model_outputs(path, source.original), plan_outputs(plan_path))
    check_outputs(
        written,
        [
            *source.original.files,
            *given.files,
            *settings.files,
            settings.scoring,
            data_options,
            *plan_files,
            *custom_op_libraries,
            *(validation.paths if validation else ()),
        ],
    )

    planner = replace(open_planner(source, settings, given, saved), measured=engines)
    split = DataSplit(planner, given.dataset, given.stored is None, validation, chooses=saved is None)
    if goal and split.test is not None:
        split.test.check_goal(goal)
    outcome = search(planner, split, goal, time) if saved is None else Outcome(complete_plan(planner, saved, split))
    best = outcome.best
    is_held_out = split.is_held_out and best.evaluator is split.test
    notices.refuse_if_empty(best)
    notices.explain_input(best.planner, best.plan, flags if saved is None else None)
    is_for_timing = best.plan.source == "random" and best.accuracy.verdict is not None  # its values mean nothing
    if best.accuracy.fault and not is_for_timing:
        raise VerificationError(f"{best.accuracy.fault}\nNothing was written.")
    if complaint := None if goal or is_for_timing else notices.complaint_about(best):
        warn(complaint)
    gates = goal.gates(best.accuracy.verdict, "there were no samples to run")
    if all_passed(gates) or not outcome.finished:
        result = _save(outcome, goal, gates, is_held_out, bool(complaint), path, plan_path)
    if not all_passed(gates):
        raise notices.missed_goal(goal, gates, best, None if outcome.finished else path)
    notices.warn_of_doubts(goal, outcome, is_held_out)
    return result


def _for_device(
    source: SourceModel, settings: Settings, folder: StrPath | None, saved: Plan | None
) -> tuple[Settings, tuple[Measurement, ...]]:
    """The settings for the GPU and the TensorRT that `--measured` ran on, and the engines that were timed there."""
    if folder is None:
        return settings, ()
    if saved is not None:
        raise InputError("--measured cannot change a plan. Leave out --plan, or give it to inspect for the estimate.")
    if TARGETS[settings.target].cost_model is None:
        raise InputError(f"--measured holds TensorRT's times, which say nothing of {settings.target}. Leave it out.")
    gpu, tensorrt, engines = read_measured(folder, source.prepared, settings.gpu, settings.tensorrt)
    settings = replace(settings, gpu=gpu, tensorrt=tensorrt)
    TARGETS[settings.target].validate(settings)
    return settings, engines


def _check_goal(
    source: SourceModel, settings: Settings, goal: Goal, given: CalibrationInput, validation: Dataset | None
) -> None:
    check_scoring(source.original, settings.scoring, goal.min_score)
    if goal and given.is_random:
        raise InputError(f"{goal} means nothing on random data. Pass real data with -d.")
    if goal and given.dataset is None and given.stored is None and validation is None:
        raise InputError(f"{goal} needs samples to run. Pass data with -d or --validation-data.")


def _save(
    outcome: Outcome,
    goal: Goal,
    gates: tuple[Gate, ...],
    is_held_out: bool,
    is_poor: bool,
    path: Path | None,
    plan_path: Path | None,
) -> QuantizeResult:
    best, source = outcome.best, outcome.best.planner.source
    model, plan, verdict, evaluator = best.emit(), best.plan, best.accuracy.verdict, best.evaluator
    probe = check_rewrite(source, model, plan, evaluator) if source.is_imported else evaluator
    warn_of_refusals(refusals := unrepaired(model))
    known_db = verdict.typical_db if verdict and probe is evaluator and not best.accuracy.fault else math.inf
    (delivered, plan), summary = deliverable(model, plan, probe, known_db), summarize(best)
    with atomic_outputs() as outputs:
        size = None if path is None else save_model(delivered, path, outputs)
        if plan_path is not None:
            write_plan(plan, plan_path, outputs)
    shapes = best.planner.deployment.shapes_at(1)
    return QuantizeResult(
        model=source.path,
        output=path,
        plan=plan_path,
        format=format_of(plan),
        **{name: getattr(plan, name) for name in ("target", "effort", "high_precision")},
        opset=model.opset,
        calibration="int8" if source.is_imported else plan.source,
        **vars(summary),
        shapes={spec.name: shapes[spec.name] for spec in model.inputs if spec.name in shapes},
        shapes_source="deployment" if plan.deployment_shapes else "calibration",
        pays_from_batch=paying_batch(best, summary.estimate),
        frontier=frontier_of(outcome, summary, goal),
        sqnr_db=verdict.sqnr_db if verdict else None,
        score=verdict.score if verdict else None,
        score_reason=verdict.reason if verdict else None,
        checked_samples=0 if evaluator is None else evaluator.sample_count,
        held_out=is_held_out,
        is_poor=is_poor,
        refusals=refusals,
        remedies=remedies_of(outcome, summary.estimate),
        finished=outcome.finished,
        gates=gates,
        input_bytes=source.size_bytes,
        output_bytes=size,
        proto=to_onnx(delivered) if path is None else None,
    )


def _settings_of(plan: Plan, settings: Settings, flags: Flags) -> Settings:
    """A plan has its settings already. Only exclusions, --keep-fp32, --io-type and --shapes can be added to it."""
    given = given_flags(flags)
    for name, value in given.items():
        if name not in _ADDED_TO_A_PLAN and (name not in _FIXED_BY_A_PLAN or value != getattr(plan, name)):
            raise InputError(f"--{name.replace('_', '-')} cannot change a plan. Edit the plan, or leave out --plan.")
    settings = replace(settings, **{name: getattr(plan, name) for name in _FIXED_BY_A_PLAN})
    if plan.gpu or plan.tensorrt:
        TARGETS[plan.target].validate(settings)
    return settings


def _rewrite_settings(source: SourceModel, settings: Settings, stats: object, random_data: bool) -> Settings:
    """The settings for an INT8 model, which brings its own ranges and float type."""
    if stats is not None or random_data:
        raise InputError(
            "An INT8 model is rewritten with the ranges that it has, so --stats and --random-data do not apply. "
            "Leave them out, or quantize the float model with --format fp8."
        )
    settings = replace(settings, high_precision=settings.high_precision or half_precision_of(source.original))
    return replace(settings, effort=PLAIN.name, algorithms={}, method=None, stats=None, random_data=False)
