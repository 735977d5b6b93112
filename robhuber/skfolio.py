"""The estimator for skfolio, which accepts only subclasses of its own base."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas
from skfolio.moments import BaseCovariance
from sklearn.utils.validation import check_is_fitted

from robhuber._api.adapter import Adapter
from robhuber._input.arguments import check_same_order, whole_number
from robhuber._input.cells import unwrapped
from robhuber._input.dates import date_order
from robhuber._input.labels import axis_labels, column_labels, name_columns, row_labels
from robhuber._input.set_aside import SetAsideWarning
from robhuber._input.table import read_rows, read_weights
from robhuber._runtime.alerts import warn
from robhuber._runtime.arrays import Array

__all__ = ["RobustSparseCovariance"]

# skfolio's own default. An optimiser favours whichever young asset happens to look calm, and with
# 40 rows a volatility is known to about a tenth.
_WARM_UP_ROWS = 40
# A month of trading days without a move. Holidays and a thin market's lulls are shorter.
_HALT_ROWS = 20
# For a price that moves only now and then, a halt must also be this many of its usual waits long.
_HALT_WAITS = 3
_FEWEST_MOVES = 3  # with fewer, no wait is usual


@dataclass(eq=False, repr=False, kw_only=True)
class RobustSparseCovariance(Adapter, BaseCovariance):
    """`robhuber.estimate` as a skfolio covariance estimator, for a universe that changes.

    An inactive asset has a NaN row and column, and skfolio gives it no weight. An asset is
    inactive if ``active_mask`` says so in the last row, if it has fewer than ``min_rows`` returns,
    if its returns are constant, or if it is halted: its last 20 returns are all 0 or NaN. A price
    that is marked now and then, such as monthly, is halted only after three of its usual waits.

    Parameters
    ----------
    min_rows : int, optional
        The returns that an asset needs. By default 40, or half of X's rows if that is less.
    nan_policy : {"pairwise", "raise"}
        By default NaN is a day without a return, as elsewhere in skfolio.

    The other parameters are those of `robhuber.estimate`.

    Attributes
    ----------
    active_ : boolean ndarray of shape (d,)
        Which assets were estimated.
    covariance_, precision_, location_ : ndarray
        NaN for the inactive assets. In ``fit_`` those are constant columns.

    The other attributes are those of `robhuber.sklearn.RobustSparseCovariance`; ``score`` and
    ``mahalanobis`` are skfolio's.
    """

    nan_policy: str = "pairwise"
    min_rows: int | None = None  # type: ignore[assignment]

    # Read by the inherited methods. The estimate never needs repair, and the mean is estimated.
    assume_centered = False
    nearest = False
    # skfolio's own estimators ask for these without being told to.
    __metadata_request__fit: ClassVar[dict[str, bool]] = dict.fromkeys(
        ("active_mask", "factors", "groups"), True
    )

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        covariates: Any = None,
        factors: Any = None,
        active_mask: Any = None,
    ) -> Self:
        """Fit the returns ``X``: oldest row first, or in any order if they have dates.

        ``active_mask``, of X's shape, is False where an asset is outside the universe. As in
        skfolio, an asset that leaves and comes back starts a new history. ``factors`` holds the
        returns of known factors, as for skfolio's own factor model; ``y`` is ignored.
        """
        X = self._validated(X, reset=True)
        returns, halted = _usable_returns(X, active_mask, self.nan_policy)
        weights = None if sample_weight is None else read_weights(sample_weight, X, len(returns))
        params = self._keywords(covariates, factors)
        params |= {"nan_policy": "pairwise", "sample_weight": weights}
        if self.min_rows is None:
            rows = len(returns) if weights is None else np.count_nonzero(weights)
            rows -= whole_number("horizon", self.horizon, 1) - 1
            params["min_rows"] = int(np.clip(rows // 2, 2, _WARM_UP_ROWS))

        fit, table = self._estimate(returns, groups, params)
        set_aside = table.set_aside
        self._keep(fit)
        self.active_ = np.ones(returns.shape[1], bool)
        self.active_[set_aside.columns] = False
        self.location_[~self.active_] = np.nan
        if halted.size or set_aside.constant.size:
            names = name_columns(np.union1d(halted, set_aside.constant), column_labels(X))
            warn(
                f"X is halted or riskless in {names}: treated as inactive, with a NaN row and "
                "column. MeanRisk gives it no weight, but BlackLitterman, EquilibriumMu, ShrunkMu, "
                "InverseVolatility and DenoiseCovariance cannot take NaN: for those, drop it first "
                "with X.loc[:, estimator.fit(X).active_]",
                SetAsideWarning,
            )
        return self

    @cached_property
    def covariance_(self) -> Array:
        """The estimate, as a new dense array after every fit."""
        check_is_fitted(self, "fit_")
        return self._without_inactive(self.fit_.covariance)

    @cached_property
    def precision_(self) -> Array:
        """The inverse of the active assets' covariance."""
        check_is_fitted(self, "fit_")
        return self._without_inactive(self.fit_.precision)

    def _without_inactive(self, matrix: Array) -> Array:
        matrix[~self.active_] = matrix[:, ~self.active_] = np.nan
        return matrix


def _usable_returns(X: Any, active_mask: Any, nan_policy: str) -> tuple[Any, Array]:
    """X with NaN wherever a return says nothing of today's risk; and the halted assets."""
    returns = read_rows(X, nan_policy if active_mask is None else "pairwise")
    order = date_order(X)
    if order is None:
        order = np.arange(len(returns))
    if active_mask is None:
        returns = returns[order]
    else:
        outside = ~_read_mask(active_mask, X, returns.shape)
        read_rows(_labelled_like(X, np.where(outside, 0.0, returns)), nan_policy)  # only to check
        leaves_later = np.logical_or.accumulate(outside[order[::-1]], axis=0)[::-1]
        returns = np.where(leaves_later, np.nan, returns[order])

    # The zeros of a halt would pass for low risk, even after trading has resumed.
    missing = np.isnan(returns)
    is_still = missing | (returns == 0)
    in_halt = np.zeros(returns.shape, bool)
    for k in np.flatnonzero(is_still.sum(axis=0) >= _HALT_ROWS):
        in_halt[:, k] = _halts(is_still[:, k])
    returns[in_halt | in_halt[-1]] = np.nan
    halted = np.flatnonzero(in_halt[-1] & ~missing.all(axis=0))
    return _labelled_like(X, returns[np.argsort(order)]), halted


def _halts(is_still: Array) -> Array:
    """A mask of the runs of still rows that are too long to be this asset's usual wait."""
    moves = np.flatnonzero(~is_still)
    waits = np.diff(np.r_[-1, moves, is_still.size])
    least = _HALT_ROWS
    if moves.size >= _FEWEST_MOVES:
        least = max(least, _HALT_WAITS * np.quantile(waits[1:-1], 0.75, method="lower"))
    return np.repeat(waits - 1 >= least, waits)[:-1] & is_still


def _labelled_like(X: Any, cells: Array) -> Any:
    if not axis_labels(X):
        return cells
    return pandas.DataFrame(cells, row_labels(X), column_labels(X), copy=False)


def _read_mask(active_mask: Any, X: Any, shape: tuple[int, ...]) -> Array:
    cells = unwrapped(active_mask)
    mask = np.asarray(cells)
    if mask.shape != shape:
        raise ValueError(f"active_mask must have X's shape, {shape}, got {mask.shape}")
    check_same_order("active_mask", active_mask, row_labels(X), "rows")
    check_same_order("active_mask", active_mask, column_labels(X), "columns", along=(1,))
    if (gaps := pandas.isna(mask) | np.ma.getmask(cells)).any():
        names = name_columns(np.flatnonzero(gaps.any(axis=0)), column_labels(X))
        raise ValueError(
            f"active_mask has NaN or missing cells in {names}; make them True or False"
        )
    return mask.astype(bool)
