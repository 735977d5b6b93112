"""Whole jobs through other libraries, beside their usual estimator, Ledoit-Wolf."""

import numpy as np
import pytest

from tests.helpers import real_data

LedoitWolf = pytest.importorskip("sklearn.covariance").LedoitWolf

from bench import hosts  # noqa: E402
from robhuber.sklearn import RobustSparseCovariance  # noqa: E402


def ours_and_peers(job, *arguments):
    return job(RobustSparseCovariance(), *arguments), job(LedoitWolf(), *arguments)


def tumours():
    data = real_data("srbct")
    return hosts.most_varying(data["X"]), data["labels"]


def test_lda_on_genes_is_within_one_sample():
    ours, peers = ours_and_peers(hosts.discriminant_accuracy, "LDA", *tumours())
    assert ours >= peers - 1 / 83


def test_qda_on_genes_works_from_as_few_as_eight_rows_a_class():
    pytest.importorskip("sklearn", minversion="1.8")
    assert hosts.discriminant_accuracy(RobustSparseCovariance(), "QDA", *tumours()) > 0.98


def test_partial_correlations_of_a_scan_are_twice_as_reliable():
    pytest.importorskip("nilearn")
    ours, peers = ours_and_peers(hosts.split_half_reliability, real_data("fmri")["X"])
    assert ours > 2 * peers > 0


@pytest.mark.parametrize("df, dtype", [(np.inf, np.float32), (5, np.float64)])
def test_average_referenced_eeg_is_classified(df, dtype):
    """A singular direction must get a steady variance, or its logarithm swamps the distance."""
    ours, peers = ours_and_peers(hosts.eeg_accuracy, df, dtype)
    assert peers > 0.8
    assert ours >= peers - 0.03


def test_the_riemannian_mean_of_commuting_matrices_is_geometric():
    matrices = np.array([np.diag([1.0, 9.0]), np.diag([4.0, 1.0])])
    np.testing.assert_allclose(hosts.riemannian_mean(matrices), np.diag([2.0, 3.0]), atol=1e-12)
