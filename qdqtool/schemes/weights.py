"""The layouts of a quantized weight: a scale for each output channel, or for each block of input channels."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from qdqtool.graph.evaluate import Shape
from qdqtool.graph.model import Model, Node, Tensor, Weight
from qdqtool.graph.operators.specs import WeightedOp
from qdqtool.numerics.formats import FLOAT32, Array, DType
from qdqtool.numerics.linear import broadcast_scale, round_quotient, round_scale_up, round_to, smallest_normal
from qdqtool.plan import Quantizer
from qdqtool.reasons import Reason, Why
from qdqtool.settings import BLOCK_SIZES

_CHUNK = 1 << 16
_SCALE_ROUNDING = 2.0**-9
"""If storing a scale moves it by more than this share, the weights are rounded for the stored one."""


@dataclass(frozen=True)
class PerChannel:
    """`DQ(codes, scale)`, with a scale for each output channel, stored in the layer's float type."""

    candidates: tuple[float, ...]
    """The multiples of the min-max scale that a search tries."""
    is_coarse: bool = True
    """Whether that search pays at the default effort."""
    takes_factors: ClassVar[bool] = True
    """Whether its scales can take a factor for each output channel after they are fitted."""

    def place(self, layer: WeightedOp, format: str, block_size: int | None) -> Quantizer | Reason:
        """The site of the layer's weight, or why it cannot have one."""
        return Quantizer(format, axis=layer.output_axis)

    def scale_shape(self, layer: WeightedOp, site: Quantizer) -> Shape:
        return (layer.weight_shape[layer.output_axis],)

    def storable(self, scales: Array, precision: DType) -> Array:
        """The scales as the model can hold them."""
        return round_scale_up(scales, precision)

    def minmax_scale(self, layer: WeightedOp, values: Array, site: Quantizer, precision: DType) -> Array:
        """`amax / qmax`: the scales that just hold every weight."""
        others = tuple(axis for axis in range(values.ndim) if axis != site.axis)
        amax = np.maximum(values.max(axis=others), -values.min(axis=others))
        return _usable(amax / np.float32(site.bounds[1]), precision)

    def search_scale(
        self, layer: WeightedOp, values: Array, site: Quantizer, precision: DType, h: Array | None, power: int = 2
    ) -> Array:
        """For each channel or block, the candidate with the least `sum_i h_i |w_i - round(w_i / s) s|^power`.

        `h` is the variance of each input channel, which is the diagonal of the layer's Hessian. None weighs all alike.
        """
        rows = _rows(layer, values, site)
        groups, outputs, inputs, volume = layer.to_matrix(values).shape
        h = np.ones(groups * inputs) if h is None or not h.any() else h + h.mean() / 100
        weighting = np.repeat(h / h.max(), volume).astype(FLOAT32).reshape(groups, -1, rows.shape[1])
        numbers = np.arange(len(rows))
        group_of, block_of = numbers // (outputs * weighting.shape[1]), numbers % weighting.shape[1]
        candidates = self.storable(np.outer(self.candidates, _row_scales(rows, site, precision)), precision)
        errors = np.empty(candidates.shape, FLOAT32)
        for start in range(0, len(rows), stride := max(1, _CHUNK // rows.shape[1])):
            part = slice(start, start + stride)
            importance = weighting[group_of[part], block_of[part]]
            for number, scale in enumerate(candidates[:, part]):
                scaled = rows[part] / scale[:, None]
                scaled -= round_to(scaled, site.element, *site.bounds)
                roots = scaled ** (power // 2)
                sums = np.einsum("rk,rk->r", roots * importance, roots)
                errors[number, part] = sums * (scale / candidates[0, part]) ** power
        return self._arrange(candidates[errors.argmin(axis=0), numbers], layer)

    def rounding_error(self, values: Array, site: Quantizer) -> Array:
        """The weight minus what it becomes once it is quantized and dequantized."""
        if site.codes is not None:
            return np.asarray(values - self.decode(site))
        assert site.scale is not None
        scale = broadcast_scale(site.scale, values.shape, site.axis, site.block_size)
        codes = round_quotient(values, scale, site.element, site.bounds, FLOAT32)
        return np.subtract(values, np.multiply(codes, scale, out=codes), out=codes)

    def decode(self, site: Quantizer) -> Array:
        """The float weight that a site's codes stand for."""
        assert site.codes is not None and site.scale is not None
        values = site.codes.astype(FLOAT32)
        return np.multiply(values, broadcast_scale(site.scale, values.shape, site.axis, site.block_size), out=values)

    def encode(self, layer: WeightedOp, weight: Weight, site: Quantizer, precision: DType, factors: Array) -> Quantizer:
        """The site with the codes and scales to store, after the output channels have taken `factors`."""
        assert site.scale is not None
        factors = broadcast_scale(factors, weight.shape, layer.output_axis) if site.block_size else factors
        scale = (site.scale * factors).reshape(site.scale.shape)
        with np.errstate(over="ignore"):
            nearest = round_scale_up(scale.astype(precision), precision)
        is_close = np.abs(nearest - scale) <= scale * _SCALE_ROUNDING
        stored = np.where(is_close, nearest, round_scale_up(scale, precision))
        if site.codes is not None and is_close.all():
            return replace(site, scale=stored)
        divisor = broadcast_scale(np.where(is_close, scale, stored), weight.shape, site.axis, site.block_size)
        codes = round_quotient(weight.values, divisor, site.element, site.bounds, site.element.dtype)
        return replace(site, scale=stored, codes=codes)

    def store(self, model: Model, name: str, site: Quantizer) -> list[Tensor]:
        """The constants of an encoded weight."""
        assert site.codes is not None and site.scale is not None
        arrays = {
            site.format: site.codes,
            "scale": site.scale,
            "zero_point": np.zeros_like(site.scale, site.codes.dtype),
        }
        return [model.constant(f"{name}_{suffix}", array) for suffix, array in arrays.items()]

    def emit(self, model: Model, name: str, site: Quantizer, stored: list[Tensor], near: Node) -> Tensor:
        """The float weight that the `stored` constants stand for."""
        given = {key: value for key in ("axis", "block_size") if (value := getattr(site, key)) is not None}
        return model.add("DequantizeLinear", stored, f"{name}_dq", near, dtype=FLOAT32, **given)

    def _arrange(self, scales: Array, layer: WeightedOp) -> Array:
        """One scale for each of `_rows`, in the shape that DequantizeLinear takes."""
        return scales


class PerBlock(PerChannel):
    """A scale for each run of `block_size` input channels of each output channel. By default, the longest that fits."""

    def place(self, layer: WeightedOp, format: str, block_size: int | None) -> Quantizer | Reason:
        if layer.is_convolution or len(layer.weight_shape) != 2 or layer.weight_index != 1:
            return Why.NOT_A_MATRIX(format=format.upper())
        sizes = (block_size,) if block_size else BLOCK_SIZES
        if not (fitting := [size for size in sizes if layer.in_channels % size == 0]):
            return Why.BLOCK_MISFIT(block_size=min(sizes))
        return Quantizer(format, axis=layer.input_axis, block_size=max(fitting))

    def scale_shape(self, layer: WeightedOp, site: Quantizer) -> Shape:
        return tuple(
            n // (site.block_size or 1) if axis == site.axis else n for axis, n in enumerate(layer.weight_shape)
        )

    def minmax_scale(self, layer: WeightedOp, values: Array, site: Quantizer, precision: DType) -> Array:
        return self._arrange(self.storable(_row_scales(_rows(layer, values, site), site, precision), precision), layer)

    def unshrunk(self, layer: WeightedOp, values: Array, site: Quantizer, precision: DType) -> dict[str, Array]:
        """The site's codes, and scales under which each block's error is at right angles to the block."""
        assert site.scale is not None
        codes = round_to(values / broadcast_scale(site.scale, values.shape, site.axis, site.block_size), site.element)
        rows = _rows(layer, values, site)
        energy, overlap = (
            self._arrange(np.einsum("rk,rk->r", rows, each), layer) for each in (rows, _rows(layer, codes, site))
        )
        is_usable = (overlap > 0) & (energy > 0) & np.isfinite(energy)
        scale = np.divide(energy, overlap, out=site.scale.copy(), where=is_usable)
        return {"codes": codes.astype(site.element.dtype), "scale": self.storable(scale, precision)}

    def _arrange(self, scales: Array, layer: WeightedOp) -> Array:
        by_output = scales.reshape(layer.out_channels, -1)
        return by_output if layer.output_axis == 0 else np.ascontiguousarray(by_output.T)


def _rows(layer: WeightedOp, values: Array, site: Quantizer) -> Array:
    """The weight with one row for each scale."""
    matrix = layer.to_matrix(values)
    return np.ascontiguousarray(matrix).reshape(-1, site.block_size or matrix.shape[2] * matrix.shape[3])


def _row_scales(rows: Array, site: Quantizer, precision: DType) -> Array:
    qmin, qmax = map(np.float32, site.bounds)
    return _usable(np.maximum(rows.max(axis=1) / qmax, rows.min(axis=1) / qmin), precision)


def _usable(scale: Array, precision: DType) -> Array:
    """The scales as stored. A channel of zeros gets a typical one, which keeps a bias quantized with it in range."""
    typical = max(float(np.median(scale)), smallest_normal(precision)) if scale.any() else 1.0
    return round_scale_up(np.where(scale > 0, scale, typical), precision)
