"""The one table of what operators do to their values, and the walks that follow from it."""

from collections.abc import Collection

from qdqtool.graph.model import Node, Tensor

RESHAPING_OPS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
LAYOUT_OPS = (*RESHAPING_OPS, "Transpose", "Identity", "Cast")
"""They return all their input's values unchanged, so a runtime can carry 8-bit data through them."""
MOVING_OPS = (
    *(*RESHAPING_OPS, "Transpose", "Identity", "Expand", "Tile", "Concat", "Split"),
    *("Slice", "Gather", "GatherND", "GatherElements", "Pad", "Trilu", "DepthToSpace", "SpaceToDepth", "Where"),
)
"""They copy values, and compute nothing."""
COMMUTES_WITH_Q = (*LAYOUT_OPS, "MaxPool")
"""Quantizing before them gives the same result as quantizing after them."""
NEVER_GROWING_OPS = (*MOVING_OPS, "Relu", "Gelu", "HardSwish", "Neg", "Abs", "Max", "ReduceMax", "ReduceMin")
BOUNDED_OPS = ("Softmax", "Sigmoid", "HardSigmoid", "Tanh", "Erf", "Sin", "Cos", "Sign", "Softsign")
"""Their results lie between -1 and 1."""
OVERFLOWING_OPS = ("Exp", "ReduceSum", "ReduceProd", "ReduceL1", "ReduceLogSumExp", "CumProd", "Reciprocal")
"""Ordinary inputs can take their results past the range of FP16."""
_ROUNDING_OPS = ("Floor", "Ceil", "Round")
MUST_STAY_EXACT_OPS = (*_ROUNDING_OPS, "Mod", "Range", "CumSum", "GridSample", "RoiAlign", "NonMaxSuppression")
"""They work on positions or counts, where a rounding error is another result."""
POSITION_SLOTS = {
    **dict.fromkeys((*_ROUNDING_OPS, "OneHot", "NonMaxSuppression"), (0,)),
    **dict.fromkeys(("GridSample", "RoiAlign", "MaxRoiPool"), (1,)),
    "Mod": (0, 1),
}
"""The inputs that are taken as positions or counts, even where they are floats."""
SIZE_SLOTS = {
    **dict.fromkeys(("ConstantOfShape", "Loop"), (0,)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Pad", "Split", "TopK", "OneHot"), (1,)),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 4),
    "Resize": (3,),
}
"""The integer inputs whose values set the size of a result."""
COMPARING_OPS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "Sign", "NonZero", "Unique")
CHOOSING_OPS = ("ArgMax", "ArgMin", "Hardmax", "TopK", "NonMaxSuppression")
"""They pick the best of their input."""
SELECTING_OPS = ("NonZero", "Compress", "Unique", "NonMaxSuppression")
"""How much they return depends on the values."""
PERIODIC_OPS = ("Sin", "Cos", "Tan")
SHAPE_OPS = ("Shape", "Size")
"""They read no values."""
CLAMP_OPS = ("Relu", "Clip")
POINTWISE_OPS = (
    *(*CLAMP_OPS, "LeakyRelu", "PRelu", "Elu", "Sigmoid", "HardSigmoid", "Swish", "HardSwish", "Gelu", "Mish"),
    *("Softplus", "Tanh", "Erf", "Add", "Sub", "Mul", "Div"),
)
"""Activations, and the arithmetic that exporters spell them out in."""
POOL_OPS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
RANDOM_OPS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")


def producer_past(tensor: Tensor, ops: Collection[str]) -> Node | None:
    """The first node upstream of `tensor` that is none of `ops`, following their first inputs."""
    node = tensor.producer
    while node is not None and node.is_a(*ops):
        node = node.inputs[0].producer
    return node


def result_past(tensor: Tensor, ops: Collection[str]) -> Tensor:
    """What `tensor` has become after the run of `ops` that alone read its values."""
    while is_private(tensor) and (reader := value_consumers(tensor)[0]).is_a(*ops):
        tensor = reader.outputs[0]
    return tensor


def value_consumers(tensor: Tensor) -> list[Node]:
    """The nodes that depend on the tensor's values, once for each time that they read it."""
    return [node for node in tensor.outputs if not node.is_a(*SHAPE_OPS)]


def is_private(tensor: Tensor) -> bool:
    """Whether its values are read just once, and not returned, so that a change to them reaches one node."""
    return len(value_consumers(tensor)) == 1 and not tensor.is_output


def is_nearest_resize(node: Node) -> bool:
    """Whether it is a Resize that only copies values."""
    return node.is_a("Resize") and node.attrs.get("mode", "nearest") == "nearest"


def is_in_loop(node: Node) -> bool:
    """Whether the node is in the body of a Loop or a Scan, at any depth."""
    return any(not owner.is_a("If") for owner in node.enclosing)
