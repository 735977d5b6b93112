import numpy as np
import pytest
from numpy.testing import assert_allclose

import robhuber
from robhuber import datasets, estimate
from robhuber._runtime.counters import counting
from robhuber._solver import cholesky, sweeps
from robhuber._solver.barrier import Barrier
from robhuber._solver.lift import Lift
from tests import naive
from tests.helpers import assert_same, assert_valid, with_gaps

PENALTIES = ["scad", "mcp", "capped_l1", "l1"]


@pytest.mark.parametrize("tau", [1e-6, 1e-3, 0.1])
@pytest.mark.parametrize("alpha", [0.3, 1.0, 4.0, np.inf])
@pytest.mark.parametrize("shape", [(20, 36), (70, 18)])
@pytest.mark.parametrize("penalty", PENALTIES)
def test_the_certificate_holds_by_brute_force(penalty, shape, alpha, tau):
    X, _ = datasets.banded_t(*shape, df=4, seed=3)
    lam = 0.05 if alpha < 1 else 0.15
    fit = estimate(X, lam, alpha, tau=tau, penalty=penalty, tol=1e-8)
    assert fit.converged
    assert_valid(fit)
    assert naive.certificate(X, fit.covariance, lam, alpha, tau, penalty) < 1e-6


EXTRAS = [{}, {"min_eig": 0.15}, {"sample_weight": np.linspace(1, 4, 32)}]


@pytest.mark.parametrize("gaps", [0.0, 0.1])
@pytest.mark.parametrize("extras", EXTRAS)
def test_the_certificate_holds_with_bounds_and_float32_spectral_steps(extras, gaps):
    X = with_gaps(datasets.banded_t(32, 130)[0], gaps)
    with counting() as counts:
        fit = estimate(X, 0.3, 6.0, tau=1e-4, tol=1e-8, nan_policy="pairwise", **extras)
    assert counts["linearised"] > 10
    assert naive.certificate(X, fit.covariance, 0.3, 6.0, 1e-4, **extras) < 1e-7


@pytest.mark.parametrize("gaps", [0.0, 0.1])
@pytest.mark.parametrize("extras", EXTRAS)
def test_the_certificate_holds_with_bounds_and_float32_factors(monkeypatch, extras, gaps):
    monkeypatch.setattr(cholesky, "_SINGLE_FLOPS", 0)
    used, point = [], Barrier.point
    monkeypatch.setattr(Barrier, "point", lambda *args: used.append(args[3]) or point(*args))
    X = with_gaps(datasets.sample(datasets.band(100, 3), 32, "gaussian"), gaps)
    with counting() as counts:
        fit = estimate(X, 0.6, 8.0, tau=0.1, tol=1e-9, nan_policy="pairwise", **extras)
    assert (used[0], used[-1]) == (np.float32, np.float64)
    assert counts["eigh"] == 0
    assert counts["entries"] < 100 * 99 / 2  # so the bounds have proven zeros
    assert naive.certificate(X, fit.covariance, 0.6, 8.0, 0.1, **extras) < 1e-8


def test_a_tol_below_rounding_is_blamed_on_rounding():
    X, _ = datasets.banded_t(20, 30)
    with pytest.warns(robhuber.ConvergenceWarning, match="rounding error stopped it: raise tol"):
        fit = estimate(X, 0.1, np.inf, tau=1e-4, penalty="l1", tol=1e-18)
    assert fit.residual < 1e-9
    assert fit.n_iter < 1000


def test_a_failed_eigendecomposition_is_named(monkeypatch):
    monkeypatch.setattr(Lift, "overwrite", lambda *args: False)
    with pytest.warns(robhuber.ConvergenceWarning, match="an eigendecomposition failed"):
        assert_valid(estimate(datasets.banded_t(20, 30)[0], 0.1, 3.0, tau=1e-6))


def test_an_optimum_that_float64_cannot_hold_is_named():
    X = np.random.default_rng(0).normal(size=(50, 1)) * [1.0, 1.0, 1.0]
    with pytest.warns(robhuber.ConvergenceWarning, match="too near singular"):
        assert_valid(estimate(X, 0.0, np.inf, tau=1e-27, tol=1e-15))


def test_entrywise_says_when_it_has_not_converged(monkeypatch):
    monkeypatch.setattr(sweeps, "_MOST_STEPS", 1)
    with pytest.warns(robhuber.ConvergenceWarning, match="entrywise did not converge: residual"):
        robhuber.entrywise(datasets.banded_t(20, 10)[0], 0.0, 0.05)


# With SCAD, an entry in each of these flips between two lines until the weights are held fixed.
@pytest.mark.parametrize(("penalty", "seed"), [("scad", 0), ("scad", 18), ("l1", 0)])
def test_heavy_clipping_with_a_small_tau_converges(penalty, seed):
    X, _ = datasets.banded_t(20, 40, df=4, seed=seed)
    fit = estimate(X, 0.03, 0.1, tau=1e-6, penalty=penalty)
    assert naive.certificate(X, fit.covariance, 0.03, 0.1, 1e-6, penalty) < 1e-4


@pytest.mark.parametrize("max_iter", [1, 3, 2000])
@pytest.mark.filterwarnings("ignore::robhuber.ConvergenceWarning")
def test_the_residual_is_the_scaled_certificate(max_iter):
    X = datasets.banded_t(25, 30)[0] * np.geomspace(0.5, 2, 30)
    fit = estimate(X, 0.1, 3.0, tau=1e-3, max_iter=max_iter)
    weights = naive.penalty_weights(fit.covariance, 0.1, "scad")
    scaled = naive.violations(X, fit.covariance, weights, 3.0, 1e-3) / np.outer(
        fit.scale, fit.scale
    )
    assert_allclose(fit.residual, scaled.max(), rtol=1e-4)


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("max_iter", [1, 2, 4])
def test_an_unfinished_fit_is_valid_and_says_so(penalty, max_iter):
    X, _ = datasets.banded_t(20, 40)
    with pytest.warns(robhuber.ConvergenceWarning, match="residual .* raise max_iter") as caught:
        fit = estimate(X, 0.15, 3.0, tau=1e-5, penalty=penalty, max_iter=max_iter)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert not fit.converged
    assert fit.n_iter == max_iter
    assert "NOT converged" in repr(fit)
    assert_valid(fit)
    assert 0.1 < np.mean(fit.covariance == 0) < 0.9


@pytest.mark.parametrize("penalty", ["scad", "mcp", "capped_l1"])
def test_stage_t_solves_the_problem_that_the_stage_before_sets(penalty):
    X, _ = datasets.banded_t(30, 25)
    previous = np.zeros((25, 25))
    for stage in (1, 2, 3):
        fit = estimate(X, 0.12, 3.0, tau=1e-3, penalty=penalty, max_stages=stage, tol=1e-9)
        weights = naive.penalty_weights(previous, 0.12, penalty)
        assert naive.violations(X, fit.covariance, weights, 3.0, 1e-3).max() < 1e-7
        assert len(fit.stages) == stage
        assert sum(record.n_iter for record in fit.stages) == fit.n_iter
        assert fit.stages[-1].nonzeros == np.count_nonzero(fit.covariance) - 25
        change = (fit.covariance - previous) / np.outer(fit.scale, fit.scale)
        assert_allclose(fit.stages[-1].change, np.linalg.norm(change), rtol=1e-6)
        previous = fit.covariance


@pytest.mark.parametrize("penalty", PENALTIES)
def test_the_default_is_the_limit_of_the_stages(penalty):
    X, _ = datasets.banded_t(30, 25)
    options = {"tau": 1e-3, "penalty": penalty, "tol": 1e-7}
    assert_same(estimate(X, 0.12, 4.0, **options), estimate(X, 0.12, 4.0, max_stages=99, **options))


@pytest.mark.parametrize(
    "name, kind", [("scad", robhuber.SCAD), ("mcp", robhuber.MCP), ("capped_l1", robhuber.CappedL1)]
)
@pytest.mark.parametrize("a", [1.5, 2.0, 6.0])
def test_penalty_objects_set_a(name, kind, a):
    X, _ = datasets.banded_t(30, 20)
    cov = estimate(X, 0.2, 4.0, tau=1e-3, penalty=kind(a), tol=1e-8).covariance
    weights = naive.penalty_weights(cov, 0.2, name, a)
    assert naive.violations(X, cov, weights, 4.0, 1e-3).max() < 1e-6


def test_arrays_for_every_parameter_with_min_eig():
    X, _ = datasets.banded_t(25, 20)
    rng = np.random.default_rng(0)
    lam, alpha = rng.choice([0.0, 0.1, np.inf], (20, 20)), rng.choice([1.0, 3.0, np.inf], (20, 20))
    lam, alpha, tau = (
        np.minimum(lam, lam.T),
        np.maximum(alpha, alpha.T),
        rng.uniform(1e-4, 1e-2, 20),
    )
    cov = estimate(X, lam, alpha, tau=tau, min_eig=0.2, tol=1e-8).covariance
    assert naive.certificate(X, cov, lam, alpha, tau, min_eig=0.2) < 1e-6
    assert np.linalg.eigvalsh(cov)[0] > 0.2
    off = ~np.eye(20, dtype=bool)
    assert (cov[off & np.isinf(lam)] == 0).all()
    assert (cov[lam == 0] != 0).all()


def test_a_constant_array_is_the_same_as_its_float():
    X = datasets.banded_t(40, 15)[0] * np.geomspace(0.5, 2, 15)
    full = np.ones((15, 15))
    assert_same(estimate(X, 0.1, 3.0), estimate(X, 0.1 * full, 3.0 * full), 1e-9)


@pytest.mark.parametrize("standardize", [False, True])
def test_fit_tau_is_the_default_that_was_used(standardize):
    X = datasets.banded_t(40, 15)[0] * np.geomspace(0.5, 2, 15)
    fit = estimate(X, 0.1, 3.0, standardize=standardize, tol=1e-8)
    unit = fit.scale if standardize else np.ones(15)
    cov = fit.covariance / np.outer(unit, unit)
    assert naive.certificate(X / unit, cov, 0.1, 3.0, fit.tau) < 1e-6


@pytest.mark.parametrize("c", [1e-6, 1e3])
def test_given_parameters_are_in_the_units_of_x(c):
    X, _ = datasets.banded_t(30, 20)
    scaled = estimate(c * X, 0.1 * c**2, 3 * c**2, tau=1e-3 * c**4, min_eig=0.1 * c**2)
    assert_same(estimate(X, 0.1, 3.0, tau=1e-3, min_eig=0.1), scaled.covariance / c**2, 1e-8)


@pytest.mark.parametrize("min_eig", [1e2, 1e5])
@pytest.mark.parametrize("alpha", [None, np.inf])
def test_min_eig_far_above_the_variances(min_eig, alpha):
    fit = estimate(datasets.banded_t(30, 20)[0], 0.1, alpha, min_eig=min_eig)
    assert min_eig < np.linalg.eigvalsh(fit.covariance)[0] < 1.1 * min_eig


@pytest.mark.parametrize("alpha", [0.3, 4.0])
@pytest.mark.parametrize("penalty", PENALTIES)
def test_init_never_changes_the_answer(penalty, alpha):
    X, truth = datasets.banded_t(25, 30)
    options = {"tau": 1e-3, "penalty": penalty, "tol": 1e-7}
    cold = estimate(X, 0.06, alpha, **options)
    other = estimate(X, 0.02, alpha, **options)
    for init in (cold, other, truth, np.cov(X.T), -np.eye(30), 1e9 * np.eye(30)):
        assert_same(cold, estimate(X, 0.06, alpha, init=init, **options))


def test_init_saves_sweeps():
    X, _ = datasets.banded_t(25, 30)
    cold = estimate(X, 0.1, 4.0)
    assert estimate(X, 0.1, 4.0, init=cold).n_iter < cold.n_iter / 2


@pytest.mark.parametrize("penalty", ["l1", "scad", "mcp"])
def test_entrywise_thresholds_the_sample_covariance(penalty):
    X, _ = datasets.banded_t(30, 25)
    expected = naive.threshold(np.cov(X.T), 0.15, penalty)
    assert_allclose(robhuber.entrywise(X, 0.15, np.inf, penalty=penalty), expected, atol=1e-12)


@pytest.mark.parametrize("alpha", [0.02, 0.3, 3.0])
@pytest.mark.parametrize("n", [3, 6, 50])
def test_entrywise_is_each_entrys_root(n, alpha):
    X, _ = datasets.banded_t(n, 12, df=3)
    cov = robhuber.entrywise(X, 0, alpha)
    assert np.array_equal(cov, cov.T)
    assert np.abs(naive.gradient(X, cov, alpha)).max() < 1e-7


def test_entrywise_takes_stages():
    X, _ = datasets.banded_t(30, 12)
    first, second = (robhuber.entrywise(X, 0.15, 3.0, max_stages=t) for t in (1, 2))
    assert_allclose(first, robhuber.entrywise(X, 0.15, 3.0, penalty="l1"), atol=1e-9)
    weights = naive.penalty_weights(first, 0.15, "scad")
    assert naive.violations(X, second, weights, 3.0, 0.0).max() < 1e-8
