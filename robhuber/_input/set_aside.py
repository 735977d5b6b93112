"""Columns that have no variance to estimate: constant ones, and those with too few rows.

Each keeps its place and is flattened to one value, so later steps know only constant columns.
"""

from dataclasses import dataclass, field

import numpy as np

from robhuber._input.labels import Labels, name_columns
from robhuber._runtime.alerts import warn
from robhuber._runtime.arrays import Array

# A few operations leave errors of up to this many units in the last place.
_ROUNDINGS = 16
# A return is rounded as a price ratio near 1, which is this large in basis points.
_BASIS_POINTS = 1e4
_EPS, _EPS32 = float(np.finfo(np.float64).eps), float(np.finfo(np.float32).eps)


class SetAsideWarning(UserWarning):
    """Some columns keep their place, but take no part in the estimate."""


class UnvaryingWarning(SetAsideWarning):
    """They are constant or too short. The adapters treat those in their own ways, and say how."""


def _no_columns() -> Array:
    return np.empty(0, np.intp)


@dataclass(frozen=True)
class SetAside:
    """The flattened columns' positions, by cause."""

    constant: Array = field(default_factory=_no_columns)
    scarce: Array = field(default_factory=_no_columns)  # fewer observed rows than min_rows
    labels: Labels = None

    @property
    def columns(self) -> Array:
        return np.concatenate([self.constant, self.scarce])

    def warn_of_constants(self) -> None:
        """For calls whose result must be positive definite, and so holds a made-up variance."""
        if self.constant.size:
            warn(
                f"X is constant in {name_columns(self.constant, self.labels)}: the covariances "
                "there are 0, and the variance is a tiny positive number",
                UnvaryingWarning,
            )


def flatten_columns(
    values: Array, low: Array, high: Array, seen: Array | None, min_rows: int, labels: Labels
) -> SetAside:
    """Flatten in place, given each column's range and, if there are gaps, its observed rows."""
    flat = _constant_but_for_rounding(values, low, high)
    if seen is None and not flat.any():
        return SetAside(labels=labels)
    is_scarce = np.zeros(len(values), bool) if seen is None else seen < min_rows
    constant, scarce = np.flatnonzero(flat & ~is_scarce), np.flatnonzero(is_scarce)
    flat |= is_scarce
    values[flat] = np.nan_to_num(low[flat] + (high[flat] / 2 - low[flat] / 2))[:, None]
    if scarce.size:
        warn(
            f"X has fewer than min_rows = {min_rows} observed rows in "
            f"{name_columns(scarce, labels)}: set aside as if constant, with covariances of 0",
            UnvaryingWarning,
        )
    return SetAside(constant, scarce, labels)


def _constant_but_for_rounding(values: Array, low: Array, high: Array) -> Array:
    """A mask of the columns whose cells differ by no more than a computation's rounding.

    That rounding is of the cells themselves or, for returns, of the price ratios that they came
    from: cash that accrues at 1e-4 a day has errors of 1e-16, not of 1e-20.
    """
    half_range = high / 2 - low / 2  # the whole range might overflow
    flat = half_range == 0
    half_widest = np.maximum(_ROUNDINGS / 2 * _EPS * np.abs(high), _ROUNDINGS / 2 * _EPS32)
    near = (half_range <= half_widest).nonzero()[0]
    if flat[near].all():
        return flat
    near = near[~flat[near]]
    spread, size = 2 * half_range[near], np.abs(high[near])

    # Returns as computed lie on the grid of the floats near 1, which no measurement does.
    # Float32's is so coarse that counts in small binary units do, but those start from 0.
    for dtype, may_be_returns in ((np.float64, True), (np.float32, low[near] != 0)):
        narrow = near[(spread <= _ROUNDINGS * np.finfo(dtype).eps) & may_be_returns & (size < 1)]
        ends = np.stack([low[narrow], high[narrow]])
        flat[narrow] |= ((1 + ends).astype(dtype) - 1.0 == ends).all(axis=0)

    # Otherwise half of the digits must agree, and the rest take a few values only. Data in tiny
    # units fail the first test, and real variation on a large offset fails the second.
    reach = _ROUNDINGS * _EPS * np.maximum(size, _BASIS_POINTS)
    for k in near[spread <= np.minimum(reach, np.sqrt(_EPS) * size)]:
        flat[k] |= np.unique(values[k]).size <= _ROUNDINGS
    return flat
