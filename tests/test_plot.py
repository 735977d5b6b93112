import datetime
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import robhuber
from robhuber import datasets
from robhuber._api.heatmap import Correlations, column_order

pyplot = pytest.importorskip("matplotlib.pyplot")
pyplot.switch_backend("Agg")

ORDER = np.random.default_rng(0).permutation(30)
X = datasets.block_sample(300, 30)[:, ORDER]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.mark.parametrize("lam", [0.02, 0.3])  # clusters within one component, or components
def test_the_matrix_gathers_each_block(lam):
    ax = robhuber.plot.matrix(robhuber.estimate(X, lam, standardize=True))
    shown = [int(label.get_text()) for label in ax.get_yticklabels()]
    assert np.count_nonzero(np.diff(ORDER[shown] // 10)) == 2


@pytest.mark.parametrize("package", ["pandas", "polars"])
def test_labels_stay_plain_text(package):
    names = [r"$\oops{$", "<b>", "US$ / A$"]
    frame = pytest.importorskip(package).DataFrame(dict(zip(names, X.T, strict=False)))
    ax = robhuber.plot.matrix(robhuber.estimate(frame), reorder=False)
    ax.figure.canvas.draw()
    assert [label.get_text() for label in ax.get_xticklabels()] == names


def made_up_fit(sparse, loadings):
    return SimpleNamespace(sparse=lambda: sparse.tocsr(), loadings=loadings, labels=None)


def texts(labels):
    return [label.get_text() for label in labels]


def test_a_small_matrix_is_shown_exactly():
    fit = robhuber.estimate(X, 0.2, factors=1)
    ax = robhuber.plot.matrix(fit)
    order = [int(name) for name in texts(ax.get_xticklabels())]
    assert order == list(robhuber.plot.cluster_order(fit.correlation))
    assert_allclose(ax.images[0].get_array(), fit.correlation[np.ix_(order, order)], atol=1e-12)


def test_a_pixel_is_the_mean_over_its_distinct_pairs():
    rng = np.random.default_rng(0)
    links = scipy.sparse.csr_array(0.1 * (rng.random((1202, 1202)) < 0.01))
    sparse = links + links.T + scipy.sparse.diags_array(rng.uniform(1, 9, 1202))
    loadings = rng.normal(size=(1202, 2))
    cov = sparse.toarray() + loadings @ loadings.T
    padded = np.full((1203, 1203), np.nan)
    padded[:-1, :-1] = cov / np.sqrt(np.outer(cov.diagonal(), cov.diagonal()))
    np.fill_diagonal(padded, np.nan)
    image = robhuber.plot.matrix(made_up_fit(sparse, loadings), reorder=False).images[0]
    expected = np.nanmean(padded.reshape(401, 3, 401, 3), axis=(1, 3))
    assert_allclose(image.get_array(), expected, atol=1e-12)


@pytest.mark.parametrize("kind", ["dense part", "band"])
def test_20000_columns_are_ordered_without_a_dense_matrix(kind):
    d, rng = 20_000, np.random.default_rng(0)
    place = rng.permutation(d)
    if kind == "band":
        band = scipy.sparse.diags_array([0.4, 1, 0.4], offsets=[-1, 0, 1], shape=(d, d))
        fit = made_up_fit(band.tocsr()[place][:, place], np.empty((d, 0)))
    else:  # a market, and 20 sectors
        loadings = np.c_[rng.uniform(0.5, 1.5, d), np.eye(20)[place // 1000]]
        fit = made_up_fit(scipy.sparse.eye_array(d), loadings)
    tracemalloc.start()
    robhuber.plot.matrix(fit, groups=place // 50).figure.canvas.draw()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * d**2 / 20
    shown = place[column_order(Correlations.of(fit))]
    if kind == "band":
        assert np.quantile(np.abs(np.diff(shown)), 0.95) < 100
    else:
        assert np.count_nonzero(np.diff(shown // 1000)) == 19


def test_groups_are_gathered_outlined_and_named():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(X).add_prefix("c")
    fit = robhuber.estimate(frame, 0.2)
    modules = np.arange(30) % 3 - 1
    sectors = pd.Series(np.array([r"$\b{$", "z", None])[modules], frame.columns)
    wider = pd.concat([sectors, pd.Series({"other": "y"})])
    for groups, names in [
        (modules, ["0", "1"]),
        (pd.Series(modules, frame.columns)[::-1], ["0", "1"]),
        (list(sectors), [r"$\b{$", "z"]),
        (wider[::-1].astype("category"), [r"$\b{$", "z"]),
        (sectors.astype("string"), [r"$\b{$", "z"]),
    ]:
        ax = robhuber.plot.matrix(fit, groups=groups)
        ax.figure.canvas.draw()
        shown = frame.columns.get_indexer(texts(ax.get_xticklabels()))
        assert list(modules[shown]) == [0] * 10 + [1] * 10 + [-1] * 10
        assert (texts(ax.get_yticklabels()), list(ax.get_yticks())) == (names, [4.5, 14.5])
        corners = [path.vertices[[0, 2], 0].tolist() for path in ax.collections[0].get_paths()]
        assert corners == [[-0.5, 9.5], [9.5, 19.5]]
    for groups, message in [
        (modules[1:], "one label per column"),
        (sectors[1:], "no entry for column 'c0'"),
        (pd.concat([sectors, sectors]), "repeats labels"),
    ]:
        with pytest.raises(ValueError, match=message):
            robhuber.plot.matrix(fit, groups=groups)


SCALES = SimpleNamespace(row_scale=np.array([1.0, np.nan, 0.9, 6.0, 1.1]))


@pytest.mark.parametrize(
    "labels, name",
    [
        (lambda pd: None, "3"),
        (lambda pd: ["a", "b", "c", r"$\oops{$", "e"], r"$\oops{$"),
        (lambda pd: pd.date_range("2020-03-13", periods=5), "2020-03-16"),
        (lambda pd: pd.date_range("2020-03-13", periods=5, tz="Asia/Tokyo"), "2020-03-16"),
        (lambda pd: pd.period_range("2020-01", periods=5, freq="M"), "2020-04-01"),
        (lambda pd: [datetime.date(2020, 3, day) for day in range(13, 18)], "2020-03-16"),
    ],
)
def test_row_scales_name_the_large_rows(labels, name):
    ax = robhuber.plot.row_scales(SCALES, labels=labels(pytest.importorskip("pandas")))
    ax.figure.canvas.draw()
    assert np.array_equal(ax.lines[0].get_ydata(), SCALES.row_scale, equal_nan=True)
    assert texts(ax.texts) == [name]


def test_row_labels_of_another_length_are_refused():
    with pytest.raises(ValueError, match="one value per row"):
        robhuber.plot.row_scales(SCALES, labels=["a"])


def test_the_curves_show_the_results():
    tuning = robhuber.tune(X)
    assert np.array_equal(robhuber.plot.tuning(tuning).lines[0].get_ydata(), tuning.scores)
    fits = robhuber.path(X, n_lams=5)
    shares = robhuber.plot.path(fits).lines[-1].get_ydata()
    assert list(shares) == [(fit.sparse().nnz - 30) / 870 for fit in fits][::-1]
    fit = robhuber.estimate(X, max_stages=2)
    assert np.array_equal(robhuber.plot.convergence(fit).lines[1].get_ydata(), fit.stages[1].gaps)


def test_one_column_and_three_rows_still_draw():
    table = X[:3, :1]
    for ax in (
        robhuber.plot.matrix(robhuber.estimate(table)),
        robhuber.plot.matrix(robhuber.estimate(table), groups=[-1]),
        robhuber.plot.row_scales(robhuber.estimate(table)),
        robhuber.plot.convergence(robhuber.estimate(table)),
        robhuber.plot.tuning(robhuber.tune(table)),
        robhuber.plot.path(robhuber.path(table, [0.0, 0.1])),
    ):
        ax.figure.canvas.draw()
        assert ax.has_data()


@pytest.mark.parametrize("inches, named", [(4, 50), (16, 150)])
def test_a_wide_matrix_names_what_fits_and_says_so(inches, named):
    fit = made_up_fit(scipy.sparse.eye_array(150), np.empty((150, 0)))
    fit.labels = [f"c{k}" for k in range(150)]
    ax = robhuber.plot.matrix(fit, pyplot.subplots(figsize=(inches, inches))[1], reorder=False)
    for axis in (ax.xaxis, ax.yaxis):
        assert texts(axis.get_ticklabels()) == [f"c{k:.0f}" for k in axis.get_ticklocs()]
        assert len(axis.get_ticklocs()) == named
        assert axis.get_label_text() == ("" if named == 150 else "50 of 150 columns named")


def test_groups_without_room_for_a_name_are_counted():
    fit = made_up_fit(scipy.sparse.eye_array(150), np.empty((150, 0)))
    ax = robhuber.plot.matrix(fit, groups=np.arange(150) // 2)
    assert ax.get_ylabel() == f"{len(ax.get_yticks())} of 75 groups named"
