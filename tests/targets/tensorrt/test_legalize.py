"""What a model gets last, so that its TensorRT takes it as it is meant."""

import numpy as np
import pytest

from qdqtool import inspect, quantize
from qdqtool.errors import VerificationError
from qdqtool.graph.files.load import load_model
from qdqtool.graph.files.to_onnx import to_onnx
from qdqtool.plan import Plan
from qdqtool.targets.tensorrt.legalize import legalize
from tests.support.graphs import C, Net, info
from tests.support.judging import model_sqnr, ops, rtx_errors, run_in_reference
from tests.support.rtx import build_with_rtx

EXACT_DB = 100


def heads(net, *, keys=6, groups=2):
    return net.input(2, 4, 5, 16, name="q"), *(net.input(2, groups, keys, 16, name=name) for name in "kv")


def flags(net, *shape):
    """The first query sees nothing."""
    sees = np.arange(shape[-2])[:, None] > 0
    return net.input(*shape, name="mask", dtype=bool, make=lambda random, sizes: (random.random(sizes) > 0.3) & sees)


def integers(net, high, *shape, low=0):
    return net.input(*shape, name="i", dtype=np.int64, make=lambda random, sizes: random.integers(low, high, sizes))


def cached(net):
    past = [net.input(2, 2, 3, 16, name=name) for name in ("past_key", "past_value")]
    return net.Attention(*heads(net, keys=5), net.input(5, 8, name="bias"), *past, is_causal=1, outputs=3)


def flat(net):
    q, k, v = (net.input(2, 5, width, name=name) for name, width in zip("qkv", (64, 32, 16), strict=True))
    return net.Attention(q, k, v, q_num_heads=4, kv_num_heads=2, softcap=1.5, scale=0.4)


def window(op, **attributes):
    return lambda net: net.Mul(x := net.input(12), getattr(net, op)(net.Size(x), **attributes))


RECENT = {
    "RMSNormalization": lambda net: net.RMSNormalization(net.input(2, 3, 8), net.normal(3, 8), axis=1, epsilon=0.1),
    "GroupNormalization": lambda net: net.GroupNormalization(net.input(2, 8, 3, 3), *net.normal(2, 8), num_groups=2),
    "Swish": lambda net: net.Swish(net.input(2, 8), alpha=0.5),
    "HannWindow": window("HannWindow"),
    "HammingWindow": window("HammingWindow", periodic=0),
    "BlackmanWindow": window("BlackmanWindow"),
    "STFT": lambda net: net.STFT(net.input(2, 64, 1), 8, net.normal(16), 16),
    "STFT of both sides": lambda net: net.STFT(net.input(2, 64, 1), 5, "", 12, onesided=0),
    "RotaryEmbedding": lambda net: net.RotaryEmbedding(heads(net)[0], *net.normal(2, 9, 8), integers(net, 9, 2, 5)),
    "RotaryEmbedding in part": lambda net: net.RotaryEmbedding(
        net.input(2, 5, 32), *net.normal(2, 2, 5, 4), num_heads=2, rotary_embedding_dim=8, interleaved=1
    ),
    "TensorScatter": lambda net: net.TensorScatter(net.input(2, 4, 9, 16), heads(net)[0], integers(net, 4, 2)),
    "TensorScatter in a ring": lambda net: net.TensorScatter(
        net.input(2, 4, 6, 16), heads(net)[0], integers(net, 20, 2), mode="circular"
    ),
    "Attention": lambda net: net.Attention(*heads(net), flags(net, 2, 1, 5, 6)),
    "Attention with a cache": cached,
    "Attention on three axes": flat,
    "Attention with lengths": lambda net: net.Attention(
        *heads(net, keys=9), net.input(5, 8, name="bias"), "", "", integers(net, 9, 2, low=3), is_causal=1
    ),
}


@pytest.mark.parametrize("name", RECENT)
def test_an_operator_newer_than_the_tensorrt_is_spelt_out_exactly(name):
    net = Net(24)
    outputs = RECENT[name](net)
    original = net.model(*([outputs] if isinstance(outputs, str) else outputs))
    assert "newer_operator" in {refusal.cause_code for refusal in inspect(original, tensorrt="10.3").refusals}
    legalize(model := load_model(original), Plan("", (), "fp16", "tensorrt", "fp32", tensorrt="10.3"))
    result = to_onnx(model)
    assert model_sqnr(original, result, net.batches(2), run_in_reference) > EXACT_DB
    assert name.split()[0] not in ops(result) and rtx_errors(result) == []


@pytest.mark.parametrize(("tensorrt", "stays"), [("10.14", False), ("10.15", True), (None, True)])
def test_quantize_keeps_an_operator_from_the_version_that_has_it(tensorrt, stays):
    net = Net(23)
    model = net.model(net.linear(net.RMSNormalization(net.Mul(net.linear(net.input(4, 8, C)), 500.0), np.ones(C))))
    result = quantize(model, net.batches(2), format="fp16", tensorrt=tensorrt)
    assert ("RMSNormalization" in ops(result.proto)) == stays and result.sqnr_db > 50


def test_an_attention_with_a_cache_is_spelt_out_for_any_version_and_fuses():
    net = Net(23)
    model = net.model(*cached(net))
    assert [refusal.cause_code for refusal in inspect(model).refusals] == ["operator_form"]
    audit = build_with_rtx(quantize(model, net.batches(2), format="fp16").proto).audit
    assert (audit.attention_blocks, audit.fused_attention) == (1, 1)


def test_a_squeeze_and_a_slice_get_their_axes():
    net = Net()
    rows = net.Squeeze(net.linear(net.input("n", 1, "frames", C)))
    model = net.model(info(net.Slice(rows, [0, 1], [2, 3])))
    assert [refusal.cause_code for refusal in inspect(model).refusals] == ["free_rank"]
    result = quantize(model, net.batches(2), format="fp16")
    assert result.sqnr_db > 50 and build_with_rtx(result.proto).passed


def repeated_by(counts):
    net = Net()
    x, pace = net.conv(net.input(1, C, 8, 8)), net.input(1, 1, 1, 4, name="pace")
    repeats = net.Cast(net.Ceil(net.Add(net.Sigmoid(net.Reshape(counts(net, pace), [4])), 0.5)), to=7)
    return net, net.model(info(net.Tile(x, repeats, name="stretch")))


def test_a_length_that_a_float_input_decides_is_named_before_tensorrt_refuses_it():
    net, model = repeated_by(lambda net, pace: pace)
    result = quantize(model, net.batches(2), format="fp16")
    for refusals in (inspect(model).refusals, result.refusals):
        assert [(each.cause_code, each.nodes) for each in refusals] == [("float_shape_input", ("stretch",))]
    with pytest.raises(VerificationError, match='float input "pace" decides'):
        build_with_rtx(result.proto)


def test_a_length_that_comes_out_of_a_conv_builds():
    _, model = repeated_by(lambda net, pace: net.Conv(pace, net.normal(1, 1, 1, 1)))
    assert not inspect(model).refusals and build_with_rtx(model).passed


@pytest.mark.parametrize("is_conv", [False, True])
def test_a_lone_fp32_layer_keeps_a_weight_that_overflows_fp16(is_conv):
    net = Net()
    x, weight = net.input(2, C, C, C), net.normal(*((C, C, 1, 1) if is_conv else (C, C)))
    weight.flat[0] = 1e5
    x = net.Mul(net.Relu(net.conv(x)), 0.01)
    x = net.Conv(x, weight, net.weight(C), name="wide") if is_conv else net.MatMul(x, weight, name="wide")
    model = net.model(net.conv(net.Relu(net.Transpose(x, perm=[0, 1, 3, 2]))))
    built = build_with_rtx(quantize(model, net.batches(2), format="fp16").proto)
    assert [layer.runs for layer in built.audit.layers] == ["fp16", "fp32", "fp16"]


def lone_fp32_layer(largest):
    net = Net(19, dtype=np.float16)
    weight = np.full((C, C), largest, np.float32)
    return net.model(net.Cast(net.MatMul(net.Cast(net.input(8, C), to=1), weight, name="wide"), to=10))


def test_build_fails_where_narrowing_overflows_a_weight_and_warns_elsewhere(caplog):
    with pytest.raises(VerificationError, match='"wide"') as caught:
        build_with_rtx(lone_fp32_layer(1e5))
    assert [refusal.cause_code for refusal in caught.value.details["refusals"]] == ["narrowed"]
    assert build_with_rtx(lone_fp32_layer(1)).audit.narrowed == ("wide",)
    assert "computes it in 16 bits" in caplog.text


def merged_decoder():
    """In the first step, the cache of the encoder's keys is empty, though its axis has the name of the encoder's."""
    net = Net()
    x, states, mask = (net.input("batch", *rest, name=name) for name, rest in DECODER_INPUTS.items())
    past, cross = (
        net.input("batch", "past_length", C, name="past"),
        net.input("batch", "source_length", C, name="cross"),
    )
    branches = {}
    for name, is_cached in (("then_branch", True), ("else_branch", False)):
        body = net.body(f"{name}/")
        keys = body.linear(x)
        memory = body.Mul(cross if is_cached else body.linear(states), body.Unsqueeze(mask, [2]))
        present = body.Concat(past, keys, axis=1) if is_cached else keys
        branches[name] = body.graph(info(body.Add(keys, body.ReduceMean(memory, axes=[1]))), info(present))
    y, present = net.If(net.input(1, name="cached", dtype=bool), outputs=2, **branches)
    return net, net.model(info(y, shape=("batch", "new", C)), info(present, shape=("batch", "total", C)))


DECODER_INPUTS = {"x": ("new", C), "states": ("source_length", C), "mask": ("source_length",)}


def test_a_merged_decoder_builds_for_any_batch_and_an_empty_cache_of_the_encoder():
    net, model = merged_decoder()

    def step(past):
        shapes = {"x": (1, C), "states": (9, C), "mask": (9,), "past": (past, C), "cross": (9 * bool(past), C)}
        feed = {name: net.normal(4, *shape).astype(np.float32) for name, shape in shapes.items()}
        return feed | {"cached": np.array([bool(past)])}

    result = quantize(model, [step(past) for past in (0, 1, 2, 0, 1, 2)], format="fp16").proto
    assert model_sqnr(model, result, [step(0), step(5)]) > 50
    profile = build_with_rtx(result).profile
    lengths = {name: [end[1] for end in (span.min, span.opt, span.max)] for name, span in profile.items()}
    assert (profile["x"].min[0], profile["x"].max[0]) == (1, 4)
    assert lengths["mask"] == lengths["states"] == [1, 9, 512] and lengths["cross"] == [0, 9, 512]
