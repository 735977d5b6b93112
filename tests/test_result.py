import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from robhuber import datasets, estimate, load
from robhuber._linalg.structured import Block
from robhuber._result.fit import _FixedParams
from tests.helpers import with_gaps
from tests.test_structured import by_definition


@pytest.fixture(params=[0, 2], ids=["plain", "factors"])
def fit(request):
    rng = np.random.default_rng(0)
    X = datasets.block_sample(300, 150)[:, rng.permutation(150)] * rng.uniform(0.1, 10, 150)
    return estimate(X, 0.35, standardize=True, factors=request.param)


def test_every_view_is_the_same_matrix(fit):
    cov = fit.covariance
    assert isinstance(fit.sparse(), scipy.sparse.csr_array)
    assert (fit.sparse().data != 0).all()
    assert_allclose(fit.sparse().toarray() + fit.loadings @ fit.loadings.T, cov, rtol=1e-14)
    assert np.array_equal(np.asarray(fit), cov)
    assert_allclose(fit.precision @ cov, np.eye(150), atol=1e-9)
    assert_allclose(fit.logdet, np.linalg.slogdet(cov)[1])
    spread = np.sqrt(cov.diagonal())
    assert_allclose(fit.correlation, cov / np.outer(spread, spread))
    for matrix in (cov, fit.precision, fit.correlation):
        assert np.array_equal(matrix, matrix.T)
    for b in (np.arange(150), np.random.default_rng(0).normal(size=(150, 3))):
        assert_allclose(fit.solve(b), np.linalg.solve(cov, b), rtol=1e-8)
    with pytest.raises(ValueError, match=r"b must have shape \(150,\)"):
        fit.solve(np.ones(3))


def test_the_matrices_are_the_callers_own(fit):
    before, logdet = fit.covariance.copy(), fit.logdet
    fit.covariance[:] = fit.precision[:] = fit.sparse().data[:] = 0
    assert np.array_equal(fit.covariance, before)
    assert fit.logdet == logdet


def test_a_pickle_is_compact_and_whole(fit):
    assert np.isfinite(fit.logdet)  # fills the cache of factorisations, which must stay behind
    stored = pickle.dumps(fit)
    assert len(stored) < fit.covariance.nbytes / 6
    assert np.array_equal(pickle.loads(stored).precision, fit.precision)


def test_the_repr_tells_the_essentials(fit):
    assert "150 x 150" in repr(fit)
    assert "converged: residual" in repr(fit)
    assert not hasattr(fit, "lam")


@pytest.mark.parametrize(
    ("params", "rank", "model"),
    [
        ({"factors": 0, "support": "all", "scale_rows": False}, 0, "purely sparse"),
        (
            {"support": "neighbours", "scale_rows": True},
            0,
            "purely sparse among neighbours, with scaled rows",
        ),
        ({"factors": 1, "dense_share": 0.0}, 1, "1 factor + a sparse part"),
        (
            {"factors": 3, "dense_share": 0.5},
            9,
            "3 factors + 50% of every further principal component + a sparse part",
        ),
        (
            {"factors": np.ones((40, 2)), "support": np.eye(12) > 0},
            2,
            "2 known factors + a sparse part on the given support",
        ),
    ],
)
def test_the_repr_names_the_model(params, rank, model):
    dense = estimate(datasets.block_sample(40, 12), 0.0)
    text = repr(replace(dense, loadings=np.ones((12, rank)), _options=_FixedParams(params)))
    assert f"Model: {model}." in text
    assert ('try factors="auto"' in text) == (rank == 0)


def test_scikit_learn_takes_the_sparse_part():
    cluster = pytest.importorskip("sklearn.cluster")
    links = abs(estimate(datasets.block_sample(400, 30, df=np.inf), 0.05, penalty="l1").sparse())
    assert links.indices.dtype == links.indptr.dtype == np.int32
    model = cluster.SpectralClustering(3, affinity="precomputed", random_state=0)
    groups = model.fit_predict(links).reshape(3, 10)
    assert sorted(groups[:, 0]) == [0, 1, 2]
    assert (groups == groups[:, :1]).all()


def test_products_and_the_root(fit):
    cov, root = fit.covariance, fit.root()
    for v in (list(range(150)), np.random.default_rng(0).normal(size=(150, 3))):
        assert_allclose(fit @ v, cov @ v, rtol=1e-10)
        assert_allclose(np.transpose(v) @ fit, np.transpose(v) @ cov, rtol=1e-10)
        assert_allclose(root @ (root.T @ np.array(v)), cov @ v, rtol=1e-9)
    assert root.shape == (150, 150)
    with pytest.raises(ValueError, match=r"v must have shape \(150,\) or \(150, m\), got \(3,\)"):
        fit @ np.ones(3)


def test_samples_have_the_fits_mean_and_covariance(fit):
    fit = replace(fit, location=np.arange(150.0))
    rows, spread = fit.sample(20_000, rng=0), np.sqrt(fit.covariance.diagonal())
    assert np.abs((rows.mean(axis=0) - fit.location) / spread).max() < 0.035
    assert np.abs((np.cov(rows.T) - fit.covariance) / np.outer(spread, spread)).max() < 0.045
    assert_allclose(fit.sample(3, np.random.default_rng(0)), rows[:3])
    assert fit.sample(0).shape == (0, 150)
    with pytest.raises(ValueError, match="n must be a whole number"):
        fit.sample(2.5)
    with pytest.raises(MemoryError, match="draw it in parts"):
        fit.sample(10**12)


@pytest.mark.parametrize(
    "columns", [[7], [149, 3, -5, 20], slice(None, None, -2), np.arange(150) > 9]
)
def test_a_subset_is_the_same_covariance_among_fewer_columns(fit, columns):
    part, cov = fit.subset(columns), fit.covariance[columns][:, columns]
    assert_allclose(part.covariance, cov, rtol=1e-13)
    assert_allclose(part.precision @ cov, np.eye(len(cov)), atol=1e-9)
    for name in ("location", "scale", "tau", "loadings"):
        assert np.array_equal(getattr(part, name), getattr(fit, name)[columns])


def test_a_subset_cuts_the_parameters_that_follow_the_columns():
    X, tau = datasets.block_sample(6, 6), np.linspace(0.01, 0.02, 6)
    lam, weights = np.add.outer(tau, tau), np.arange(1.0, 7)
    params = estimate(X, lam, tau=tau, sample_weight=weights).subset([4, 1]).params
    assert np.array_equal(params["lam"], lam[np.ix_([4, 1], [4, 1])])
    assert np.array_equal(params["tau"], tau[[4, 1]])
    assert np.array_equal(params["sample_weight"], weights)
    assert estimate(X[:, [4, 1]], **params).converged


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array])
def test_a_support_follows_a_subset_and_a_save(form, tmp_path):
    X, mask = datasets.block_sample(40, 6), np.abs(np.subtract.outer(range(6), range(6))) < 2
    estimate(X, 0.01, support=form(mask)).subset([4, 1, 3]).save(tmp_path / "fit.npz")
    part = load(tmp_path / "fit.npz")
    assert "on the given support" in repr(part)
    refitted = estimate(X[:, [4, 1, 3]], **part.params)
    assert np.array_equal(refitted.covariance != 0, mask[np.ix_([4, 1, 3], [4, 1, 3])])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ([], "at least one"),
        ([1, -149], "column 1 more than once"),
        ([150], "none is at position 150"),
        ([True, False], "one value for each of 150"),
        (["a"], "no labels"),
        ([0.5], "must be positions"),
        (3, "must be a list"),
    ],
)
def test_a_bad_choice_of_columns_is_refused(fit, columns, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit.subset(columns)


def test_new_rows_are_scored_and_filled_by_the_definitions(fit):
    rows = with_gaps(fit.sample(6, rng=0), 0.1)
    given, seen = rows.copy(), ~np.isnan(rows)
    filled, distances, _, scores = by_definition(fit.covariance, rows - fit.location)
    assert_allclose(fit.mahalanobis(rows), distances)
    assert_allclose(fit.cell_scores(rows), scores, atol=1e-9)
    assert_allclose(fit.impute(rows), filled + fit.location, atol=1e-8)
    assert np.array_equal(fit.impute(rows)[seen], rows[seen])
    assert np.array_equal(
        fit.impute(np.ma.array(np.nan_to_num(rows), mask=~seen)), fit.impute(rows)
    )
    assert np.array_equal(rows, given, equal_nan=True)


@pytest.mark.parametrize("method", ["mahalanobis", "impute", "cell_scores"])
def test_bad_rows_are_refused(fit, method):
    call = getattr(fit, method)
    assert len(call(np.empty((0, 150)))) == 0
    with pytest.raises(ValueError, match=r"the fit's 150 columns, but has shape \(2, 149\)"):
        call(np.ones((2, 149)))
    with pytest.raises(ValueError, match=r"for one row pass X.reshape\(1, -1\)"):
        call(np.ones(150))
    with pytest.raises(ValueError, match="inf in column 4"):
        call(np.where(np.arange(150) == 4, np.inf, np.ones((2, 1))))


@pytest.mark.parametrize("size", [1e-50, 1e50])
def test_units_change_no_score(size):
    X = datasets.block_sample(60, 20)
    units, rows = size ** np.linspace(-1, 1, 20), with_gaps(X[:5], 0.2)
    plain, scaled = (estimate(X * u, 0.2, standardize=True, factors=2) for u in (1.0, units))
    assert_allclose(scaled.cell_scores(rows * units), plain.cell_scores(rows), atol=1e-4)
    assert_allclose(scaled.impute(rows * units) / units, plain.impute(rows), atol=1e-4)


def test_pandas_labels_are_kept():
    pd = pytest.importorskip("pandas")
    X = pd.DataFrame(datasets.block_sample(40, 4), pd.date_range("2020", periods=40), [*"dbca"])
    fit, rows = estimate(X, 0.1), X[:5].mask(np.eye(5, 4) > 0)
    for method in (fit.impute, fit.cell_scores):
        expected = pd.DataFrame(method(rows.to_numpy()), rows.index, X.columns)
        pd.testing.assert_frame_equal(method(rows), expected)
    assert fit.mahalanobis(rows).index.equals(rows.index)
    pd.testing.assert_series_equal(fit @ X.mean(), fit.to_frame() @ X.mean())
    pd.testing.assert_frame_equal(fit @ X.T, fit.to_frame() @ X.T)
    assert fit.sample(2).columns.equals(X.columns)
    for columns in (["a", "b"], [3, 1], X.columns[[3, 1]]):
        expected = fit.to_frame().iloc[[3, 1], [3, 1]]
        pd.testing.assert_frame_equal(fit.subset(columns).to_frame(), expected)

    for method in (fit.mahalanobis, fit.impute, fit.cell_scores):
        with pytest.raises(ValueError, match="same order"):
            method(X.sort_index(axis=1))
    for call in (fit.__matmul__, fit.solve, lambda v: fit.subset(v > 0)):
        with pytest.raises(ValueError, match="another order"):
            call(X.mean().sort_index())
    with pytest.raises(ValueError, match="same order"):
        fit @ X.mean().rename({"a": "z"})
    with pytest.raises(ValueError, match="has no column 'z'"):
        fit.subset(["a", "z"])


def test_labels_of_any_kind_pick_columns():
    pd = pytest.importorskip("pandas")

    def picked(labels, columns):
        fit = estimate(pd.DataFrame(datasets.block_sample(40, 3), columns=labels), 0.1)
        return [list(fit.scale).index(scale) for scale in fit.subset(columns).scale]

    assert picked([2, 0, 1], [0, 2]) == [1, 0]
    assert picked([2, 0, 1], slice(1)) == [0]
    assert picked(pd.date_range("2020", periods=3), ["2020-01-03"]) == [2]
    assert picked(pd.MultiIndex.from_arrays([[*"aab"], [1, 2, 1]]), [("b", 1), ("a", 2)]) == [2, 1]
    assert picked([*"aab"], ["b"]) == [2]
    with pytest.raises(ValueError, match="more than one column 'a'"):
        picked([*"aab"], ["a"])


def test_polars_labels_are_kept():
    polars = pytest.importorskip("polars")
    X = polars.DataFrame(datasets.block_sample(40, 3), [*"bca"], orient="row")
    fit, rows = estimate(X, 0.1), X[:3].with_columns(c=None)
    for result in (fit.impute(rows), fit.cell_scores(rows), fit.sample(3)):
        assert isinstance(result, polars.DataFrame)
        assert result.columns == X.columns
    assert np.array_equal(
        fit.impute(rows).to_numpy(), fit.impute(X[:3].to_numpy() * [1, np.nan, 1])
    )
    assert isinstance(fit.mahalanobis(rows), polars.Series)
    assert fit.subset(["a", "b"]).labels == ["a", "b"]


def test_a_wide_connected_fit_is_used_without_a_dense_matrix(tmp_path):
    d, rng = 20_000, np.random.default_rng(0)
    rows, cols = np.r_[0:d, 1:d], np.r_[0:d, 0 : d - 1]
    chain = Block(rng.permutation(d), rows, cols, np.where(rows == cols, 1.0, 0.4))
    columns = {"location": np.zeros(d), "scale": np.ones(d), "tau": np.ones(d)}
    small = estimate(datasets.block_sample(40, 3), 0.1)
    fit = replace(small, **columns, loadings=rng.normal(size=(d, 5)), _blocks=[chain])
    fit.cell_scores(fit.sample(1))  # compiling allocates too
    tracemalloc.start()
    try:
        fit = pickle.loads(pickle.dumps(fit))
        whole = fit.sample(3, rng)
        holed = with_gaps(whole, 0.1)
        assert_allclose(fit @ fit.solve(whole.T), whole.T, atol=1e-8)
        assert_allclose(fit.mahalanobis(holed), 0.9 * d, rtol=0.04)
        assert_allclose(np.nanstd(fit.cell_scores(holed)), 1, rtol=0.03)
        seen = ~np.isnan(holed[0])
        expected = fit.subset(seen).solve(whole[0, seen])
        assert_allclose(fit.solve(fit.impute(holed)[0])[seen], expected, atol=1e-7)
        fit.save(tmp_path / "wide.npz")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * d**2 / 50


def test_a_separable_problem_never_needs_a_dense_matrix():
    X = datasets.block_sample(150, 5000, correlation=0.8, df=np.inf)
    estimate(X[:, :1100], 0.55, standardize=True)  # compiling allocates too
    tracemalloc.start()
    try:
        nonzeros = estimate(X, 0.55, standardize=True).sparse().nnz
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 45_000 < nonzeros < 51_000
    assert peak < 8 * 5000**2 / 4


def with_many_loadings():
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((200, 6)) @ rng.standard_normal((6, 30)) + datasets.block_sample(
        200, 30
    )
    return estimate(rows * np.geomspace(1e-4, 1e4, 30), 0.2, standardize=True, factors=6)


def test_partial_correlations_are_those_of_the_residuals():
    fit = with_many_loadings()
    partial, correlation = fit.partial_correlation, fit.correlation
    for pair in ([0, 1], [3, 29]):
        rest = np.delete(np.arange(30), pair)
        across = correlation[np.ix_(rest, pair)]
        explained = across.T @ np.linalg.solve(correlation[np.ix_(rest, rest)], across)
        (a, b), (_, c) = correlation[np.ix_(pair, pair)] - explained
        assert partial[tuple(pair)] == pytest.approx(b / np.sqrt(a * c))
    assert np.array_equal(partial, partial.T)
    assert (partial.diagonal() == 1).all()


@pytest.mark.parametrize("k", [0, 2, 6, 9])
def test_a_lower_rank_keeps_the_variances_and_the_leading_components(k):
    fit = with_many_loadings()
    before, fewer = fit.covariance, fit.with_rank(k)
    spread = np.sqrt(before.diagonal())
    unit = np.outer(spread, spread)
    values, axes = np.linalg.eigh(fit.loadings @ fit.loadings.T / unit)
    expected = fit.sparse().toarray() / unit + (axes * values * (np.arange(30) >= 30 - k)) @ axes.T
    np.fill_diagonal(expected, 1.0)
    np.testing.assert_allclose(fewer.covariance / unit, expected, atol=1e-12)
    assert fewer.loadings.shape == (30, min(k, 6))
    assert fewer.logdet == pytest.approx(np.linalg.slogdet(fewer.covariance)[1])
    fewer.loadings[:] = fewer.location[:] = 0
    assert np.array_equal(fit.covariance, before)
    assert fit.location.all()
    with pytest.raises(ValueError, match="k must be a whole number"):
        fit.with_rank(-1)


@pytest.mark.parametrize("df", [2.5, 8])
def test_a_sample_may_follow_students_law_with_the_same_covariance(df):
    from scipy.stats import f, kstest

    fit = with_many_loadings()
    rows = fit.sample(20_000, rng=0, df=df)
    assert kstest(fit.mahalanobis(rows) / 30 * df / (df - 2), f(30, df).cdf).pvalue > 0.01
    if df > 4:
        np.testing.assert_allclose(rows.var(axis=0), fit.covariance.diagonal(), rtol=0.08)
    assert np.array_equal(fit.sample(5, 0, df=np.inf), fit.sample(5, 0))
    for wrong in (2, np.nan, [3, 4]):
        with pytest.raises(ValueError, match="df must"):
            fit.sample(5, df=wrong)
