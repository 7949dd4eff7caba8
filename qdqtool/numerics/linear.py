"""The arithmetic of QuantizeLinear and DequantizeLinear."""

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from qdqtool.errors import InputError
from qdqtool.numerics.formats import FLOAT16, FLOAT32, HALVES, Array, DType, Format, format_named

_FP32_MANTISSA_BITS = 23
_PIECE = 1 << 17


def quantize(x: ArrayLike, scale: ArrayLike, format: str = "int8", axis: int | None = None) -> Array:
    """`x / scale`, rounded half to even and saturated. With `axis`, `scale` has one value for each index on it."""
    values, element = _floats(x), format_named(format)
    # As in ONNX, the division happens in the scale's type; a plain number takes the type of `x`.
    divisor = np.asarray(scale) if isinstance(scale, np.ndarray | np.generic) else np.asarray(scale, values.dtype)
    divisor = _aligned(divisor if divisor.dtype in HALVES else divisor.astype(FLOAT32), values, axis)
    if not (np.isfinite(divisor) & (divisor > 0)).all():
        raise InputError(f"Every scale must be positive and finite in {divisor.dtype.name}.")
    if element.is_integer and np.isnan(values).any():
        raise InputError(f"The array holds NaN, for which {element.name} has no code.")
    with np.errstate(over="ignore"):
        return round_to(np.asarray(values / divisor, FLOAT32), element).astype(element.dtype)


def dequantize(q: ArrayLike, scale: ArrayLike, axis: int | None = None) -> Array:
    """`q * scale`, in the scale's type if that is 16 bits wide, and otherwise in float32."""
    factor, codes = _floats(scale), np.asarray(q)
    with np.errstate(over="ignore"):
        return np.asarray(codes.astype(FLOAT32) * _aligned(factor, codes, axis).astype(FLOAT32)).astype(factor.dtype)


def quantize_per_token(x: ArrayLike, format: str = "int8") -> tuple[Array, Array]:
    """Quantize each row of the last axis with a scale of its own. Returns the codes and the scales."""
    values, element = _floats(x), format_named(format)
    if values.ndim == 0:
        raise InputError("Per-token quantization needs at least one axis, but got a scalar.")
    if element.is_unsigned:
        raise InputError(f'Per-token quantization has no zero point, so it needs a signed format, not "{format}".')
    largest = np.abs(values).max(axis=-1, keepdims=True, initial=0)
    if not np.isfinite(largest).all():
        raise InputError("A row holds NaN or inf, so no scale fits it.")
    scale = largest / values.dtype.type(element.qmax)
    # Below the normal numbers, the nearest scale can be zero, or so much too small that it clips.
    is_tiny = scale < smallest_normal(values.dtype)
    scale[is_tiny] = round_scale_up(largest[is_tiny].astype(FLOAT32) / np.float32(element.qmax), values.dtype)
    return quantize(values, scale, format), scale


def round_to(scaled: Array, format: Format, qmin: float | None = None, qmax: float | None = None) -> Array:
    """The nearest values that `format` holds, still as float32."""
    low, high = format.qmin if qmin is None else qmin, format.qmax if qmax is None else qmax
    clipped = np.array(np.clip(scaled, low, high), FLOAT32, copy=None)
    if format.is_integer:
        return np.rint(clipped, out=clipped)
    # Adding a far larger power of two makes float32 round at the format's last bit. Casting is many times slower.
    magnitude, limits = np.abs(clipped), ml_dtypes.finfo(format.dtype)
    exponent = np.asarray(np.maximum(magnitude, np.float32(limits.smallest_normal))).view(np.uint32) & 0x7F800000
    large = np.asarray(exponent + np.uint32((_FP32_MANTISSA_BITS - limits.nmant) << _FP32_MANTISSA_BITS)).view(FLOAT32)
    return np.asarray(np.copysign((magnitude + large) - large, clipped))


def round_quotient(values: Array, scale: Array, format: Format, bounds: tuple[float, float], dtype: DType) -> Array:
    """`round_to` of `values / scale`, as `dtype`. It goes piece by piece, so that a weight is never copied whole."""
    codes = np.empty_like(values, dtype)
    with np.nditer(
        [values, scale, codes],
        ["external_loop", "buffered", "zerosize_ok"],
        [["readonly"], ["readonly"], ["writeonly"]],
        buffersize=_PIECE,
    ) as pieces:
        for piece, divisor, out in pieces:
            out[...] = round_to(piece / divisor, format, *bounds)
    return codes


def smallest_normal(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).smallest_normal)


def round_scale_up(scale: ArrayLike, dtype: DType) -> Array:
    """The scale as `dtype` holds it, in float32: positive, finite, and never smaller, which would clip."""
    limits = ml_dtypes.finfo(dtype)
    floor = limits.smallest_subnormal if dtype == FLOAT16 else limits.smallest_normal
    wanted = np.clip(np.asarray(scale, FLOAT32), float(floor), float(limits.max))
    stored = np.asarray(wanted).astype(dtype)
    too_small = stored.astype(FLOAT32) < wanted
    bits = stored.view(f"u{dtype.itemsize}")
    return np.asarray(bits + too_small.astype(bits.dtype)).view(dtype).astype(FLOAT32)


def broadcast_scale(scale: Array, shape: tuple[int, ...], axis: int | None, block_size: int | None = None) -> Array:
    """A scale for each tensor, channel or block, shaped to broadcast against `shape`."""
    if axis is None:
        return scale
    if block_size:
        return np.repeat(scale, block_size, axis=axis)[tuple(slice(size) for size in shape)]
    return scale.reshape([-1 if index == axis % len(shape) else 1 for index in range(len(shape))])


def _floats(x: ArrayLike) -> Array:
    values = np.asarray(x)
    return values if values.dtype in HALVES else values.astype(FLOAT32, copy=False)


def _aligned(scale: Array, values: Array, axis: int | None) -> Array:
    if axis is not None and not -values.ndim <= axis < values.ndim:
        raise InputError(f"Axis {axis} does not exist in an array of shape {values.shape}.")
    if scale.size == 1:
        return scale.reshape(())
    if axis is not None and scale.size == values.shape[axis]:
        return broadcast_scale(scale, values.shape, axis)
    if scale.ndim == values.ndim and all(s in (1, v) for s, v in zip(scale.shape, values.shape, strict=True)):
        return scale
    advice = "Pass the axis that it runs along." if axis is None else f"Axis {axis} needs {values.shape[axis]} scales."
    raise InputError(f"A scale of shape {scale.shape} does not fit an array of shape {values.shape}. {advice}")
