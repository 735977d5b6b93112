"""The definitions, by brute force over all pairs. Nothing here comes from robhuber."""

import numpy as np


def pairs(X, weights=None):
    """z of shape (pairs, d, d), and each pair's share of each entry's mean."""
    X = np.asarray(X, float)
    weights = np.ones(len(X)) if weights is None else np.asarray(weights, float)
    i, j = np.triu_indices(len(X), 1)
    differences = X[i] - X[j]
    z = differences[:, :, None] * differences[:, None, :] / 2
    share = (weights[i] * weights[j])[:, None, None] * ~np.isnan(z)
    return np.nan_to_num(z), share / np.maximum(share.sum(axis=0), 1e-300)


def gradient(X, cov, alpha, weights=None):
    z, share = pairs(X, weights)
    return (share * np.clip(cov - z, -alpha, alpha)).sum(axis=0)


def loss(X, cov, alpha, weights=None):
    z, share = pairs(X, weights)
    size = np.abs(cov - z)
    alpha = np.minimum(alpha, 1e100)
    return (share * np.where(size <= alpha, size**2 / 2, alpha * size - alpha**2 / 2)).sum()


def huber_covariance(X, alpha, weights=None):
    """Each entry's root, by bisection."""
    z, share = pairs(X, weights)
    low, high = z.min(axis=0), z.max(axis=0)
    for _ in range(70):
        middle = (low + high) / 2
        above = (share * np.clip(middle - z, -alpha, alpha)).sum(axis=0) > 0
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return middle


def penalty_weights(cov, lam, penalty, a=None):
    size, lam = np.abs(cov), np.broadcast_to(lam, cov.shape)
    if penalty == "scad":
        a = a or 3.7
        weights = np.minimum(lam, np.maximum(a * lam - size, 0) / (a - 1))
    elif penalty == "mcp":
        weights = np.maximum(lam - size / (a or 3), 0)
    elif penalty == "capped_l1":
        weights = np.where(size < (a or 3) * lam, lam, 0.0)
    else:
        weights = lam.copy()
    np.fill_diagonal(weights, 0.0)
    return weights


def violations(X, cov, weights, alpha, tau, min_eig=0.0, sample_weight=None):
    """Each entry's part of the paper's epsilon, for the L1 weights given."""
    root_tau = np.sqrt(np.broadcast_to(tau, len(cov)))
    inverse = np.linalg.inv(cov - min_eig * np.eye(len(cov)))
    force = gradient(X, cov, alpha, sample_weight) - np.outer(root_tau, root_tau) * inverse
    pull = np.where(cov != 0, weights, 0.0) * np.sign(cov)
    return np.where(cov != 0, np.abs(force + pull), np.maximum(np.abs(force) - weights, 0))


def certificate(X, cov, lam, alpha, tau, penalty="scad", **options):
    return violations(X, cov, penalty_weights(cov, lam, penalty), alpha, tau, **options).max()


def threshold(cov, lam, penalty):
    """The textbook soft, SCAD (a = 3.7) and MCP (a = 3) rules, off the diagonal."""
    size = np.abs(cov)
    kept = soft = np.maximum(size - lam, 0)
    if penalty == "scad":
        kept = np.select(
            [size <= 2 * lam, size <= 3.7 * lam], [soft, (2.7 * size - 3.7 * lam) / 1.7], size
        )
    elif penalty == "mcp":
        kept = np.minimum(1.5 * soft, size)
    return np.where(np.eye(len(cov), dtype=bool), cov, np.sign(cov) * kept)


def barrier_lift(matrix):
    """prox(V) - V for -logdet, from the eigenvalues."""
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * (np.sqrt(values**2 + 4) - values) / 2) @ vectors.T
