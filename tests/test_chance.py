"""The model of chance, against its definition and against laws whose unlinked pairs are known."""

import numpy as np
import pytest
import scipy.signal
import scipy.stats
from numpy.testing import assert_allclose
from scipy.fft import dct

from bench import nulls
from robhuber import datasets, edges
from robhuber._noise.autocorrelation import _spectra
from robhuber._noise.chance import Chance, lower_pairs
from robhuber._noise.correlations import Pairs, correlate
from robhuber._noise.crowding import Squares
from robhuber._noise.tails import tail

new = np.random.default_rng


def chance_of(X, **options):
    """The model, and all pairs."""
    cells = np.ascontiguousarray((X - X.mean(axis=0)).T)
    cells /= np.linalg.norm(cells, axis=1, keepdims=True)
    weights, ends = np.ones((1, len(X))), lower_pairs(len(cells))
    pairs = Pairs(*ends, *correlate(cells, weights, *ends))
    return Chance(cells, weights, np.arange(len(cells)), **options), pairs


def one_tail(*values):
    return tail(*(np.array([float(value)]) for value in values))[0]


def test_crowding_is_the_mean_squared_product_on_the_shared_rows():
    seen = new(0).random((6, 50)) > 0.3
    cells = new(1).standard_t(3, (6, 50)) * seen
    cells /= np.linalg.norm(cells, axis=1, keepdims=True)
    rows, cols = lower_pairs(6)
    shared, expected = (seen[rows] & seen[cols]).sum(axis=1), []
    for k, l in zip(rows, cols, strict=True):
        a, b = cells[k, seen[k] & seen[l]], cells[l, seen[k] & seen[l]]
        expected.append(np.mean((a * b) ** 2) / np.mean(a**2) / np.mean(b**2))
    assert_allclose(Squares(cells, seen * 1.0).crowding(rows, cols, shared), expected, rtol=1e-5)


@pytest.mark.parametrize(("met", "mean"), [(3, 0.1), (8, 1.0), (30, 12.0)])
def test_rare_events_have_poissons_tail(met, mean):
    n = 10**6
    r, skew = (met - mean) / np.sqrt(mean * n), np.sqrt(n / mean)
    assert_allclose(one_tail(r, n, skew, skew, 1), scipy.stats.poisson.sf(met - 1, mean), rtol=0.15)


@pytest.mark.parametrize("n", [12, 20, 40])
def test_two_coins_that_always_agree_are_no_rarer_than_they_are(n):
    assert 2.0 ** (1 - n) < one_tail(1, n - 1, 0, 0, 1) < 2.0 ** (-0.8 * n)


def test_each_pair_has_its_own_effective_rows():
    X = new(0).standard_normal((4000, 40))
    X[:, :2] = scipy.signal.lfilter([1], [1, -0.8], X[:, :2], axis=0)
    X[:, 2:4] *= np.where(np.arange(4000) % 3, 0, 1)[:, None]
    chance, pairs = chance_of(X)
    rows = np.zeros((40, 40))
    rows[pairs.rows, pairs.cols] = chance.effective_rows(pairs)
    assert_allclose([rows[1, 0], rows[3, 2]], [4000 * 0.36 / 1.64, 4000 / 3], rtol=0.2)
    assert_allclose([rows[2, 0], rows[9, 8], chance.typical_rows], 4000, rtol=0.1)
    assert chance_of(X, independent_rows=True)[0].effective_rows(pairs)[0] > 3000


@pytest.mark.parametrize("law", nulls.LAWS)
def test_no_pair_under_the_bar_reaches_the_p_value(law):
    X = nulls.LAWS[law](nulls.blocks(new(0), 80, 40, 0.5), new(1))
    chance, pairs = chance_of(X[:, X.std(axis=0) > 0])
    p_values = chance.p_values(pairs)
    for level in (0.5, 0.01, 1e-5):
        is_under = np.abs(pairs.correlation) <= chance.least_correlation(level, pairs.shared)
        assert p_values[is_under].min() > level


@pytest.mark.parametrize("law", nulls.LAWS)
def test_the_error_rate_holds(law):
    any_edge, false, _ = nulls.measure(law, 300, 100, draws=8, seed=7)
    assert any_edge < 0.3
    assert false < 0.08


@pytest.mark.parametrize("law", ["binary", "40% idle rows", "band-passed", "20 slow columns"])
def test_a_short_table_loses_power_and_not_the_rate(law):
    assert max(nulls.measure(law, 20, 200, draws=25, seed=7)[:2]) < 0.13


@pytest.mark.parametrize("df", [3, 5])
def test_a_long_table_of_few_blocks_with_heavy_tails(df):
    found = [edges(datasets.block_sample(1000, 50, df=df, seed=seed)) for seed in range(8)]
    false, power = np.mean([nulls.false_share_and_power(each) for each in found], axis=0)
    assert false < 0.07
    assert power == 1


@pytest.mark.parametrize(("mean", "others"), [(0.1, 0), (0.01, 0), (0.1, 150)])
def test_pearson_residuals_of_unlinked_counts(mean, others):
    means = mean * new(0).lognormal(0, 0.4, (2000, 1))
    residuals = (new(1).poisson(means, (2000, 60)) - means) / means**0.5
    assert len(edges(np.hstack([residuals, new(2).lognormal(size=(2000, others))]))) <= 2


@pytest.mark.parametrize("correlation", [0.0, 0.4])
@pytest.mark.parametrize("count", [1, 3])
def test_taking_out_factors_makes_no_edges(count, correlation):
    loadings = new(1).standard_normal((count, 100)) + 1.5 * (count == 1)
    X = new(0).standard_normal((8000, count)) @ loadings + nulls.blocks(
        new(2), 8000, 100, correlation
    )
    found = edges(X, factors=count)
    is_true = (found.rows // 10 == found.cols // 10) & (correlation > 0)
    assert np.count_nonzero(~is_true) <= 2 + 0.08 * len(found)
    if correlation:
        assert is_true.sum() == 450
        assert abs(found.correlation[is_true].mean() - correlation) < 0.02


def test_sorting_costs_only_the_columns_that_differ_by_class():
    X = nulls.blocks(new(0), 400, 60, 0.3)
    X[:, :40] += np.repeat(new(1).normal(0, 2, (4, 40)), 100, axis=0)
    found = edges(X, independent_rows=False)
    assert np.count_nonzero((found.rows >= 40) & (found.rows // 10 == found.cols // 10)) > 85


@pytest.mark.parametrize("n", [2, 3, 8, 25])
def test_the_cosine_transform_is_scipys(n):
    cells = np.random.default_rng(0).standard_normal((3, n))
    np.testing.assert_allclose(_spectra(cells), dct(cells, norm="ortho"), atol=1e-12)
