"""Covariates and known factors, against least squares by hand and against the truth."""

import numpy as np
import pytest
import scipy.optimize
import scipy.special
from numpy.testing import assert_allclose

import robhuber
from robhuber import datasets, entrywise, estimate
from robhuber._adjust.regression import Basis, regress_columns
from robhuber._input.table import read_table
from robhuber._sample.sample import standardize_table
from tests.helpers import assert_same, assert_valid, with_gaps

pd = pytest.importorskip("pandas")

N, D = 96, 30
RNG = np.random.default_rng(0)
CODES = RNG.permutation(np.arange(N) % 12)
BATCH, AGE = np.char.add("run ", CODES.astype(str)), RNG.normal(50, 10, N)
DESIGN = np.column_stack([np.eye(12)[CODES], AGE])
BOTH = pd.DataFrame({"batch": BATCH, "age": AGE})
CLEAN = datasets.block_sample(N, D, 5, df=np.inf)
X = CLEAN + DESIGN @ RNG.normal(0, 100, (13, D))
RETURNS = RNG.standard_normal((N, 2)) @ [[1.0, 0.5], [0.0, 2.0]]
EXPOSURES = RNG.normal(1, 0.5, (D, 2))


def residuals(table, design, weights=None):
    """Weighted least squares, and the weight that is left to the residuals."""
    root = np.sqrt(np.ones(len(table)) if weights is None else weights)[:, None]
    hat = (design * root) @ np.linalg.pinv(design * root)
    return table * root - hat @ (table * root), (root[:, 0] ** 2) @ (1 - hat.diagonal())


@pytest.mark.parametrize("weights", [None, np.linspace(0.1, 3, N)])
def test_the_squared_loss_gives_the_partial_covariance(weights):
    rest, freedom = residuals(X, DESIGN, weights)
    found = entrywise(X, alpha=np.inf, covariates=BOTH, sample_weight=weights)
    assert_same(found, rest.T @ rest / freedom, 1e-8 if weights is None else 1e-2)
    assert_allclose(found.diagonal(), np.square(rest).sum(axis=0) / freedom, rtol=1e-7)


def test_a_column_with_gaps_has_its_own_regression_and_freedom():
    table = with_gaps(X, 0.3)
    table[CODES < 5, 0] = np.nan  # it lacks whole batches
    found = entrywise(table, alpha=np.inf, covariates=BOTH, nan_policy="pairwise").diagonal()
    for k, column in enumerate(table.T):
        seen = ~np.isnan(column)
        rest, freedom = residuals(column[seen, None], DESIGN[seen])
        assert_allclose(found[k], np.square(rest).sum() / freedom, rtol=1e-6)


def test_the_regression_solves_hubers_equations():
    table = X.copy()
    table[RNG.random(X.shape) < 0.02] = 1e8
    sample = standardize_table(read_table(table, None, "raise"))
    basis = Basis.of(DESIGN.T, np.ones(N), np.ones(N))
    found = regress_columns(sample, sample.live, basis, resists=True)
    for x, rest, reach in zip(sample.data, found.residuals, found.reach, strict=True):
        start = np.linalg.lstsq(DESIGN, x - rest)[0]
        best = scipy.optimize.least_squares(
            lambda b, x=x: x - DESIGN @ b, start + 1e-3, loss="huber", f_scale=reach, x_scale="jac"
        )
        own = scipy.special.huber(reach, rest).sum()
        assert own <= best.cost + 1e-3 * reach**2
        assert_allclose(DESIGN @ start, x - rest, atol=1e-9)


@pytest.mark.parametrize("trouble", ["none", "cells", "row", "gaps"])
@pytest.mark.filterwarnings("ignore:X has .*(far outside a clean bulk|code for a gap)")
def test_noise_less_its_batch_means_is_nearly_diagonal_and_unbiased(trouble):
    rng, d = np.random.default_rng(1), 400
    table = rng.standard_normal((N, d)) + rng.normal(0, 100, (12, d))[CODES]
    if trouble == "cells":
        table[rng.random(table.shape) < 0.001] = 1e6
    table[7] *= 1e6 if trouble == "row" else 1
    table = with_gaps(table, 0.2 * (trouble == "gaps"))
    fit = estimate(table, covariates=BATCH, nan_policy="pairwise")
    assert fit.loadings.size == 0
    assert fit.sparse().nnz - d < 0.1 * d
    assert abs(fit.covariance.diagonal().mean() - 1) < 0.06
    assert np.isfinite(fit.row_scale).all()
    assert trouble != "row" or fit.row_scale.argmax() == 7


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_rough_weights_with_gaps_and_small_batches():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        table = with_gaps(rng.poisson(0.5, (12, 25)), 0.5, seed)
        batch, weights = rng.integers(0, 4, 12).astype(str), rng.lognormal(0, 2, 12)
        assert_valid(
            estimate(table, covariates=batch, sample_weight=weights, nan_policy="pairwise")
        )


def test_heavy_rows_and_weights_leave_the_residuals_like_plain_noise():
    for seed in range(4):
        table = datasets.sample(np.eye(400), N, "t", 3, seed)
        assert estimate(table, covariates=BATCH).loadings.size == 0
    table, weights = datasets.sample(np.eye(400), N, "gaussian"), np.geomspace(0.02, 1, N)
    found = entrywise(table, covariates=BATCH, sample_weight=weights)
    assert abs(found.trace() / entrywise(table, sample_weight=weights).trace() - 1) < 0.04


def test_sparse_counts_keep_their_variance():
    counts = np.random.default_rng(2).poisson(0.05, (600, 50))
    found = estimate(counts, covariates=(np.arange(600) % 4).astype(str)).covariance.diagonal()
    assert_allclose(found, counts.var(axis=0), rtol=0.2)


def test_every_container_and_coding_gives_the_same_fit():
    polars = pytest.importorskip("polars")
    expected = estimate(X, 0.2, covariates=BOTH).covariance
    redundant = np.column_stack([DESIGN * 1e9, np.ones(N), 3 - AGE * 1e-9, np.zeros(N)])
    for covariates in (
        DESIGN,
        redundant,
        BOTH.to_numpy(),
        BOTH.to_numpy().tolist(),
        BOTH.assign(batch=pd.Categorical(CODES, range(20))),
        BOTH.convert_dtypes(),
        pd.get_dummies(BOTH),
        polars.DataFrame({"batch": BATCH, "age": AGE}),
        polars.DataFrame({"batch": BATCH, "age": AGE}).cast({"batch": polars.Categorical}),
    ):
        assert_same(estimate(X, 0.2, covariates=covariates), expected, 1e-3)
    expected = estimate(X, covariates=BATCH).covariance
    for covariates in (list(BATCH), pd.Series(BATCH), pd.Categorical(CODES), polars.Series(BATCH)):
        assert_same(estimate(X, covariates=covariates), expected, 1e-3)
    assert np.array_equal(estimate(CLEAN, covariates=np.ones(N)), estimate(CLEAN))


def test_units_and_order_change_only_what_they_must():
    units, rows = np.geomspace(1e-8, 1e8, D), np.random.default_rng(3).permutation(N)
    expected = estimate(X, 0.2, standardize=True, covariates=BOTH)
    moved = estimate((X * units)[rows, ::-1], 0.2, standardize=True, covariates=DESIGN[rows])
    assert_same(moved.covariance[::-1, ::-1] / np.outer(units, units), expected, 1e-3)
    assert_allclose(expected.location, estimate(X, 0.2, standardize=True).location)


def test_rows_of_weight_zero_are_dropped_with_their_covariates():
    weights, holed = (np.arange(N) >= 10) * 1.0, BOTH.copy()
    holed.iloc[:10] = None
    fit = estimate(X, covariates=holed, sample_weight=weights)
    assert_same(fit, estimate(X[10:], covariates=BOTH[10:]), 1e-6)
    assert np.array_equal(np.isnan(fit.row_scale), weights == 0)


def test_an_indicator_for_one_row_takes_that_row_out():
    table, spike = CLEAN.copy(), np.arange(N) == 5
    table[5] = 1e4
    fit = estimate(table, 0.2, np.inf, tau=1e-3, covariates=spike)
    assert_same(fit, estimate(CLEAN[~spike], 0.2, np.inf, tau=1e-3))
    assert np.array_equal(np.isnan(fit.row_scale), spike)


@pytest.mark.parametrize(
    ("covariates", "error", "message"),
    [
        (AGE[1:], ValueError, "one row for each of X's 96, but has 95"),
        (np.where(CODES == 0, np.nan, AGE), ValueError, "NaN"),
        (np.where(CODES == 0, np.inf, AGE), ValueError, "infinite"),
        (np.ma.masked_less(AGE, 45), ValueError, "missing"),
        (BOTH.assign(batch=BOTH.batch.where(CODES > 0)), ValueError, "column 'batch'"),
        (BOTH[::-1], ValueError, "another order"),
        (BOTH.assign(day=pd.date_range("2020", periods=N)), TypeError, "column 'day'"),
        (np.arange(N).astype(str), ValueError, "a category for every row"),
        (np.eye(N)[:, 1:], ValueError, "use up 95 of X's 96 rows"),
        (np.ones((N, 2, 2)), ValueError, "shape"),
        ("batch", TypeError, "must be an array"),
    ],
)
def test_bad_covariates_are_refused(covariates, error, message):
    with pytest.raises(error, match=message):
        estimate(pd.DataFrame(X), covariates=covariates)


def test_factors_from_other_dates_are_refused():
    days = pd.bdate_range("2020", periods=N + 1)
    with pytest.raises(ValueError, match="factors has other row labels"):
        estimate(pd.DataFrame(CLEAN, days[1:]), factors=pd.DataFrame(RETURNS, days[:-1]))


def test_batch_numbers_and_emptied_columns_get_a_warning():
    with pytest.warns(UserWarning, match="codes of groups"):
        estimate(CLEAN, covariates=CODES)
    table = np.column_stack([X, 3 * AGE + 1e6, np.where(np.arange(N) < 2, AGE**2, np.nan)])
    with pytest.warns(UserWarning, match="leaves nothing of X in columns 30, 31"):
        fit = estimate(table, covariates=BOTH, nan_policy="pairwise")
    assert_valid(fit)
    assert not fit.covariance[D:, :D].any()


def test_known_factors_come_back_as_the_first_loadings():
    table, design = X + RETURNS @ EXPOSURES.T, np.column_stack([DESIGN, RETURNS])
    fit = estimate(table, 0.0, np.inf, tau=1e-9, factors=RETURNS, covariates=BOTH)
    slopes = np.linalg.lstsq(design, table)[0][-2:].T
    (factors, left), (rest, freedom) = residuals(RETURNS, DESIGN), residuals(table, design)
    assert_allclose(fit.loadings @ fit.loadings.T, slopes @ factors.T @ factors @ slopes.T / left)
    assert_same(fit.sparse().toarray(), rest.T @ rest / freedom)
    assert "2 known factors" in repr(fit)
    alone = estimate(table, 0.0, factors=RETURNS * [1e-6, 1e6], covariates=BOTH)
    assert_allclose(alone.loadings, fit.loadings, atol=0.1)


@pytest.mark.parametrize("wild", ["X", "factors", "both"])
def test_a_wild_row_does_not_move_the_exposures(wild):
    table, factors = CLEAN + RETURNS @ EXPOSURES.T, RETURNS.copy()
    expected = estimate(table, factors=factors)
    table[4] *= 1 if wild == "factors" else 1e6
    factors[4] *= 1 if wild == "X" else 1e6
    assert_same(estimate(table, factors=factors), expected, 0.2)


def test_a_column_may_be_its_own_factor():
    table = np.column_stack([CLEAN + RETURNS @ EXPOSURES.T, RETURNS[:, 0]])
    fit = estimate(table, factors=np.column_stack([RETURNS, RETURNS[:, 0], np.ones(N)]))
    assert_valid(fit)
    assert_allclose(fit.covariance[-1, -1], RETURNS[:, 0].var(ddof=1), rtol=1e-6)


@pytest.mark.parametrize("known", [1, 2])
def test_params_repeat_the_fit_and_survive_a_file(known, tmp_path):
    """With one of two factors known, the rest needs a dense part of its own."""
    table = X + RETURNS @ (EXPOSURES * [1, 2]).T
    factors, covariates = (
        pd.DataFrame(RETURNS[:, :known].copy()),
        BOTH.astype({"batch": "category"}),
    )
    fit = estimate(table, factors=factors, covariates=covariates)
    assert known == 2 or fit.loadings.shape[1] > 1
    factors.iloc[:] = 0.0
    fit.save(tmp_path / "fit.npz")
    for params in (fit.params, robhuber.load(tmp_path / "fit.npz").params):
        assert np.array_equal(estimate(table, **params), fit)


def test_polars_covariates_survive_a_file(tmp_path):
    fit = estimate(X, covariates=pytest.importorskip("polars").Series(BATCH))
    fit.save(tmp_path / "fit.npz")
    assert np.array_equal(estimate(X, **robhuber.load(tmp_path / "fit.npz").params), fit)


def test_tune_and_path_take_them_too():
    given = {"covariates": BOTH, "factors": RETURNS}
    table = X + RETURNS @ EXPOSURES.T
    assert_same(estimate(table, **robhuber.tune(table, **given).params), estimate(table, **given))
    last = robhuber.path(table, n_lams=3, **given)[-1]
    assert_same(estimate(table, **last.params), last, 1e-3)
    halves = [(np.arange(48), np.arange(48, N))]
    assert robhuber.tune(table, cv=halves, support="all", **given).fold_scores.shape[0] == 1


def test_scikit_learn_slices_them_with_the_rows():
    selection = pytest.importorskip("sklearn.model_selection")
    model, given = (
        robhuber.sklearn.RobustSparseCovariance(),
        {"covariates": BOTH, "factors": RETURNS},
    )
    done = selection.cross_validate(model, X, params=given, cv=3, return_estimator=True)
    expected = estimate(X[32:], covariates=BOTH[32:], factors=RETURNS[32:])
    assert np.array_equal(done["estimator"][0].covariance_, expected)
    with pytest.raises(ValueError, match="given both"):
        model.set_params(factors=1).fit(X, factors=RETURNS)


def test_skfolio_routes_factor_returns():
    pytest.importorskip("skfolio")
    import sklearn
    from skfolio.prior import EmpiricalPrior

    days = pd.bdate_range("2020", periods=N)
    table = pd.DataFrame((CLEAN + RETURNS @ EXPOSURES.T) / 100, days)
    factors = pd.DataFrame(RETURNS / 100, days)
    prior = EmpiricalPrior(covariance_estimator=robhuber.skfolio.RobustSparseCovariance())
    with sklearn.config_context(enable_metadata_routing=True):
        found = prior.fit(table, factors=factors).return_distribution_.covariance
    assert_same(found, estimate(table, factors=factors), 1e-9)
