"""Replace cells by the normal scores of their ranks, which no tail and no skew can sway."""

import numpy as np

from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import bare_kernel
from robhuber._sample.sample import Sample

_SLAB_CELLS = 2**19


def normal_scores(sample: Sample, largest: float) -> tuple[Array, Array]:
    """The clipped scores, with 0 in the gaps; and each column's share of its commonest value."""
    from scipy.special import ndtri  # slow to import

    d, n = sample.data.shape
    scores, tied, step = np.full((d, n), 0.5), np.empty(d), max(_SLAB_CELLS // n, 1)
    for first in range(0, d, step):
        part = slice(first, first + step)
        cells, weights = sample.data[part], sample.weights_of(np.arange(d)[part])
        _mid_ranks(cells, weights, np.argsort(cells, axis=1), scores[part], tied[part])
    return np.clip(ndtri(scores, out=scores), -largest, largest, out=scores), tied


@bare_kernel
def _mid_ranks(cells: Array, weights: Array, orders: Array, out: Array, tied: Array) -> None:
    """The share of the weight that lies below each observed cell, with half of that at it."""
    for k in range(len(cells)):
        x, w, order = cells[k], weights[min(k, len(weights) - 1)], orders[k]
        total = below = most = 0.0
        for i in range(x.size):
            total += w[i]
        start = 0
        while start < x.size:
            stop, mass, count = start, 0.0, 0
            while stop < x.size and x[order[stop]] == x[order[start]]:
                mass += w[order[stop]]
                count += w[order[stop]] > 0
                stop += 1
            for i in order[start:stop]:
                if w[i] > 0:
                    out[k, i] = min((below + mass / 2) / total, 1.0)
            most = max(most, mass if count > 1 else 0.0)
            start, below = stop, below + mass
        tied[k] = most / total
