import numpy as np
import pytest
from numpy.testing import assert_allclose

from robhuber import datasets, estimate, path
from robhuber._noise import tiles
from robhuber._runtime.counters import counting
from tests import naive
from tests.helpers import assert_same

X = datasets.block_sample(70, 90, size=5) * np.geomspace(0.7, 1.5, 90)
PLAIN = {"factors": 0, "support": "all", "scale_rows": False, "adaptive": False}


@pytest.mark.parametrize("alpha", [3.0, np.inf])
def test_it_starts_at_the_smallest_lam_that_gives_a_diagonal(alpha):
    fits = path(X, alpha=alpha, standardize=True, n_lams=3, **PLAIN)
    at_zero = naive.gradient(X / fits[0].scale, 0.0, alpha)
    assert_allclose(fits.lams[0], np.abs(np.tril(at_zero, -1)).max(), rtol=1e-8)
    assert fits[0].sparse().nnz == 90
    assert estimate(X, 0.999 * fits.lams[0], alpha, standardize=True).sparse().nnz > 90
    assert (np.diff(fits.lams) < 0).all()


@pytest.mark.parametrize("options", [{}, {"penalty": "capped_l1"}, {"alpha": 5.0, "max_stages": 2}])
def test_each_fit_is_the_cold_fit(options):
    for fit in path(X, n_lams=7, **options):
        assert_same(fit, estimate(X, **fit.params))


@pytest.mark.parametrize("tile", [32, 1024])
def test_given_lams_keep_their_order_and_units(monkeypatch, tile):
    monkeypatch.setattr(tiles, "TILE", tile)
    lams = [0.5, np.inf, 0.4, 0.7, 0.5]
    fits = path(X, lams, 4.0)
    assert list(fits.lams) == lams
    assert list(fits[1:3].lams) == lams[1:3]
    for lam, fit in zip(lams, fits, strict=True):
        assert_same(fit, estimate(X, lam, 4.0))


@pytest.mark.parametrize("lams", [[], [-1.0], [np.nan], 0.1])
def test_bad_lams_are_refused(lams):
    with pytest.raises(ValueError, match="lams"):
        path(X, lams)


def test_a_path_does_less_work_than_cold_fits():
    with counting() as warm:
        fits = path(X, **PLAIN)
    with counting() as cold:
        for fit in fits:
            estimate(X, **fit.params)
    assert warm["entries"] < 0.5 * cold["entries"]
    assert warm["eigh"] < cold["eigh"]


def test_a_paths_residual_bounds_the_true_certificate():
    table = datasets.block_sample(150, 24, size=4)
    for fit in path(table, np.geomspace(0.3, 0.1, 12), 6.0, tau=1e-3):
        weights = naive.penalty_weights(fit.covariance, fit.params["lam"], "scad")
        violations = naive.violations(table, fit.covariance, weights, 6.0, 1e-3)
        assert (violations / np.outer(fit.scale, fit.scale)).max() <= fit.residual + 1e-9
