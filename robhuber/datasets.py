"""Seeded true covariances, and heavy-tailed samples that have them."""

import numpy as np
import scipy.linalg

from robhuber._runtime.arrays import Array

LAWS = ("gaussian", "t", "independent_t", "lognormal", "contaminated")


def band(d: int, width: int = 10) -> Array:
    """Entry ``(k, l)`` is ``max(0, 1 - |k - l| / width)``."""
    return scipy.linalg.toeplitz(np.maximum(1 - np.arange(d) / width, 0.0))


def blocks(d: int, size: int = 10, correlation: float = 0.6) -> Array:
    """Unit variances, and one correlation within each run of ``size`` columns."""
    group = np.arange(d) // size
    truth = np.where(group[:, None] == group, correlation, 0.0)
    np.fill_diagonal(truth, 1.0)
    return truth


def decay(d: int, rate: float = 0.75) -> Array:
    """Entry ``(k, l)`` is ``rate ** |k - l|``: small far from the diagonal, but never zero."""
    return scipy.linalg.toeplitz(rate ** np.arange(d))


def sample(truth: Array, n: int, law: str = "t", df: float = 5, seed: int = 0) -> Array:
    """Draw ``n`` rows with covariance ``truth``.

    ``law`` is "gaussian"; "t", multivariate with ``df > 2`` degrees of freedom; "independent_t"
    or "lognormal", independent variables mixed by the truth's symmetric root; or "contaminated",
    Gaussian with 0.5% of the cells then set to +-20.
    """
    if law not in LAWS:
        raise ValueError(f"law must be one of {', '.join(LAWS)}; got {law!r}")
    rng, shape = np.random.default_rng(seed), (n, len(truth))
    if law == "independent_t":
        X = rng.standard_t(_check_df(df), shape) * np.sqrt(1 - 2 / df)
    elif law == "lognormal":
        X = (rng.lognormal(size=shape) - np.exp(0.5)) / np.sqrt(np.e * (np.e - 1))
    else:
        X = rng.standard_normal(shape)
    values, vectors = np.linalg.eigh(truth)
    X = X @ ((vectors * np.sqrt(np.maximum(values, 0.0))) @ vectors.T)
    if law == "t":
        X *= _row_sizes(rng, n, df)
    elif law == "contaminated":
        hit = rng.random(shape) < 0.005
        X[hit] = rng.choice([-20.0, 20.0], hit.sum())
    return X


def banded_t(n: int, d: int, df: float = 5, seed: int = 0) -> tuple[Array, Array]:
    """A multivariate t sample of ``band(d)``, and that truth."""
    truth = band(d)
    return sample(truth, n, "t", df, seed), truth


def block_sample(
    n: int, d: int, size: int = 10, correlation: float = 0.6, df: float = 5, seed: int = 0
) -> Array:
    """A multivariate t sample of ``blocks``, made without a d x d array; Gaussian at ``df=inf``."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, d))
    X *= np.sqrt(1 - correlation)
    X += (np.sqrt(correlation) * rng.standard_normal((n, -(-d // size))))[:, np.arange(d) // size]
    X *= _row_sizes(rng, n, df)
    return X


def _row_sizes(rng: np.random.Generator, n: int, df: float) -> Array | float:
    return 1.0 if df == np.inf else np.sqrt((_check_df(df) - 2) / rng.chisquare(df, (n, 1)))


def _check_df(df: float) -> float:
    if not df > 2:
        raise ValueError(f"df must be above 2, or there is no covariance; got {df}")
    return df
