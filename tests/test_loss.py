import numpy as np
import pytest
from numba import njit, prange
from numpy.testing import assert_allclose

import robhuber
from robhuber import datasets, kernels
from robhuber._loss import evaluation as loss
from robhuber._loss.pairs import REACH
from tests import naive
from tests.helpers import with_gaps

ALPHAS = [0.01, 0.3, 1.0, 8.0, np.inf]  # from nearly all clipped to never clipped


def case(n=37, d=6, seed=0):
    X, truth = datasets.banded_t(n, d, df=3, seed=seed)
    noise = np.random.default_rng(seed).normal(size=(d, d))
    return X, truth * 0.7 + (noise + noise.T) / 4


@pytest.mark.parametrize("alpha", ALPHAS)
@pytest.mark.parametrize("n", [2, 3, 5, 8, 37, 130])
def test_gradient_and_loss_match_the_definition(n, alpha):
    X, cov = case(n)
    assert_allclose(
        robhuber.huber_gradient(X, cov, alpha), naive.gradient(X, cov, alpha), rtol=0, atol=1e-12
    )
    assert_allclose(robhuber.huber_loss(X, cov, alpha), naive.loss(X, cov, alpha), rtol=1e-12)


@pytest.mark.parametrize("alpha", [0.3, 8.0])
@pytest.mark.parametrize("trouble", ["cell", "means", "both", "constant", "ties"])
def test_gradient_keeps_its_digits(trouble, alpha):
    X, cov = case()
    if trouble in ("means", "both"):
        X += 1e6
    if trouble in ("cell", "both"):
        X[4, 2] = 1e12
    if trouble == "constant":
        X[:, 1] = 3.0
    if trouble == "ties":
        X = X.round()
    assert_allclose(
        robhuber.huber_gradient(X, cov, alpha), naive.gradient(X, cov, alpha), rtol=0, atol=1e-12
    )


@pytest.mark.parametrize("alpha", ALPHAS)
@pytest.mark.parametrize("gaps", [0.0, 0.3])
def test_weights_gaps_units_and_an_alpha_per_entry(gaps, alpha):
    X, cov = case()
    rng = np.random.default_rng(1)
    units, weights = 10.0 ** rng.uniform(-2, 2, 6), rng.exponential(size=37)
    X, cov = with_gaps(X * units, gaps), cov * np.outer(units, units)
    alphas = alpha * np.outer(units, units) ** 0.5
    options = {"sample_weight": weights, "nan_policy": "pairwise"}
    assert_allclose(
        robhuber.huber_gradient(X, cov, alphas, **options),
        naive.gradient(X, cov, alphas, weights),
        rtol=1e-11,
    )
    assert_allclose(
        robhuber.huber_loss(X, cov, alphas, **options), naive.loss(X, cov, alphas, weights), 1e-12
    )


@pytest.mark.parametrize("lanes", [1, 3])
def test_an_interrupted_entry_resumes_where_it_stopped(monkeypatch, lanes):
    monkeypatch.setattr(loss, "_PAIRS_A_SECOND", 7000)
    monkeypatch.setattr(loss, "lane_count", lambda work: lanes)
    X, cov = case(60)
    assert_allclose(robhuber.huber_gradient(X, cov, 1.0), naive.gradient(X, cov, 1.0), atol=1e-13)
    assert_allclose(robhuber.huber_loss(X, cov, 1.0), naive.loss(X, cov, 1.0), rtol=1e-12)


def test_curvature_is_the_share_of_pairs_not_clipped():
    X, cov = case()
    rows, cols = np.tril_indices(6)
    sums = loss.evaluate(X.T.copy(), np.ones((1, 37)), rows, cols, cov[rows, cols], np.ones(21))
    inside = (np.abs(cov - naive.pairs(X)[0]) <= 1).mean(axis=0)
    assert_allclose(sums[1], inside[rows, cols], atol=1e-14)


@pytest.mark.parametrize("alpha", ALPHAS)
def test_doubt_is_the_share_of_pairs_within_reach_of_clipping(alpha):
    X, cov = case(90)
    rows, cols = np.tril_indices(6)
    doubt, alphas = np.zeros(21), np.full(21, alpha)
    sums = loss.evaluate(
        X.T.copy(), np.ones((1, 90)), rows, cols, cov[rows, cols], alphas, doubt=doubt
    )
    near = (np.abs(np.abs(cov - naive.pairs(X)[0]) - alpha) <= REACH).mean(axis=0)
    excess = doubt - near[rows, cols]  # a row may count itself, which only errs on the safe side
    assert ((excess > -1e-14) & (excess < 1 / 88)).all()
    assert np.median(excess) < 1e-14
    assert_allclose(sums[0], naive.gradient(X, cov, alpha)[rows, cols], atol=1e-13)


@pytest.mark.parametrize("alpha", ALPHAS)
def test_public_kernels_match_the_definition(alpha):
    X = case(d=2)[0] * [1e-3, 1e3] + [5.0, 1e6]
    a, b = X.T
    cov = np.full((2, 2), 0.3)
    assert_allclose(
        kernels.pair_score(a, b, 0.3, alpha), naive.gradient(X, cov, alpha)[0, 1], 1e-11
    )
    assert_allclose(4 * kernels.pair_loss(b, b, 0.3, alpha), naive.loss(X[:, [1, 1]], cov, alpha))
    root = np.full((2, 2), kernels.pair_covariance(a, b, alpha))
    assert abs(naive.gradient(X, root, alpha)[0, 1]) < 1e-11


def test_public_kernels_run_inside_a_users_prange():
    @njit(parallel=True)
    def first_row(X):
        out = np.empty(X.shape[1])
        for l in prange(X.shape[1]):
            out[l] = kernels.pair_score(X[:, 0], X[:, l], 0.25, 2)
        return out

    X = (10 * case()[0]).astype(np.int32)
    assert_allclose(first_row(X), naive.gradient(X, 0.25, 2)[0], atol=1e-13)


def test_public_kernels_answer_bad_input_with_nan():
    a = np.arange(5.0)
    for x, y, alpha in [(a, a[:4], 1.0), (a[:1], a[:1], 1.0), (a, a, 0.0), (a, a * np.nan, 1.0)]:
        assert np.isnan(kernels.pair_score(x, y, 0.0, alpha))
        assert np.isnan(kernels.pair_loss(x, y, 0.0, alpha))
        assert np.isnan(kernels.pair_covariance(x, y, alpha))
