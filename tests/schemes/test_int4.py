from itertools import pairwise

import numpy as np
import pytest

from qdqtool import inspect, quantize
from tests.support.graphs import Net
from tests.support.judging import model_sqnr, run_in_ort, sqnr


def formats_of(result):
    return {name: group.precision for group in result.quantized for name in group.nodes}


@pytest.mark.parametrize(("asked", "blocks"), [(None, [16, 32, 64, 128]), (64, [64, 64])])
def test_each_layer_takes_the_largest_block_that_fits(asked, blocks):
    net, widths = Net(), [48, 96, 192, 256, 24, 32]
    x = net.input(8, widths[0])
    for inputs, outputs in pairwise(widths):
        x = net.linear(x, inputs, outputs)
    nodes = quantize(net.model(x), format="int4", block_size=asked).proto.graph.node
    assert [a.i for node in nodes for a in node.attribute if a.name == "block_size"] == blocks


def residual_model():
    net = Net()
    x = net.input(2, 16, 64)
    for number in range(12):
        x = net.Add(x, net.Mul(net.linear(net.Tanh(x), 64, 64, name=f"block{number}"), 4.0 if number == 5 else 0.2))
    return net, net.model(net.linear(x, 64, 16, name="head"))


def test_a_small_head_keeps_8_bits_without_data():
    formats = formats_of(quantize(residual_model()[1], format="int4"))
    assert formats.pop("head") == "int8" and set(formats.values()) == {"int4"}


def test_the_search_lifts_the_sensitive_layer_and_few_others():
    net, model = residual_model()
    random = np.random.default_rng(1)
    result = quantize(model, [{"x": net.makers["x"](random)} for _ in range(8)], format="int4")
    lifted = {layer.node: layer.asked for layer in inspect(result.proto).layers if layer.asked != "int4 weights"}
    assert lifted.keys() == {"block5", "head"} and lifted["block5"] == "int8 weights"


def test_without_data_the_weights_do_not_shrink():
    """The least squared error alone would leave them at 0.99 of their size, in every layer."""
    net = Net()
    weight = np.random.default_rng(0).laplace(size=(256, 64)).astype(np.float32)
    model = net.model(net.MatMul(net.input(256, 256), weight))
    identity = [{"x": np.eye(256, dtype=np.float32)}]
    ((rounded,),) = run_in_ort(quantize(model, format="int4", high_precision="fp32").proto, identity)
    assert np.vdot(rounded, weight) / np.vdot(weight, weight) == pytest.approx(1, abs=0.001)
    plain = quantize(model, format="int4", effort="fast").proto
    assert sqnr(weight, rounded) > model_sqnr(model, plain, identity)
