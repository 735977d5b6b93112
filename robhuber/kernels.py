"""The pair sums, as serial Numba functions that your own ``@njit`` or ``prange`` code can call.

With ``z_ij = (a_i - a_j)(b_i - b_j) / 2``, each averages over the pairs of rows ``i < j`` without
storing them. They take two finite 1-D arrays of one length, at least 2, and a positive ``alpha``;
otherwise they return NaN, since ``prange`` loses exceptions.
"""

from robhuber._loss.pairs import pair_covariance, pair_loss, pair_score

__all__ = ["pair_covariance", "pair_loss", "pair_score"]
