"""Sums of consecutive rows, whose covariance takes in the lagged covariances."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from robhuber._runtime.arrays import Array


def overlapping_sums(values: Array, weights: Array, horizon: int) -> tuple[Array, Array, Array]:
    """Each run's sum, over its column's divisor; the runs' weights; and the divisors.

    ``values`` is (d, n), and a sum with a gap is a gap. A divisor is ``sqrt(horizon)``, less the
    little that makes the variance unbiased for independent rows: sums that overlap lie nearer to
    their own mean than independent ones would.
    """
    sums, weights = run_sums(values, horizon), run_sums(weights, horizon) / horizon
    gaps = np.isnan(sums)
    shares = np.where(gaps, 0.0, weights) if gaps.any() else weights[None].copy()
    shares /= np.maximum(shares.sum(axis=1, keepdims=True), 1e-300)
    # What each original row counts for in the sums' mean.
    of_rows = run_sums(np.pad(shares, ((0, 0), (horizon - 1, horizon - 1))), horizon)
    left = horizon - np.square(of_rows).sum(axis=1)
    assumed = 1 - np.square(shares).sum(axis=1)  # by any estimate for independent rows
    squares = np.divide(left, assumed, out=np.full(left.size, 1.0 * horizon), where=assumed > 1e-6)
    divisors = np.sqrt(squares) * np.ones(len(sums))
    return sums / divisors[:, None], weights, divisors


def run_sums(values: Array, length: int) -> Array:
    # Differences of a cumulative sum would carry one huge cell's rounding into all later sums.
    return sliding_window_view(values, length, axis=-1).sum(axis=-1)
