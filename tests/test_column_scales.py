"""The sorted sums behind each column's scale, against the mean over all pairs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from robhuber import estimate
from robhuber._sample.column_scales import column_scales
from tests import naive
from tests.helpers import with_gaps


def awkward_column(seed):
    rng = np.random.default_rng(seed)
    n = rng.choice([2, 3, 7, 40, 150])
    x = rng.standard_t(rng.choice([1, 3, 30]), n)
    if seed % 3 == 0 and n > 7:
        x = x.round() * (rng.random(n) < rng.choice([0.2, 1]))
        x[0] = 1
    if seed % 4 == 0 and n > 7:  # a far cluster, whose own pairs do not clip
        x[1:3] = [1e12, 1e12] if seed % 8 else [1e5, 1e5 + 1]
    weights = rng.uniform(0.1, 1, n) if seed % 2 else np.ones(n)
    return (with_gaps(x, 0.2, seed) if seed % 5 == 0 and n > 7 else x), weights


@pytest.mark.parametrize("given", [np.inf, 0.1, 3.0])
@pytest.mark.parametrize("seed", range(40))
def test_the_variance_is_the_root_of_the_gradient(seed, given):
    x, weights = awkward_column(seed)
    found = column_scales(x[None], weights, 1.5, np.array([[0, np.inf, given]]))
    variance, alpha = found.variance[0], found.variance[0] * found.clip_level[0]
    assert abs(naive.gradient(x[:, None], variance, alpha, weights)) < 1e-9 * variance
    assert alpha <= given * (1 + 1e-12) or np.isclose(found.clip_level, 2 * found.tie_boost)


@pytest.mark.parametrize("standardize", [False, True])
def test_a_scale_resists_what_a_given_alpha_resists(standardize):
    rng = np.random.default_rng(0)
    X = np.where(rng.random((5000, 3)) < 0.02, 1e4, rng.normal(size=(5000, 3)))
    assert_allclose(estimate(X, 0.1, 3.0, standardize=standardize).scale, 1, atol=0.1)
