"""The tail of a chance correlation, given its effective rows.

It is Student's, but for two kinds of column. Where a few cells carry each column, the sum of
products moves in jumps, and has the tails of a difference of two Poisson counts.
Where each has two or three values, even a perfect match is only as rare as a run of coin tosses.
"""

import math
from statistics import NormalDist

import numpy as np

from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import ParallelKernel, inner_kernel, lane_count

_LEAST_FREEDOM = 0.999  # on two rows every correlation is 1 or -1
_SMALL_JUMPS = 0.02  # up to here, jumps change a p-value of 1e-6 by under 1%
_COIN_TOSSES = 0.4  # with this, two fair coins that agree in n rows get a p-value over 2^(1 - n)
_SECONDS_A_PAIR = 3e-8


def tail(correlation: Array, rows: Array, skew: Array, peak: Array, coarseness: Array) -> Array:
    """The chance of a correlation of at least this size, from float64 arrays with an entry a pair.

    ``rows`` are the free ones, n - 1 for n plain rows. ``skew`` is the product of the two columns'
    skewnesses, and ``peak`` that of the roots of their excess kurtoses. ``coarseness`` is 1 for two
    binary columns.
    """
    out, lanes = np.empty(correlation.size), lane_count(_SECONDS_A_PAIR * correlation.size)
    _tails(lanes, correlation, rows, skew, peak, coarseness, out)
    return out


def least_deviate(p_value: float) -> float:
    """A normal deviate that is a little too small to reach the two-sided p-value."""
    return -NormalDist().inv_cdf(min(max(1.1 * p_value, 1e-300), 1.0) / 2)


def least_correlation(p_value: float, rows: Array | float) -> Array:
    """No smaller correlation on this many free rows has a `tail` at or under the p-value."""
    # Student's tail is above the normal one in ``sqrt(-freedom * log(1 - r^2))``.
    bar = np.sqrt(-np.expm1(-(least_deviate(p_value) ** 2) / np.maximum(np.subtract(rows, 1), 1)))
    return bar if p_value < 1 else bar - 1


@inner_kernel
def _student(r: float, freedom: float) -> float:
    """P(|R| > r) for a correlation with these degrees of freedom, n - 2 for n plain rows.

    With ``x = -log(1 - r^2)`` and ``m = freedom - 1/2``, the variable ``sqrt(m x)`` has the normal
    density times ``sqrt((x / 2) / sinh(x / 2))``. That changes slowly, so its value at the tail's
    mean stands for all of the tail. The error is under 0.1% from 10 degrees of freedom on.
    """
    x, m = -math.log1p(-min(r * r, 1 - 1e-7)), freedom - 0.5  # float32 tells no more of r
    at, start = x / 2 + 1 / m, 1 / m
    slow = 1 / (1 + at * at / 6 * (1 + at * at / 20)) if at < 0.5 else at / math.sinh(at)
    slow *= 1 + start * start / 6  # so that r = 0 gives 1
    return min(math.erfc(math.sqrt(m * x / 2)) * math.sqrt(slow), 1.0)


@inner_kernel
def _coarse_student(square: float, freedom: float, coarseness: float) -> float:
    return _student(math.sqrt(square / (1 + _COIN_TOSSES * coarseness * square)), freedom)


@inner_kernel
def _jumping(r: float, freedom: float, u: float, upward: float, coarseness: float) -> float:
    """The upper tail by its saddlepoint, if that share of the variance comes from upward jumps.

    ``u`` is the net count of jumps that r takes, over the mean count of all jumps.
    """
    net, downward = u + 2 * upward - 1, 1 - upward
    tilt = (net + math.sqrt(net * net + 4 * upward * downward)) / (2 * upward)
    t = math.log(tilt)
    deviance = 2 * (net * t - upward * (tilt - 1) - downward * (1 / tilt - 1))
    step = t + min(coarseness, 1.0) * (1 - 1 / tilt - t)  # binary columns jump on a lattice
    height = math.sqrt(deviance / (upward * tilt + downward / tilt)) / step
    return _coarse_student(r * r * deviance / (u * u), freedom, coarseness) * height / 2


@ParallelKernel
def _tails(
    lane: int,
    lanes: int,
    correlation: Array,
    rows: Array,
    skew: Array,
    peak: Array,
    coarseness: Array,
    out: Array,
) -> None:
    for e in range(out.size * lane // lanes, out.size * (lane + 1) // lanes):
        r, freedom, jump = abs(correlation[e]), rows[e] - 1, max(peak[e], abs(skew[e]))
        p_value = (
            _coarse_student(r * r, freedom, coarseness[e]) if freedom > _LEAST_FREEDOM else 1.0
        )
        if r * jump > _SMALL_JUMPS and p_value < 1:
            upward = 0.5 + 0.499 * skew[e] / jump
            both = _jumping(r, freedom, r * jump, upward, coarseness[e])
            both += _jumping(r, freedom, r * jump, 1 - upward, coarseness[e])
            p_value = min(max(p_value, both), 1.0)
        out[e] = p_value
