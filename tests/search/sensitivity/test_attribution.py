"""The noise that the search blames on each layer, against quantizing that layer alone."""

from dataclasses import replace

import numpy as np
import pytest

from qdqtool.emission.emit import emit
from qdqtool.graph.files.to_onnx import to_onnx
from qdqtool.search.budget import Budget
from qdqtool.search.candidate import Candidate
from qdqtool.search.sensitivity.attribution import measure_sensitivity, solve_noises
from qdqtool.search.split import DataSplit
from qdqtool.search.units import find_parts
from tests.support.fitted import planner_for
from tests.support.graphs import Net
from tests.support.judging import model_sqnr


@pytest.mark.parametrize("layers", [4, 20], ids=["one by one", "all at once"])
def test_the_noisy_layers_are_found_and_their_noise_is_right(layers):
    net, width = Net(), 64
    x = total = net.input("n", 32, width)
    sizes = np.ones(layers)
    sizes[[1, 3]] = 10, 5
    for index, size in enumerate(sizes):
        hidden = net.MatMul(net.Tanh(net.Add(x, net.weight(width))), net.weight(width, width), name=f"layer{index}")
        total = net.Add(total, net.Mul(hidden, float(size)))
    model = net.model(total)
    planner = planner_for(model, net.batches(5), high_precision="fp32")
    plan, evaluator = planner.fit(planner.place()), DataSplit(planner).selection
    noises = measure_sensitivity(
        Candidate(planner, plan, evaluator), find_parts(planner.model, plan.nodes), Budget()
    ).noises
    worst = sorted(noises, key=noises.get, reverse=True)[:2]
    assert [part.nodes for part in worst] == [("layer1",), ("layer3",)]
    for part in worst:
        alone = to_onnx(emit(planner.model, replace(plan, nodes={name: plan.nodes[name] for name in part.nodes})))
        assert -10 * np.log10(noises[part]) == pytest.approx(model_sqnr(model, alone, evaluator.batches), abs=1)


@pytest.mark.parametrize("seed", range(3))
def test_beside_a_ruined_part_the_quiet_ones_are_not_taken_for_silent(seed):
    random, runs, parts = np.random.default_rng(seed), 12, 200
    noises = np.exp(1.5 * random.standard_normal(parts))
    guess = noises * np.exp(random.standard_normal(parts))
    noises[0] = 3 * noises.sum()
    signs, (first, second) = random.choice([-1.0, 1.0], (runs, parts)), np.triu_indices(runs)
    changes = signs @ (random.standard_normal((parts, 500)) * np.sqrt(noises / 500)[:, None])
    found = solve_noises(signs[first] * signs[second], (changes @ changes.T)[first, second], guess)
    assert found[0] == pytest.approx(noises[0], rel=0.3) and (found > noises / 1000).all()
    assert noises[np.argsort(-found)[1 : parts // 4]].sum() > 0.6 * noises[1:].sum()
