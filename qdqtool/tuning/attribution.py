"""Measures how much of the noise in a model's outputs each unit of layers causes, in a few runs for all of them.

Unit `g` adds a known error to its layers' results, which reaches the outputs as a vector `v_g`. Run `a` adds every
unit's error with a random sign `s_ag`, and so changes the outputs by `d_a = sum_g s_ag v_g`. The `v_g` are long and
unrelated, hence nearly orthogonal, and each pair of runs gives an equation for the noises `n_g = |v_g|^2`:

    d_a . d_b = sum_g s_ag s_bg n_g

So 12 runs on each of 4 batches give 264 equations, however many layers there are. A few units are run one by one.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from calib_formats.inputs import Batch
from qdqtool.notices import Advance
from qdqtool.numerics.formats import FLOAT32, Array
from qdqtool.plan import Plan
from qdqtool.tuning.gauge import Gauge
from qdqtool.tuning.layer_bench import LayerBench, LocalNoise
from qdqtool.tuning.units import Unit

_RUNS = 12
_AMPLITUDES = (0.25, 0.01)
"""Of the errors: small enough for their effects to add up. The second is for when the first makes NaN."""
_WORST = 1e6
"""Stands in for the noise of a unit that makes NaN."""


def attribute_noise(
    bench: LayerBench, plan: Plan, units: Sequence[Unit], advance: Advance
) -> tuple[dict[Unit, float], dict[str, float]]:
    """The noise that each unit causes in the outputs, and each node's noise in its own result."""
    random, own_noise = np.random.default_rng(0), LocalNoise(bench.nodes)
    designs, products = [], []
    for batch, found in zip(bench.batches, bench.errors(plan, [n for unit in units for n in unit.nodes]), strict=True):
        own_noise.add(found)
        errors = {name: error for name, (_, error) in found.items()}
        found.clear()
        live = np.array([any(name in errors for name in unit.nodes) for unit in units])
        is_one_by_one = live.sum() <= _RUNS
        signs = np.eye(len(units))[live] if is_one_by_one else random.choice([-1.0, 1.0], (_RUNS, len(units))) * live
        gram = _gram(bench, batch, units, errors, signs, (1.0,) if is_one_by_one else _AMPLITUDES, advance)
        first, second = np.diag_indices(len(signs)) if is_one_by_one else np.triu_indices(len(signs))
        usable = np.isfinite(gram[first, second]) | is_one_by_one
        designs.append((signs[first] * signs[second])[usable])
        products.append(np.nan_to_num(gram[first, second], nan=_WORST, posinf=_WORST)[usable])
    local = own_noise.means()
    guess = np.array([sum(local.get(name, 0) for name in unit.nodes) for unit in units])
    noise = solve_noises(np.concatenate(designs), np.concatenate(products), guess)
    return dict(zip(units, noise.tolist(), strict=True)), local


def runs_for(bench: LayerBench, units: Sequence[Unit]) -> int:
    return len(bench.batches) * min(len(units), _RUNS)


def solve_noises(design: Array, products: Array, guess: Array) -> Array:
    """Positive `n` with `design @ n` near `products`. Where they do not tell, `n` follows the proportions of `guess`.

    It is a Bayesian regression in which each prior widens with its own estimate, since a few units make most noise.
    """
    if not products.any() or not guess.any():
        return guess
    if (np.count_nonzero(design, axis=1) == 1).all():
        return np.asarray(design.T @ products / np.maximum(design.sum(axis=0), 1))
    total = products[(design >= 0).all(axis=1)].mean()
    prior = noise = guess / guess.sum()
    variance = 0.01
    for _ in range(20):
        # Solved for the equations and not for the units, whose number has no limit.
        spread = (noise + 1 / len(noise)) ** 2 * design
        pull = np.linalg.solve(spread @ design.T + variance * np.eye(len(design)), products / total - design @ prior)
        noise = np.maximum(prior + pull @ spread, prior / 20)
        variance = max(float(np.mean(np.square(design @ noise - products / total))), 1e-6)
        prior = guess * np.median(noise[guess > 0] / guess[guess > 0])
    return np.asarray(noise * total)


def _gram(
    bench: LayerBench,
    batch: Batch,
    units: Sequence[Unit],
    errors: Mapping[str, Array],
    signs: Array,
    amplitudes: Sequence[float],
    advance: Advance,
) -> Array:
    """`d_a . d_b` for every two runs, as at full amplitude."""
    gauge, gram = Gauge(bench.witnesses, batch, bench.run(batch, {})), np.zeros((0, 0))
    for amplitude in amplitudes if len(signs) else ():
        changes = []
        for row in (signs * amplitude).astype(FLOAT32):
            added = {
                n: errors[n] * sign
                for unit, sign in zip(units, row, strict=True)
                for n in unit.nodes
                if sign and n in errors
            }
            changes.append(gauge.change(bench.run(batch, added)) / np.float32(amplitude))
            advance("")
        with np.errstate(invalid="ignore", over="ignore"):
            gram = (stacked := np.stack(changes)) @ stacked.T
        if np.isfinite(gram).all():
            break
    return np.asarray(gram, np.float64)
