"""Condition many rows' gaps on their other cells, given a dense precision matrix."""

from typing import NamedTuple

import numpy as np

from robhuber._linalg.products import row_products
from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import kernel


class Uncertainty(NamedTuple):
    """What the observed cells leave unknown."""

    scatter: Array  # the weighted sum of the rows' conditional covariances
    variances: Array  # (n, d): each gap's own; meaningless elsewhere
    logdets: Array  # the change in each row's log-determinant when its gaps are left out


class Gaps:
    """An (n, d) mask. It is fastest if the last columns have the most gaps."""

    def __init__(self, mask: Array) -> None:
        self._mask = mask
        # Sorted rows start with the same gaps as their neighbours, and share that much work.
        keys = np.ascontiguousarray(np.packbits(mask[:, ::-1], axis=1))
        order = np.argsort(keys.view(f"S{keys.shape[1]}")[:, 0], kind="stable")
        self._order = order[keys[order].any(axis=1)]

    def condition(
        self, precision: Array, mean: Array, rows: Array, weights: Array, noise: Array | None = None
    ) -> Uncertainty:
        """Move the gaps to their conditional means or, with white ``noise``, to draws."""
        added, logdets = np.zeros(precision.shape), np.zeros(len(rows))
        pulls = row_products(rows, precision)
        pulls -= np.einsum("kl,l->k", precision, mean)
        noise = np.empty((0, 0)) if noise is None else noise
        _condition(precision, pulls, self._mask, self._order, weights, noise, rows, added, logdets)
        return Uncertainty(added + np.tril(added.T, -1), pulls, logdets)


@kernel
def _condition(
    precision: Array,
    pulls: Array,
    gaps: Array,
    order: Array,
    weights: Array,
    noise: Array,
    rows: Array,
    added: Array,
    logdets: Array,
) -> None:
    """With V the inverse Cholesky factor of a row's ``precision[m, m]``, their covariance is V'V.

    Row a of V depends on the first a + 1 gaps alone. So it is kept while those stay the same, and
    enters one triangle of ``added`` once, with the weight of all the rows that used it.
    The gaps of ``pulls`` are overwritten by their variances.
    """
    d, held = len(precision), 0
    at, new, inverse = np.empty(d, np.intp), np.empty(d + 1, np.intp), np.empty((d, d))
    mass, first, second = np.zeros(d), np.empty(d), np.empty(d)
    summed = np.zeros((d, d))
    for turn in range(order.size + 1):
        count, same, i = 0, 0, order[min(turn, order.size - 1)] if order.size else 0
        for k in range(d - 1 if turn < order.size else -1, -1, -1):
            new[count] = k
            count += gaps[i, k]
        while same < min(count, held) and at[same] == new[same]:
            same += 1
        for a in range(same, held):
            v = inverse[a]
            for b in range(a + 1):
                out, part = summed[b], mass[a] * v[b]
                for c in range(b + 1):
                    out[c] += part * v[c]
        for b in range(same, held):
            for c in range(b + 1):
                added[at[b], at[c]] += summed[b, c]
                summed[b, c] = 0.0
        for a in range(same, count):
            at[a], mass[a], v = new[a], 0.0, inverse[a]
            left = own = precision[at[a], at[a]]
            for b in range(a):
                first[b], v[b] = precision[at[a], at[b]], 0.0
            for b in range(a):
                other, entry = inverse[b], 0.0
                for c in range(b + 1):
                    entry += other[c] * first[c]
                left -= entry * entry
                for c in range(b + 1):
                    v[c] -= entry * other[c]
            v[a], unit = 1.0, 1 / np.sqrt(max(left, 1e-14 * own))
            for b in range(a + 1):
                v[b] *= unit
        held = count
        for a in range(count):
            first[a], second[a], pulls[i, at[a]] = pulls[i, at[a]], 0.0, 0.0
        for a in range(count):
            v, entry = inverse[a], -noise[i, at[a]] if noise.size else 0.0
            for b in range(a + 1):
                entry += v[b] * first[b]
            for b in range(a + 1):
                second[b] += entry * v[b]
                pulls[i, at[b]] += v[b] * v[b]
            mass[a] += weights[i]
            logdets[i] -= 2 * np.log(v[a])
        for a in range(count):
            rows[i, at[a]] -= second[a]
