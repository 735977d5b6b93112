"""Notice columns that hold levels, such as prices or dates, where changes were meant.

A level is positive and does not return to a centre: the further apart two rows are, the more they
differ. Autocorrelated rows differ more only up to some lag, and rows sorted by class only across
classes. A date shows this beyond doubt, as it never turns back. A price shows it as a tendency,
which a few of many honest columns share by chance, so most positive columns must show it.
"""

import numpy as np

from robhuber._input.labels import Labels, name_columns
from robhuber._runtime.alerts import warn
from robhuber._runtime.arrays import Array

_LEAST_ROWS = 36  # with fewer, honest columns drift by chance
_PROBES = 24  # rows read to find dates: chance sorts them once in 24! / 2 columns
_LEAST_DATES = 8  # fewer distinct values are more likely the labels of sorted classes
# The least growth of the median distance from lag 1 to lag sqrt(n), and from there to lag n / 3.
# For a random walk of 250 rows it is typically 4 and 2.3; without a trend one of them is near 1.
_NEAR_GROWTH, _FAR_GROWTH = 2.5, 1.5
_PAIRS = 128  # pairs of rows for one median: enough to know it within about a tenth
_SAMPLED_COLUMNS = 64  # columns that stand for all, so that the cost does not grow with the table


class TrendWarning(UserWarning):
    """Some columns look like levels."""


def warn_of_trends(values: Array, columns: Array, has_gaps: bool, labels: Labels) -> None:
    """One warning for the levels among ``columns``, which are positive and not constant."""
    if values.shape[1] < _LEAST_ROWS or not columns.size:
        return
    found = _sorted(values, columns)
    sampled = columns[:: 1 + columns.size // _SAMPLED_COLUMNS]
    if 2 * _drifting(values, sampled, has_gaps).size > sampled.size:
        found = np.union1d(found, _drifting(values, columns, has_gaps))
    if found.size:
        warn(
            f"X drifts like prices or dates in {name_columns(found, labels)}, so covariances "
            "there mostly measure the trend; pass returns or differences, and drop any date column",
            TrendWarning,
        )


def _sorted(values: Array, columns: Array) -> Array:
    rows = np.arange(_PROBES) * (values.shape[1] - 1) // (_PROBES - 1)
    steps = np.diff(values[columns[:, None], rows])
    one_way = (steps >= 0).all(axis=1) | (steps <= 0).all(axis=1)
    return columns[one_way & (np.count_nonzero(steps, axis=1) >= _LEAST_DATES - 1)]


def _drifting(values: Array, columns: Array, has_gaps: bool) -> Array:
    first, span = np.zeros(1, np.intp), np.array([values.shape[1]])
    if has_gaps:  # an asset that starts late is judged on its own stretch of rows
        seen = ~np.isnan(values[columns])
        long_enough = seen.sum(axis=1) >= _LEAST_ROWS
        columns, seen = columns[long_enough], seen[long_enough]
        first = seen.argmax(axis=1)
        span = span - seen[:, ::-1].argmax(axis=1) - first
    lags = np.array([np.ones_like(span), np.sqrt(span), span // 3], np.intp)
    near, middle, far = _median_distances(values, columns, first, span, lags)
    return columns[(middle / _NEAR_GROWTH > near) & (far / _FAR_GROWTH > middle)]


def _median_distances(
    values: Array, columns: Array, first: Array, span: Array, lags: Array
) -> Array:
    """For each lag and column: between rows that far apart, over pairs spread along the span."""
    pairs = min(_PAIRS, values.shape[1])
    rows = first[:, None] + np.arange(pairs) * (span - lags)[..., None] // pairs
    cells = columns[:, None] * values.shape[1] + rows
    distances = np.abs(values.take(cells + lags[..., None]) - values.take(cells))
    distances.sort()  # a pair with a gap is NaN, and goes last
    observed = pairs - np.isnan(distances).sum(axis=2, keepdims=True)
    return np.take_along_axis(distances, observed // 2, axis=2)[..., 0]
