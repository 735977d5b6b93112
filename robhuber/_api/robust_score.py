"""Score any covariance matrix on held-out rows, so that no single row can move the score far."""

from typing import Any

import numpy as np

from robhuber._api.thresholding import entrywise
from robhuber._input.set_aside import SetAsideWarning
from robhuber._runtime.alerts import muted
from robhuber._runtime.arrays import Array


def held_out_error(cov: Array, X: Any, sample_weight: Any = None) -> float:
    """Mean squared distance of ``cov`` from X's entrywise Huber covariance, on the latter's scale.

    Columns are left out if X gives them no variance, or if ``cov`` marks them inactive with NaN.
    """
    with muted(SetAsideWarning):
        target = entrywise(X, sample_weight=sample_weight, nan_policy="pairwise", progress=False)
    if target.shape != cov.shape:
        raise ValueError(f"X has {len(target)} columns, but the estimator was fitted on {len(cov)}")
    scored = np.flatnonzero((target.diagonal() > 0) & ~np.isnan(cov.diagonal()))
    scale = np.sqrt(target.diagonal()[scored])
    errors = (cov - target)[np.ix_(scored, scored)]
    errors /= np.outer(scale, scale)
    return float(np.square(errors).sum() / max(errors.size, 1))
