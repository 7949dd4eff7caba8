import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.helper import make_node as node
from onnx.reference import ReferenceEvaluator

from qdqtool.graph.files.load import load_model
from qdqtool.graph.files.to_onnx import to_onnx
from qdqtool.runtimes.onnxruntime import OrtOptions, OrtRunner
from qdqtool.runtimes.plain_weights import with_plain_weights
from qdqtool.runtimes.reference import reference_runner
from tests.support.versions import needs_new_opsets

HALVES = pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])


def number(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def info(name, dtype, shape=None):
    return helper.make_tensor_value_info(name, number(dtype), shape)


def model_of(nodes, dtype, output=None, opset=21, **weights):
    constants = [numpy_helper.from_array(np.asarray(values), name) for name, values in weights.items()]
    graph = helper.make_graph(nodes, "g", [info("x", dtype)], [output or info("y", dtype)], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def run(proto, x):
    with reference_runner(load_model(proto)) as runner:
        return runner.run({"x": x})["y"]


def assert_as_reference(proto, x):
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(proto).run(None, {"x": x})
    actual = run(proto, x)
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def test_overflow_shows_although_onnx_runtime_hides_it():
    nodes = [
        node("Cast", ["x"], ["h"], to=number(np.float16)),
        node("Mul", ["h", "h"], ["square"]),
        node("Sqrt", ["square"], ["root"]),
        node("Cast", ["root"], ["y"], to=number(np.float32)),
    ]
    proto, x = model_of(nodes, np.float32), np.array([3, 300], np.float32)
    assert run(proto, x).tolist() == [3, np.inf]
    with OrtRunner(load_model(proto)) as plain:
        assert plain.run({"x": x})["y"].tolist() == [3, 300]


@HALVES
def test_every_node_rounds(half):
    nodes = [
        node("Mul", ["x", "w"], ["a"]),
        node("Transpose", ["a"], ["b"]),
        node("Shape", ["b"], ["shape"]),
        node("ConstantOfShape", ["shape"], ["big"], value=numpy_helper.from_array(np.array([100], half))),
        node("Add", ["b", "big"], ["c"]),
        node("Sub", ["c", "big"], ["y"]),
    ]
    assert_as_reference(model_of(nodes, half, w=normal(16).astype(half)), normal(8, 16, seed=1).astype(half))


@HALVES
@pytest.mark.parametrize("code, zero", [(np.int8, 0), (np.uint8, 120), (ml_dtypes.float8_e4m3fn, 0)])
def test_quantizers_with_half_scales(half, code, zero):
    nodes = [
        node("Relu", ["x"], ["r"]),
        node("QuantizeLinear", ["r", "s", "z"], ["q"]),
        node("DequantizeLinear", ["q", "s", "z"], ["a"]),
        node("QuantizeLinear", ["w", "ws", "wz"], ["wq"], axis=0),
        node("DequantizeLinear", ["wq", "ws", "wz"], ["b"], axis=0),
        node("Add", ["a", "b"], ["y"]),
    ]
    scales = {"s": np.array(0.0237, half), "ws": np.linspace(0.02, 0.05, 32).astype(half)}
    zeros = {"z": np.array(zero, code), "wz": np.full(32, zero, code)}
    proto = model_of(nodes, half, w=normal(32, 64).astype(half), **scales, **zeros)
    assert_as_reference(proto, normal(32, 64, seed=1).astype(half))


@HALVES
def test_int4_blocks(half):
    codes = np.random.default_rng(0).integers(-8, 8, (64, 32)).astype(ml_dtypes.int4)
    nodes = [node("DequantizeLinear", ["w", "s"], ["d"], axis=0, block_size=16), node("Mul", ["x", "d"], ["y"])]
    proto = model_of(nodes, half, w=codes, s=np.abs(normal(4, 32)).astype(half))
    assert_as_reference(proto, normal(64, 32, seed=1).astype(half))


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize(
    ("code", "scales", "layout"),
    [
        (np.int8, (), {}),
        (np.int8, (96,), {"axis": 0}),
        (np.int8, (64,), {"axis": -1}),
        (ml_dtypes.int4, (6, 64), {"axis": 0, "block_size": 16}),
        (ml_dtypes.int4, (96, 2), {"axis": 1, "block_size": 32}),
        (ml_dtypes.int4, (2, 64), {"axis": 0, "block_size": 64}),
    ],
    ids=["one scale", "rows", "columns", "blocks of rows", "blocks of columns", "a short last block"],
)
def test_weights_large_enough_to_be_spelt_out(half, code, scales, layout):
    limits = ml_dtypes.iinfo(code)
    codes = np.random.default_rng(0).integers(limits.min, limits.max + 1, (96, 64)).astype(code)
    nodes = [node("DequantizeLinear", ["w", "s"], ["d"], **layout), node("Mul", ["x", "d"], ["y"])]
    proto = model_of(nodes, half, w=codes, s=np.abs(normal(*scales)).astype(half))
    assert_as_reference(proto, normal(96, 64, seed=1).astype(half))


@HALVES
def test_bodies_round_too(half):
    def branch(op):
        return helper.make_graph([node(op, ["carried", "w"], [op])], op, [], [info(op, half)])

    steps = [
        node("If", ["going"], ["next"], then_branch=branch("Mul"), else_branch=branch("Add")),
        node("Identity", ["going"], ["still"]),
    ]
    inputs = [info("i", np.int64, []), info("going", bool, []), info("carried", half)]
    body = helper.make_graph(steps, "body", inputs, [info("still", bool, []), info("next", half)])
    loop = node("Loop", ["count", "yes", "x"], ["y"], body=body)
    proto = model_of([loop], half, count=np.int64(5), yes=np.array(True), w=(20 * normal(64)).astype(half))
    assert_as_reference(proto, normal(64, seed=1).astype(half))


@needs_new_opsets
def test_a_node_that_needs_its_real_types_keeps_them():
    nodes = [node("Mul", ["x", "x"], ["a"]), node("BitCast", ["a"], ["y"], to=number(np.uint16))]
    x = normal(16).astype(np.float16)
    np.testing.assert_array_equal(run(model_of(nodes, np.float16, info("y", np.uint16), 26), x), (x * x).view("u2"))


def test_a_sequence_of_halves():
    output = helper.make_tensor_sequence_value_info("y", number(np.float16), None)
    nodes = [node("Mul", ["x", "x"], ["a"]), node("SequenceConstruct", ["a", "x"], ["y"])]
    square, same = run(model_of(nodes, np.float16, output), np.array([300], np.float16))
    assert (square[0], same[0]) == (np.inf, 300)


def test_the_model_is_not_changed():
    model = load_model(model_of([node("Mul", ["x", "w"], ["y"])], np.float16, w=np.ones(4, np.float16)))
    before = to_onnx(model)
    with reference_runner(model):
        assert to_onnx(model) == before
    assert before.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16


def test_a_shared_dequantizer_is_not_copied_to_the_end_of_the_graph(tmp_path):
    """Its copies would run only after every weight had been dequantized, and all of them would be in memory."""
    nodes = [node("QuantizeLinear", ["x", "s", "z"], ["q"]), node("DequantizeLinear", ["q", "s", "z"], ["d"])]
    nodes += [node("Neg", ["d"], ["a"]), node("Abs", ["d"], ["b"]), node("Sub", ["a", "b"], ["y"])]
    proto = model_of(nodes, np.float32, s=np.float32(0.5), z=np.int8(0))
    options = OrtOptions(optimized_model_path=tmp_path / "loaded.onnx")
    with OrtRunner(with_plain_weights(load_model(proto)), options) as runner:
        assert runner.run({"x": np.float32([1.1, -2])})["y"].tolist() == [-2, 0]
    loaded = onnx.load(tmp_path / "loaded.onnx", load_external_data=False)
    assert [each.op_type for each in loaded.graph.node].count("DequantizeLinear") == 1
