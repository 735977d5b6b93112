"""The gradient at zero from every pair of rows, in float32, for a whole tile of entries.

Under a small ``alpha`` the bounds from matrix products prove little. Columns then share their
differences, which makes a tile about ten times as fast as its exact entries.
"""

import numpy as np

from robhuber._linalg.products import row_products
from robhuber._runtime.arrays import Array
from robhuber._runtime.launch import ParallelKernel, lane_count
from robhuber._sample.sample import Sample

SPEED = 8  # its pairs in the time of one exact pair
LARGEST_CELL = 1e15  # beyond it a product could overflow
# Pairs at a time, and columns: four columns stay in the first cache, and a block in the second.
_CHUNK, _BLOCK = 1536, 64
_LINE = 64  # bytes in a cache line; a vector that straddles two takes twice as long to load
_ROUNDING = (_CHUNK + 8) * 2.0**-23  # of a chunk's sum at worst, as a share of alpha
_LEAST_PAIRS = 1e-6  # with less weight, or a smaller share of the squared mass, digits are lost
_SECONDS_A_PAIR = 2e-11


def rounded_gradients(
    sample: Sample, rows: Array, cols: Array, alpha: Array, offset: int
) -> tuple[Array, Array]:
    """``G(0)`` of the columns ``rows`` with ``cols``, and the slack that rounding leaves.

    Only the entries ``(k, l)`` with ``l < k + offset`` are computed. The others have no bound.
    """
    n, weights, sums = sample.row_weights.size, sample.row_weights, np.zeros(alpha.shape)
    limits, pairs = (2 * alpha).astype(np.float32), n * (n - 1) // 2
    lanes = lane_count(_SECONDS_A_PAIR * sums.size * pairs)
    is_square = np.array_equal(rows, cols)
    pair_weights, left = _aligned(1)[0], _aligned(rows.size)
    right = left if is_square else _aligned(cols.size)
    for start in range(0, pairs, _CHUNK):
        # Around a circle, each row meets the next one, then the one after that, and so on.
        distance, first = np.divmod(np.arange(start, start + _CHUNK), n)
        second = (first + distance + 1) % n
        pair_weights[:] = weights[first] * weights[second]
        pair_weights[pairs - start :] = 0.0
        for side, out in ((rows, left), (cols, right))[is_square:]:
            _differences(lanes, sample.data, sample.weights, side, first, second, out)
        _add_clipped(lanes, left, right, pair_weights, limits, offset, sums)

    left, right = sample.weights_of(rows), sample.weights_of(cols)
    mass = row_products(left, np.sign(right))
    total = mass * mass - row_products(left, right)  # twice the weight of the pairs
    is_below = np.tri(rows.size, cols.size, offset - 1, bool)
    is_known = is_below & (total > _LEAST_PAIRS * np.maximum(mass * mass, 1.0))
    return -sums / np.where(is_known, total, np.inf), np.where(is_known, _ROUNDING * alpha, np.inf)


def _aligned(columns: int) -> Array:
    """Room for a chunk of each column."""
    room = np.empty(4 * columns * _CHUNK + _LINE, np.uint8)
    return (
        room[-room.ctypes.data % _LINE :][: room.size - _LINE].view(np.float32).reshape(columns, -1)
    )


@ParallelKernel
def _differences(
    lane: int,
    lanes: int,
    data: Array,
    weights: Array,
    columns: Array,
    first: Array,
    second: Array,
    out: Array,
) -> None:
    for at in range(columns.size * lane // lanes, columns.size * (lane + 1) // lanes):
        x, w, own = data[columns[at]], weights[min(columns[at], len(weights) - 1)], out[at]
        for p in range(first.size):
            i, j = np.uint64(first[p]), np.uint64(second[p])
            own[p] = x[i] - x[j]
        for p in range(first.size if len(weights) > 1 else 0):
            own[p] *= (w[first[p]] > 0) & (w[second[p]] > 0)


@ParallelKernel
def _add_clipped(
    lane: int,
    lanes: int,
    left: Array,
    right: Array,
    weights: Array,
    limits: Array,
    offset: int,
    sums: Array,
) -> None:
    """Four of the left columns share each pass over a right one."""
    last = len(left) - 1
    quartets = last // 4 + 1
    for job in range(lane, quartets * -(-len(right) // _BLOCK), lanes):
        k0, first = 4 * (job % quartets), _BLOCK * (job // quartets)
        k1, k2, k3 = min(k0 + 1, last), min(k0 + 2, last), min(k0 + 3, last)
        a0, a1, a2, a3 = left[k0], left[k1], left[k2], left[k3]
        for l in range(first, min(first + _BLOCK, len(right), k3 + offset)):
            b, c0, c1, c2, c3 = right[l], limits[k0, l], limits[k1, l], limits[k2, l], limits[k3, l]
            s0 = s1 = s2 = s3 = np.float32(0.0)
            for p in range(weights.size):
                z0, z1, z2, z3 = a0[p] * b[p], a1[p] * b[p], a2[p] * b[p], a3[p] * b[p]
                z0, z1 = z0 if z0 < c0 else c0, z1 if z1 < c1 else c1
                z2, z3 = z2 if z2 < c2 else c2, z3 if z3 < c3 else c3
                s0 += weights[p] * (z0 if z0 > -c0 else -c0)
                s1 += weights[p] * (z1 if z1 > -c1 else -c1)
                s2 += weights[p] * (z2 if z2 > -c2 else -c2)
                s3 += weights[p] * (z3 if z3 > -c3 else -c3)
            sums[k0, l] += s0
            sums[k1, l] += s1 * (k1 > k0)
            sums[k2, l] += s2 * (k2 > k1)
            sums[k3, l] += s3 * (k3 > k2)
