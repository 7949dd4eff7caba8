"""What `quantize` decides by running the model."""

import itertools
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from calib_formats.dataset import Dataset
from qdqtool import quantize
from qdqtool.emission.emit import emit
from qdqtool.errors import InputError, VerificationError
from qdqtool.evaluation.gates import Goal
from qdqtool.graph.files.to_onnx import to_onnx
from qdqtool.notices import display
from qdqtool.search import remedies
from qdqtool.search.budget import Budget
from qdqtool.search.rounding import gptq
from qdqtool.search.search import search
from qdqtool.search.split import DataSplit
from qdqtool.settings import Scoring
from tests.support.fitted import plan_for, planner_for, uneven
from tests.support.graphs import C, Net, convnet, mlp, transformer
from tests.support.judging import model_sqnr, outputs_of
from tests.support.tower import DEPLOYED, tower


def test_a_bolder_loss_wins_where_it_is_better_on_other_data_too():
    """A quarter of the channels are loud, and the first loss equalizes only the loudest tenth."""
    net, sizes = Net(), np.where(np.arange(C) % 4, 1.0, 100.0)
    x = net.input("n", 64, C, make=lambda random, shape: random.standard_normal(shape) * sizes)
    model = net.model(net.MatMul(x, net.normal(C, C, fan_in=C) / sizes[:, None]))
    planner = planner_for(model, net.batches())
    cautious, chosen = to_onnx(emit(planner.model, planner.fit(planner.place()))), quantize(model, net.batches()).proto
    assert model_sqnr(model, chosen, net.batches(seed=2)) > model_sqnr(model, cautious, net.batches(seed=2)) + 3


def test_attention_goes_to_int8_when_that_costs_little():
    net, width = Net(), 2 * C
    x = net.input("n", 16, width)
    context = net.attention(*(net.linear(x, width, width) for _ in range(3)))
    faint = net.Mul(net.linear(context, width, width), 0.25)
    model = net.model(net.linear(net.Add(x, faint), width, width))
    assert plan_for(model, net.batches()).nodes["scores"].format == "int8"


def test_attention_stays_float_when_int8_would_hurt():
    net, width = Net(), 2 * C
    x = net.input("n", 16, width)
    q, k, v = (net.linear(x, width, width) for _ in range(3))
    context = net.attention(net.Div(q, uneven(width, 300)), net.Mul(k, uneven(width, 300)), v)
    plan = plan_for(net.model(net.linear(context, width, width)), net.batches())
    assert plan.nodes.keys().isdisjoint({"scores", "context"}) and len(plan.nodes) == 4
    assert plan.skipped["scores"].code == "float"  # for accuracy, and not for speed


def deep(spiky=(2,), layers=6):
    """Residual blocks. The `spiky` ones read tokens of which a few are far larger than the rest, to no effect."""
    net, width = Net(), 128
    x = net.input("n", 32, width)
    loudness = net.constant(np.where(np.arange(32) == 0, 300.0, 1.0)[:, None])
    for index in range(layers):
        hidden = net.Mul(x, loudness) if index in spiky else x
        hidden = net.MatMul(hidden, net.weight(width, width, fan_in=width), name=f"layer{index}")
        x = net.layer_norm(net.Add(x, net.Div(hidden, loudness) if index in spiky else hidden), width)
    return net, net.model(x)


def test_with_no_goal_a_good_result_pays_for_nothing():
    net, model = deep(spiky=(), layers=3)
    plain, result = (quantize(model, net.batches(5), effort=effort) for effort in ("fast", "default"))
    assert (result.coverage, result.held_out) == (100, True)
    assert result.estimate.milliseconds <= 1.02 * plain.estimate.milliseconds
    assert result.sqnr_db == pytest.approx(model_sqnr(model, result.proto, net.batches(seed=9)), abs=0.5)


def test_with_no_goal_a_short_result_takes_only_what_is_cheap():
    net, model = deep()
    plain, result = (quantize(model, net.batches(5), effort=effort) for effort in ("fast", "default"))
    assert "layer2" in {name for used in result.remedies for name in used.nodes}
    assert model_sqnr(model, result.proto, net.batches(seed=9)) > plain.sqnr_db + 10
    assert result.coverage >= 95
    assert result.estimate.speedup >= 0.9 * plain.estimate.speedup


def test_a_layer_that_the_first_attribution_misses_is_found_by_the_next(monkeypatch):
    net, model = deep(layers=4)
    wanted_db = model_sqnr(model, quantize(model, net.batches(5)).proto, net.batches(seed=9))
    measure, calls = remedies.measure_sensitivity, itertools.count()

    def blind_at_first(*arguments):
        found, sight = measure(*arguments), 1 if next(calls) else 1e-9
        return replace(found, noises={p: n * (sight if "layer2" in p.nodes else 1) for p, n in found.noises.items()})

    monkeypatch.setattr(remedies, "measure_sensitivity", blind_at_first)
    result = quantize(model, net.batches(5), min_sqnr=wanted_db - 3, shapes="x=512x32x128")
    assert [used.nodes for used in result.remedies if used.remedy_code == "float"] == [("layer2",)]


@pytest.mark.parametrize(("min_score", "is_wide"), [(50, False), (99.9, True)])
def test_many_samples_are_run_only_while_a_score_is_in_doubt(min_score, is_wide):
    net, model = mlp()
    batches, goal = net.batches(40), Goal(min_score=min_score)
    planner = planner_for(model, batches, min_score=min_score, scoring=Scoring(metric="top1"))
    outcome = search(planner, DataSplit(planner, Dataset(batches.__iter__, len(batches))), goal, Budget())
    counts = [each.evaluator.sample_count for each in (outcome.selected, *outcome.frontier)]
    assert (max(counts) > 64) == is_wide


def with_a_close_call_held_out(model, width):
    """Clear votes for one class each, and one that leads by less than a step of INT8, but more than one of FP16."""
    for seed in range(20):
        random = np.random.default_rng(seed)
        rows = (np.eye(width)[random.integers(width, size=120)] + random.uniform(0, 0.01, (120, width))).astype("f")
        rows[-1, :2], rows[-1, 2:] = (0.504, 0.505), random.uniform(0, 0.01, width - 2)
        batches = [{"x": each} for each in np.split(rows, 15)]
        if any((each["x"] == rows[-1]).all() for each in planner_for(model, batches).stats.held_out_samples.values()):
            return batches
    raise AssertionError


def test_one_close_call_among_few_held_out_samples_does_not_cost_the_speed_unless_they_are_the_users_own():
    net, width = Net(), 512
    model = net.model(net.MatMul(net.MatMul(net.input("n", width), np.eye(width)), np.eye(width)))
    batches = with_a_close_call_held_out(model, width)
    options = {"min_score": 98, "metric": "top1", "shapes": f"x=4096x{width}", "effort": "fast"}
    result = quantize(model, batches, **options)
    assert (result.format, result.checked_samples, result.held_out) == ("int8", 64, False)
    assert result.score.value == result.gates[0].value == 100 * 63 / 64
    strict = quantize(model, batches, validation_data=batches[-4:], **options)
    assert (strict.checked_samples, strict.held_out, strict.score.value) == (32, True, 100)


def test_a_goal_is_met_on_other_data_by_mending_the_culprit_alone():
    net, model = deep()
    result = quantize(model, net.batches(5), min_sqnr=28)
    assert [used.nodes for used in result.remedies if used.remedy_code != "refit"] == [("layer2",)]
    assert [gate.passed for gate in result.gates] == [True]
    assert model_sqnr(model, result.proto, net.batches(seed=9)) > 27.5


def test_a_goal_that_one_exclusion_reaches_is_reached_and_no_slower():
    net, model = tower(6, culprit=2)
    by_hand = quantize(model, net.batches(8), effort="fast", exclude="conv2", shapes=DEPLOYED)
    goal_db = model_sqnr(model, by_hand.proto, net.batches(seed=9)) - 1
    result = quantize(model, net.batches(8), min_sqnr=goal_db, shapes=DEPLOYED)
    assert model_sqnr(model, result.proto, net.batches(seed=9)) > goal_db > 25
    assert result.estimate.speedup >= by_hand.estimate.speedup / 1.02 > 1.1


@pytest.mark.parametrize("min_sqnr", [20, 42])
@pytest.mark.parametrize("build", [mlp, convnet, transformer])
def test_with_a_goal_the_result_is_never_slower_than_fp16(build, min_sqnr):
    net, model = build()
    result = quantize(model, net.batches(), min_sqnr=min_sqnr)
    assert result.estimate.speedup >= 1
    assert model_sqnr(model, result.proto, net.batches(seed=9)) > min_sqnr - 0.5


def test_with_no_goal_15_db_are_kept_whatever_that_costs_but_not_at_the_fast_effort():
    net, model = tower(culprit=1)
    plain, result = (quantize(model, net.batches(), effort=each, shapes=DEPLOYED) for each in ("fast", "default"))
    plain_db, result_db = (model_sqnr(model, each.proto, net.batches(seed=9)) for each in (plain, result))
    assert plain_db < 15 < result_db
    assert (plain.is_poor, result.is_poor, result.format) == (True, False, "int8")
    assert result.estimate.milliseconds > 1.1 * result.frontier[0].milliseconds


def test_with_no_goal_a_score_of_90_is_kept_too():
    """Its classes differ so little that noise far below the signal changes the best one."""
    net = Net()
    hidden = net.Relu(net.linear(net.input("n", C)))
    model = net.model(net.MatMul(hidden, net.normal(C, 1) + 0.01 * net.normal(C, C)))
    data = net.batches(50, seed=9)

    def agreement(result):
        return np.mean(outputs_of(model, data).argmax(axis=1) == outputs_of(result.proto, data).argmax(axis=1))

    plain, result = (quantize(model, net.batches(24), effort=each, metric="top1") for each in ("fast", "default"))
    assert model_sqnr(model, plain.proto, data) > 15
    assert agreement(plain) < 0.9 <= agreement(result)


def test_a_goal_out_of_reach_gives_the_best_figure_and_writes_nothing(tmp_path):
    net, model = deep(layers=3)
    with pytest.raises(VerificationError, match=r"--min-sqnr 90 was not reached: the best was") as raised:
        quantize(model, net.batches(5), min_sqnr=90, output=tmp_path / "out.onnx")
    assert 35 < raised.value.details["sqnr_db"] < 90
    assert not list(tmp_path.iterdir())


def test_validation_data_decides_and_is_what_the_figure_is_of():
    net, model = deep(layers=3)
    other = net.batches(3, seed=4)
    result = quantize(model, net.batches(2), min_sqnr=28, validation_data=other)
    assert (result.checked_samples, result.held_out) == (12, True)
    assert result.sqnr_db == pytest.approx(model_sqnr(model, result.proto, other), abs=0.3)


def test_a_spent_budget_keeps_the_best_so_far(tmp_path):
    net, model = tower(culprit=1)
    result = quantize(model, net.batches(5), budget=1e-6, min_sqnr=28, shapes=DEPLOYED)
    assert (result.finished, result.format) == (False, "fp16")
    with pytest.raises(VerificationError, match="best model so far"):
        quantize(model, net.batches(5), budget=1e-6, min_sqnr=90, output=tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("goal", [{}, {"min_sqnr": 20}])
def test_the_budget_ends_gptq_between_two_layers(monkeypatch, goal):
    rounded, apply = [], gptq.apply_gptq
    monkeypatch.setattr(gptq, "apply_gptq", lambda *arguments: rounded.append(1) or apply(*arguments))
    monkeypatch.setattr("qdqtool.search.budget.monotonic", lambda: 100.0 * len(rounded))
    net, model = tower()
    result = quantize(model, net.batches(3), effort="best", budget=50, shapes=DEPLOYED, **goal)
    assert (len(rounded), result.finished, result.format) == (1, False, "int8")


def test_ctrl_c_keeps_the_best_so_far():
    @contextmanager
    def impatient(description, total):
        if description == "Trying remedies":
            raise KeyboardInterrupt
        yield lambda note: None

    net, model = deep(spiky=(), layers=3)
    token = display.set(impatient)
    try:
        result = quantize(model, net.batches(5))
    finally:
        display.reset(token)
    assert (result.finished, result.coverage) == (False, 100)


@pytest.mark.parametrize(("given", "words"), [({"random_data": True}, "random data"), ({}, "needs samples")])
def test_a_goal_needs_real_samples(given, words):
    with pytest.raises(InputError, match=words):
        quantize(deep(layers=1)[1], min_sqnr=20, **given)
