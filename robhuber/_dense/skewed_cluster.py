"""Find a cluster of rows that widens the covariance until none of them is far.

It still skews its own direction.
"""

import numpy as np

from robhuber._dense.gaussian_em import Gaussian
from robhuber._runtime.arrays import Array

_SKEWNESS_ROUNDS, _DISCRIMINANT_ROUNDS = 10, 5
_BORDER = 2.3  # in the other rows' standard deviations
_APART = 3.7  # a Gaussian tail beyond the border has its mean at 2.7
_ROWS_A_COLUMN = 2  # some direction sets any smaller group apart
_MOST_SHARE = 0.3


def skewed_cluster(rows: Array, weights: Array) -> tuple[Array, bool]:
    """A mask of the rows at the long end of the most skewed direction; and if they stand apart."""
    white = Gaussian.fitted(rows, weights, np.ones(weights.size)).whitened(rows)

    def towards(shares: Array) -> Array:
        return np.einsum("ik,k->i", white, np.einsum("ik,i->k", white, shares * weights))

    along = np.einsum("ik,ik->i", white, white)
    for _ in range(_SKEWNESS_ROUNDS):
        scores = towards(along)
        along = np.square(scores / (scores.std() + 1e-300))
    is_in = scores > np.quantile(scores, 1 - _MOST_SHARE / 2)
    for _ in range(_DISCRIMINANT_ROUNDS):
        scores = towards(is_in)  # Fisher's discriminant, since the rows are white
        scores = (scores - scores[~is_in].mean()) / (scores[~is_in].std() + 1e-100)
        is_in = scores > max(_BORDER, np.quantile(scores, 1 - _MOST_SHARE))
    is_large = is_in.sum() >= max(_ROWS_A_COLUMN * rows.shape[1], 0.05 * is_in.size, 10)
    return is_in, bool(is_large and scores[is_in].mean() > _APART)
