"""Columns that come and go, and columns that should not be in the table."""

import numpy as np
import pytest
import scipy.signal

import robhuber
from robhuber import datasets, estimate
from robhuber._input.table import read_table
from tests.helpers import assert_same, assert_valid, data_file, real_data, with_gaps

X = datasets.banded_t(120, 6)[0]
GIVEN = {"lam": 0.1, "standardize": True}


def with_column(column, table=X):
    return np.insert(table, 2, column, axis=1)


def assert_set_aside(fit, expected):
    """Column 2 is alone, and the others are as they would be without it."""
    assert_valid(fit)
    cov = fit.covariance
    assert np.count_nonzero(cov[2]) == 1
    assert_same(np.delete(np.delete(cov, 2, 0), 2, 1), expected, 1e-9)


@pytest.mark.parametrize("rows, options", [(0, {}), (1, {}), (9, {"min_rows": 10})])
@pytest.mark.parametrize("factors", [0, 1])
def test_a_column_with_too_few_rows_keeps_its_place(rows, options, factors):
    table = with_column(np.where(np.arange(120) < rows, X[::-1, 0], np.nan))
    with pytest.warns(UserWarning, match="fewer than min_rows = .* in column 2") as caught:
        fit = estimate(table, nan_policy="pairwise", factors=factors, **GIVEN, **options)
    assert len(caught) == 1
    assert_set_aside(fit, estimate(X, factors=factors, **GIVEN))
    assert np.isfinite(fit.location).all()


def test_a_column_with_just_enough_rows_stays():
    table = with_column(np.where(np.arange(120) < 10, X[:, 0], np.nan))
    assert estimate(table, nan_policy="pairwise", min_rows=10, **GIVEN).covariance[0, 2] > 0


@pytest.mark.parametrize("call", [robhuber.tune, robhuber.path, robhuber.entrywise])
def test_every_call_takes_min_rows(call):
    table = with_column(np.where(np.arange(120) < 5, X[:, 0], np.nan))
    with pytest.warns(UserWarning, match="min_rows = 6") as caught:
        call(table, nan_policy="pairwise", min_rows=6)
    assert len(caught) == 1


@pytest.mark.parametrize("min_rows", [1, 2.5, None, 121])
def test_an_impossible_min_rows_is_refused(min_rows):
    with pytest.raises(ValueError, match="min_rows"):
        estimate(X, min_rows=min_rows)


def cash_returns(rate, dtype=float):
    price = (100 * (1 + rate) ** np.arange(121)).astype(dtype)
    return price[1:] / price[:-1] - 1


@pytest.mark.parametrize(
    "column",
    [
        *(unit * cash_returns(rate) for rate in (1e-6, 1e-4, 3e-3) for unit in (1, 100, 252, 1e4)),
        np.log1p(cash_returns(1e-4)),
        np.diff(np.log(100 * 1.0001 ** np.arange(121))),
        cash_returns(1e-4, np.float32),
        (0.3 * np.exp(X[:, 0]) / np.exp(X[:, 0])) / (0.3 * np.exp(X[:, 1]) / np.exp(X[:, 1])) - 1,
        np.where(np.arange(120) < 30, np.nan, cash_returns(1e-4)),
        *(unit * (np.abs(X) / np.abs(X).sum(axis=1)[:, None]).sum(axis=1) for unit in (1, 1e30)),
    ],
)
def test_a_column_that_varies_only_by_rounding_is_constant(column):
    assert np.nanmax(column) > np.nanmin(column)
    with pytest.warns(UserWarning, match="constant in column 2") as caught:
        fit = estimate(with_column(column), nan_policy="pairwise", **GIVEN)
    assert len(caught) == 1
    assert_set_aside(fit, estimate(X, **GIVEN))


@pytest.mark.parametrize(
    "column",
    [
        1e13 + X[:, 0],
        1e12 + (X[:, 0] > 0),
        1 + 1e-12 * X[:, 0],
        1e-50 * (1e10 + X[:, 0]),
        1e-16 * X[:, 0],
        1e-20 * (X[:, 0] > 0),
        2.0**-20 * (X[:, 0] > 0),
        1e-4 + 1e-9 * (X[:, 0] > 0),
    ],
)
def test_real_variation_stays_whatever_its_offset_and_units(column):
    assert estimate(with_column(column), **GIVEN).correlation[0, 2] > 0.5


RETURNS = datasets.block_sample(500, 10, df=4) / 100
PRICES = 40 * np.exp(RETURNS.cumsum(axis=0))
MONTHS = 200001 + np.arange(500) // 12 * 100 + np.arange(500) % 12


@pytest.mark.parametrize(
    "table, names",
    [
        (PRICES[:, :3], "columns 0, 1, 2,"),
        (with_gaps(PRICES[:, :3], 0.2), "columns 0, 1, 2,"),
        (with_column(PRICES[:, 0], RETURNS), "column 2,"),
        (with_column(np.where(np.arange(500) < 200, np.nan, PRICES[:, 0]), RETURNS), "column 2,"),
        (with_column(MONTHS, RETURNS), "column 2,"),
        (with_column(MONTHS, RETURNS)[:40], "column 2,"),
        (with_column(MONTHS[::-1], 1 + RETURNS), "column 2,"),
        (with_column(MONTHS[np.arange(500) // 21], RETURNS), "column 2,"),
    ],
)
def test_prices_and_dates_get_one_warning(table, names):
    with pytest.warns(UserWarning, match=f"prices or dates in {names} so") as caught:
        estimate(table, nan_policy="pairwise", **GIVEN)
    assert len(caught) == 1


def honest_tables():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(400, 3000))
    band_pass = scipy.signal.butter(3, [0.01, 0.1], "band", fs=1 / 0.72, output="sos")
    for n in (5, 20, 36, 80, 250):
        classes = np.arange(n) * 4 // n
        yield noise[:n]
        yield scipy.signal.lfilter([1], [1, -0.5], noise, axis=0)[-n:]
        yield np.c_[classes, noise[:n] + 3 * rng.normal(size=(4, 3000))[classes]]
    yield scipy.signal.sosfiltfilt(band_pass, noise, axis=0)[100:300]


@pytest.mark.filterwarnings("error")
def test_honest_positive_data_get_no_warning():
    for table in honest_tables():
        assert read_table(100 + table, None, "raise").values.min() > 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name", ["srbct", "golub", "nakayama", "single_cells", "fmri", "eeg_trials", "sp500_2018"]
)
def test_real_honest_data_get_no_warning(name):
    data = real_data(name)
    rows = np.argsort(data["labels"], kind="stable") if "labels" in data else slice(None)
    assert read_table(data["X"][rows], None, "raise").values.shape == data["X"].T.shape


def test_real_prices_and_months_are_named():
    pd = pytest.importorskip("pandas")
    prices = pd.read_csv(data_file("stock_prices.csv"), index_col="date")
    with pytest.warns(UserWarning, match="dates in columns 'GOOG', .* and 12 more"):
        read_table(prices, None, "pairwise")
    path = data_file("49_Industry_Portfolios.CSV")
    industries = pd.read_csv(path, skiprows=11, nrows=1074, na_values=[-99.99])
    with pytest.warns(UserWarning, match="dates in column 'Unnamed: 0', so"):
        read_table(industries, None, "pairwise")
