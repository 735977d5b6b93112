"""Seeded tables with gaps and outliers, and plain Gaussian EM, which shares no code with ours."""

import numpy as np
from scipy.linalg import eigvalsh
from scipy.special import ndtr

from robhuber import datasets


def truth_of(kind, d):
    rng = np.random.default_rng(d)
    if kind == "chain":  # cellMCD's own test matrix
        return datasets.decay(d, 0.9) * np.outer(*[(-1.0) ** np.arange(d)] * 2)
    if kind == "blocks":
        return datasets.blocks(d, 5, 0.6)
    if kind == "factors":
        loadings = rng.normal([1, 0, 0], 0.5, (d, 3))
        cov = loadings @ loadings.T + datasets.blocks(d, 2, 0.5)
    else:  # "dense": no zeros, no factors, and a condition number near 100
        axes = np.linalg.qr(rng.standard_normal((d, d)))[0]
        cov = (axes * np.geomspace(0.01, 1, d)) @ axes.T
    return cov / np.sqrt(np.outer(cov.diagonal(), cov.diagonal()))


def gaussian(truth, n, rng):
    return rng.standard_normal((n, len(truth))) @ np.linalg.cholesky(truth).T


def divergence(cov, truth):
    ratios = eigvalsh(np.asarray(cov), truth)
    return float(np.sum(ratios - 1 - np.log(np.maximum(ratios, 1e-300))))


def with_gaps(X, kind, rng):
    (n, d), X = X.shape, X.copy()
    if kind == "random":
        X[rng.random((n, d)) < 0.1] = np.nan
    elif kind == "late":  # every other column starts somewhere in the first half
        X[:, 1::2][np.arange(n)[:, None] < rng.integers(n // 10, n // 2, d // 2)] = np.nan
    else:  # "following": every other column is likelier to be missing if its neighbour is high
        X[:, 1::2][rng.random((n, d // 2)) < ndtr(1.5 * X[:, : d - 1 : 2] - 1.5)] = np.nan
    return X


def corrupted(X, truth, kind, size, rng):
    """10% of the cells, or 20% of the rows."""
    (n, d), X = X.shape, X.copy()
    bad = rng.permutation(n)[: n // 5]
    if kind == "cells":
        X[rng.random((n, d)) < 0.1] = size
    elif kind == "signed cells":
        X += (rng.random((n, d)) < 0.1) * rng.choice([-size, size], (n, d))
    elif kind == "noisy rows":
        X[bad] = rng.normal(0, size / 2, (bad.size, d))
    else:  # "shifted rows": along the thinnest axis, by size * sqrt(d) / 2 of its spreads
        values, axes = np.linalg.eigh(truth)
        X[bad] += axes[:, 0] * size * np.sqrt(values[0] * d) / 2
    return X


def plain_em(X, rounds=100):
    """The maximum-likelihood mean and covariance, by the textbook's formulas."""
    patterns, pattern_of = np.unique(np.isnan(X), axis=0, return_inverse=True)
    mean, cov = np.nanmean(X, axis=0), np.diag(np.nanvar(X, axis=0))
    for _ in range(rounds):
        filled, added = X.copy(), np.zeros(cov.shape)
        for number, m in enumerate(patterns):
            rows = np.flatnonzero(pattern_of.ravel() == number)
            slopes = np.linalg.solve(cov[~m][:, ~m], cov[~m][:, m])
            filled[np.ix_(rows, m)] = mean[m] + (X[rows][:, ~m] - mean[~m]) @ slopes
            added[np.ix_(m, m)] += rows.size * (cov[m][:, m] - cov[m][:, ~m] @ slopes)
        mean, last = filled.mean(axis=0), cov
        cov = np.cov(filled.T, ddof=0) + added / len(X) + 1e-9 * np.eye(len(cov))
        if np.abs(cov - last).max() < 1e-4:
            break
    return mean, cov
