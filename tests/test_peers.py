"""Answers from outside. ``reference/peers.npz`` holds those of two R packages on simulated data:
PDSCE 1.2.1 (Rothman) and adaHuber 1.1 (Pan and Zhou).
"""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import robhuber

PEERS = np.load(Path(__file__).parent / "reference" / "peers.npz")


@pytest.mark.parametrize("i", range(3))
def test_pdsce(i):
    X, lam, tau, cov = (PEERS[f"pdsoft{i}_{name}"] for name in ("X", "lam", "tau", "cov"))
    fit = robhuber.estimate(X, lam, np.inf, tau=tau, penalty="l1", tol=1e-8)
    assert_allclose(fit.covariance, cov, rtol=0, atol=1e-6)


def test_adahuber():
    X, alpha, cov = (PEERS[f"adahuber_{name}"] for name in ("X", "alpha", "cov"))
    off = ~np.eye(len(cov), dtype=bool)
    assert_allclose(robhuber.entrywise(X, 0, alpha)[off], cov[off], rtol=0, atol=1e-4)


@pytest.mark.parametrize("alpha, tau", [(0.5, 0.05), (2.0, 1e-3)])
def test_cvxpy(alpha, tau):
    cp = pytest.importorskip("cvxpy")
    X, _ = robhuber.datasets.banded_t(7, 6, df=3, seed=1)
    weights = np.random.default_rng(0).uniform(0, 0.08, (6, 6))
    weights = (weights + weights.T) * (1 - np.eye(6))
    halves = [np.outer(X[i] - X[j], X[i] - X[j]) / 2 for i in range(7) for j in range(i)]
    cov = cp.Variable((6, 6), symmetric=True)
    loss = sum(cp.sum(cp.huber(cov - z, alpha)) for z in halves) / (2 * len(halves))
    objective = loss - tau * cp.log_det(cov) + cp.sum(cp.multiply(weights, cp.abs(cov)))
    cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL)
    fit = robhuber.estimate(X, weights, alpha, tau=tau, penalty="l1", tol=1e-8)
    assert_allclose(fit.covariance, cov.value, atol=3e-4)
