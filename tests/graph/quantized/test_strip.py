import numpy as np
import onnx
import pytest
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from qdqtool import InputError, exclude, quantize
from tests.support.graphs import C, Net, convnet, mlp, save, transformer
from tests.support.judging import assert_sound, dequantized_operands, rtx_errors, run_in_ort, weights_of, worst_sqnr


@pytest.fixture
def strip(tmp_path):
    def strip(model, *patterns, **selectors):
        result = exclude(model, patterns, strip=tmp_path / "stripped.onnx", **selectors)
        stripped = onnx.load(tmp_path / "stripped.onnx")
        onnx.checker.check_model(stripped, full_check=True)
        return stripped, result.stripped

    return strip


def ops(model):
    return [node.op_type for node in model.graph.node]


def packed():
    net, width = Net(), 2 * C
    x = net.input("batch", 16, width)
    context = net.attention(*net.Split(net.linear(x, width, 3 * width, name="qkv"), axis=-1, outputs=3))
    return net, net.model(net.linear(context, width, width, name="out"))


def lopsided():
    """Fitting equalizes and shifts such an input."""
    net = Net()
    gains = np.geomspace(0.1, 30, C)
    x = net.input("batch", 16, C, make=lambda random, shape: (random.standard_normal(shape) + 9) * gains)
    return net, net.model(net.Add(net.MatMul(x, net.normal(C, C) / gains[:, None]), net.weight(C)))


def by_onnx_runtime(folder, net, model):
    class Reader(CalibrationDataReader):
        batches = iter(net.batches())

        def get_next(self):
            return next(self.batches, None)

    path = folder / "ort.onnx"
    quantize_static(save(folder, model)[0], path, Reader(), per_channel=True, activation_type=QuantType.QUInt8)
    return onnx.load(path)


def test_a_shared_pair_stays_for_the_other_readers(strip):
    net, model = transformer()
    quantized = quantize(model, net.batches()).proto
    stripped, report = strip(quantized, "k")
    assert dequantized_operands(stripped) == dequantized_operands(quantized) | {"k": 0}
    assert report.nodes == report.dequantized_weights == ("k",)
    assert_sound(model, stripped, net.batches())
    assert not rtx_errors(stripped)


@pytest.mark.parametrize("build", [convnet, transformer, packed, lopsided])
@pytest.mark.parametrize("flags", [{}, {"format": "fp8"}, {"target": "ort-cpu"}, {"recipe": "int8-per-token"}])
def test_stripping_every_node_leaves_only_the_rounding_of_the_weights(strip, build, flags):
    net, model = build()
    quantized, batches = quantize(model, net.batches(), **flags).proto, net.batches()
    stripped, _ = strip(quantized, ".")
    assert not {"QuantizeLinear", "DequantizeLinear", "ReduceMax"} & set(ops(stripped))
    expected = run_in_ort(model, batches)
    assert worst_sqnr(expected, run_in_ort(stripped, batches)) > worst_sqnr(expected, run_in_ort(quantized, batches))


def test_a_split_layer_answers_to_its_name(strip):
    net, model = packed()
    stripped, report = strip(quantize(model, net.batches()).proto, "qkv")
    assert report.nodes == ("qkv/part0", "qkv/part1", "qkv/part2")
    assert dequantized_operands(stripped)["out"] == 2


def test_stripped_parts_are_not_split_again(strip):
    net, model = packed()
    stripped, _ = strip(quantize(model, net.batches()).proto, "qkv")
    assert ops(quantize(stripped, net.batches()).proto).count("MatMul") == ops(stripped).count("MatMul") == 6


def test_blocked_weights(strip):
    net, model = mlp()
    quantized = quantize(model, format="int4", block_size=16, high_precision="fp32").proto
    stripped, _ = strip(quantized, op="MatMul")
    assert "DequantizeLinear" not in ops(stripped)
    assert worst_sqnr(run_in_ort(quantized, net.batches()), run_in_ort(stripped, net.batches())) > 100


def test_float_weights_come_back_exactly_and_a_shared_transpose_is_copied(strip):
    net = Net()

    def pair(tensor):
        return net.DequantizeLinear(net.QuantizeLinear(tensor, 0.03, np.int8(0)), 0.03, np.int8(0))

    x, weight = pair(net.input(16, C)), net.weight(C, C, name="w")
    turned = net.Transpose(pair(weight))
    quantized = net.model(net.MatMul(x, turned, name="a"), net.MatMul(x, turned, name="b"))
    stripped, report = strip(quantized, "a")
    assert report.dequantized_weights == ()
    (batch,) = net.batches(1)
    ((a, b),) = run_in_ort(stripped, [batch])
    np.testing.assert_allclose(a, batch["x"] @ weights_of(quantized)["w"].T, atol=1e-5)
    np.testing.assert_array_equal(b, run_in_ort(quantized, [batch])[0][1])


def test_the_relu_that_a_range_stood_for_comes_back(strip, tmp_path):
    net = Net()
    model = net.model(net.Relu(net.conv(net.Relu(net.conv(net.input(2, C, 8, 8), name="a")), name="b")))
    quantized = by_onnx_runtime(tmp_path, net, model)
    assert "Relu" not in ops(quantized)

    stripped, _ = strip(quantized, op="Conv")
    assert [op for op in ops(stripped) if op != "Identity"] == ["Conv", "Relu", "Conv", "Relu"]
    assert worst_sqnr(run_in_ort(model, net.batches()), run_in_ort(stripped, net.batches())) > 38
    for name, other in ("ab", "ba"):
        stripped, _ = strip(quantized, name)
        assert dequantized_operands(stripped) == {name: 0, other: 2}
        assert_sound(model, stripped, net.batches(), runs=[run_in_ort])


def test_pairs_around_layout_nodes_go_too(strip, tmp_path):
    net, model = convnet()
    stripped, _ = strip(by_onnx_runtime(tmp_path, net, model), "head")
    producers = {node.output[0]: node for node in stripped.graph.node}
    flatten = producers[next(node for node in stripped.graph.node if node.name == "head").input[0]]
    assert (flatten.op_type, producers[flatten.input[0]].op_type) == ("Flatten", "GlobalAveragePool")


def test_the_command_says_that_the_weights_are_dequantized(cli, tmp_path):
    net, model = mlp()
    quantize(model, net.batches(), output=tmp_path / "q.onnx")
    run = cli("exclude", tmp_path / "q.onnx", "first", "--strip", tmp_path / "s.onnx")
    assert "dequantized" in run.stderr
    assert run.stdout == "^first$\n"
    cli("exclude", tmp_path / "q.onnx", "first", "--strip", tmp_path / "q.onnx", expect=2)


def test_nothing_to_take_off_writes_nothing(strip, tmp_path):
    net, model = mlp()
    with pytest.raises(InputError, match="None of the selected"):
        strip(quantize(model, net.batches()).proto, op="QuantizeLinear")
    assert not list(tmp_path.iterdir())
