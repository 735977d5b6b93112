"""The arithmetic of the zero bound, for one column against a row of others.

docs/solver.md derives it. A pair of columns is called a and b. Everything is float32, and each
loop runs along the row so that it becomes SIMD.
"""

from typing import NamedTuple

import numpy as np

from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import ParallelKernel, inner_kernel

_HALF, _QUARTER, _ZERO = np.float32(0.5), np.float32(0.25), np.float32(0.0)
# Well inside float32's range. A result beyond it has overflowed, or will at the next step.
_TINY, HUGE = np.float32(1e-30), np.float32(1e30)
# With less weight than this on the shared light rows, their sums may have underflowed.
_LEAST_MASS = np.float32(1e-6)
# The weight of all pairs is a difference. Below this share of its first term, where there are next
# to no shared rows, it has lost more digits than the margin for rounding allows.
_LEAST_PAIRS = np.float32(0.2)


class LightSums(NamedTuple):
    """Weighted sums over the light rows that a and b share; ``aa`` and ``bb`` may cover more."""

    ab: Array
    aabb: Array
    a: Array
    b: Array
    aa: float
    bb: Array
    mass: Array  # of the weights
    mass_sq: Array  # of their squares


class Spreads(NamedTuple):
    """One over the light rows' mass, and the root mean squares of a, b and ab among them."""

    per_mass: Array
    a: Array
    b: Array
    ab: Array


class HeavySums(NamedTuple):
    """Weighted sums over the heavy rows, each paired with all light rows."""

    clipped_mean: Array
    error: Array  # of the clipped mean, against the mean of the clipped pairs
    mass: Array
    mass_sq: Array


# A lane's rows of workspace: the spreads, the heavy sums, alpha, and the two results.
WORK_ROWS = 11


@inner_kernel
def _measure_spreads(light: LightSums, out: Spreads) -> None:
    for l in range(light.ab.size):
        out.per_mass[l] = per_mass = np.float32(1.0) / light.mass[l]
        out.a[l] = np.sqrt(light.aa * per_mass)
        out.b[l] = np.sqrt(light.bb[l] * per_mass)
        out.ab[l] = np.sqrt(light.aabb[l] * per_mass)


@inner_kernel
def _add_heavy_row(
    x: float,
    own_weight: float,
    others: Array,
    other_weights: Array,
    light: LightSums,
    spreads: Spreads,
    alpha: Array,
    heavy: HeavySums,
) -> None:
    """Add the row in which a is ``x``, and the b's are ``others``."""
    for l in range(alpha.size):
        y, limit = others[l], alpha[l]
        weight = own_weight if own_weight < other_weights[l] else other_weights[l]
        rest = light.ab[l] - x * light.b[l] - y * light.a[l]
        mean = _HALF * (x * y + rest * spreads.per_mass[l])
        spread = _HALF * (abs(x) * spreads.b[l] + abs(y) * spreads.a[l] + spreads.ab[l])
        # Clipping the mean in place of each pair errs by less than this (Scarf's bound).
        margin = abs(abs(mean) - limit)
        miss = _HALF * spread * spread / (margin + (margin if margin > spread else spread) + _TINY)
        mean = mean if mean < limit else limit
        heavy.clipped_mean[l] += weight * (mean if mean > -limit else -limit)
        heavy.error[l] += weight * (miss if miss < limit + limit else limit + limit)
        heavy.mass[l] += weight
        heavy.mass_sq[l] += weight * weight


@inner_kernel
def _bracket(
    light: LightSums,
    spreads: Spreads,
    heavy: HeavySums,
    alpha: Array,
    rounding: float,
    estimates: Array,
    slacks: Array,
) -> None:
    """Combine the pairs of two light rows, of a light and a heavy row, and of two heavy rows."""
    for l in range(alpha.size):
        mass, heavy_mass, ab = light.mass[l], heavy.mass[l], light.ab[l]
        total = mass + heavy_mass
        pairs = _HALF * (total * total - light.mass_sq[l] - heavy.mass_sq[l])
        z = _HALF * (mass * ab - light.a[l] * light.b[l])
        skew = abs(light.a[l]) * spreads.b[l] + abs(light.b[l]) * spreads.a[l]
        z_sq = _QUARTER * (mass * light.aabb[l] + light.aa * light.bb[l])
        z_sq += _HALF * (ab * ab + mass * spreads.ab[l] * skew)
        among_heavy = _HALF * (heavy_mass * heavy_mass - heavy.mass_sq[l]) * alpha[l]
        slack = _QUARTER * z_sq / alpha[l] + mass * heavy.error[l] + among_heavy
        sizes = slack + mass * (mass * spreads.a[l] * spreads.b[l] + heavy_mass * alpha[l])
        slack = (slack + rounding * sizes) / pairs
        estimate = -(z + mass * heavy.clipped_mean[l]) / pairs
        is_known = (abs(estimate) + slack < HUGE) & (mass > _LEAST_MASS)
        is_known &= pairs > _LEAST_PAIRS * total * total
        estimates[l] = estimate if is_known else _ZERO
        slacks[l] = slack + _TINY if is_known else np.float32(np.inf)


@ParallelKernel
def bracket_tile(
    lane: int,
    lanes: int,
    ab: Array,
    aabb: Array,
    a: Array,
    b: Array,
    mass: Array,
    mass_sq: Array,
    aa: Array,
    bb: Array,
    cells_a: Array,
    weights_a: Array,
    cells_b: Array,
    weights_b: Array,
    alpha_table: Array,
    alpha_factors: Array,
    rounding: float,
    workspace: Array,
) -> None:
    """Replace ``ab`` and ``aabb`` by the estimate and its slack.

    The first eight arrays are a tile of `LightSums`, and the next four are of the heavy rows.
    """
    work = workspace[lane]
    spreads = Spreads(work[0], work[1], work[2], work[3])
    heavy = HeavySums(work[4], work[5], work[6], work[7])
    alpha, estimates, slacks = work[8], work[9], work[10]
    for k in range(lane, len(ab), lanes):
        own = min(k, len(mass) - 1)  # without gaps one row serves all
        light = LightSums(ab[k], aabb[k], a[own], b[own], aa[k], bb, mass[own], mass_sq[own])
        levels, factor = alpha_table[min(k, len(alpha_table) - 1)], alpha_factors[k]
        for l in range(alpha.size):  # an infinite alpha becomes one that clips nothing
            alpha[l] = levels[l] * factor if levels[l] * factor < HUGE else HUGE
        for sums in heavy:
            for l in range(alpha.size):
                sums[l] = _ZERO
        _measure_spreads(light, spreads)
        for i in range(len(cells_a)):
            x, weight = cells_a[i, k], weights_a[i, k]
            _add_heavy_row(x, weight, cells_b[i], weights_b[i], light, spreads, alpha, heavy)
        _bracket(light, spreads, heavy, alpha, rounding, estimates, slacks)
        for l in range(alpha.size):
            light.ab[l], light.aabb[l] = estimates[l], slacks[l]
