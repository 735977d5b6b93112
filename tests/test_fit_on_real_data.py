"""What the automatic fit finds and fills in real tables. These skip without the data."""

import numpy as np
import pytest
from scipy.stats import mannwhitneyu

from robhuber import estimate
from tests.helpers import real_data, with_gaps

pytestmark = pytest.mark.filterwarnings("ignore:X has .* far outside")


def standardised_error(filled, X, gaps):
    return np.sqrt(np.mean(((filled - X) / X.std(axis=0))[gaps] ** 2))


@pytest.mark.parametrize(("name", "rows", "columns"), [("srbct", 83, 600), ("us_stocks", 252, 300)])
def test_imputing_beats_nearest_neighbours(name, rows, columns):
    impute = pytest.importorskip("sklearn.impute")
    X = real_data(name)["X"][:rows, :columns].astype(float)
    holed = with_gaps(X, 0.1)
    gaps = np.isnan(holed)
    ours = estimate(holed, nan_policy="pairwise").impute(holed)
    theirs = impute.KNNImputer().fit_transform(holed)
    assert standardised_error(ours, X, gaps) < standardised_error(theirs, X, gaps)


def test_cell_scores_find_unadjusted_splits():
    X = real_data("sp500")["X"]
    splits = np.abs(X - np.log(0.5)) < 0.06
    scores = np.abs(estimate(X).cell_scores(X))
    # Splits of other ratios and real crashes are as large, so all such moves get a flag to spend.
    flagged = scores >= np.sort(scores, axis=None)[-np.sum(np.abs(X) > 0.35)]
    assert flagged[splits].mean() >= 0.9


def test_row_scales_find_scrambled_samples():
    X, rng = real_data("srbct")["X"], np.random.default_rng(0)
    scrambled = np.isin(np.arange(len(X)), rng.choice(len(X), 4, replace=False))
    for row in np.flatnonzero(scrambled):  # a third of its genes get each other's values
        genes = rng.choice(X.shape[1], X.shape[1] // 3, replace=False)
        X[row, genes] = X[row, rng.permutation(genes)]
    scale = estimate(X).row_scale
    wins = mannwhitneyu(scale[scrambled], scale[~scrambled]).statistic
    assert wins / (scrambled.sum() * (~scrambled).sum()) > 0.97
