"""`differences`, against Fisher's test and against the truth."""

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

from bench import counts
from bench import differences as study
from robhuber import datasets, differences, edges
from robhuber._edges.differences import sandwich_variances
from robhuber._noise import tiles
from tests.helpers import with_gaps

pd = pytest.importorskip("pandas")

new = np.random.default_rng
X = datasets.block_sample(300, 40, df=np.inf)
Y = datasets.block_sample(200, 40, df=np.inf, seed=1)
Y[:, :10] = new(2).standard_normal((200, 10))
FIELDS = ("rows", "cols", "correlation", "correlation_x", "correlation_y", "p_value", "q_value")


def is_changed(found):
    return found.cols < 10


def test_gaussian_tables_get_fishers_test():
    found = differences(X, Y, 1.0, independent_rows=True)
    assert len(found) == 40 * 39 // 2
    ranks = ((scipy.stats.rankdata(each, axis=0) - 0.5) / len(each) for each in (X, Y))
    x, y = (np.corrcoef(np.clip(scipy.stats.norm.ppf(each), -2.5, 2.5).T) for each in ranks)
    pairs = found.rows, found.cols
    expected = abs(np.arctanh(x[pairs]) - np.arctanh(y[pairs])) / (1 / 297 + 1 / 197) ** 0.5
    ratios = (scipy.stats.norm.isf(found.p_value / 2) / expected)[expected > 1]
    assert 0.98 < np.median(ratios) <= ratios.max() < 1.005
    assert ratios.min() > 0.85


def test_the_variance_of_fishers_z_is_that_of_its_influence():
    seen = new(0).random((2, 30)) > 0.2
    cells = (new(1).standard_t(4, (2, 30)) + new(2).standard_normal(30)) * seen
    cells /= np.linalg.norm(cells[:, seen.all(axis=0)], axis=1, keepdims=True)
    a, b = cells[:, seen.all(axis=0)]
    r = a @ b
    expected = np.sum((a * b - r * (a * a + b * b) / 2) ** 2) / (1 - r * r) ** 2
    assert_allclose(sandwich_variances(cells, seen * 1.0, np.array([1]), np.array([0])), expected)


@pytest.mark.parametrize("kind", ["plain", "gaps", "counts"])
def test_the_pairs_are_benjamini_and_hochbergs_among_all(kind, monkeypatch):
    monkeypatch.setattr(tiles, "TILE", 16)
    tables, options = (X, Y), {}
    if kind == "gaps":
        tables, options = (with_gaps(X, 0.2), with_gaps(Y, 0.2)), {"nan_policy": "pairwise"}
    elif kind == "counts":
        tables = [new(0).poisson(30 * counts.log_normal(each, 0.3)) for each in tables]
        options = {"depth": (np.ones(300), np.ones(200))}
    every, found = (differences(*tables, fdr, **options) for fdr in (1.0, 0.05))
    is_found = scipy.stats.false_discovery_control(every.p_value) <= 0.05
    for name in FIELDS:
        assert_array_equal(getattr(found, name), getattr(every, name)[is_found])
    assert is_changed(found).sum() > 35
    assert abs(found.correlation[is_changed(found)].mean() - 0.6) < 0.08


@pytest.mark.parametrize("name", [name for name in study.LAWS if name != "binary"])
def test_the_error_rate_holds(name):
    ours, fishers = study.measure(name, draws=4, seed=5, sizes=(300, 180))
    assert ours[0] <= 0.25
    assert ours[1] < 0.08
    if name in ("Gaussian", "log-normal", "t(3) rows"):
        assert ours[2] > 0.85 * fishers[2]


def test_both_values_are_those_of_edges():
    found = differences(X, Y)
    for table, values in ((X, found.correlation_x), (Y, found.correlation_y)):
        assert_allclose(values, edges(table, 1.0).adjacency()[found.rows, found.cols])
    assert_allclose(found.correlation, found.correlation_x - found.correlation_y)
    assert list(found.to_frame())[2:5] == ["correlation_x", "correlation_y", "correlation"]
    assert (found.modules()[:10] == 0).all()
    turned = differences(Y, X)
    assert_allclose(turned.correlation, -found.correlation)
    assert_allclose(turned.p_value, found.p_value, rtol=2e-3)
    large = differences(X, Y, min_correlation=0.6)
    assert_array_equal(large.rows, found.rows[abs(found.correlation) >= 0.6])


def test_columns_match_by_label():
    first, second = (pd.DataFrame(each).add_prefix("gene ") for each in (X, Y))
    found, expected = (
        differences(first, second.sample(frac=1, axis=1, random_state=0)),
        differences(X, Y),
    )
    for name in FIELDS:
        assert_allclose(getattr(found, name), getattr(expected, name), rtol=2e-3)
    assert found.to_frame().source[0] == "gene 0"
    with pytest.raises(ValueError, match="only X has column 'gene 3'"):
        differences(first, second.drop(columns="gene 3"))
    twice = {"gene 3": "gene 4"}
    with pytest.raises(ValueError, match="repeats labels in columns 'gene 4'"):
        differences(first.rename(columns=twice), second.rename(columns=twice).iloc[:, ::-1])


def test_each_table_has_its_own_covariates():
    batch = np.resize(list("ab"), 200)
    shifted = Y + 3 * (batch == "a")[:, None]
    assert len(differences(X, shifted, independent_rows=True)) > 500
    found = differences(X, shifted, covariates=(None, batch))
    assert is_changed(found).sum() == 45 > 0.85 * len(found)


def test_a_column_that_is_constant_in_one_table_is_in_no_pair():
    assert differences(X, Y * (np.arange(40) > 0), 1.0).rows.min() == 1
    assert len(differences(X, np.ones((5, 40)))) == 0


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        (Y[:, 1:], {}, "X has 40 columns and Y 39"),
        (with_gaps(Y, 0.1), {}, "^Y has NaN"),
        (Y, {"covariates": np.ones(300)}, "must be a pair"),
        (Y, {"depth": (np.ones(300), None)}, "both X and Y"),
    ],
)
def test_bad_arguments_are_refused(second, options, message):
    with pytest.raises(ValueError, match=message):
        differences(X, second, **options)
