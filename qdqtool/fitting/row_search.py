"""Fits the equalization and shift of activations that are scaled per token or per block, or rotated.

A scale for each token and a rotation both make the rounding error white, with one step for a whole row. For sampled
rows `z = rotate((x - shift) / f)` of shape (R, C) and sampled weight rows `v = rotate(w * f)` of shape (O, C), the
error in the outputs is

    (mean_r step(z_r)^2 * sum(v^2) + mean_r sum(z_r^2) * sum_o step(v_o)^2) / 12,    step = amax / qmax
"""

import math
from collections.abc import Iterator

import numpy as np

from qdqtool.errors import InputError
from qdqtool.fitting.activations import for_each_group, searchable_channels, shift_fits
from qdqtool.fitting.context import FitContext
from qdqtool.fitting.error_model import evenly
from qdqtool.fitting.groups import Group
from qdqtool.fitting.range_search import WORTHWHILE, ActivationQParams
from qdqtool.numerics.formats import FLOAT32, Array
from qdqtool.numerics.nvfp4 import global_scale, round_blocks
from qdqtool.numerics.rotation import rotate
from qdqtool.plan import Plan, Quantizer
from qdqtool.reasons import Reason, Step
from qdqtool.stats import ChannelStats

_ALPHAS = (0.25, 0.5, 0.75, 1.0)
_HEADROOM = 1.25
"""A static range holds this much more than the sampled rows, whose rotated values are close to Gaussian."""


def search_rows(plan: Plan, context: FitContext) -> Plan:
    """Give each such group the factors `spread ** alpha / rms(w) ** (1 - alpha)`, and the shift, that cost least."""

    def fit(group: Group) -> ActivationQParams | None:
        site, block = group.quantizer, plan.nodes[group.sites[0][0].name].rotation
        if site is None or not (block or site.element.block_size or (site.per_token and site.element.is_integer)):
            return None
        if (stats := searchable_channels(group, context)) is None:
            if block and not site.per_token:
                raise InputError(
                    f'A rotation of "{group.tensor}" needs its statistics. Pass -d, without --effort fast.'
                )
            return None
        rows = (_Blocks if site.element.block_size else _Rows)(stats, group, site, block)
        shifts = [None, rows.mean] if "shift" in plan.enabled and group.can_shift else [None]
        factors = list(rows.candidates()) if "equalization" in plan.enabled and group.can_equalize else []
        options = [(shift, *option) for shift in shifts for option in [group.equalization or (None, None), *factors]]
        shift, f, step = min(
            options, key=lambda o: rows.error(*o[:2]) / WORTHWHILE ** sum(a is not None for a in o[:2])
        )
        if shift is not None and not shift_fits(shift, group, plan):
            shift, f, step = min(options[: len(factors) + 1], key=lambda option: rows.error(*option[:2]))
        steps = (step, None if shift is None else Step.SHIFTED(), Step.ROTATED(block=block) if block else None)
        scale = rows.static_amax(shift, f) / site.element.qmax or 1
        return ActivationQParams(scale, equalization=f, shift=shift, steps=tuple(filter(None, steps)))

    return for_each_group(plan, context, fit)


class _Rows:
    """Sampled inputs and weights. A very large row, such as a first token, counts by its relative error."""

    def __init__(self, stats: ChannelStats, group: Group, site: Quantizer, block: int | None) -> None:
        self.stats, self.site, self.block, width = stats, site, block, stats.rows.shape[1]
        matrices = [layer.to_matrix(layer.node.inputs[layer.weight_index].values)[0, ..., 0] for layer in group.layers]
        self.weights = np.concatenate([matrix[evenly(sum(map(len, matrices)), width)] for matrix in matrices])
        energy = np.einsum("rc,rc->r", stats.rows, stats.rows, dtype=np.float64)
        importance = 1 / np.maximum(energy, np.median(energy) + 1e-30)
        self.importance = importance / importance.sum()
        self.mean = (self.importance @ stats.rows).astype(FLOAT32)
        self.variance = self.importance @ np.square(stats.rows - self.mean)

    def candidates(self) -> Iterator[tuple[Array, Reason]]:
        rms = np.sqrt(np.square(self.weights, dtype=np.float64).mean(axis=0))
        for spread in (np.sqrt(self.variance), np.sqrt(self.stats.variance), self.stats.maximum - self.stats.minimum):
            if spread.any() and rms.any():
                spread, rms = (np.maximum(each, np.median(each[each > 0]) / 8) for each in (spread, rms))
                for alpha in _ALPHAS:
                    factors = spread**alpha / rms ** (1 - alpha)
                    yield (
                        (factors / np.sqrt(factors.max() * np.median(factors))).astype(FLOAT32),
                        Step.EQUALIZED(alpha=alpha),
                    )

    def error(self, shift: Array | None, factors: Array | None) -> float:
        f = np.ones(1, FLOAT32) if factors is None else factors
        weights = rotate(self.weights * f, self.block).astype(np.float64)
        row_amax = np.abs(self._transformed(self.stats.rows, shift, factors)).max(axis=1).astype(np.float64)
        amax_squared = self.importance @ row_amax**2 if self.site.per_token else self.static_amax(shift, factors) ** 2
        weight_amax_squared = np.square(np.abs(weights).max(axis=1)).sum()
        return float(amax_squared * np.square(weights).sum() + (self.variance / f**2).sum() * weight_amax_squared)

    def static_amax(self, shift: Array | None, factors: Array | None) -> float:
        """A range for all the data. A spike that the sample missed reaches its block divided by `sqrt(block)`."""
        extremes = np.stack([self.stats.minimum, self.stats.maximum]) - (0 if shift is None else shift)
        spikes = np.sort(np.abs(extremes).max(axis=0) / (1 if factors is None else factors))[-2:].sum()
        sampled = np.abs(self._transformed(self.stats.rows, shift, factors)).max()
        return _HEADROOM * float(max(sampled, spikes / math.sqrt(self.block or 1)))

    def _transformed(self, rows: Array, shift: Array | None, factors: Array | None) -> Array:
        return rotate((rows - (0 if shift is None else shift)) / (1 if factors is None else factors), self.block)


class _Blocks(_Rows):
    """With a scale for each block the error is not white, so it is measured: both operands are rounded."""

    def error(self, shift: Array | None, factors: Array | None) -> float:
        some, qmax = evenly(*self.stats.rows.shape), self.site.element.qmax
        rows, importance = self._transformed(self.stats.rows[some], shift, factors), self.importance[some]
        weights = rotate(self.weights * (1 if factors is None else factors), self.block)
        row_errors = round_blocks(rows, global_scale(self.static_amax(shift, factors) / qmax)) - rows
        weight_errors = round_blocks(weights, global_scale(float(np.abs(weights).max()) / qmax)) - weights
        centred = rows - importance @ rows / importance.sum()  # the bias makes up for the mean
        return sum(
            float(importance @ np.square(left, dtype=np.float64) @ np.square(right, dtype=np.float64).sum(axis=0))
            for left, right in ((row_errors, weights), (centred, weight_errors))
        )
