"""The element types of quantized tensors. `schemes/table.py` says how each is laid out in a model."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from qdqtool.errors import InputError

Array = NDArray[Any]
DType = np.dtype[Any]

FLOAT32, FLOAT16, BFLOAT16 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
HALVES = (FLOAT16, BFLOAT16)
FLOAT4: DType = np.dtype(ml_dtypes.float4_e2m1fn)
FLOAT8: DType = np.dtype(ml_dtypes.float8_e4m3fn)
PRECISIONS: dict[str, DType] = {"fp32": FLOAT32, "fp16": FLOAT16, "bf16": BFLOAT16}


@dataclass(frozen=True)
class Format:
    name: str
    dtype: DType
    qmin: float
    qmax: float
    opset: int
    """The lowest opset whose Q/DQ nodes take it."""
    sm: int
    """The first GPU generation that TensorRT runs it on."""
    is_integer: bool = True
    block_size: int | None = None
    """For a format with a scale for each block, the most values that share one."""

    @property
    def is_unsigned(self) -> bool:
        """Whether it needs a zero point to hold negative values."""
        return self.qmin == 0

    @property
    def symmetric(self) -> "Format":
        """The format of the same width that is centred on zero."""
        return FORMATS[self.name.removeprefix("u")]


FORMATS = {
    element.name: element
    for element in (
        Format("int8", np.dtype(np.int8), -128, 127, opset=13, sm=75),
        Format("uint8", np.dtype(np.uint8), 0, 255, opset=13, sm=75),
        Format("fp8", FLOAT8, -448, 448, opset=19, sm=89, is_integer=False),
        Format("int4", np.dtype(ml_dtypes.int4), -8, 7, opset=21, sm=80, block_size=128),
        Format("nvfp4", FLOAT4, -6, 6, opset=23, sm=100, is_integer=False, block_size=16),
    )
}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise InputError(f'Unknown format "{name}". Choose one of: {", ".join(FORMATS)}.')
    return FORMATS[name]


def bits_of(dtype: DType) -> int:
    """The bits that ONNX stores for one element; NumPy spends a whole byte on the small types."""
    for bits in (2, 4):
        if dtype.name.removeprefix("u").startswith((f"int{bits}", f"float{bits}_")):
            return bits
    return dtype.itemsize * 8
