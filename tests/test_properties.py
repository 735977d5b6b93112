"""Random shapes, ties, outliers, scales and gaps: the fit is valid, converged and optimal."""

import numpy as np
import pytest

import robhuber
from robhuber import datasets
from tests import naive
from tests.helpers import assert_same, assert_valid, run_python, with_gaps


def rough_data(seed):
    rng = np.random.default_rng(seed)
    n, d = rng.choice([2, 3, 5, 9, 20, 60, 200]), rng.choice([1, 2, 3, 8, 25, 70])
    X = rng.standard_t(rng.choice([1.5, 3, 30]), (n, d))
    X += rng.choice([0, 1, 10]) * rng.normal(size=(n, 1))
    chance = lambda p: rng.random() < p  # noqa: E731
    if chance(0.2):
        X = X[:, : max(d // 4, 1)] @ rng.normal(size=(max(d // 4, 1), d))
    if chance(0.25):
        X = X.round()
    if chance(0.25):
        X[rng.random((n, d)) < rng.choice([0.5, 0.9, 0.98])] = 0
    if chance(0.2):
        X[:, rng.integers(d)] = X[:, 0]
    if chance(0.2):
        X[:, rng.integers(d)] = 7
    if chance(0.25):
        X[rng.integers(n), rng.integers(d) if chance(0.5) else slice(None)] *= 10.0 ** rng.integers(
            13
        )
    if chance(0.4):
        X *= 10.0 ** rng.uniform(-40, 40, d)
    options = {"nan_policy": "pairwise", "penalty": rng.choice(["scad", "mcp", "capped_l1", "l1"])}
    if chance(0.3):
        gaps = rng.random((n, d)) < rng.choice([0.1, 0.6])
        for k in range(d):
            gaps[rng.permutation(n)[:2], k] = False
        X[gaps] = np.nan
    if chance(0.25):
        options["sample_weight"] = 0.5 ** (np.arange(n) / max(n * rng.choice([0.1, 1]), 1))
    if chance(0.3):
        options["factors"] = "auto"
    if chance(0.4):
        options |= {"lam": rng.choice([0, 0.05, 0.3, np.inf]), "standardize": True}
        options["alpha"] = rng.choice([None, 1.0, np.inf])
    return X, options


@pytest.mark.parametrize("seed", range(150))
@pytest.mark.filterwarnings("ignore::UserWarning")  # of constant columns and the like
def test_rough_input_gives_a_valid_and_converged_matrix(seed):
    X, options = rough_data(seed)
    before = X.copy()
    fit = robhuber.estimate(X, **options)
    assert_valid(fit)
    # Under the squared loss, a wild cell can put the optimum out of float64's reach.
    assert fit.converged or options.get("alpha") == np.inf
    assert np.isfinite(fit.precision).all()
    assert np.isfinite(fit.logdet)
    assert np.array_equal(X, before, equal_nan=True)


def random_problem(seed):
    """Data and a full set of parameters, in X's units."""
    rng = np.random.default_rng(seed)
    n, d = rng.choice([8, 15, 30]), rng.choice([2, 7, 25, 70])
    truth = datasets.band(d, rng.choice([3, 10])) + rng.choice([0.0, 0.5])
    X = datasets.sample(truth, n, rng.choice(datasets.LAWS), df=3, seed=seed)
    X[4:] = with_gaps(X[4:], rng.choice([0.0, 0.2]), seed)
    return X * rng.uniform(0.7, 1.4, d), {
        "lam": rng.choice([0.03, 0.15, 0.4]),
        "alpha": rng.choice([0.7, 2.0, 6.0, np.inf]),
        "tau": 10 ** rng.uniform(-4, -1, d),
        "penalty": rng.choice(["scad", "mcp", "capped_l1", "l1"]),
        "min_eig": rng.choice([0.0, 0.2]),
        "sample_weight": rng.uniform(1, rng.choice([1, 5]), n),
    }


@pytest.mark.parametrize("seed", range(100))
def test_a_random_problem_meets_its_certificate_by_brute_force(seed):
    X, settings = random_problem(seed)
    fit = robhuber.estimate(X, nan_policy="pairwise", tol=1e-7, **settings)
    assert fit.converged
    assert naive.certificate(X, fit.covariance, **settings) < 2e-7 * fit.scale.max() ** 2


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.filterwarnings("ignore::UserWarning")  # wild cells can stop a solve; both then agree
def test_init_leaves_a_random_answer_as_it_is(seed):
    X, settings = random_problem(seed)
    X = np.nan_to_num(X[:, :25], nan=1e4)  # beside which a raw alpha is tiny, and the loss flat
    settings |= {"tau": 1e-3, "max_iter": 200}
    cold = robhuber.estimate(X, **settings)
    init = robhuber.estimate(X, **settings | {"lam": 0.01, "alpha": 9.0})
    assert_same(cold, robhuber.estimate(X, init=init, **settings), 5e-4)


def test_the_kernels_stay_inside_their_arrays(tmp_path):
    code = """
import numpy as np, robhuber
from bench.baselines import shuffled_band
from robhuber._loss import bounds, screening
from robhuber._runtime.counters import counting

from robhuber._noise import tiles
tiles.TILE, bounds._PIECE = 100, 64
X, weights = shuffled_band(203, 411), np.linspace(1, 2, 203)
X[5] *= 9
X[7, ::3] = np.nan
options = {"nan_policy": "pairwise", "sample_weight": weights}
with counting() as counts:
    fits = list(robhuber.path(X, [0.6, 0.4], 6.0, tau=0.02, max_stages=2, **options))
    fits.append(robhuber.estimate(X[:37, :61], 0.1, 3.0, tau=1e-4, nan_policy="pairwise"))
print(all(fit.converged for fit in fits), counts["linearised"] > 0)
"""
    checked = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_OPT": "0"}
    assert run_python(code, **checked).split() == ["True", "True"]
