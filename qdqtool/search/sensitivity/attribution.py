"""Measures how much of the noise in a model's outputs each layer causes, in a few runs for all of them.

Part `g` adds a known error to its layers' results, which reaches the outputs as a vector `v_g`. Run `a` adds every
part's error with a random sign `s_ag`, and so changes the outputs by `d_a = sum_g s_ag v_g`. The `v_g` are long and
unrelated, hence nearly orthogonal, and each pair of runs gives an equation for the noises `n_g = |v_g|^2`:

    d_a . d_b = sum_g s_ag s_bg n_g

So 12 runs on each of 4 batches give 264 equations, however many layers there are. A few parts are run one by one.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from qdqtool.graph.operators.traits import is_in_loop
from qdqtool.notices import Advance, progress
from qdqtool.numerics.formats import FLOAT32, Array
from qdqtool.plan import Plan
from qdqtool.search.budget import Budget
from qdqtool.search.candidate import Candidate
from qdqtool.search.constants import ATTRIBUTION_RUNS, CONFIRMED_PARTS, DOMINANT, DROWNED
from qdqtool.search.sensitivity.error_sketch import ErrorSketch
from qdqtool.search.sensitivity.layer_bench import LayerBench, LocalNoise
from qdqtool.search.units import Part
from qdqtool.storage.scratch import Scratch

_AMPLITUDES = (0.25, 0.01)
"""Of the errors: small enough for their effects to add up. The second is for when the first makes NaN."""
_WORST = 1e6
"""Stands in for the noise of a part that makes NaN."""
_ROUNDS = 2

_Errors = Mapping[str, Array]
"""What is added to the result of each node."""
_Run = Callable[[_Errors], Mapping[str, Any]]


@dataclass(frozen=True)
class Sensitivity:
    bench: LayerBench
    noises: Mapping[Part, float]
    """What each part causes in the outputs. Those that cannot be run alone are left out."""
    local: Mapping[str, float]
    """Each node's noise in its own result."""

    def of(self, part: Part) -> float:
        return self.noises.get(part, 0)

    def with_entries(self, plan: Plan, names: Collection[str]) -> "Sensitivity":
        """The noises of the parts with these nodes, as the plan has them. Each falls as that in its own result does."""
        parts = [part for part in self.noises if all(name in names for name in part.nodes)]
        local = self.bench.local_noise(plan, [name for part in parts for name in part.nodes])
        sums = {part: [sum(side.get(name, 0) for name in part.nodes) for side in (self.local, local)] for part in parts}
        return Sensitivity(self.bench, {p: self.of(p) * new / (old or 1) for p, (old, new) in sums.items()}, local)


def guess_sensitivity(candidate: Candidate, parts: Sequence[Part]) -> Sensitivity:
    """With no run for the outputs: each part is taken to cause there the noise that it has in its own results."""
    with progress("Finding the noisy layers"):
        bench, parts, names = _bench_for(candidate, parts)
        local = bench.local_noise(candidate.plan, names)
    return Sensitivity(bench, {part: sum(local.get(name, 0) for name in part.nodes) for part in parts}, local)


def measure_sensitivity(candidate: Candidate, parts: Sequence[Part], budget: Budget) -> Sensitivity:
    with progress("Finding the noisy layers") as advance:
        scratch, (bench, parts, names) = Scratch(), _bench_for(candidate, parts)
        local, places = _store_errors(bench, candidate.plan, names, scratch)
        with bench.tapped() as run:
            sketches = [ErrorSketch(bench.proxies, batch, run(batch, {})) for batch in bench.batches]
            random, guarded = np.random.default_rng(0), budget.guarding(advance)

            def attribute(parts: Sequence[Part]) -> dict[Part, float]:
                equations = []
                for batch, sketch, found in zip(bench.batches, sketches, places, strict=True):
                    errors = [{name: scratch.get(found[name]) for name in p.nodes if name in found} for p in parts]
                    equations.append(_equations(partial(run, batch), sketch, errors, random, guarded))
                design, products = map(np.concatenate, zip(*equations, strict=True))
                guess = np.array([sum(local.get(name, 0) for name in part.nodes) for part in parts])
                return dict(zip(parts, solve_noises(design, products, guess).tolist(), strict=True))

            return Sensitivity(bench, _confirmed(attribute, parts), local)


def _bench_for(candidate: Candidate, parts: Sequence[Part]) -> tuple[LayerBench, list[Part], list[str]]:
    """A bench, with those of the parts that can be run alone, and their nodes."""
    planner = candidate.planner
    runnable = {node.name for node in planner.source.head(planner.model).graph.walk() if not is_in_loop(node)}
    kept = [part for part in parts if runnable.issuperset(part.nodes)]
    names = [name for part in kept for name in part.nodes]
    assert candidate.evaluator is not None
    return LayerBench(planner, set(names), candidate.evaluator), kept, names


def _confirmed(attribute: Callable[[Sequence[Part]], dict[Part, float]], parts: Sequence[Part]) -> dict[Part, float]:
    """The noises of all the parts, with the largest run alone. If those drown the rest, it is attributed again."""
    noises: dict[Part, float] = {}
    for _ in range(_ROUNDS if parts else 0):
        noises |= (found := attribute(parts))
        total, ranked = sum(found.values()), sorted(found, key=found.__getitem__, reverse=True)
        top = [part for part in ranked[:CONFIRMED_PARTS] if found[part] > DOMINANT * total]
        if len(parts) <= ATTRIBUTION_RUNS or not top:
            break
        noises |= attribute(top)
        parts = [part for part in parts if part not in top]
        if sum(map(found.__getitem__, parts)) > DROWNED * total:
            break
    return noises


def solve_noises(design: Array, products: Array, guess: Array) -> Array:
    """Positive `n` with `design @ n` near `products`. Where they do not tell, `n` follows the proportions of `guess`.

    It is a Bayesian regression in which each prior widens with its own estimate, since a few parts make most noise.
    """
    if not products.any() or not guess.any():
        return guess
    if (np.count_nonzero(design, axis=1) == 1).all():
        return np.asarray(design.T @ products / np.maximum(design.sum(axis=0), 1))
    total, shares = products[(design >= 0).all(axis=1)].mean(), guess / guess.sum()
    prior = noise = shares
    variance = 0.01
    for _ in range(20):
        # Solved for the equations and not for the parts, whose number has no limit.
        widths = (noise + 1 / len(noise)) ** 2
        covariance = (spread := widths * design) @ design.T + variance * np.eye(len(design))
        pull = np.linalg.solve(covariance, products / total - design @ prior)
        noise = np.maximum(prior + pull @ spread, prior / 20)
        variance = max(float(np.mean(np.square(design @ noise - products / total))), 1e-6)
        ratios = np.sort(noise[shares > 0] / shares[shares > 0])
        prior = shares * ratios[: len(ratios) - len(ratios) // 10].mean()
    # Beside a ruined part, a quiet one is lost in the doubt. It is not silent, and its guess still ranks it.
    doubt = np.sqrt(np.maximum(widths - np.sum(spread * np.linalg.solve(covariance, spread), axis=0), 0))
    blend = np.minimum(np.sqrt(prior * np.maximum(noise, doubt)), 2 * doubt)
    return np.asarray(np.where(noise < 2 * doubt, blend, noise) * total)


def _store_errors(
    bench: LayerBench, plan: Plan, names: Sequence[str], scratch: Scratch
) -> tuple[dict[str, float], list[dict[str, int]]]:
    """Each node's noise in its own result, and for each batch the places of the nodes' errors."""
    noise, places = LocalNoise(bench.nodes), [dict[str, int]() for _ in bench.batches]
    for number, name, exact, error in bench.errors(plan, names):
        noise.add(name, exact, error)
        places[number][name] = scratch.put(error)
    return noise.means(), places


def _equations(
    run: _Run, sketch: ErrorSketch, errors: Sequence[_Errors], random: np.random.Generator, advance: Advance
) -> tuple[Array, Array]:
    """What one batch tells: the factors of the parts' noises in each equation, and the products that they sum to."""
    live = np.array(list(map(bool, errors)))
    is_one_by_one = live.sum() <= ATTRIBUTION_RUNS
    signs = (
        np.eye(len(live))[live] if is_one_by_one else random.choice([-1.0, 1.0], (ATTRIBUTION_RUNS, len(live))) * live
    )
    gram = _gram(run, sketch, errors, signs, (1.0,) if is_one_by_one else _AMPLITUDES, advance)
    first, second = np.diag_indices(len(signs)) if is_one_by_one else np.triu_indices(len(signs))
    usable = np.isfinite(gram[first, second]) | is_one_by_one
    return (signs[first] * signs[second])[usable], np.nan_to_num(gram[first, second], nan=_WORST, posinf=_WORST)[usable]


def _gram(
    run: _Run,
    sketch: ErrorSketch,
    errors: Sequence[_Errors],
    signs: Array,
    amplitudes: Sequence[float],
    advance: Advance,
) -> Array:
    """`d_a . d_b` for every two runs, as at full amplitude."""
    gram = np.zeros((0, 0))
    for amplitude in amplitudes if len(signs) else ():
        changes = []
        for row in (signs * amplitude).astype(FLOAT32):
            pairs = zip(errors, row, strict=True)
            added = {name: error * sign for part, sign in pairs if sign for name, error in part.items()}
            changes.append(sketch.change(run(added)) / np.float32(amplitude))
            advance("")
        with np.errstate(invalid="ignore", over="ignore"):
            gram = (stacked := np.stack(changes)) @ stacked.T
        if np.isfinite(gram).all():
            break
    return np.asarray(gram, np.float64)
