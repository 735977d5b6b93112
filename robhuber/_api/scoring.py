"""How well a fit describes new rows, for the adapters. They take gaps only if their fit did."""

from typing import Any

import numpy as np

from robhuber._linalg.conditioning import condition, squared_distances
from robhuber._result.fit import Fit
from robhuber._result.labelled import read_new_rows
from robhuber._runtime.arrays import Array


def _read(fit: Fit, X: Any) -> Array:
    return read_new_rows(X, fit.labels, fit.scale.size, fit.params["nan_policy"])


def mahalanobis(fit: Fit, X: Any) -> Array:
    """Each row's squared Mahalanobis distance from ``fit.location``, as a plain array."""
    return fit.mahalanobis(_read(fit, X))


def log_likelihood(fit: Fit, X: Any) -> float:
    """The rows' mean Gaussian log-likelihood, each over its observed columns."""
    rows = _read(fit, X) - fit.location
    conditioned = condition(fit._matrix, rows)
    normalisers = conditioned.logdets + np.log(2 * np.pi) * (~np.isnan(rows)).sum(axis=1)
    return float(-np.mean(squared_distances(fit._matrix, conditioned.filled) + normalisers) / 2)
