"""The sparse factorisation alone: planning it, and one factor with the inverse's entries."""

from functools import cache

import numpy as np
import pytest
import scipy.sparse

from robhuber._linalg.factorisation import plan_factorisation

# The columns, the band's half width, and each column's chance links. A pattern is the band and the
# links, with the neighbours of neighbours added, and shuffled.
PATTERNS = {
    "band, 400": (400, 5, 0.0),
    "band, 200,000": (200_000, 5, 0.0),
    "band and links, 4,000": (4000, 5, 0.1),
    "band and links, 20,000": (20_000, 5, 0.1),
    "band and links, 50,000": (50_000, 5, 0.1),
}


@cache
def pattern(name):
    size, width, chance = PATTERNS[name]
    rng = np.random.default_rng(0)
    ends = rng.integers(size, size=(2, int(chance * size / 2)))
    links = scipy.sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), (size, size))
    links += sum(scipy.sparse.eye_array(size, k=k) for k in range(width + 1))
    links += links.T
    rows, cols = rng.permutation(size)[np.array(scipy.sparse.tril(links @ links).nonzero())]
    return size, np.maximum(rows, cols), np.minimum(rows, cols)


@pytest.mark.parametrize("name", PATTERNS)
def test_plan(benchmark, measure, name):
    plan = measure(lambda: plan_factorisation(*pattern(name)))
    assert not plan.is_dense
    benchmark.extra_info.update(flops=plan.flops, bytes=plan.bytes)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", PATTERNS)
def test_factor_and_invert(measure, name, dtype):
    size, rows, cols = pattern(name)
    plan, inverse = plan_factorisation(size, rows, cols), np.empty(rows.size)
    values = np.where(rows == cols, 1.0, np.random.default_rng(0).uniform(-0.1, 0.1, rows.size))
    measure(lambda: plan.factor(values, dtype=dtype).inverse_entries(inverse))
    # Each column of the matrix, times the same column of its inverse, sums to 1.
    products = values * inverse * np.where(rows == cols, 0.5, 1.0)
    sums = np.bincount(rows, products) + np.bincount(cols, products)
    assert np.abs(sums - 1).max() < 100 * np.finfo(dtype).eps
