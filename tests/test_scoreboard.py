"""The scoreboard's measures and peers mean what the manual says."""

import numpy as np
import pytest
from scipy.optimize import minimize

from robhuber import datasets

tasks = pytest.importorskip("bench.tasks", exc_type=ModuleNotFoundError)
peers = pytest.importorskip("bench.peers", exc_type=ModuleNotFoundError)

TRUTH = 1e-4 * datasets.decay(6) * np.outer(range(1, 7), range(1, 7))


def test_long_only_weights_are_a_general_solvers():
    free, long_only = tasks.least_variance(np.linalg.cholesky(TRUTH))
    assert free.min() < 0
    budget = {"type": "eq", "fun": lambda w: w.sum() - 1}
    best = minimize(
        lambda w: 1e4 * w @ TRUTH @ w,
        np.full(6, 1 / 6),
        bounds=[(0, 1)] * 6,
        constraints=budget,
        tol=1e-12,
    )
    np.testing.assert_allclose(long_only, best.x, atol=1e-5)


def test_the_truth_is_likeliest_whatever_its_size_and_predicts_its_own_risk():
    market = tasks.Market(datasets.sample(TRUTH, 5000, "gaussian"), 50, 50)
    true, larger = market.score(lambda _: TRUTH), market.score(lambda _: 4 * TRUTH)
    sample = market.score(lambda X: np.cov(X, rowvar=False))
    assert true["likelihood"] == pytest.approx(larger["likelihood"])
    assert true["likelihood"] > sample["likelihood"]
    assert true["error"] < sample["error"]
    assert true["turnover"] == 0 < sample["turnover"]
    assert (true["surprise"], larger["surprise"]) == pytest.approx((1, 0.5), rel=0.03)


@pytest.mark.parametrize("n", [40, 120])
@pytest.mark.parametrize("name", peers.PEERS)
def test_each_peer_is_near_the_identity_on_noise(name, n):
    X = datasets.sample(np.eye(60), n, "gaussian")
    values = np.linalg.eigvalsh(peers.PEERS[name](X) / np.outer(X.std(axis=0), X.std(axis=0)))
    assert 0.5 < values[0] <= values[-1] < 1.6
