"""What is written is right in a default ONNX Runtime session, and is the same engine to TensorRT."""

import numpy as np
import onnx
import pytest

import qdqtool
from qdqtool.graph.files.load import load_model
from qdqtool.graph.files.to_onnx import to_onnx
from qdqtool.graph.quantized import barriers
from qdqtool.workflows import delivery
from tests.support.graphs import C, Net, convnet, mlp, transformer
from tests.support.judging import ops, rtx_kernels, run_in_ort, worst_sqnr


def large_bias():
    """In steps of the input's scale times the weight's, it is past FP16."""
    net = Net()
    first = net.Conv(net.input(2, C, 4, 4), net.weight(C, C, 1, 1), net.normal(C) * 8)
    return net, net.model(net.conv(net.conv(first), name="last"))


def clipped():
    net = Net()
    return net, net.model(net.linear(net.Clip(net.linear(net.input(2, 16, C)), 0.0, 6.0)))


def fixed_mlp():
    return mlp(batch=2)


def in_default_session(model, quantized, batches):
    return worst_sqnr(run_in_ort(model, batches), run_in_ort(quantized, batches, optimize=True))


CASES = [
    (large_bias, {"effort": "fast"}),
    (mlp, {"format": "fp8"}),
    (convnet, {"format": "fp8", "high_precision": "fp32"}),
    (clipped, {"format": "fp8", "high_precision": "fp32"}),
    (convnet, {"opset": 21}),
    (fixed_mlp, {"opset": 23}),
]


@pytest.mark.parametrize(("make", "settings"), CASES)
def test_the_optimizer_does_no_harm(make, settings):
    net, model = make()
    quantized, batches = qdqtool.quantize(model, net.batches(), **settings).proto, net.batches(2, seed=2)
    as_written = worst_sqnr(run_in_ort(model, batches), run_in_ort(quantized, batches))
    assert in_default_session(model, quantized, batches) > as_written - 1 > 20
    assert ops(quantized).count("Sum") <= ops(quantized).count("QuantizeLinear") + 1


@pytest.mark.parametrize(("make", "format"), [(convnet, "int8"), (convnet, "fp8"), (transformer, "int8")])
def test_barriers_cost_tensorrt_no_kernel(make, format):
    net, model = make()
    bare = load_model(qdqtool.quantize(model, net.batches(), format=format).proto)
    guarded = to_onnx(barriers.with_barriers(bare, everywhere=True))
    assert ops(to_onnx(bare)).count("Sum") == 0 < ops(guarded).count("Sum")
    assert rtx_kernels(guarded) == rtx_kernels(to_onnx(bare)) != []


def test_harm_that_no_rule_foresees_is_found_by_running(monkeypatch):
    monkeypatch.setattr(barriers, "_harmed", lambda pair, opset: ())
    net, model = large_bias()
    quantized = qdqtool.quantize(model, net.batches(), effort="fast").proto
    assert in_default_session(model, quantized, net.batches(2, seed=2)) > 25


def test_a_result_that_stays_wrong_is_not_written(monkeypatch, tmp_path):
    monkeypatch.setattr(delivery, "with_barriers", lambda model, everywhere: model)
    net, model = large_bias()
    with pytest.raises(qdqtool.VerificationError, match="wrong in a default ONNX Runtime session"):
        qdqtool.quantize(model, net.batches(), effort="fast", output=tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


def test_one_sample_that_rounding_tips_is_no_fault_of_the_optimizer(monkeypatch):
    class Tipping(delivery.OrtRunner):
        def __init__(self, model, options):
            super().__init__(model, options)
            self.first = -1 if options.optimize else 1

        def run(self, batch):
            return {name: np.concatenate([self.first * y[:1], y[1:]]) for name, y in super().run(batch).items()}

    monkeypatch.setattr(delivery, "OrtRunner", Tipping)
    net, model = convnet()
    assert qdqtool.quantize(model, net.batches(8)).sqnr_db > 25


def test_a_stripped_model_keeps_its_barriers_and_its_gpu(tmp_path):
    net, model = large_bias()
    quantized = qdqtool.quantize(model, net.batches(), effort="fast", gpu="t4").proto
    qdqtool.exclude(quantized, "^last$", strip=tmp_path / "stripped.onnx")
    assert in_default_session(model, onnx.load(tmp_path / "stripped.onnx"), net.batches(2, seed=2)) > 25
    assert qdqtool.inspect(tmp_path / "stripped.onnx").estimate.gpu == "t4"


def test_a_sum_of_the_user_is_kept():
    net = Net()
    model = net.model(net.Relu(net.Sum(net.input(2, C, dtype=np.float32))))
    assert ops(to_onnx(load_model(model))) == ["Sum", "Relu"]
