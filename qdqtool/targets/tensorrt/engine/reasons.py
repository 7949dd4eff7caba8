"""The reasons that `inspect` and `build` give for what TensorRT does with a model."""

from qdqtool.reasons import ReasonCode

_LEAVE = " Leave it in FP16."
_REQUANTIZE = " Run qdqtool quantize on the float model."


class Cause(ReasonCode):
    """Why a quantized layer runs in float, attention does not fuse, or a Q or DQ is a layer of its own."""

    UNEXPLAINED = "No known rule explains it. --layer-info shows the engine's layers."
    NOT_LISTED = "The layer report does not show how it runs, so it is counted as float."

    CONV_TRANSPOSE = (
        "TensorRT RTX runs ConvTranspose in float, with or without Q/DQ. "
        "Regular TensorRT can run one in 8 bits if it is INT8, 2-D and ungrouped."
    )
    TURING_CONV = "TensorRT RTX has no 8-bit Conv for SM75, though regular TensorRT has. Audit with --sm 80."
    ONE_OPERAND = "Only one operand comes from a DequantizeLinear, and 8-bit arithmetic needs both."
    WIDE_TYPE = "TensorRT has no {format} arithmetic."
    ACTIVATION_SCALES = (
        "An activation has several scales, and 8-bit kernels take one. "
        "For a scale a token, divide before a Q/DQ pair of scale 1, and multiply after the MatMul."
    )
    BLOCK_SCALES = "The weight has scales in blocks, which TensorRT dequantizes before it multiplies."
    SCALE_AXIS = "The weight's scales lie along axis {axis}, not along its output channels (axis {output_axis})."
    LARGE_KERNEL = "An {format} Conv runs in 8 bits up to {limit} kernel positions; this is {kernel}. Use INT8."
    UNSPLIT_PROJECTION = (
        "It computes Q, K and V together from a stored 8-bit weight with a scale a channel. "
        "Split it in three, as qdqtool quantize does."
    )

    FP8_GROUPED_CONV = (
        "TensorRT has no optimized FP8 kernel for a grouped or depthwise Conv, whatever its operands' types say. "
        "Use INT8, or leave it in FP16."
    )
    FP8_THIN_CONV = (
        "An FP8 Conv with {limit} or fewer channels in or out may have no kernel: "
        "such builds have failed on Hopper and Blackwell. Use INT8, or leave it in FP16."
    )

    ATTENTION_FP32 = "FP32 attention does not fuse. Quantize with --high-precision fp16."
    ATTENTION_LARGE_HEAD = "Attention fuses up to head size {limit}, and this has {head}."
    ATTENTION_FORM = "Attention does not fuse, since {cause}."
    ATTENTION_NAN_GUARD = "8-bit attention does not fuse across an IsNaN after its Softmax." + _LEAVE
    ATTENTION_PARTIAL = "There is no Q/DQ on {operands}. Attention fuses with Q/DQ on all of Q, K, V and P, or none."
    ATTENTION_HEAD_SIZE = "{format} attention fuses at head sizes {sizes}, and this has {head}." + _LEAVE
    ATTENTION_TOO_SHORT = "{format} attention fuses from sequence {limit}, and this reaches {sequence}." + _LEAVE
    ATTENTION_TOO_LONG = (
        "{format} attention fuses up to sequence {limit}, and this reaches {sequence}. "
        "Lower MAX in --shapes, or leave it in FP16."
    )
    ATTENTION_NO_READER = (
        "{format} attention fuses only if its result goes straight to a QuantizeLinear, with no Mul between."
    )

    WEIGHT_EXPANDED = "In this engine, the weight is expanded to float before the layer that reads it."
    FLOAT_READER = "What reads this DequantizeLinear runs in float, so the pair only adds rounding and time."
    MODEL_INPUT = "It quantizes an input of the model, which no earlier layer can do. This is expected."
    SHARED_INPUT = "Its input is also used by another node, so the layer before it has to write float."
    FLOAT_PRODUCER = "The {op} before it runs in a kernel that writes float only."


class Refused(ReasonCode):
    """Why TensorRT does not build a model."""

    QUANTIZED_BIAS = "The bias is quantized to INT32, and TensorRT takes biases in float only." + _REQUANTIZE
    UNSUPPORTED_TYPE = "TensorRT has no Q/DQ of type {format}." + _REQUANTIZE
    OLD_GPU = "{format} needs SM{needed} or later, and the target is SM{sm}. Use --format int8."
    NOT_ON_PLATFORM = "{problem} Quantize again with the same --gpu and --tensorrt."
    CHANNEL_SCALES = "An FP8 MatMul takes a scale for each channel only from TensorRT {since} on. Use --format int8."
    ZERO_POINT = "The zero point is nonzero, and TensorRT quantizes symmetrically only." + _REQUANTIZE
    BAD_SCALE = "A scale is zero, negative or NaN, as a tiny one becomes in FP16." + _REQUANTIZE
    BAD_BLOCK_SCALE = (
        "A scale is zero or negative. TensorRT RTX takes that for INT4, and regular TensorRT does not." + _REQUANTIZE
    )
    UNSIGNED = "Early releases of TensorRT 10 take no UINT8 Q/DQ, even with a zero point of 0." + _REQUANTIZE
    ODD_INT4 = (
        "Early releases of TensorRT 10 take no INT4 weight whose last axis is odd. Exclude the layer, or upgrade."
    )
    HALF_SCALES = (
        "Some releases of TensorRT fail on Q/DQ with 16-bit scales, as 10.16 has on Orin. "
        "Quantize with --high-precision fp32."
    )
    MIXED_OPERANDS = "One operand is FP8 and the other INT8. Give both the same format."
    NOT_IN_RTX = "TensorRT RTX lacks {op}. Build with regular TensorRT, or export the model without it."
    INTEGER_OPERATOR = "TensorRT takes Q/DQ nodes, not ONNX Runtime's integer operators." + _REQUANTIZE
    NEEDS_PLUGIN = 'The operator "{op}" needs a TensorRT plugin. Unless TensorRT ships one, pass --plugin LIBRARY.'
    UNSUPPORTED_OPERATOR = "TensorRT does not implement {op}. Export the model without it."
    SEQUENCE = "TensorRT has no sequences. qdqtool quantize replaces those that are read at constant places."
    ORT_OPERATOR = "TensorRT lacks ONNX Runtime's {op}. qdqtool quantize spells out its usual forms."
    NEWER_OPERATOR = "TensorRT has {op} from {since} on. qdqtool quantize --tensorrt spells out its usual forms."
    OPERATOR_FORM = "TensorRT takes no {op} with {form}. qdqtool quantize spells out its usual forms."
    OPERATOR_TYPE = "TensorRT has no {op} in {format}." + _REQUANTIZE
    INNER_UINT8 = (
        "TensorRT takes UINT8 only at a model's inputs and outputs. "
        "qdqtool quantize removes it around Casts, moves, comparisons and plain arithmetic."
    )
    FREE_RANK = (
        "The rank of this {op}'s result depends on the run, and an engine's ranks are fixed. qdqtool quantize gives "
        "a Squeeze its axes, and removes an If that fixed sizes decide; otherwise, export with those sizes fixed."
    )
    FLOAT_SHAPE_INPUT = (
        'The float input "{name}" decides the size of this {op}\'s result, and TensorRT takes sizes only from integer '
        "inputs. Export the model with that input as a constant, or in two parts that meet here."
    )
    NARROWED = (
        "The model asks for FP32 here, but TensorRT dropped the Casts around the layer and computes it in 16 bits. "
        "Quantize the float model again, with its neighbours in --keep-fp32 too if this remains."
    )
    CRASHED = "TensorRT crashed: a bug in it or in a plugin, or too little memory. Try another version or back end."
    OUT_OF_MEMORY = "There is too little GPU memory. Lower MAX in --shapes."
    NO_KERNEL = (
        "TensorRT has no kernel for these layers in these types on this GPU, or too little memory to try one. "
        "Exclude the layers that it names, or use another format."
    )
    NO_ATTENTION_KERNEL = (
        "TensorRT has no fused kernel for this Attention node, and will not take it apart. It has none for FP32."
    )
    SHAPES = "The shapes do not fit the model. Give each dynamic input its range with --shapes NAME=MIN:OPT:MAX."
    UNEXPLAINED = "qdqtool knows no more of the cause than TensorRT says."


class Limit(ReasonCode):
    """Why a profile gives a sequence or a cache less headroom than usual."""

    SHAPES = "The profile stops at a length of {length}: beyond it, the shapes do not fit at this node."
    POSITION_TABLE = "The profile stops at a length of {length}, where the model's table of positions ends."
    FUSED_ATTENTION = (
        "The profile stops at a length of {length}: beyond it, 8-bit attention does not fuse. "
        "For more, quantize with attention left in FP16."
    )
