"""skfolio's contract for a universe that changes."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from robhuber import datasets, estimate
from tests.helpers import assert_same, data_file

pytest.importorskip("skfolio")

import pandas as pd
import sklearn
from skfolio.model_selection import WalkForward, cross_val_predict
from skfolio.moments import DenoiseCovariance, EWCovariance, EWMu
from skfolio.optimization import InverseVolatility, MeanRisk
from skfolio.prior import EmpiricalPrior

from robhuber.skfolio import RobustSparseCovariance
from robhuber.sklearn import robust_scorer

pytestmark = pytest.mark.filterwarnings("ignore:More than .* zero-filled")

DAYS = np.arange(300)
RETURNS = pd.DataFrame(
    datasets.block_sample(300, 8, 4) / 100, pd.bdate_range("2020", periods=300), list("abcdefgh")
)
GIVEN = {"lam": 0.1, "standardize": True}


def least_variance(**options):
    ours = RobustSparseCovariance(**options)
    return MeanRisk(prior_estimator=EmpiricalPrior(EWMu(min_observations=1), ours))


def test_the_same_assets_are_inactive_as_in_skfolios_own_estimator():
    returns, mask = RETURNS.copy(), pd.DataFrame(True, RETURNS.index, RETURNS.columns)
    mask["a"] = DAYS < 299  # delisted today
    mask["b"] = DAYS >= 270  # too young
    mask["c"] = DAYS != 280  # came back, and is too young again
    mask["d"] = DAYS != 100
    returns.iloc[-3:, 4] = np.nan  # on holiday
    returns.iloc[:, 5] = np.nan
    ours = RobustSparseCovariance(**GIVEN).fit(returns, active_mask=mask)
    theirs = EWCovariance().fit(returns, active_mask=mask)
    assert np.array_equal(np.isnan(ours.covariance_), np.isnan(theirs.covariance_))
    assert np.array_equal(np.isnan(ours.location_), ~ours.active_)
    assert list(returns.columns[ours.active_]) == list("degh")

    returns.iloc[:101, 3] = np.nan
    expected = estimate(returns[list("degh")], nan_policy="pairwise", **GIVEN)
    active = np.ix_(ours.active_, ours.active_)
    assert_same(pickle.loads(pickle.dumps(ours)).covariance_[active], expected, 1e-9)
    assert_allclose(ours.precision_[active], expected.precision, rtol=1e-6, atol=1e-6)
    assert np.isfinite([ours.score(returns), robust_scorer(ours, RETURNS)]).all()


def test_the_mask_is_routed_without_being_asked_for():
    mask = np.ones(RETURNS.shape, bool)
    mask[-1, 0] = False
    with sklearn.config_context(enable_metadata_routing=True):
        model = least_variance(**GIVEN).fit(RETURNS, active_mask=mask)
    assert not model.prior_estimator_.covariance_estimator_.active_[0]
    assert model.weights_[0] == 0


@pytest.mark.parametrize(
    "column",
    [
        0.0,
        pd.Series(1.0001 ** np.arange(301)).pct_change().to_numpy()[1:],
        np.where(DAYS < 30, RETURNS["a"], 0.0),
        np.where(DAYS < 280, RETURNS["a"], 0.0),
        np.where(DAYS < 280, RETURNS["a"], np.nan),
    ],
    ids=["flat", "cash", "halted long ago", "halted lately", "no more quotes"],
)
def test_a_halted_or_riskless_asset_gets_no_weight(column):
    with pytest.warns(UserWarning, match="halted or riskless in column 'odd'") as caught:
        model = least_variance(**GIVEN).fit(RETURNS.assign(odd=column))
    assert len(caught) == 1
    assert_allclose(model.weights_, [*least_variance(**GIVEN).fit(RETURNS).weights_, 0], atol=1e-6)


def test_a_halt_that_has_ended_does_not_pass_for_low_risk():
    in_halt = (DAYS > 60) & (DAYS < 290)
    returns = RETURNS.assign(a=RETURNS["a"].mask(in_halt, 0.0))
    expected = estimate(
        RETURNS.assign(a=RETURNS["a"].mask(in_halt)), nan_policy="pairwise", **GIVEN
    )
    assert np.array_equal(RobustSparseCovariance(**GIVEN).fit(returns).covariance_, expected)


@pytest.mark.parametrize(
    "window, rows, min_rows, active",
    [(300, 39, None, False), (300, 40, None, True), (24, 12, None, True), (300, 10, 10, True)],
)
def test_a_young_asset_waits_for_enough_rows(window, rows, min_rows, active):
    returns = RETURNS.assign(a=RETURNS["a"].where(DAYS[::-1] < rows))[-window:]
    assert RobustSparseCovariance(min_rows=min_rows, **GIVEN).fit(returns).active_[0] == active


@pytest.mark.parametrize("weights", [None, 1.0 + DAYS % 2])
def test_half_life_decays_as_in_pandas(weights):
    model = RobustSparseCovariance(0, np.inf, tau=1e-20, half_life=30)
    cov = model.fit(RETURNS, sample_weight=weights).covariance_
    if weights is None:
        assert_same(cov, RETURNS.ewm(halflife=30).cov().iloc[-8:])
    else:
        assert_same(cov, np.cov(RETURNS.T, aweights=weights * 2 ** (DAYS / 30)))


@pytest.mark.parametrize(
    "options, mask, message",
    [
        ({"half_life": 0}, None, "half_life must be .* positive"),
        ({"nan_policy": "omit"}, None, "nan_policy must be"),
        ({"nan_policy": "raise"}, None, "NaN.* column 'b'"),
        ({"nan_policy": "raise"}, RETURNS.notna(), "NaN.* column 'b'"),
        ({}, np.ones(8), "active_mask must have X's shape"),
        ({}, RETURNS.notna().iloc[:, ::-1], "active_mask lists X's columns in another order"),
        ({}, RETURNS.notna().shift(freq="D"), "active_mask has other row labels"),
        ({}, RETURNS.notna().add_prefix("x"), "active_mask has other column labels"),
        ({}, RETURNS.notna()[1:].reindex(RETURNS.index), "active_mask has NaN"),
        ({}, RETURNS.notna().astype("boolean").shift(), "active_mask has NaN"),
        ({}, np.where(RETURNS > 0, 1.0, np.nan), "active_mask has NaN"),
        ({}, np.ma.masked_array(RETURNS.notna(), RETURNS > 0), "active_mask has NaN"),
    ],
)
def test_bad_arguments_are_named(options, mask, message):
    returns = RETURNS.assign(b=RETURNS["b"].shift())
    with pytest.raises(ValueError, match=message):
        RobustSparseCovariance(**options).fit(returns, active_mask=mask)


def simulated_prices():
    prices = np.exp(RETURNS.cumsum())
    prices.iloc[:130, :2] = prices.iloc[:200, 2] = np.nan
    return prices


def real_prices():
    return pd.read_csv(data_file("stock_prices.csv"), index_col="date", parse_dates=True)


@pytest.mark.parametrize(
    "read, window, step", [(simulated_prices, 100, 25), (real_prices, 252, 126)]
)
def test_a_walk_forward_holds_each_asset_only_once_it_is_listed(read, window, step):
    returns = read().pct_change(fill_method=None).iloc[1:]
    cv = WalkForward(test_size=step, train_size=window)
    result = cross_val_predict(least_variance(half_life=60), returns, cv=cv)
    assert len(result) == (len(returns) - window) // step
    for portfolio, (train, _) in zip(result, cv.split(returns), strict=True):
        assert_allclose(portfolio.weights.sum(), 1)
        assert not portfolio.weights[returns.iloc[train].count() < 40].any()
    late = returns.iloc[:window].isna().all()
    assert result[-1].weights[late].sum() > 0
    assert result.standard_deviation < returns.std().median()


@pytest.mark.parametrize("every, marks", [(21, 60), (23, 12), (63, 20)])
@pytest.mark.parametrize("late", [0, 1, 10])
def test_a_price_that_is_marked_now_and_then_is_not_halted(every, marks, late):
    returns = np.random.default_rng(every).normal(0, 0.01, (every * marks, 10))
    sums = returns[:, 0].reshape(marks, every).sum(axis=1)
    returns[:, 0] = 0.0
    returns[every - 1 :: every, 0] = sums
    model = RobustSparseCovariance().fit(returns[: len(returns) - late])
    assert 0.5 < model.covariance_[0, 0] / returns[:, 0].var() < 2

    returns[-4 * every :, 0] = 0.0
    with pytest.warns(UserWarning, match="halted"):
        assert not RobustSparseCovariance(**GIVEN).fit(returns).active_[0]


@pytest.mark.parametrize("half_life", [63, "auto"])
@pytest.mark.filterwarnings("ignore:X is halted")
def test_the_newest_row_may_come_first(half_life):
    returns = RETURNS.assign(a=RETURNS["a"].where(DAYS < 270, 0.0), b=RETURNS["b"].where(DAYS > 50))
    mask = returns.notna().assign(c=DAYS < 290, d=DAYS != 100)
    usual, turned = (
        RobustSparseCovariance(half_life=half_life).fit(returns[::step], active_mask=mask[::step])
        for step in (1, -1)
    )
    assert list(returns.columns[~turned.active_]) == ["a", "c"]
    assert np.array_equal(turned.covariance_, usual.covariance_, equal_nan=True)


def test_an_asset_with_too_few_sums_is_inactive():
    returns = RETURNS.assign(a=RETURNS["a"].where(DAYS >= 255))
    assert RobustSparseCovariance(**GIVEN).fit(returns).active_[0]
    assert not RobustSparseCovariance(horizon=10, **GIVEN).fit(returns).active_[0]


def test_the_warning_says_how_to_drop_a_halted_asset_for_hosts_that_take_no_nan():
    X, estimator = RETURNS.assign(a=RETURNS["a"].where(DAYS < 250, 0.0)), RobustSparseCovariance()
    with pytest.warns(
        UserWarning, match=r"InverseVolatility.*X\.loc\[:, estimator.fit\(X\).active_"
    ):
        kept = X.loc[:, estimator.fit(X).active_]
    assert np.isnan(estimator.covariance_[0]).all()
    prior = EmpiricalPrior(covariance_estimator=DenoiseCovariance(estimator))
    weights = InverseVolatility(prior_estimator=prior).fit(kept).weights_
    assert weights.shape == (7,)
    assert (weights > 0).all()
