"""The best dense estimators known to us, for the scoreboard. None of it uses robhuber."""

import numpy as np
from sklearn.covariance import ledoit_wolf

TYLER_STEPS = 5


def quadratic_inverse(values, freedom):
    """Shrink ascending sample eigenvalues (Ledoit and Wolf, Bernoulli, 2022), keeping their sum."""
    d, concentration = values.size, values.size / freedom
    values = values.clip(min=1e-12 * values[-1])  # rounding leaves some at or below zero
    nulls = max(d - freedom, 0)
    inverses = 1 / values[nulls:]
    bandwidth = (min(concentration, 1 / concentration) ** 2 / d) ** 0.35

    # The real part is the paper's smoothed Stein shrinker, and the imaginary part its conjugate.
    column = inverses[:, None]
    stein = np.mean(column / (column * (1 - 1j * bandwidth) - inverses), axis=0)
    if nulls:
        at_zero = 1 / ((concentration - 1) * inverses.mean())
        shrunk = np.concatenate([np.full(nulls, at_zero), values[nulls:] / np.abs(stein) ** 2])
    else:
        shrunk = values / np.abs(1 - concentration + concentration * stein) ** 2
    return shrunk * (values.sum() / shrunk.sum())


def nonlinear_shrinkage(centred):
    freedom = len(centred) - 1
    values, vectors = np.linalg.eigh(centred.T @ centred / freedom)
    return (vectors * quadratic_inverse(values, freedom)) @ vectors.T


def robust_nonlinear_shrinkage(centred):
    """R-NL (Hediger, Näf and Wolf, 2023): Tyler's iteration for the axes, at shrunk eigenvalues."""
    directions = centred / np.linalg.norm(centred, axis=1)[:, None]
    values, axes = np.linalg.eigh(directions.T @ directions)
    values = np.sort(quadratic_inverse(values, len(centred) - 1))
    for step in range(TYLER_STEPS):
        lengths = np.linalg.norm(directions @ axes / np.sqrt(values), axis=1)
        rescaled = directions / lengths[:, None]
        if step + 1 < TYLER_STEPS:
            axes = np.linalg.eigh(rescaled.T @ rescaled).eigenvectors
    shape = nonlinear_shrinkage(rescaled)
    return shape * (centred.var(axis=0, ddof=1).sum() / shape.trace())


def standardized(method):
    """``method`` on centred columns of unit variance, which makes it free of units like ours."""

    def covariance(X):
        least = 1e-3 * np.median(X.std(axis=0))  # for a column that is constant in this fold
        spread = X.std(axis=0, ddof=1).clip(min=least)
        return method((X - X.mean(axis=0)) / spread) * spread * spread[:, None]

    return covariance


PEERS = {
    "Ledoit-Wolf": standardized(lambda centred: ledoit_wolf(centred)[0]),
    "nonlinear": standardized(nonlinear_shrinkage),
    "R-NL": standardized(robust_nonlinear_shrinkage),
}
