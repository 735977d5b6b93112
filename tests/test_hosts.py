"""The adapters, inside the real hosts."""

import pickle

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from numpy.testing import assert_allclose

import robhuber
from robhuber import datasets, estimate
from tests.helpers import assert_same, with_gaps

sklearn = pytest.importorskip("sklearn")
pd = pytest.importorskip("pandas")

from sklearn import covariance, discriminant_analysis, model_selection, pipeline, preprocessing  # noqa: E402
from sklearn.utils import estimator_checks, get_tags  # noqa: E402

from robhuber.sklearn import RobustSparseCovariance, robust_scorer  # noqa: E402

X = datasets.block_sample(150, 20, 5)
RETURNS = pd.DataFrame(X / 100 + 5e-4, pd.bdate_range("2020", periods=150)).add_prefix("asset ")


@pytest.mark.parametrize("options", [{}, {"nan_policy": "pairwise", "factors": "auto"}])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_scikit_learns_own_checks(options):
    estimator = RobustSparseCovariance(**options)
    estimator_checks.check_estimator(estimator)
    estimator_checks.check_dataframe_column_names_consistency("ours", estimator)
    assert get_tags(estimator).input_tags.allow_nan == bool(options)


def test_the_attributes_are_the_fits():
    units, weights = np.geomspace(1e-6, 1e6, 20), np.linspace(1, 2, 150)
    model = RobustSparseCovariance().fit(RETURNS * units, sample_weight=weights)
    fit = estimate(RETURNS * units, sample_weight=weights)
    assert np.array_equal(model.covariance_, fit.covariance)
    assert np.array_equal(model.get_precision(), fit.precision)
    assert np.array_equal(model.location_, fit.location)
    assert list(model.feature_names_in_) == list(RETURNS.columns)
    assert model.error_norm(fit.covariance) == 0


@pytest.mark.parametrize("gaps", [0.0, 0.2])
def test_distances_and_score_are_the_gaussians(gaps):
    model = RobustSparseCovariance(nan_policy="pairwise", factors=1).fit(X)
    rows, distances, densities = with_gaps(X[:9], gaps), [], []
    for row in rows - model.location_:
        seen = ~np.isnan(row)
        cov = model.covariance_[np.ix_(seen, seen)]
        distances.append(row[seen] @ np.linalg.solve(cov, row[seen]))
        densities.append(scipy.stats.multivariate_normal(cov=cov).logpdf(row[seen]))
    assert_allclose(model.mahalanobis(rows), distances)
    assert_allclose(model.mahalanobis(rows[:1]), distances[:1])
    assert_allclose(model.score(rows), np.mean(densities))


def test_masks_survive_the_adapter():
    masked = np.ma.masked_greater(X, 3)
    with pytest.raises(ValueError, match="masked"):
        RobustSparseCovariance().fit(masked)
    with pytest.raises(ValueError, match="masked"):
        RobustSparseCovariance().fit(X).score(masked)


def test_a_refit_carries_nothing_over_and_pickles_compactly():
    wide = datasets.block_sample(400, 300)
    model = RobustSparseCovariance(0.35, standardize=True)
    first = model.fit(wide[:200]).covariance_
    assert np.array_equal(model.fit(wide).covariance_, estimate(wide, 0.35, standardize=True))
    assert not np.shares_memory(first, model.covariance_)
    assert len(pickle.dumps(model)) < model.precision_.nbytes / 10
    assert np.array_equal(pickle.loads(pickle.dumps(model)).covariance_, model.covariance_)


@pytest.mark.parametrize("kind", ["Linear", "Quadratic"])
def test_discriminant_analysis(kind):
    if kind == "Quadratic":
        pytest.importorskip("sklearn", minversion="1.8")
    labels = np.arange(300) % 2
    table = datasets.block_sample(300, 60, df=3) + labels[:, None] * np.resize([0.5, -0.5], 60)
    model = getattr(discriminant_analysis, f"{kind}DiscriminantAnalysis")(
        solver="eigen", covariance_estimator=RobustSparseCovariance(min_eig=1e-3)
    )
    assert model.fit(table[:80], labels[:80]).score(table[80:], labels[80:]) > 0.9


def test_grid_search_with_the_robust_scorer_ignores_an_outlier():
    dirty = X.copy()
    dirty[3] *= 1e6
    steps = pipeline.make_pipeline(preprocessing.RobustScaler(), RobustSparseCovariance())
    grid = {"robustsparsecovariance__lam": [0.002, 0.1, 0.9]}
    for table in (X, dirty):
        search = model_selection.GridSearchCV(steps, grid, scoring=robust_scorer, cv=3).fit(table)
        assert search.best_index_ == 1
        assert search.best_score_ > -1


@pytest.mark.parametrize(
    "model, frame",
    [
        (RobustSparseCovariance(), RETURNS),
        (RobustSparseCovariance(), pd.DataFrame(X)),
        (covariance.LedoitWolf(), RETURNS),
        (pipeline.make_pipeline(covariance.LedoitWolf()), RETURNS),
    ],
)
def test_the_robust_scorer_refuses_other_columns(model, frame):
    model.fit(frame)
    assert robust_scorer(model, frame) == robust_scorer(model, frame.to_numpy())
    with pytest.raises(ValueError, match="same order"):
        robust_scorer(model, frame.iloc[:, ::-1])
    with pytest.raises(ValueError, match=r"has 19 columns, but .* 20"):
        robust_scorer(model, frame.iloc[:, 1:])


def test_the_robust_scorer_skips_columns_without_a_held_out_variance():
    model = covariance.LedoitWolf().fit(X)
    held_out = X.copy()
    held_out[:, 0], held_out[1:, 1] = 3.0, np.nan
    score = robust_scorer(model, held_out)
    model.covariance_ = model.covariance_[2:, 2:]
    assert_allclose(score, robust_scorer(model, X[:, 2:]))


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("scoring", [robust_scorer, {"score": robust_scorer}])
def test_weights_reach_the_robust_scorer(routing, scoring):
    if not routing:
        pytest.importorskip("sklearn", minversion="1.7")
    weights, train, test = np.geomspace(1, 1e4, 150), np.arange(75), np.arange(75, 150)
    with sklearn.config_context(enable_metadata_routing=routing):
        model = RobustSparseCovariance(0.1)
        if routing:
            model.set_fit_request(sample_weight=True)
        search = model_selection.GridSearchCV(
            model, {}, scoring=pickle.loads(pickle.dumps(scoring)), cv=[(train, test)], refit=False
        )
        score = search.fit(X, sample_weight=weights).cv_results_["mean_test_score"][0]
    model.fit(X[train], sample_weight=weights[train])
    assert score == robust_scorer(model, X[test], sample_weight=weights[test])
    assert score != robust_scorer(model, X[test])


@pytest.mark.parametrize("names", [None, list("abcdefghijklmnopqrst"), list("abcdefghij") * 2])
@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_sparse_matrices_and_anndata_pass_through(names):
    counts = np.maximum(3 * X, 0).round()
    table = scipy.sparse.csr_matrix(counts)
    if names:
        table = pytest.importorskip("anndata").AnnData(table, var=pd.DataFrame(index=names))
    model, twin = (RobustSparseCovariance(0.3).fit(rows) for rows in (table, counts))
    assert np.array_equal(model.covariance_, twin.covariance_)
    assert_allclose(model.mahalanobis(table[:5]), twin.mahalanobis(counts[:5]))
    assert robust_scorer(model, table) == robust_scorer(twin, counts)
    if names:
        assert list(model.fit_.labels) == names
        assert list(getattr(model, "feature_names_in_", [])) == names * (names[0] != names[10])
        with pytest.raises(ValueError, match="same order"):
            model.score(table[:, ::-1])


def test_nilearn():
    connectome = pytest.importorskip("nilearn.connectome")
    subjects = [np.c_[datasets.block_sample(60, 20, seed=s), np.zeros(60)] for s in range(3)]
    for kind in ("covariance", "tangent", "partial correlation"):
        measure = connectome.ConnectivityMeasure(RobustSparseCovariance(), kind=kind)
        with pytest.warns(UserWarning, match="constant in column 20"):
            matrices = measure.fit_transform(subjects)
        assert np.isfinite(matrices).all()
        assert not np.allclose(matrices[0], matrices[1])


def least_variance_weights():
    weights = estimate(RETURNS, factors="auto").solve(np.ones(20))
    return weights / weights.sum()


@pytest.mark.parametrize("horizon", [{}, {"is_log_normal": True, "investment_horizon": 2}])
def test_skfolio(horizon):
    skfolio = pytest.importorskip("skfolio.optimization")
    from skfolio.prior import EmpiricalPrior

    ours = robhuber.skfolio.RobustSparseCovariance(factors="auto")
    prior = EmpiricalPrior(covariance_estimator=ours, **horizon)
    model = skfolio.MeanRisk(prior_estimator=prior, min_weights=-1).fit(RETURNS)
    assert_allclose(model.weights_, least_variance_weights(), atol=0.02 if horizon else 1e-3)
    twin = RobustSparseCovariance(factors="auto").fit(RETURNS)
    assert_allclose(ours.fit(RETURNS).score(RETURNS), twin.score(RETURNS))


def test_pyportfolioopt():
    pypfopt = pytest.importorskip("pypfopt")
    cov = 252 * estimate(RETURNS, factors="auto").to_frame()
    weights = pypfopt.EfficientFrontier(None, cov, weight_bounds=(-1, 1)).min_volatility()
    assert list(weights) == list(RETURNS.columns)
    assert_allclose(list(weights.values()), least_variance_weights(), atol=1e-3)


@pytest.mark.parametrize("options", [{"half_life": 30}, {"half_life": "auto", "horizon": 2}])
def test_the_keywords_of_time_reach_the_fit(options):
    model = sklearn.clone(RobustSparseCovariance(**options)).fit(RETURNS[::-1])
    assert np.array_equal(model.covariance_, estimate(RETURNS, **options))


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("lam", [None, 0.1])
def test_a_constant_column_gets_the_usual_variance(unit, lam):
    table = unit * np.c_[X, np.ones(150)]
    with pytest.warns(UserWarning, match="constant in column 20: the variance .* raised") as caught:
        model = RobustSparseCovariance(lam, standardize=True).fit(table)
    assert len(caught) == 1
    others = estimate(unit * X, lam, standardize=True).covariance
    assert_same(model.covariance_[:20, :20], others, 1e-6)
    assert_allclose(model.covariance_[20], np.r_[np.zeros(20), np.median(others.diagonal())], 1e-6)
    assert_allclose(model.precision_ @ model.covariance_, np.eye(21), atol=1e-9)
    moved = model.mahalanobis(table + unit * np.eye(21)[20]) - model.mahalanobis(table)
    assert_allclose(moved, unit**2 / model.covariance_[20, 20])


@pytest.mark.parametrize(
    "rows, size, lam, added",
    [(3, 5.0, None, 1 / 4), (3, 1e-3, None, 1e-6), (9, 5.0, None, 0), (3, 5.0, 0.1, 0)],
)
@pytest.mark.filterwarnings("ignore:X has too few rows that vary")
def test_a_nearly_constant_column_gets_a_part_of_it(rows, size, lam, added):
    table = np.c_[X, 7 + size * (np.arange(150) % 16 == 0) * (np.arange(150) < 16 * rows)]
    plain = estimate(table, lam).covariance
    added *= np.median(plain.diagonal()[:20]) if size > 1 else 1
    lift = RobustSparseCovariance(lam).fit(table).covariance_ - plain
    assert_allclose(lift, np.diag(np.eye(21)[20]) * added, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_quadratic_discriminant_analysis_of_digits_with_blank_pixels(half):
    pytest.importorskip("sklearn", minversion="1.8")
    pixels, digits = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    model = discriminant_analysis.QuadraticDiscriminantAnalysis(
        solver="eigen", covariance_estimator=RobustSparseCovariance()
    )
    model.fit(pixels[half::2], digits[half::2])
    assert model.score(pixels[1 - half :: 2], digits[1 - half :: 2]) > 0.95


@pytest.mark.parametrize("n, d", [(200, 40), (80, 24)])
@pytest.mark.filterwarnings("ignore:X has too few rows that vary")
def test_empty_parcels_in_one_subject_hardly_move_the_others(n, d):
    connectome = pytest.importorskip("nilearn.connectome")
    truth = 0.75 * datasets.blocks(d, 8, 0.5) + 0.25
    scans = [datasets.sample(truth, n, "gaussian", seed=seed) for seed in range(10)]
    clean, moved = (
        connectome.ConnectivityMeasure(RobustSparseCovariance(), kind="tangent").fit_transform(s)
        for s in (scans, [scans[0] * (np.arange(d) >= 2), *scans[1:]])
    )
    assert np.linalg.norm((moved - clean)[1:]) < 0.35 * np.linalg.norm(clean[1:])


def test_groups_are_routed_to_the_search_and_to_the_estimators_own_folds():
    groups, seen = np.arange(150) % 6, []

    class Spy(model_selection.GroupKFold):
        def split(self, X, y=None, groups=None):
            seen.append(np.unique(groups).size)
            return super().split(X, y, groups)

    with sklearn.config_context(enable_metadata_routing=True):
        outer = model_selection.GroupKFold(3)
        steps = pipeline.make_pipeline(RobustSparseCovariance(cv=Spy(2)))
        search = model_selection.GridSearchCV(steps, {}, scoring=robust_scorer, cv=outer)
        search.fit(X, groups=groups)
        assert set(seen) == {4, 6}
        given = RobustSparseCovariance(0.1)
        scores = model_selection.cross_val_score(given, X, cv=outer, params={"groups": groups})
    assert np.isfinite(scores).all()


@pytest.mark.parametrize("package", ["pyarrow", "xarray"])
def test_names_survive_the_adapter(package):
    module = pytest.importorskip(package)
    hold = module.Table.from_pandas if package == "pyarrow" else module.DataArray
    model = RobustSparseCovariance(1e-5).fit(hold(RETURNS))
    assert list(model.feature_names_in_) == list(model.fit_.labels) == list(RETURNS.columns)
    assert np.array_equal(model.mahalanobis(hold(RETURNS)), model.mahalanobis(RETURNS))
    with pytest.raises(ValueError, match="same order"):
        model.score(hold(RETURNS.iloc[:, ::-1]))


def test_a_dask_mask_survives_the_adapter():
    lazy = pytest.importorskip("dask.array").ma.masked_greater(X, 3)
    with pytest.raises(ValueError, match="masked"):
        RobustSparseCovariance().fit(lazy)
